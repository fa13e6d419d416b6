"""Recipes for detection and segmentation. Each is called as (image, target), and returns the same pair."""

from collections.abc import Sequence
from typing import override

import PIL.Image
import torch
from torchvision import tv_tensors

from torchaug_ext import detection
from torchaug_ext._ir.geometry import KeypointPairs
from torchaug_ext._trace import value_ranges
from torchaug_ext._trace.draw import Draw
from torchaug_ext.presets.classification import IMAGENET_MEAN, IMAGENET_STD, create_normalization_steps
from torchaug_ext.transforms.arguments import FloatArg, RangeArg
from torchaug_ext.transforms.base import Transform
from torchaug_ext.transforms.boxes import (
    ClampBoundingBoxes,
    ConvertBoundingBoxFormat,
    RandomIoUCrop,
    SanitizeBoundingBoxes,
)
from torchaug_ext.transforms.color import RGB, RandomPhotometricDistort
from torchaug_ext.transforms.containers import Compose, RandomChoice
from torchaug_ext.transforms.conversion import ToDtype, ToPureTensor
from torchaug_ext.transforms.geometry import RandomHorizontalFlip
from torchaug_ext.transforms.scales import RandomResize, RandomShortestSize, RandomZoomOut, ScaleJitter

_IMAGE_CLASSES = (PIL.Image.Image, torch.Tensor, tv_tensors.Image, tv_tensors.Video)
_SHORT_SIDES = tuple(range(480, 801, 32))


class _ValidateUnitRange(Transform):
    """Rejects floats of another range, which a recipe that only moves pixels would pass to the model."""

    _is_deterministic = True

    @override
    def draw(self, draw: Draw) -> None:
        for image in draw.images:
            value_ranges.require_full_range(draw, image, clamps=False)


def create_entry_steps(*, adds_masks: bool) -> list[Transform]:
    """Return the steps that give every detection sample one form."""
    return [detection.LabelTarget(adds_masks=adds_masks), RGB(), ConvertBoundingBoxFormat("XYXY")]


def _create_sanitizing_steps() -> list[Transform]:
    # Clamping first keeps an annotation that overhangs the image by a fraction of a pixel.
    return [ClampBoundingBoxes("soft"), SanitizeBoundingBoxes()]


def _create_input_processor(
    fit: detection.ResizeToFit,
    canvas: detection.PadToCanvas,
    flip: RandomHorizontalFlip | None,
    mask_size: int | None,
    max_instances: int,
    normalization: list[Transform],
) -> Compose:
    """Build the TPU input processors' steps. Without `flip` they are for evaluation, and keep every instance."""
    if flip is None:
        geometry: list[Transform] = [detection.ReportGeometry([fit])]
    else:
        geometry = [
            detection.DropCrowds(),
            detection.ReportGeometry([flip, fit]),
            *_create_sanitizing_steps(),
        ]
    return Compose(
        [
            *create_entry_steps(adds_masks=mask_size is not None),
            *geometry,
            *([] if mask_size is None else [detection.CropInstanceMasks(mask_size)]),
            *normalization,
            canvas,
            ToPureTensor(),
            detection.PadInstances(max_instances),
        ]
    )


