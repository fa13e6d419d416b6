"""Geometric operations, as boxes, keypoints, masks and flow observe them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchaug_ext._ir.expr import ROOT_SCOPE, Scope
from torchaug_ext._ir.ops import Op

type Size = tuple[int, int]  # (height, width)
type Fill = float | Sequence[float] | dict[Any, Any] | None
type KeypointPairs = Sequence[Sequence[int]]  # pairs of indices, such as those of the left and the right eye


SIZE_PRESERVING_OPS = (Op.FLIP, Op.SHIFT, Op.REMAP)


class Displacement(NamedTuple):
    """The field of `Op.REMAP`: output position p shows the input at p + d(p)."""

    values: Tensor  # float32 of shape (2, rows, width) on the CPU: x and y, in pixels
    row_spacing: int = 1  # the distance of its rows in the image


def count_field_rows(height: int, row_spacing: int) -> int:
    """Return the number of rows of a displacement field that covers `height` rows."""
    return -(-(height - 1) // row_spacing) + 1


def infer_output_size(op: Op, parameters: Sequence[Any], height: object, width: object) -> tuple[Any, Any]:
    """Return the size that a geometric operation leaves, from numbers or from expressions."""
    if op is Op.CROP:
        return parameters[2], parameters[3]
    if op is Op.PAD:
        left, top, right, bottom = parameters[:4]
        return height + top + bottom, width + left + right
    return (height, width) if op in SIZE_PRESERVING_OPS else (parameters[0], parameters[1])


class GeometricOp(NamedTuple):
    """A crop, flip, pad, shift, resize, warp or remap of an image of `size`, with its record's parameters."""

    op: Op
    parameters: Sequence[Any]
    size: Size
    fill: Fill = None  # as the transform received it
    scatters: bool = False
    keypoint_pairs: KeypointPairs | None = None
    displacement: Displacement | None = None  # of a remap, whose parameters are its filter and its border
    scope: Scope = ROOT_SCOPE  # the samples that it applies to, in a trace

    def new_size(self) -> Size:
        """The size that it leaves."""
        height, width = infer_output_size(self.op, self.parameters, *self.size)
        return int(height), int(width)

    def get_scale_and_offset(self) -> tuple[float, float, float, float]:
        """For any but a warp or a remap, (a, b, c, d) such that (x, y) goes to (a x + c, b y + d)."""
        height, width = self.size
        if self.op is Op.FLIP:
            return (1, -1, 0, height) if self.parameters[0] else (-1, 1, width, 0)
        first, second = self.parameters[:2]
        if self.op is Op.RESIZE:
            return second / width, first / height, 0, 0
        return (1, 1, -second, -first) if self.op is Op.CROP else (1, 1, first, second)

    def matrix(self) -> np.ndarray:
        """The homography from old positions to new ones."""
        if self.op is not Op.WARP:
            a, b, c, d = self.get_scale_and_offset()
            return np.array(((a, 0, c), (0, b, d), (0, 0, 1.0)))
        return inverse(np.array(self.parameters[4:], dtype=float).reshape(3, 3))


def inverse(matrix: np.ndarray) -> np.ndarray:
    """The inverse homography. That of an affine map is exactly affine, and a collapsed map gets a large one."""
    (a, b, c), (d, e, f), (g, h, i) = matrix.tolist()
    rows = (
        (e * i - f * h, c * h - b * i, b * f - c * e),
        (f * g - d * i, a * i - c * g, c * d - a * f),
        (d * h - e * g, b * g - a * h, a * e - b * d),
    )
    determinant = rows[2][2] * i + rows[1][2] * h + rows[0][2] * g
    return np.array(rows) / (determinant or 1e-12)


def project(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Points (..., 2) through a homography. Those past its horizon land far outside."""
    moved = points @ matrix[:, :2].T + matrix[:, 2]
    return moved[..., :2] / np.maximum(moved[..., 2:], 1e-9)


class TargetError(Exception):
    """An observer cannot follow an operation. The tracer raises `error_type` with the transform's name."""

    def __init__(self, message: str, error_type: type[Exception] = ValueError) -> None:
        super().__init__(message)
        self.error_type = error_type


class GeometryObserver:
    """Receives each geometric operation on an image."""

    def follow(self, move: GeometricOp) -> None:
        """Apply the operation to its own state."""
        raise NotImplementedError

    def tracks_flow(self) -> bool:
        """Return whether it moves flow, which can follow a remap only of both frames, and only as its first step."""
        return False
