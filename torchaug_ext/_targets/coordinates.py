"""Boxes and keypoints. They move during the draw, so later draws see them."""

from collections.abc import Sequence
from typing import Any, override

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F
from torchvision.tv_tensors import BoundingBoxFormat

from torchaug_ext._ir.geometry import GeometricOp, KeypointPairs, TargetError, inverse, project
from torchaug_ext._ir.ops import Op
from torchaug_ext._memory.transfer import move_tensor
from torchaug_ext._sample import adapters
from torchaug_ext._sample.custom_tensors import wrap_result
from torchaug_ext._sample.tree import Node
from torchaug_ext._targets.base import Target
from torchaug_ext._targets.remapping import extend_to_shown_pixels, move_points

_COCO_KEYPOINT_COUNT = 17
_COCO_KEYPOINT_PAIRS = tuple((left, left + 1) for left in range(1, _COCO_KEYPOINT_COUNT, 2))  # the nose is first
_CORNERS = np.array(((0, 1), (2, 1), (2, 3), (0, 3)))
_CLAMPING_OPS = (Op.CROP, Op.PAD, Op.SHIFT, Op.WARP, Op.REMAP)  # as in torchvision
_HORIZONTAL_FLIP_COLUMNS, _VERTICAL_FLIP_COLUMNS = np.array(((2, 1, 0, 3), (0, 3, 2, 1)))
_POINTS_PER_SIDE = 32
_FROM_CORNERS = {
    BoundingBoxFormat.XYXY: np.eye(4),
    BoundingBoxFormat.XYWH: np.kron(((1, -1), (0, 1.0)), np.eye(2)),
    BoundingBoxFormat.CXCYWH: np.kron(((0.5, -1), (0.5, 1)), np.eye(2)),
}
_TO_CORNERS = {format: np.linalg.inv(matrix) for format, matrix in _FROM_CORNERS.items()}


def _move_positions(move: GeometricOp, positions: np.ndarray) -> np.ndarray:
    if move.displacement:
        return move_points(move.displacement, positions - 0.5) + 0.5
    return project(move.matrix(), positions)


def _sample_outline(corners: np.ndarray) -> np.ndarray:
    """Return points along the sides of each box, which a distortion bends."""
    sides = np.roll(corners, -1, 1) - corners
    return np.concatenate([corners + sides * step / _POINTS_PER_SIDE for step in range(_POINTS_PER_SIDE)], 1)


class Coordinates(Target):
    """Positions in float64, rounded to the caller's dtype only at the end."""

    def __init__(self, node: Node, tensor: Any) -> None:
        super().__init__(node, tensor, tuple(tensor.canvas_size))
        self.values = adapters.to_float64(self._source)

    @override
    def instances(self) -> int:
        return len(self.values)

    @override
    def keep(self, indices: np.ndarray) -> None:
        self.values = self.values.take(indices, 0)

    def _result(self) -> np.ndarray:
        return self.values

    def _metadata(self) -> dict[str, Any]:
        return {"canvas_size": self.size}

    @override
    def finish(self, outputs: Sequence[Tensor]) -> None:
        values = self._result()
        if self.rows is not None:
            values = np.concatenate([values, np.full((self.rows - len(values), *values.shape[1:]), -1.0)])
        result = move_tensor(adapters.from_float64(values, self.dtype), self.device)
        self.node.column = [wrap_result(result, self.output_class, self.original, **self._metadata())]


