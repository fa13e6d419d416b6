"""Recipes for supervised classification."""

from collections.abc import Sequence
from typing import Any

import torch

from torchaug_ext.auto import AugMix, AutoAugment, RandAugment, TrivialAugmentWide, from_timm
from torchaug_ext.transforms.arguments import FloatArg, IntArg, InterpolationArg, RangeArg, SizeArg
from torchaug_ext.transforms.base import Transform
from torchaug_ext.transforms.color import RGB, ColorJitter, PCALighting
from torchaug_ext.transforms.containers import Compose, RandomChoice
from torchaug_ext.transforms.conversion import Normalize, ToDtype
from torchaug_ext.transforms.erasing import RandomErasing
from torchaug_ext.transforms.geometry import CenterCrop, RandomCrop, RandomHorizontalFlip, RandomResizedCrop, Resize
from torchaug_ext.transforms.mixing import CutMix, MixUp

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
CIFAR10_MEAN = (0.4914, 0.4822, 0.4465)
CIFAR10_STD = (0.2470, 0.2435, 0.2616)


def create_normalization_steps(mean: Sequence[float], std: Sequence[float], dtype: torch.dtype) -> list[Transform]:
    """Return the steps that convert to `dtype` and normalize."""
    return [ToDtype(dtype, scale=True), Normalize(mean, std)]


