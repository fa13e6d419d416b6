"""Detection and segmentation: the transforms of the RetinaNet, Mask R-CNN, DETR and YOLO recipes."""

from torchaug_ext.detection.blending import CopyPaste, MixUp
from torchaug_ext.detection.canvas import (
    FixedSizeCrop,
    Letterbox,
    PadToCanvas,
    PadToStride,
    RandomSizeCrop,
    ResizeToFit,
)
from torchaug_ext.detection.instances import CropInstanceMasks, DropCrowds, NormalizeBoxes, PadInstances
from torchaug_ext.detection.labeling import LabelClassMap, LabelTarget
from torchaug_ext.detection.mosaic import Mosaic
from torchaug_ext.detection.report import ReportGeometry, restore_boxes

__all__ = [
    "CopyPaste",
    "CropInstanceMasks",
    "DropCrowds",
    "FixedSizeCrop",
    "LabelClassMap",
    "LabelTarget",
    "Letterbox",
    "MixUp",
    "Mosaic",
    "NormalizeBoxes",
    "PadInstances",
    "PadToCanvas",
    "PadToStride",
    "RandomSizeCrop",
    "ReportGeometry",
    "ResizeToFit",
    "restore_boxes",
]
