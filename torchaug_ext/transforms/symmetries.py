"""The exact symmetries of a rectangle's pixel grid."""

from typing import override

from torchaug_ext._ir.geometry import KeypointPairs
from torchaug_ext._trace.draw import Draw
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, ValidatedAttribute
from torchaug_ext.transforms.base import RandomlyApplied


class RandomRotate90(RandomlyApplied):
    """Rotate by 0, 90, 180 or 270 degrees, each equally likely. No pixel is interpolated.

    Args:
        p: The probability of sampling a rotation, in [0, 1].

    Example:
        >>> T.RandomRotate90()(torch.tensor([[[1, 2], [3, 4]]], dtype=torch.uint8), seed=2).tolist()
        [[[3, 1], [4, 2]]]
    """

    def __init__(self, p: FloatArg = 1.0) -> None:
        super().__init__(p)

    @override
    def draw_chosen(self, draw: Draw) -> None:
        draw.rotate_90(draw.integer(0, 3))


class _Mirroring(RandomlyApplied):
    keypoint_pairs = ValidatedAttribute(arguments.optional(arguments.keypoint_pairs))

    def __init__(self, p: FloatArg, keypoint_pairs: KeypointPairs | None) -> None:
        super().__init__(p)
        self.keypoint_pairs = keypoint_pairs


class RandomTranspose(_Mirroring):
    """Swap the rows and the columns with probability `p`.

    Args:
        p: The probability of the transposition, in [0, 1].
        keypoint_pairs: The pairs of keypoint indices to swap, as for `RandomHorizontalFlip`, since it is a reflection.

    Example:
        >>> T.RandomTranspose(p=1)(torch.tensor([[[1, 2], [3, 4]]], dtype=torch.uint8)).tolist()
        [[[1, 3], [2, 4]]]
    """

    def __init__(self, p: FloatArg = 0.5, *, keypoint_pairs: KeypointPairs | None = None) -> None:
        super().__init__(p, keypoint_pairs)

    @override
    def draw_chosen(self, draw: Draw) -> None:
        draw.rotate_90(1, mirrored=True, keypoint_pairs=self.keypoint_pairs)


class RandomD4(_Mirroring):
    """Apply one of the eight rotations and reflections of a square, each equally likely.

    Args:
        p: The probability of sampling one, in [0, 1].
        keypoint_pairs: The pairs of keypoint indices that a reflection swaps, as for `RandomHorizontalFlip`.

    Example:
        >>> T.RandomD4()(torch.tensor([[[1, 2], [3, 4]]], dtype=torch.uint8), seed=5).tolist()
        [[[2, 4], [1, 3]]]
    """

    def __init__(self, p: FloatArg = 1.0, *, keypoint_pairs: KeypointPairs | None = None) -> None:
        super().__init__(p, keypoint_pairs)

    @override
    def draw_chosen(self, draw: Draw) -> None:
        draw.rotate_90(draw.integer(0, 3), mirrored=draw.coin(), keypoint_pairs=self.keypoint_pairs)