def retinanet_train(
    size: int = 640,
    *,
    scale_range: RangeArg | None = None,
    hflip_prob: FloatArg = 0.5,
    keypoint_pairs: KeypointPairs | None = None,
    max_instances: int = 100,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build the TPU RetinaNet's training recipe: drop crowds, flip, fit the longer side, normalize and pad.

    The target also gets the entries that `restore_boxes` needs.

    Args:
        size: The side of the square output, in pixels, at least 1.
        scale_range: The range of a multiscale factor on the fitted size, above 0. None disables it.
        hflip_prob: The probability of a horizontal flip, in [0, 1].
        keypoint_pairs: The pairs of keypoint indices that a flip swaps, as for `RandomHorizontalFlip`.
        max_instances: The number of rows to which the instance fields are padded, in [1, 65536].
        mean: The mean of each channel, for values in [0, 1].
        std: The standard deviation of each channel, for values in [0, 1]. It must not contain 0.
        dtype: The float dtype of the output images.

    Example:
        >>> target = {"boxes": torch.tensor([[8.0, 8, 56, 40]]), "labels": torch.tensor([1])}
        >>> preset = T.presets.retinanet_train(max_instances=3)
        >>> image, target = preset(torch.zeros(3, 48, 64, dtype=torch.uint8), target)
        >>> image.shape, target["labels"]
        (torch.Size([3, 640, 640]), tensor([ 1, -1, -1]))
    """
    fit, canvas = detection.ResizeToFit(size, scale_range=scale_range), detection.PadToCanvas(size)
    flip = RandomHorizontalFlip(hflip_prob, keypoint_pairs=keypoint_pairs)
    return _create_input_processor(fit, canvas, flip, None, max_instances, create_normalization_steps(mean, std, dtype))


def retinanet_eval(
    size: int = 640,
    *,
    max_instances: int = 100,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build the evaluation recipe for `retinanet_train`, which is deterministic and keeps every instance.

    Args:
        size: The side of the square output, in pixels, at least 1.
        max_instances: The number of rows to which the instance fields are padded, in [1, 65536].
        mean: The mean of each channel, for values in [0, 1].
        std: The standard deviation of each channel, for values in [0, 1]. It must not contain 0.
        dtype: The float dtype of the output images.

    Example:
        >>> target = {"boxes": torch.tensor([[8.0, 8, 56, 40]]), "labels": torch.tensor([1])}
        >>> preset = T.presets.retinanet_eval()
        >>> image, target = preset(torch.zeros(3, 48, 64, dtype=torch.uint8), target)
        >>> image.shape, target["boxes"][0].tolist()
        (torch.Size([3, 640, 640]), [80.0, 80.0, 560.0, 400.0])
    """
    fit, canvas = detection.ResizeToFit(size), detection.PadToCanvas(size)
    return _create_input_processor(fit, canvas, None, None, max_instances, create_normalization_steps(mean, std, dtype))


def _create_maskrcnn_canvas(short_side: int, long_side: int) -> detection.PadToCanvas:
    return detection.PadToCanvas([side + -side % 64 for side in (short_side, long_side)], transposes=True)


def maskrcnn_mlperf_train(
    short_side: int = 800,
    long_side: int = 1333,
    *,
    scale_range: RangeArg | None = None,
    hflip_prob: FloatArg = 0.5,
    keypoint_pairs: KeypointPairs | None = None,
    mask_size: int = 112,
    max_instances: int = 100,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build MLPerf's Mask R-CNN training recipe, which is `retinanet_train` with a rectangular canvas and masks.

    The canvas is the two limits rounded up to multiples of 64, oriented like the image. Each mask is cropped to its
    box, and gets a border of 2 pixels.

    Args:
        short_side: The limit of the image's shorter side, in pixels, at least 1.
        long_side: The limit of the image's longer side, in pixels, at least 1.
        scale_range: The range of a multiscale factor on the fitted size, above 0. None disables it.
        hflip_prob: The probability of a horizontal flip, in [0, 1].
        keypoint_pairs: The pairs of keypoint indices that a flip swaps, as for `RandomHorizontalFlip`.
        mask_size: The side of a cropped mask without its border, in pixels, in [1, 4096].
        max_instances: The number of rows to which the instance fields are padded, in [1, 65536].
        mean: The mean of each channel, for values in [0, 1].
        std: The standard deviation of each channel, for values in [0, 1]. It must not contain 0.
        dtype: The float dtype of the output images.

    Example:
        >>> target = {"boxes": torch.tensor([[8.0, 8, 56, 40]]), "labels": torch.tensor([1])}
        >>> target["masks"] = torch.ones(1, 48, 64, dtype=torch.uint8)
        >>> preset = T.presets.maskrcnn_mlperf_train()
        >>> image, target = preset(torch.zeros(3, 48, 64, dtype=torch.uint8), target)
        >>> image.shape, target["masks"].shape
        (torch.Size([3, 832, 1344]), torch.Size([100, 116, 116]))
    """
    fit, canvas = (
        detection.ResizeToFit(long_side, short_side, scale_range),
        _create_maskrcnn_canvas(short_side, long_side),
    )
    flip = RandomHorizontalFlip(hflip_prob, keypoint_pairs=keypoint_pairs)
    return _create_input_processor(
        fit, canvas, flip, mask_size, max_instances, create_normalization_steps(mean, std, dtype)
    )


def maskrcnn_mlperf_eval(
    short_side: int = 800,
    long_side: int = 1333,
    *,
    mask_size: int = 112,
    max_instances: int = 100,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build the evaluation recipe for `maskrcnn_mlperf_train`, which is deterministic and keeps every instance.

    Args:
        short_side: The limit of the image's shorter side, in pixels, at least 1.
        long_side: The limit of the image's longer side, in pixels, at least 1.
        mask_size: The side of a cropped mask without its border, in pixels, in [1, 4096].
        max_instances: The number of rows to which the instance fields are padded, in [1, 65536].
        mean: The mean of each channel, for values in [0, 1].
        std: The standard deviation of each channel, for values in [0, 1]. It must not contain 0.
        dtype: The float dtype of the output images.

    Example:
        >>> target = {"boxes": torch.tensor([[8.0, 8, 56, 40]]), "labels": torch.tensor([1])}
        >>> target["masks"] = torch.ones(1, 48, 64, dtype=torch.uint8)
        >>> preset = T.presets.maskrcnn_mlperf_eval()
        >>> image, target = preset(torch.zeros(3, 48, 64, dtype=torch.uint8), target)
        >>> image.shape, target["masks"].shape
        (torch.Size([3, 832, 1344]), torch.Size([100, 116, 116]))
    """
    fit, canvas = detection.ResizeToFit(long_side, short_side), _create_maskrcnn_canvas(short_side, long_side)
    return _create_input_processor(
        fit, canvas, None, mask_size, max_instances, create_normalization_steps(mean, std, dtype)
    )


def detection_train(
    policy: str = "hflip",
    *,
    hflip_prob: FloatArg = 0.5,
    keypoint_pairs: KeypointPairs | None = None,
    fill: Sequence[float] = (123, 117, 104),
    size: int = 1024,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build a recipe of torchvision's detection reference. Images end in [0, 1], since its models normalize them.

    Args:
        policy: "hflip", "multiscale", "lsj" (large-scale jitter), "ssd" or "ssdlite".
        hflip_prob: The probability of a horizontal flip, in [0, 1].
        keypoint_pairs: The pairs of keypoint indices that a flip swaps, as for `RandomHorizontalFlip`.
        fill: The value of the padding of "lsj" and "ssd" for each channel, in [0, 255].
        size: The side of the canvas of "lsj", in pixels, at least 1.
        dtype: The float dtype of the output images.

    Example:
        >>> target = {"boxes": torch.tensor([[8.0, 8, 56, 40]]), "labels": torch.tensor([1])}
        >>> preset = T.presets.detection_train("lsj", size=128)
        >>> image, target = preset(torch.zeros(3, 48, 64, dtype=torch.uint8), target, seed=0)
        >>> image.shape, target["boxes"].round().tolist()
        (torch.Size([3, 128, 128]), [[0.0, 16.0, 119.0, 124.0]])
    """
    policies: dict[str, list[Transform]] = {
        "hflip": [],
        "multiscale": [RandomShortestSize(_SHORT_SIDES, 1333)],
        "lsj": [ScaleJitter(size), detection.FixedSizeCrop(size, fill)],
        "ssd": [RandomPhotometricDistort(), RandomZoomOut(fill), RandomIoUCrop()],
        "ssdlite": [RandomIoUCrop()],
    }
    if policy not in policies:
        raise ValueError(f"detection_train: policy must be one of {list(policies)}, got {policy!r}")
    steps = [ToDtype(torch.uint8, scale=True)] if policy in ("lsj", "ssd") else []  # the fill is in its units
    steps += [
        *policies[policy],
        RandomHorizontalFlip(hflip_prob, keypoint_pairs=keypoint_pairs),
        ToDtype(dtype, scale=True),
    ]
    return Compose(
        [
            *create_entry_steps(adds_masks=True),
            _ValidateUnitRange(),
            *steps,
            *_create_sanitizing_steps(),
            ToPureTensor(),
        ]
    )


def detr_train(
    *,
    max_size: int = 1333,
    keypoint_pairs: KeypointPairs | None = None,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build DETR's recipe: a flip, a resize and a crop with probability 0.5, and a multiscale resize.

    The output boxes are (center x, center y, width, height) in [0, 1].

    Args:
        max_size: The limit of the image's longer side, in pixels, at least 1.
        keypoint_pairs: The pairs of keypoint indices that a flip swaps, as for `RandomHorizontalFlip`.
        mean: The mean of each channel, for values in [0, 1].
        std: The standard deviation of each channel, for values in [0, 1]. It must not contain 0.
        dtype: The float dtype of the output images.

    Example:
        >>> target = {"boxes": torch.tensor([[8.0, 8, 56, 40]]), "labels": torch.tensor([1])}
        >>> preset = T.presets.detr_train()
        >>> image, target = preset(torch.zeros(3, 48, 64, dtype=torch.uint8), target, seed=0)
        >>> image.shape, target["boxes"].round(decimals=2)
        (torch.Size([3, 607, 576]), tensor([[0.4500, 0.5100, 0.9100, 0.7000]]))
    """
    zoom = Compose([RandomShortestSize((400, 500, 600)), detection.RandomSizeCrop(384, 600)])
    return Compose(
        [
            *create_entry_steps(adds_masks=True),
            detection.DropCrowds(),
            RandomHorizontalFlip(keypoint_pairs=keypoint_pairs),
            RandomChoice([Compose([]), zoom]),
            RandomShortestSize(_SHORT_SIDES, max_size),
            *_create_sanitizing_steps(),
            *create_normalization_steps(mean, std, dtype),
            ToPureTensor(),
            detection.NormalizeBoxes(),
        ]
    )


def segmentation_train(
    base_size: int = 520,
    crop_size: int = 480,
    *,
    hflip_prob: FloatArg = 0.5,
    keypoint_pairs: KeypointPairs | None = None,
    ignore_index: int = 255,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build the recipe of torchvision's segmentation reference: a resize, a flip, a crop and normalization.

    The target is a mask of class ids, alone or in a dict, and is returned as int64. Instance masks with boxes are
    padded with 0, and sanitized.

    Args:
        base_size: The shorter side is resized to between 0.5 and 2 times this many pixels. At least 1.
        crop_size: The side of the square output, in pixels, at least 1.
        hflip_prob: The probability of a horizontal flip, in [0, 1].
        keypoint_pairs: The pairs of keypoint indices that a flip swaps, as for `RandomHorizontalFlip`.
        ignore_index: The class id with which the mask is padded.
        mean: The mean of each channel, for values in [0, 1].
        std: The standard deviation of each channel, for values in [0, 1]. It must not contain 0.
        dtype: The float dtype of the output images.

    Example:
        >>> mask = torch.ones(48, 64, dtype=torch.uint8)
        >>> image, mask = T.presets.segmentation_train(32, 96)(torch.zeros(3, 48, 64, dtype=torch.uint8), mask)
        >>> image.shape, mask.unique()
        (torch.Size([3, 96, 96]), tensor([  1, 255]))
    """
    return Compose(
        [
            detection.LabelClassMap(adds_masks=True),
            RGB(),
            RandomResize(max(base_size // 2, 1), 2 * base_size),
            RandomHorizontalFlip(hflip_prob, keypoint_pairs=keypoint_pairs),
            detection.FixedSizeCrop(crop_size, {**dict.fromkeys(_IMAGE_CLASSES, 0), "others": ignore_index}),
            *_create_sanitizing_steps(),
            *create_normalization_steps(mean, std, dtype),
            ToDtype({tv_tensors.Mask: torch.int64, "others": None}),
            ToPureTensor(),
        ]
    )
