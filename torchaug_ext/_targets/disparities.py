"""Stereo disparity, as optical flow along the rows: the left view's x matches the right view's x - d."""

import functools
from typing import override

import numpy as np
from torch import Tensor

from torchaug_ext._ir.geometry import GeometricOp, TargetError, inverse
from torchaug_ext._ir.ops import Op
from torchaug_ext._sample.tree import Node
from torchaug_ext._targets.flows import Flows

UNKNOWN_DISPARITY = 1e8  # a value this large is a marker; real ones can exceed flow's limit
_TOLERANCE = 1e-6


def _keeps_rows(matrix: np.ndarray) -> bool:
    """Return whether a homography is affine and maps each row to a row."""
    return bool(np.abs((matrix[1, 0], matrix[2, 0], matrix[2, 1])).max() < _TOLERANCE / 1000)


class Disparities(Flows):
    """The disparity of one view. Its `second_frame` is the other view's map."""

    _component_count = 1

    def __init__(self, node: Node, tensor: Tensor, mask: Tensor | None, mask_node: Node | None, is_left: bool) -> None:
        super().__init__(node, tensor, mask, mask_node)
        self.is_left = self._was_left = is_left
        self.limit = UNKNOWN_DISPARITY

    @override
    def follow(self, move: GeometricOp) -> None:
        is_warp = move.op is Op.WARP
        if move.displacement or (is_warp and not (_keeps_rows(matrix := move.matrix()) and matrix[0, 0] > 0)):
            raise TargetError(
                "would break the rectification of a stereo pair; with a Disparity, a warp may only scale, translate "
                "and shear along x"
            )
        super().follow(move)

    def swap_with(self, other: "Disparities") -> None:
        """Exchange roles with the other view's disparity, after both views were mirrored."""
        nodes = self.get_nodes()
        self.set_nodes(other.get_nodes())
        other.set_nodes(nodes)
        self.is_left, other.is_left = other.is_left, self.is_left

    def _validate_rectification(self) -> None:
        if self.second_frame is None:
            return
        view_map = functools.reduce(lambda earlier, move: move.matrix() @ earlier, self._moves, np.eye(3))
        relative = self.second_frame @ inverse(view_map)
        if not _keeps_rows(relative) or relative[0, 0] <= 0 or np.abs(relative[1] - (0, 1, 0)).max() > _TOLERANCE:
            raise ValueError(
                "the two views of a Disparity got different vertical transforms, which breaks their rectification; "
                "keep geometric steps out of Asymmetric, or use stereo.RandomRowOffset"
            )

    @override
    def _get_vectors(self) -> Tensor:
        self._validate_rectification()
        return self._source.float().expand(2, -1, -1)

    @override
    def _adapt_matrices(self, drift: np.ndarray, linear: np.ndarray, is_last: bool) -> tuple[np.ndarray, np.ndarray]:
        # The flow is (-d, 0) from the left view, and (d, 0) from the right one.
        input_sign = -1 if self._was_left else 1
        output_sign = (-1 if self.is_left else 1) if is_last else input_sign
        first_row = np.array(((output_sign,), (0,), (0,)))
        return drift * first_row, linear * first_row * (input_sign, 0)

    @override
    def _restore_shape(self, vectors: Tensor) -> Tensor:
        return vectors if self._source.ndim == 3 else vectors[0]