def resnet_train(
    crop_size: SizeArg = 224,
    *,
    scale: RangeArg = (0.08, 1.0),
    jitter: RangeArg = 0.4,
    lighting: FloatArg = 0.1,
    interpolation: InterpolationArg = "bilinear",
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build the ResNet recipe: a random resized crop, a flip, color jitter, PCA lighting and normalization.

    Args:
        crop_size: (height, width) of the output, or one side for both, in pixels, at least 1.
        scale: The range of the crop's area, as a fraction of the image's, at least 0.
        jitter: The range of the brightness, contrast and saturation factors, as for `ColorJitter`.
        lighting: The `alphastd` of `PCALighting`, at least 0.
        interpolation: The resampling filter, as for `Resize`.
        mean: The mean of each channel, for values in [0, 1].
        std: The standard deviation of each channel, for values in [0, 1]. It must not contain 0.
        dtype: The float dtype of the output images.

    Example:
        >>> image = T.presets.resnet_train()(torch.zeros(3, 48, 64, dtype=torch.uint8))
        >>> image.shape, image.dtype
        (torch.Size([3, 224, 224]), torch.float32)
    """
    return Compose(
        [
            RGB(),
            RandomResizedCrop(crop_size, scale, interpolation=interpolation),
            RandomHorizontalFlip(),
            ColorJitter(jitter, jitter, jitter),
            PCALighting(lighting),
            *create_normalization_steps(mean, std, dtype),
        ]
    )


def imagenet_eval(
    crop_size: SizeArg = 224,
    *,
    resize_size: SizeArg | None = None,
    interpolation: InterpolationArg = "bilinear",
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build the ImageNet evaluation recipe: a resize, a center crop and normalization.

    Args:
        crop_size: (height, width) of the output, or one side for both, in pixels, at least 1.
        resize_size: The size before the crop, as for `Resize`. None means 8/7 of the crop: 256 for 224.
        interpolation: The resampling filter, as for `Resize`.
        mean: The mean of each channel, for values in [0, 1].
        std: The standard deviation of each channel, for values in [0, 1]. It must not contain 0.
        dtype: The float dtype of the output images.

    Example:
        >>> image = T.presets.imagenet_eval()(torch.zeros(3, 48, 64, dtype=torch.uint8))
        >>> image.shape, image.dtype
        (torch.Size([3, 224, 224]), torch.float32)
    """
    crop = CenterCrop(crop_size)
    resize = Resize(max(crop.size) * 8 // 7 if resize_size is None else resize_size, interpolation)
    return Compose([RGB(), resize, crop, *create_normalization_steps(mean, std, dtype)])


def _create_policy(
    name: str, interpolation: InterpolationArg, ra_magnitude: FloatArg, augmix_severity: IntArg
) -> Transform:
    if name == "ra":
        return RandAugment(magnitude=ra_magnitude, interpolation=interpolation)
    if name == "ta_wide":
        return TrivialAugmentWide(interpolation=interpolation)
    if name == "augmix":
        return AugMix(augmix_severity, interpolation=interpolation)
    return AutoAugment(name, interpolation)


def classification_train(
    crop_size: SizeArg = 224,
    *,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    interpolation: InterpolationArg = "bilinear",
    hflip_prob: FloatArg = 0.5,
    auto_augment_policy: str | None = None,
    ra_magnitude: FloatArg = 9,
    augmix_severity: IntArg = 3,
    random_erase_prob: FloatArg = 0.0,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build the recipe of torchvision's classification reference, with its option names.

    It consists of a random resized crop, a flip, an optional policy, normalization and optional erasing.

    Args:
        crop_size: (height, width) of the output, or one side for both, in pixels, at least 1.
        mean: The mean of each channel, for values in [0, 1].
        std: The standard deviation of each channel, for values in [0, 1]. It must not contain 0.
        interpolation: The filter of the crop and of the policy, as for `Resize`. A policy accepts only those of
            `RandomAffine`.
        hflip_prob: The probability of a horizontal flip, in [0, 1].
        auto_augment_policy: "ra", "ta_wide", "augmix", the name of an `AutoAugment` policy, or None for no policy.
        ra_magnitude: The `magnitude` of `RandAugment`, in [0, 30], for the policy "ra".
        augmix_severity: The `severity` of `AugMix`, in [1, 10], for the policy "augmix".
        random_erase_prob: The probability of `RandomErasing`, in [0, 1].
        dtype: The float dtype of the output images.

    Example:
        >>> preset = T.presets.classification_train(176, auto_augment_policy="ta_wide")
        >>> image = preset(torch.zeros(3, 48, 64, dtype=torch.uint8))
        >>> image.shape, image.dtype
        (torch.Size([3, 176, 176]), torch.float32)
    """
    steps: list[Transform] = [
        RGB(),
        RandomResizedCrop(crop_size, interpolation=interpolation),
        RandomHorizontalFlip(hflip_prob),
    ]
    if auto_augment_policy is not None:
        steps.append(_create_policy(auto_augment_policy, interpolation, ra_magnitude, augmix_severity))
    steps += create_normalization_steps(mean, std, dtype)
    if random_erase_prob:
        steps.append(RandomErasing(random_erase_prob))
    return Compose(steps)


def deit_train(
    crop_size: SizeArg = 224,
    *,
    auto_augment: str = "rand-m9-mstd0.5-inc1",
    random_erase_prob: FloatArg = 0.25,
    num_classes: int | None = None,
    label_smoothing: FloatArg = 0.1,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build DeiT's recipe, which MAE's fine-tuning shares: a bicubic crop, timm's RandAugment and erasing.

    Args:
        crop_size: (height, width) of the output, or one side for both, in pixels, at least 1.
        auto_augment: The policy, as a string for `from_timm`.
        random_erase_prob: The probability of erasing a rectangle with noise, in [0, 1].
        num_classes: The number of classes, in [1, 2^24]. If set, the recipe ends in MixUp or CutMix, and needs
            `Batched` or `Loader` and labels.
        label_smoothing: The label smoothing of MixUp and CutMix, in [0, 1].
        mean: The mean of each channel, for values in [0, 1].
        std: The standard deviation of each channel, for values in [0, 1]. It must not contain 0.
        dtype: The float dtype of the output images.

    Example:
        >>> train = T.Batched(T.presets.deit_train(num_classes=10))
        >>> images, labels = train(torch.zeros(2, 3, 48, 64, dtype=torch.uint8), torch.tensor([3, 5]))
        >>> images.shape, labels.shape
        (torch.Size([2, 3, 224, 224]), torch.Size([2, 10]))
    """
    steps: list[Transform] = [
        RGB(),
        RandomResizedCrop(crop_size, interpolation="bicubic"),
        RandomHorizontalFlip(),
        from_timm(auto_augment, interpolation="bicubic", fill=[min(round(255 * value), 255) for value in mean]),
        *create_normalization_steps(mean, std, dtype),
        RandomErasing(random_erase_prob, (0.02, 1 / 3), (0.3, 1 / 0.3), "random"),
    ]
    if num_classes is not None:
        labels: dict[str, Any] = {"num_classes": num_classes, "label_smoothing": label_smoothing}
        steps.append(RandomChoice([MixUp(alpha=0.8, **labels), CutMix(alpha=1.0, **labels)]))
    return Compose(steps)


def cifar_train(
    *,
    auto_augment_policy: str | None = None,
    mean: Sequence[float] = CIFAR10_MEAN,
    std: Sequence[float] = CIFAR10_STD,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build the CIFAR recipe: padding by 4 pixels, a 32x32 crop, a flip, an optional policy and normalization.

    Args:
        auto_augment_policy: "ra", "ta_wide", "augmix", the name of an `AutoAugment` policy, or None for no policy.
        mean: The mean of each channel, for values in [0, 1].
        std: The standard deviation of each channel, for values in [0, 1]. It must not contain 0.
        dtype: The float dtype of the output images.

    Example:
        >>> image = T.presets.cifar_train()(torch.zeros(3, 32, 32, dtype=torch.uint8))
        >>> image.shape, image.dtype
        (torch.Size([3, 32, 32]), torch.float32)
    """
    policy = [] if auto_augment_policy is None else [_create_policy(auto_augment_policy, "nearest", 9, 3)]
    return Compose(
        [
            RGB(),
            RandomCrop(32, padding=4),
            RandomHorizontalFlip(),
            *policy,
            *create_normalization_steps(mean, std, dtype),
        ]
    )
