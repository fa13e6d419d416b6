"""RAFT's recipes."""

from typing import Any, NamedTuple

import torch

from torchaug_ext import flow
from torchaug_ext.presets.classification import create_normalization_steps
from torchaug_ext.transforms.arguments import FloatArg, RangeArg, SizeArg
from torchaug_ext.transforms.color import RGB
from torchaug_ext.transforms.geometry import RandomHorizontalFlip, RandomVerticalFlip


class _Stage(NamedTuple):
    crop_size: SizeArg
    min_scale: FloatArg
    max_scale: FloatArg
    do_flip: bool = True
    sparse: bool = False


_STAGES = {
    "chairs": _Stage((368, 496), -0.1, 1.0),
    "things": _Stage((400, 720), -0.4, 0.8),
    "sintel": _Stage((368, 768), -0.2, 0.6),
    "kitti": _Stage((288, 960), -0.2, 0.4, do_flip=False, sparse=True),
    "hd1k": _Stage((368, 768), -0.5, 0.2, sparse=True),
}


def raft_train(
    stage: str = "sintel",
    *,
    crop_size: SizeArg | None = None,
    min_scale: FloatArg | None = None,
    max_scale: FloatArg | None = None,
    do_flip: bool | None = None,
    sparse: bool | None = None,
    jitter: RangeArg | None = None,
    hue: RangeArg | None = None,
    asymmetric_prob: FloatArg | None = None,
    erase_prob: FloatArg = 0.5,
    stretch_prob: FloatArg | None = None,
    scatter: bool | None = None,
    dtype: torch.dtype = torch.float32,
) -> flow.Compose:
    """Build RAFT's training recipe for (img1, img2, flow, valid). The frames end in [-1, 1], and a mask is added.

    An option that is None takes its value from `stage`.

    Args:
        stage: The dataset whose settings apply: "chairs", "things", "sintel", "kitti" or "hd1k".
        crop_size: (height, width) of the output, or one side for both, in pixels, at least 1.
        min_scale: The lower bound of the resize factor's base-2 logarithm, in [-16, 16].
        max_scale: The upper bound, from `min_scale` to 16.
        do_flip: Whether to flip horizontally with probability 0.5 and, unless `sparse`, vertically with 0.1.
        sparse: Whether to use RAFT's settings for sparse flow: crops that favor the edges, and the second default of
            the options below.
        jitter: The range of the brightness, contrast and saturation factors, as for `ColorJitter`. By default 0.4 or
            0.3.
        hue: The range of the hue shift, as for `ColorJitter`. By default 0.16 or 0.096.
        asymmetric_prob: The probability that the frames are jittered independently, in [0, 1]. By default 0.2 or 0.
        erase_prob: The probability of erasing one or two rectangles of the second frame, in [0, 1].
        stretch_prob: The probability of independent factors for the two axes, in [0, 1]. By default 0.8 or 0.
        scatter: Whether to scatter vectors instead of interpolating them. By default False or True.
        dtype: The float dtype of the output images.

    Example:
        >>> frame, flow = torch.zeros(3, 96, 128, dtype=torch.uint8), torch.zeros(2, 96, 128)
        >>> img1, img2, flow, valid = T.presets.raft_train("chairs")(frame, frame, flow, None)
        >>> flow.shape, valid.dtype
        (torch.Size([2, 368, 496]), torch.bool)
    """
    if stage not in _STAGES:
        raise ValueError(f"raft_train: stage must be one of {list(_STAGES)}, got {stage!r}")
    overrides: dict[str, Any] = {
        "crop_size": crop_size,
        "min_scale": min_scale,
        "max_scale": max_scale,
        "do_flip": do_flip,
        "sparse": sparse,
    }
    settings = _STAGES[stage]._replace(**{name: value for name, value in overrides.items() if value is not None})

    def select_setting(value: object, when_dense: object, when_sparse: object) -> Any:
        return value if value is not None else when_sparse if settings.sparse else when_dense

    jitter, hue = select_setting(jitter, 0.4, 0.3), select_setting(hue, 0.5 / 3.14, 0.3 / 3.14)
    flips = [RandomHorizontalFlip()] if settings.sparse else [RandomHorizontalFlip(), RandomVerticalFlip(0.1)]
    return flow.Compose(
        [
            RGB(),
            flow.AsymmetricColorJitter(jitter, jitter, jitter, hue, select_setting(asymmetric_prob, 0.2, 0.0)),
            flow.RandomErasing(erase_prob),
            flow.RandomResizeAndCrop(
                settings.crop_size,
                settings.min_scale,
                settings.max_scale,
                select_setting(stretch_prob, 0.8, 0.0),
                size_margin=1 if settings.sparse else 8,
                crop_margin=(20, 50) if settings.sparse else (0, 0),
                scatter=select_setting(scatter, False, True),
            ),
            *(flips if settings.do_flip else ()),
            *create_normalization_steps([0.5], [0.5], dtype),
            flow.MakeValidFlowMask(),
            flow.ValidateModelInput(),
        ]
    )


def raft_eval(*, padding: str | None = None, dtype: torch.dtype = torch.float32) -> flow.Compose:
    """Build RAFT's evaluation recipe, which scales the frames to [-1, 1].

    Args:
        padding: "sintel" or "kitti" also pads to a multiple of 8, as `flow.PadToMultiple` does, and adds a mask.
        dtype: The float dtype of the output images.

    Example:
        >>> frame = torch.zeros(3, 436, 1024, dtype=torch.uint8)
        >>> img1, img2, _, _ = T.presets.raft_eval(padding="sintel")(frame, frame)
        >>> img1.shape, img1.min().item()
        (torch.Size([3, 440, 1024]), -1.0)
    """
    pads = [] if padding is None else [flow.PadToMultiple(8, padding), flow.MakeValidFlowMask()]
    return flow.Compose([RGB(), *pads, *create_normalization_steps([0.5], [0.5], dtype), flow.ValidateModelInput()])