class Points(Coordinates):
    """Keypoints, which may leave the canvas. An integer position is a pixel's center.

    Those of a pose have left and right sides, and may have a third column with COCO's visibility flag.
    """

    def __init__(self, node: Node, tensor: object) -> None:
        super().__init__(node, tensor)
        self.is_pose = self.values.shape[-1] == 3 or getattr(tensor, "is_pose", False)

    @override
    def follow(self, move: GeometricOp) -> None:
        positions = _move_positions(move, self.values[..., :2] + 0.5) - 0.5
        self.values, self.size = np.concatenate([positions, self.values[..., 2:]], -1), move.new_size()
        if move.op is Op.FLIP and self.values.size:
            self._swap_sides(move.keypoint_pairs)

    def _swap_sides(self, pairs: KeypointPairs | None) -> None:
        count = self.values.shape[-2]
        if pairs is None and self.is_pose:
            if count != _COCO_KEYPOINT_COUNT:
                raise TargetError(
                    f"a flip swaps the left and right keypoints, which are known only for COCO's 17, got {count}; "
                    "pass keypoint_pairs=[(left, right), ...], or [] if they have no sides"
                )
            pairs = _COCO_KEYPOINT_PAIRS
        order = np.arange(count)
        for left, right in pairs or ():
            if max(left, right) >= count:
                raise TargetError(f"keypoint_pairs must have indices below the {count} keypoints, got {(left, right)}")
            order[left], order[right] = right, left
        self.values = self.values[..., order, :]

    @override
    def _result(self) -> np.ndarray:
        return np.where(self.values[..., 2:] == 0, 0, self.values) if self.values.shape[-1] == 3 else self.values

    @override
    def _metadata(self) -> dict[str, Any]:
        return super()._metadata() | ({"is_pose": True} if hasattr(self.original, "is_pose") else {})


class Boxes(Coordinates):
    """Upright boxes, held as x1, y1, x2, y2."""

    clampings: tuple[tuple[np.ndarray, np.ndarray], ...] = ()  # the values before and after each

    def __init__(self, node: Node, tensor: tv_tensors.BoundingBoxes) -> None:
        super().__init__(node, tensor)
        self.format, self.clamping_mode = tensor.format, tensor.clamping_mode
        if not self.values.size:
            self.values = np.empty((0, tensor.shape[-1] or 4))
        needs_conversion = self.format is not BoundingBoxFormat.XYXY and self.format in _TO_CORNERS
        if needs_conversion and self.values.shape[-1] == 4 and np.isfinite(self.values).all():
            self.values = self.values @ _TO_CORNERS[self.format]

    def columns(self) -> int:
        """How many numbers a box must have."""
        return 4

    @override
    def follow(self, move: GeometricOp) -> None:
        if move.op in (Op.WARP, Op.REMAP):
            # A box that a crop flattened must not gain an area by being turned.
            is_flat = (self.values[:, 2:] <= self.values[:, :2]).any(1, keepdims=True)
            corners = np.where(is_flat, self.values[:, [0, 1, 0, 1]], self.values)[:, _CORNERS]
            outline = _move_positions(move, _sample_outline(corners) if move.displacement else corners)
            bounds, field = np.concatenate([outline.min(1), outline.max(1)], 1), move.displacement
            self.values = (
                extend_to_shown_pixels(field, self.size, self.values, bounds) if field and len(bounds) else bounds
            )
        else:
            a, b, c, d = move.get_scale_and_offset()
            if a != 1 or b != 1:
                self.values = self.values * np.array((a, b, a, b), float)
            if c or d:
                self.values = self.values + np.array((c, d, c, d), float)
            if move.op is Op.FLIP:
                self.values = self.values.take(_VERTICAL_FLIP_COLUMNS if b < 0 else _HORIZONTAL_FLIP_COLUMNS, 1)
        self.size = move.new_size()
        if move.op in _CLAMPING_OPS:
            self.clamp(self.clamping_mode)

    def clamp(self, mode: str | None) -> None:
        """Cut the boxes to the canvas, unless the mode is None."""
        if mode is not None:
            clamped = np.minimum(np.maximum(self.values, 0.0), np.array(self.size[::-1] * 2, float))
            self.clampings, self.values = (*self.clampings, (self.values, clamped)), clamped

    @override
    def keep(self, indices: np.ndarray) -> None:
        super().keep(indices)
        self.clampings = tuple((before.take(indices, 0), after.take(indices, 0)) for before, after in self.clampings)

    def compute_visibility(self) -> np.ndarray:
        """Return the fraction of each box's area that clamping has left."""
        visibility = np.ones(len(self.values))
        for states in self.clampings:
            before, after = ((values[:, 2:] - values[:, :2]).prod(1) for values in states)
            visibility *= after / np.maximum(before, 1e-12)
        return visibility

    def convert(self, format: BoundingBoxFormat) -> None:
        """Have the caller get another format."""
        if (format in _TO_CORNERS) != (self.format in _TO_CORNERS):
            raise ValueError(f"cannot convert between upright and rotated boxes: {self.format.name} to {format.name}")
        self.format = format

    def bounds(self) -> np.ndarray:
        """The upright box around each, as x1, y1, x2, y2."""
        return self.values

    def sides(self) -> np.ndarray:
        """Each box's width and height."""
        return self.values[:, 2:] - self.values[:, :2]

    def is_in_view(self) -> np.ndarray:
        """Whether each lies on the canvas, but for rounding errors."""
        return ((self.values > -1e-6) & (self.values < np.array(self.size[::-1] * 2, float) + 1e-6)).all(1)

    @override
    def _result(self) -> np.ndarray:
        return self.values if self.format is BoundingBoxFormat.XYXY else self.values @ _FROM_CORNERS[self.format]

    @override
    def _metadata(self) -> dict[str, Any]:
        return {"canvas_size": self.size, "format": self.format, "clamping_mode": self.clamping_mode}


