"""Recipes for self-supervised training. All but MAE's return a list of views."""

from collections.abc import Sequence
from typing import override

import torch

from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Limits
from torchaug_ext.presets.classification import IMAGENET_MEAN, IMAGENET_STD, create_normalization_steps
from torchaug_ext.transforms.arguments import FloatArg, RangeArg, SizeArg
from torchaug_ext.transforms.base import RandomlyApplied, Transform
from torchaug_ext.transforms.color import RGB, ColorJitter, RandomGrayscale
from torchaug_ext.transforms.containers import Compose, RandomApply
from torchaug_ext.transforms.filters import GaussianBlur, PillowBlur
from torchaug_ext.transforms.geometry import RandomHorizontalFlip, RandomResizedCrop
from torchaug_ext.transforms.views import Views


class _SolarizeUpperHalf(RandomlyApplied):
    """`RandomSolarize` from level 128, for any dtype."""

    @override
    def draw_chosen(self, draw: Draw) -> None:
        draw.solarize(128 / 255)


def _create_view(
    crop: RandomResizedCrop,
    jitter: Sequence[float],
    blur: Transform,
    blur_p: FloatArg,
    solarize_p: float,
    final_steps: list[Transform],
) -> Compose:
    steps = [
        crop,
        RandomHorizontalFlip(),
        RandomApply([ColorJitter(*jitter)], 0.8),
        RandomGrayscale(0.2),
        RandomApply([blur], blur_p),
    ]
    return Compose([*steps, *([_SolarizeUpperHalf(solarize_p)] if solarize_p else []), *final_steps])


def mae_train(
    crop_size: SizeArg = 224,
    *,
    scale: RangeArg = (0.2, 1.0),
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build MAE's pre-training recipe: a bicubic random resized crop, a flip and normalization.

    Args:
        crop_size: (height, width) of the output, or one side for both, in pixels, at least 1.
        scale: The range of the crop's area, as a fraction of the image's, at least 0.
        mean: The mean of each channel, for values in [0, 1].
        std: The standard deviation of each channel, for values in [0, 1]. It must not contain 0.
        dtype: The float dtype of the output images.

    Example:
        >>> image = T.presets.mae_train()(torch.zeros(3, 48, 64, dtype=torch.uint8))
        >>> image.shape, image.dtype
        (torch.Size([3, 224, 224]), torch.float32)
    """
    crop = RandomResizedCrop(crop_size, scale, interpolation="bicubic")
    return Compose([RGB(), crop, RandomHorizontalFlip(), *create_normalization_steps(mean, std, dtype)])


def simclr_train(
    crop_size: int = 224,
    *,
    strength: float = 1.0,
    blur_p: FloatArg = 0.5,
    mean: Sequence[float] = (0.0, 0.0, 0.0),
    std: Sequence[float] = (1.0, 1.0, 1.0),
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build SimCLR's recipe for two views: a bicubic crop, a flip, color jitter, grayscale and blur.

    With the default `mean` and `std`, the views stay in [0, 1].

    Args:
        crop_size: The side of the square views, in pixels, at least 1. The blur's kernel is a tenth of it.
        strength: Scales the jitter, which is 0.8 for brightness, contrast and saturation and 0.2 for hue. In [0, 2.5].
        blur_p: The probability of the blur, in [0, 1].
        mean: The mean of each channel, for values in [0, 1].
        std: The standard deviation of each channel, for values in [0, 1]. It must not contain 0.
        dtype: The float dtype of the output images.

    Example:
        >>> views = T.presets.simclr_train()(torch.zeros(3, 48, 64, dtype=torch.uint8))
        >>> [view.shape[-1] for view in views]
        [224, 224]
    """
    jitter = (0.8 * strength,) * 3 + (0.2 * strength,)
    views = [
        _create_view(
            RandomResizedCrop(crop_size, interpolation="bicubic"),
            jitter,
            GaussianBlur(crop_size // 10 | 1),
            blur_p,
            0,
            create_normalization_steps(mean, std, dtype),
        )
        for _ in range(2)
    ]
    return Compose([RGB(), Views(views)])


def moco_train(
    crop_size: SizeArg = 224,
    *,
    scale: RangeArg = (0.08, 1.0),
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build MoCo v3's recipe for two views. The first is always blurred, and the second may be solarized.

    Args:
        crop_size: (height, width) of the output, or one side for both, in pixels, at least 1.
        scale: The range of the crop's area, as a fraction of the image's, at least 0.
        mean: The mean of each channel, for values in [0, 1].
        std: The standard deviation of each channel, for values in [0, 1]. It must not contain 0.
        dtype: The float dtype of the output images.

    Example:
        >>> views = T.presets.moco_train()(torch.zeros(3, 48, 64, dtype=torch.uint8))
        >>> [view.shape[-1] for view in views]
        [224, 224]
    """
    views = [
        _create_view(
            RandomResizedCrop(crop_size, scale),
            (0.4, 0.4, 0.2, 0.1),
            PillowBlur(),
            blur_p,
            solarize_p,
            create_normalization_steps(mean, std, dtype),
        )
        for blur_p, solarize_p in ((1.0, 0), (0.1, 0.2))
    ]
    return Compose([RGB(), Views(views)])


def dino_multicrop(
    global_size: SizeArg = 224,
    local_size: SizeArg = 96,
    *,
    local_crops: int = 8,
    global_scale: RangeArg = (0.32, 1.0),
    local_scale: RangeArg = (0.05, 0.32),
    blur_p: Sequence[FloatArg] = (1.0, 0.1, 0.5),
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build DINOv2's recipe, which returns two global views and then the local ones.

    Args:
        global_size: (height, width) of a global view, or one side for both, in pixels, at least 1.
        local_size: The same for a local view.
        local_crops: The number of local views, in [0, 256].
        global_scale: The range of a global crop's area, as a fraction of the image's, at least 0.
        local_scale: The same for a local crop.
        blur_p: The blur probabilities of the first, the second and the local views, each in [0, 1]. The default is the
            paper's. The released checkpoints were trained with their complements, (0, 0.9, 0.5).
        mean: The mean of each channel, for values in [0, 1].
        std: The standard deviation of each channel, for values in [0, 1]. It must not contain 0.
        dtype: The float dtype of the output images.

    Example:
        >>> views = T.presets.dino_multicrop(local_crops=4)(torch.zeros(3, 48, 64, dtype=torch.uint8))
        >>> [view.shape[-1] for view in views]
        [224, 224, 96, 96, 96, 96]
    """
    try:
        local_crops = Limits(0, 256, is_integer=True).check(local_crops)
    except (TypeError, ValueError) as error:
        raise type(error)(f"dino_multicrop: local_crops {error}, got {local_crops!r}") from None
    first, second, local = blur_p
    settings = [(global_size, global_scale, first, 0), (global_size, global_scale, second, 0.2)]
    settings += [(local_size, local_scale, local, 0)] * local_crops
    views = [
        _create_view(
            RandomResizedCrop(size, scale, interpolation="bicubic"),
            (0.4, 0.4, 0.2, 0.1),
            GaussianBlur(9),
            p,
            solarize_p,
            create_normalization_steps(mean, std, dtype),
        )
        for size, scale, p, solarize_p in settings
    ]
    return Compose([RGB(), Views(views)])
