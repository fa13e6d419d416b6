"""RAFT-Stereo's recipe."""

import torch

from torchaug_ext import flow, stereo
from torchaug_ext.presets.classification import create_normalization_steps
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, Numbers, RangeArg
from torchaug_ext.transforms.base import Transform
from torchaug_ext.transforms.color import RGB
from torchaug_ext.transforms.containers import Compose
from torchaug_ext.transforms.conversion import ToPureTensor
from torchaug_ext.transforms.geometry import RandomHorizontalFlip, RandomVerticalFlip


def stereo_train(
    crop_size: Numbers = (320, 720),
    *,
    min_scale: FloatArg = -0.2,
    max_scale: FloatArg = 0.4,
    sparse: bool = False,
    saturation: RangeArg = (0.0, 1.4),
    erase_prob: FloatArg = 0.5,
    hflip_prob: FloatArg = 0.0,
    vflip_prob: FloatArg = 0.0,
    max_row_offset: int | None = None,
    max_disparity: float = 512,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build RAFT-Stereo's training recipe for (left, right, disparity, valid).

    The views end in [-1, 1], and each disparity gets a mask.

    Args:
        crop_size: (height, width) of the output, or one side for both, in pixels, at least 1.
        min_scale: The lower bound of the resize factor's base-2 logarithm, in [-16, 16].
        max_scale: The upper bound, from `min_scale` to 16.
        sparse: Whether to use the settings for sparse disparity: a milder, shared jitter, no stretch or row offset,
            crops that favor the edges, and values that are scattered instead of interpolated.
        saturation: The range of the saturation factor, at least 0.
        erase_prob: The probability of erasing one or two rectangles of the right view, in [0, 1].
        hflip_prob: The probability of mirroring and swapping the views, in [0, 1]. It needs a pair of disparities.
        vflip_prob: The probability of a vertical flip, in [0, 1].
        max_row_offset: The largest vertical displacement of the right view, in rows, in [0, 1024]. None means 2, or 0
            if `sparse`.
        max_disparity: An input disparity of at least this many pixels is invalid. In (0, 1e8].
        dtype: The float dtype of the output images.

    Example:
        >>> view = torch.zeros(3, 60, 80, dtype=torch.uint8)
        >>> left, right, disparity, valid = T.presets.stereo_train((32, 48))(view, view, torch.ones(1, 60, 80))
        >>> left.shape, disparity.shape
        (torch.Size([3, 32, 48]), torch.Size([1, 32, 48]))
    """
    try:
        height, width = arguments.numbers(arguments.SIDE, 2)(arguments.size(crop_size))
    except (TypeError, ValueError) as error:
        raise type(error)(f"stereo_train: crop_size {error}, got {crop_size!r}") from None
    row_offset = stereo.RandomRowOffset((0 if sparse else 2) if max_row_offset is None else max_row_offset)
    jitter, hue = (0.3, 0.3 / 3.14) if sparse else (0.4, 0.5 / 3.14)
    steps: list[Transform] = [
        stereo.LabelViews(),
        RGB(),
        flow.MakeValidFlowMask(max_disparity),
        flow.AsymmetricColorJitter(jitter, jitter, saturation, hue, 0.0 if sparse else 0.2),
        RandomHorizontalFlip(hflip_prob),
        RandomVerticalFlip(vflip_prob),
        flow.RandomErasing(erase_prob),
        flow.RandomResizeAndCrop(
            (height + 2 * row_offset.max_offset, width),
            min_scale,
            max_scale,
            0.0 if sparse else 0.8,
            resize_prob=0.8 if sparse else 1.0,
            size_margin=1 if sparse else 8,
            crop_margin=(20, 50) if sparse else (0, 0),
            scatter=sparse,
        ),
        row_offset,
    ]
    return Compose([*steps, *create_normalization_steps([0.5], [0.5], dtype), ToPureTensor()])
