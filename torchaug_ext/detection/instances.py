"""Steps on a detection sample's instances."""

from typing import override

import torch
from torch import Tensor
from torchvision import tv_tensors

from torchaug_ext._runtime.eager import get_targets
from torchaug_ext._runtime.instances import Instances, get_boxes
from torchaug_ext._targets.masks import Masks
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Limits
from torchaug_ext.transforms.arguments import ValidatedAttribute
from torchaug_ext.transforms.base import Transform


class DropCrowds(Transform):
    """Drop the instances whose "iscrowd" flag is set, if the target has that field.

    Example:
        >>> boxes = tv_tensors.BoundingBoxes([[0, 0, 4, 4], [2, 2, 8, 8]], format="XYXY", canvas_size=(8, 8))
        >>> target = {"boxes": boxes, "iscrowd": torch.tensor([1, 0])}
        >>> _, target = T.detection.DropCrowds()(torch.zeros(3, 8, 8), target)
        >>> target["boxes"].tolist()
        [[2, 2, 8, 8]]
    """

    _is_deterministic = True

    @override
    def draw(self, draw: Draw) -> None:
        for boxes in get_boxes(draw)[:1]:
            instances = Instances(draw, boxes)
            if (flags := instances.get_field("iscrowd")) is not None:
                instances.keep(torch.as_tensor(flags).numpy(force=True) == 0)


class CropInstanceMasks(Transform):
    """Crop each instance's mask to its box, and resample it to a fixed size.

    The masks are sampled bilinearly at their original resolution. They become a plain float32 tensor, which later
    transforms ignore.

    Args:
        size: The side of a resampled mask, in pixels, in [1, 4096].
        border: The width of a border of zeros around it, in pixels, in [0, 4096].
        align_corners: Whether to sample from the center of the box's first pixel to that of its last, as TensorFlow's
            `crop_and_resize` does. Otherwise samples are at the centers of the box's cells.

    Example:
        >>> boxes = tv_tensors.BoundingBoxes([[2, 2, 8, 8]], format="XYXY", canvas_size=(10, 10))
        >>> target = {"boxes": boxes, "masks": tv_tensors.Mask(torch.ones(1, 10, 10, dtype=torch.uint8))}
        >>> _, target = T.detection.CropInstanceMasks(2, border=1)(torch.zeros(3, 10, 10), target)
        >>> target["masks"].shape, target["masks"][0, 1].tolist()
        (torch.Size([1, 4, 4]), [0.0, 1.0, 1.0, 0.0])
    """

    _is_deterministic = True

    size = ValidatedAttribute(Limits(1, 4096, is_integer=True).check)
    border = ValidatedAttribute(Limits(0, 4096, is_integer=True).check)

    def __init__(self, size: int = 112, border: int = 2, *, align_corners: bool = False) -> None:
        super().__init__()
        self.size = size
        self.border = border
        self.align_corners = align_corners

    @override
    def draw(self, draw: Draw) -> None:
        if any(isinstance(target, Masks) and target.is_distorted() for target in get_targets(draw)):
            draw.execute()
        for boxes in get_boxes(draw)[:1]:
            bounds = boxes.bounds()
            for masks in Instances(draw, boxes).targets:
                if isinstance(masks, Masks):
                    masks.cut(bounds, self.size, self.border, align_corners=bool(self.align_corners))
                    draw.release([masks])


class PadInstances(Transform):
    """Pad every instance field to a fixed number of rows, as a plain tensor that later transforms ignore.

    The new rows hold -1, or 0 in crowd flags and in masks whose dtype is unsigned or bool.

    Args:
        count: The number of rows, in [1, 65536]. A sample with more instances is an error.

    Example:
        >>> boxes = tv_tensors.BoundingBoxes([[0, 0, 4, 4]], format="XYXY", canvas_size=(8, 8))
        >>> target = {"boxes": boxes, "labels": torch.tensor([7])}
        >>> _, target = T.detection.PadInstances(3)(torch.zeros(3, 8, 8), target)
        >>> target["labels"]
        tensor([ 7, -1, -1])
    """

    _is_deterministic = True

    count = ValidatedAttribute(Limits(1, 2**16, is_integer=True).check)

    def __init__(self, count: int = 100) -> None:
        super().__init__()
        self.count = count

    @override
    def draw(self, draw: Draw) -> None:
        for boxes in get_boxes(draw)[:1]:
            instances = Instances(draw, boxes)
            if instances.count > self.count:
                draw.fail(f"the image has {instances.count} instances, and at most {self.count} fit; raise the count")
            instances.pad(self.count)


class NormalizeBoxes(Transform):
    """Convert axis-aligned boxes to DETR's format: a plain tensor of (center x, center y, width, height) in [0, 1].

    Example:
        >>> boxes = tv_tensors.BoundingBoxes([[0, 0, 4, 8]], format="XYXY", canvas_size=(8, 8))
        >>> T.detection.NormalizeBoxes()(boxes).tolist()
        [[0.25, 0.5, 0.5, 1.0]]
    """

    _is_deterministic = True

    @override
    def draw(self, draw: Draw) -> None:
        box_sets = get_boxes(draw)
        for boxes in box_sets:
            if boxes.columns() != 4:
                draw.fail(f"takes upright boxes, got {boxes.format.name}")
            boxes.convert(tv_tensors.BoundingBoxFormat.CXCYWH)
            boxes.values, boxes.output_class = boxes.values / (boxes.size[::-1] * 2), Tensor
            boxes.dtype = boxes.dtype if boxes.dtype.is_floating_point else torch.float32
        draw.release(box_sets)
