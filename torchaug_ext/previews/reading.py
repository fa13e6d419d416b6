"""Finds the images and targets in a sample, also after a pipeline has converted them to plain tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as F
from torchvision.tv_tensors import BoundingBoxes, BoundingBoxFormat, KeyPoints, Mask

from torchaug_ext import detection, flow, stereo
from torchaug_ext._ir.plan import Plan
from torchaug_ext._sample import adapters
from torchaug_ext._sample.flow_tensors import FLOW_CLASSES, Disparity, Flow, ValidMask
from torchaug_ext._sample.leaf_roles import is_bare_image, is_flow_tuple
from torchaug_ext._targets.flows import UNKNOWN_FROM
from torchaug_ext.flow.samples import FlowTransform
from torchaug_ext.previews.pixels import find_normalizations, to_image_tensor, to_rgb
from torchaug_ext.transforms.base import Transform
from torchaug_ext.transforms.boxes import ConvertBoundingBoxFormat

type TreePath = tuple[Any, ...]  # the keys and indices that lead to a value

_TARGETS = (BoundingBoxes, Mask, KeyPoints, *FLOW_CLASSES)
_ROLES_BY_KEY = {"boxes": BoundingBoxes, "masks": Mask, "mask": Mask, "keypoints": KeyPoints, "labels": int}


@dataclass
class View:
    """One image and its targets."""

    pixels: Tensor  # uint8 RGB
    boxes: Tensor | None = None  # two corners in each row, or four if they are rotated
    labels: list[int] | None = None
    masks: Tensor | None = None  # bool, one for each instance
    class_map: Tensor | None = None
    keypoints: Tensor | None = None
    flow: Tensor | None = None  # NaN where it is invalid


def _iterate_leaves(value: Any, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    is_listed_field = isinstance(value, list) and path[-1:] in (("boxes",), ("labels",))
    if is_listed_field and all(isinstance(item, int | list) for item in value):
        yield path, torch.tensor(value)
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _iterate_leaves(item, (*path, key))
    elif isinstance(value, Tensor | np.ndarray) or is_bare_image(value):
        yield path, value


def _to_target_tensor(value: Any) -> Tensor:
    if isinstance(value, PIL.Image.Image):
        return adapters.from_pil(value)[0]
    return adapters.as_tensor(value) if isinstance(value, np.ndarray) else value.detach().cpu().as_subclass(Tensor)


def _paste_into_boxes(cropped_masks: Tensor, boxes: Tensor, border: int, size: Sequence[int]) -> Tensor:
    """Invert `CropInstanceMasks`."""
    masks = torch.zeros(len(cropped_masks), *size, dtype=torch.bool)
    inner = cropped_masks[:, border : cropped_masks.shape[1] - border, border : cropped_masks.shape[2] - border]
    for mask, soft, box in zip(masks, inner, boxes.round().long().clamp(min=0).tolist(), strict=True):
        region = mask[box[1] : box[3], box[0] : box[2]]
        if region.numel():
            region[:] = F.resize(soft[None], list(region.shape))[0] > 0.5
    return masks


class Reader:
    """Extracts the views of one sample, and of a pipeline's results for it."""

    def __init__(self, pipeline: Transform, sample: Any) -> None:
        self._sample = sample
        self._steps = pipeline.flattened()
        self._inputs = dict(_iterate_leaves(sample))
        self._roles: dict[TreePath, type] = {
            path: role for path, value in self._inputs.items() for role in _TARGETS if isinstance(value, role)
        }
        if self._find_last_step(detection.LabelClassMap) and (1,) in self._inputs:
            self._roles[1,] = Mask
        if self._find_last_step(stereo.LabelViews):
            self._roles |= (
                {(2,): Disparity, (3,): ValidMask} if is_bare_image(sample[0]) else {(1,): Disparity, (2,): ValidMask}
            )
        elif (isinstance(pipeline, flow.Compose) or self._find_last_step(FlowTransform)) and is_flow_tuple(sample):
            self._roles |= {(2,): Flow, (3,): ValidMask}

    def _find_last_step(self, role: Any) -> Any:
        return next((step for step in reversed(self._steps) if isinstance(step, role)), None)

    def _find_role(self, path: TreePath, value: object) -> type | None:
        # A list of views replaces one value of the input.
        candidates: list[type | None] = [role for role in _TARGETS if isinstance(value, role)]
        candidates += [self._roles.get(path[:length]) for length in range(len(path) + 1)]
        candidates += [_ROLES_BY_KEY.get(key) for key in reversed(path)]
        return next(filter(None, candidates), None)

    def get_input_views(self) -> list[View]:
        """Return the views of the input sample."""
        return self.get_views(self._sample, None)

    def get_views(self, sample: object, plan: Plan | None) -> list[View]:
        """Return the views of the result of `plan`. Targets belong to the first image, or one to each image."""
        images: list[Tensor] = []
        targets: dict[TreePath, list[tuple[type, Any]]] = {}
        for path, value in _iterate_leaves(sample):
            if role := self._find_role(path, value):
                is_view = path not in self._inputs and path[:-1] in self._inputs
                targets.setdefault(path[-1:] if is_view else (0,), []).append((role, value))
            elif is_bare_image(value) and (getattr(value, "ndim", 3) > 2 or not images):
                images.append(to_image_tensor(value))
        if not images:
            raise TypeError(f"preview: found no image in a sample of type {type(sample).__name__}")
        views = []
        for index, (image, normalizations) in enumerate(zip(images, find_normalizations(images, plan), strict=True)):
            frames = [View(pixels) for pixels in to_rgb(image, normalizations)]
            self._attach_targets(frames[0], dict(reversed(targets.get((index,), ()))), is_result=plan is not None)
            views += frames
        return views

    def _attach_targets(self, view: View, targets: dict[type, Any], *, is_result: bool) -> None:
        size, tensors = view.pixels.shape[-2:], {role: _to_target_tensor(value) for role, value in targets.items()}
        masks = tensors.get(Mask)
        if BoundingBoxes in targets:
            rows = tensors[BoundingBoxes].float()
            rows = rows.reshape(-1, rows.shape[-1] or 4)
            is_real = (rows != -1).any(1)  # the others are padding
            view.boxes = self._convert_to_corners(rows[is_real], targets[BoundingBoxes], size, is_result=is_result)
            if int in tensors and tensors[int].shape == is_real.shape:
                view.labels = tensors[int][is_real].long().tolist()
            if masks is not None and masks.ndim == 3 and len(masks) == len(rows):
                crop_step = is_result and self._find_last_step(detection.CropInstanceMasks)
                masks = masks[is_real]
                view.masks = _paste_into_boxes(masks, view.boxes, crop_step.border, size) if crop_step else masks > 0.5
        if masks is not None and view.masks is None and masks.shape[-2:] == size:
            masks = masks.reshape(-1, *size)
            if len(masks) == 1 and not masks.is_floating_point():
                view.class_map = masks[0].long()
            else:
                view.masks = masks > 0.5
        if KeyPoints in tensors:
            points = tensors[KeyPoints].float().reshape(-1, tensors[KeyPoints].shape[-1])
            is_visible = (points[:, 2:] > 0).all(1) & (points[:, :2] >= 0).all(1)
            view.keypoints = points[is_visible, :2]
        if Disparity in tensors:  # it is shown as the flow from the left view to the right one
            tensors[Flow] = tensors[Disparity].reshape(size) * torch.tensor([-1.0, 0.0]).view(2, 1, 1)
        if Flow in tensors:
            vectors = tensors[Flow].float()
            is_valid = (vectors.abs() < UNKNOWN_FROM).all(0) & (tensors.get(ValidMask, 1) != 0)
            view.flow = vectors.where(is_valid, torch.nan)

    def _convert_to_corners(self, rows: Tensor, boxes: object, size: Sequence[int], *, is_result: bool) -> Tensor:
        input_formats = (value.format for value in self._inputs.values() if isinstance(value, BoundingBoxes))
        format = getattr(boxes, "format", None) or next(input_formats, BoundingBoxFormat.XYXY)
        if is_result and not isinstance(boxes, BoundingBoxes):
            last = self._find_last_step(ConvertBoundingBoxFormat | detection.NormalizeBoxes)
            if isinstance(last, detection.NormalizeBoxes):
                rows, format = rows * torch.tensor([size[1], size[0]] * 2), BoundingBoxFormat.CXCYWH
            elif last:
                format = last.format
        corners = BoundingBoxFormat.XYXY if rows.shape[1] == 4 else BoundingBoxFormat.XYXYXYXY
        return F.convert_bounding_box_format(rows, format, corners)