class RotatedBoxes(Boxes):
    """Rotated boxes, held in their own format. torchvision's functionals move them, since they define clamping."""

    @override
    def columns(self) -> int:
        return 8 if self.format is BoundingBoxFormat.XYXYXYXY else 5

    def _apply(self, functional: Any, *arguments: Any, **keywords: Any) -> np.ndarray:
        boxes = tv_tensors.BoundingBoxes(torch.from_numpy(self.values), **self._metadata())
        return functional(boxes, *arguments, **keywords).numpy() if len(boxes) else self.values

    @override
    def follow(self, move: GeometricOp) -> None:
        new_size = move.new_size()
        if move.op is Op.FLIP:
            self.values = self._apply(F.vertical_flip if move.parameters[0] else F.horizontal_flip)
        elif move.op is Op.RESIZE:
            self.values = self._apply(F.resize, list(new_size))
        elif move.displacement:  # as in torchvision, the boxes keep their sizes and angles
            centered = self._in_format(BoundingBoxFormat.CXCYWHR)
            moved = torch.from_numpy(np.concatenate([_move_positions(move, centered[:, :2]), centered[:, 2:]], 1))
            self.values = F.convert_bounding_box_format(moved, BoundingBoxFormat.CXCYWHR, self.format).numpy()
            self.clamp(self.clamping_mode)
        elif move.op is Op.WARP:
            backwards, self.size = inverse(move.matrix()), new_size
            coefficients = (backwards / backwards[2, 2]).ravel()[:8].tolist()
            self.values = self._apply(F.perspective, None, None, coefficients=coefficients)
        else:
            *_, right, down = move.get_scale_and_offset()
            self.values = self._apply(F.crop, -down, -right, *new_size)
        self.size = new_size

    @override
    def clamp(self, mode: str | None) -> None:
        self.values = self._apply(F.clamp_bounding_boxes, clamping_mode=mode)

    def _in_format(self, format: BoundingBoxFormat) -> np.ndarray:
        return F.convert_bounding_box_format(torch.from_numpy(self.values), self.format, format).numpy()

    @override
    def convert(self, format: BoundingBoxFormat) -> None:
        values = self.values if format in _TO_CORNERS else self._in_format(format)
        super().convert(format)
        self.values = values

    @override
    def bounds(self) -> np.ndarray:
        corners = self._in_format(BoundingBoxFormat.XYXYXYXY).reshape(-1, 4, 2)
        return np.concatenate([corners.min(1), corners.max(1)], 1)

    @override
    def sides(self) -> np.ndarray:
        return self._in_format(BoundingBoxFormat.XYWHR)[:, 2:4]

    @override
    def is_in_view(self) -> np.ndarray:
        # Soft clamping leaves corners outside on purpose, so the center decides.
        centers = self._in_format(BoundingBoxFormat.CXCYWHR)[:, :2]
        return np.asarray(((centers >= 0) & (centers <= self.size[::-1])).all(1))

    @override
    def _result(self) -> np.ndarray:
        return self.values
