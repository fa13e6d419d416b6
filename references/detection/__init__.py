"""Detection and instance segmentation on data in COCO's format."""
