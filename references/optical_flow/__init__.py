"""RAFT on torchvision's flow datasets."""
