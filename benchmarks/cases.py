"""The cases of the sweep: each preset and transform, with its equivalents in torchvision and augrs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import augrs
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchaug_ext as T
from benchmarks.workloads import WORKLOADS, compose_with_normalization

_BILINEAR, _BICUBIC = v2.InterpolationMode.BILINEAR, v2.InterpolationMode.BICUBIC


class Case(NamedTuple):
    """`steps(library, side)` builds the transform, for outputs of about `side` x `side` pixels."""

    steps: Callable[[Any, int], Any]
    channels: tuple[int, ...] = (1, 3, 4)  # the channel counts that torchvision supports
    requires_floats: bool | None = None  # None if both floats and uint8 work
    target: str = ""  # "boxes", "classes", "flow" or "stereo"
    preset: Callable[[Callable[..., Any], int], Any] | None = None  # calls the preset of the case's name
    fast_peer: Callable[[int], Any] | None = None


def _make_case(name: str, arguments: Callable[[int], tuple[Any, ...]] = lambda _: (), **options: Any) -> Case:
    return Case(lambda lib, side: getattr(lib, name)(*arguments(side)), **options)


def _make_unconditional_case(name: str, *arguments: Any, **options: Any) -> Case:
    return Case(lambda lib, _: getattr(lib, name)(*arguments, p=1), **options)


_COLOR: dict[str, Any] = {"channels": (1, 3)}
TRANSFORMS = {
    "AugMix": _make_case("AugMix", **_COLOR),
    "AutoAugment": _make_case("AutoAugment", **_COLOR),
    "CenterCrop": _make_case("CenterCrop", lambda side: (side,), fast_peer=lambda side: augrs.CenterCrop(side, side)),
    "ColorJitter": _make_case(
        "ColorJitter", lambda _: (0.4, 0.4, 0.4, 0.1), **_COLOR, fast_peer=lambda _: augrs.ColorJitter(p=1)
    ),
    "ElasticTransform": _make_case("ElasticTransform"),
    "FiveCrop": _make_case("FiveCrop", lambda side: (side,)),
    "GaussianBlur": _make_case(
        "GaussianBlur", lambda _: (9,), fast_peer=lambda _: augrs.GaussianBlur((9, 9), (0.1, 2), p=1)
    ),
    "GaussianNoise": _make_case("GaussianNoise"),
    "Grayscale": _make_case("Grayscale", channels=(3,)),
    "Normalize": _make_case("Normalize", lambda _: ([0.5], [0.25]), requires_floats=True),
    "Pad": _make_case("Pad", lambda _: (4,)),
    "RGB": _make_case("RGB", channels=(1,)),
    "RandAugment": _make_case("RandAugment", **_COLOR),
    "RandomAdjustSharpness": _make_unconditional_case("RandomAdjustSharpness", 2, **_COLOR),
    "RandomAffine": _make_case("RandomAffine", lambda _: (20, (0.1, 0.1), (0.8, 1.2), 10, _BILINEAR)),
    "RandomAutocontrast": _make_unconditional_case("RandomAutocontrast", **_COLOR),
    "RandomChannelPermutation": _make_case("RandomChannelPermutation"),
    "RandomCrop": _make_case("RandomCrop", lambda side: (side, 4)),
    "RandomEqualize": _make_unconditional_case("RandomEqualize", **_COLOR),
    "RandomErasing": _make_unconditional_case("RandomErasing"),
    "RandomGrayscale": _make_unconditional_case("RandomGrayscale", channels=(3,)),
    "RandomHorizontalFlip": _make_unconditional_case(
        "RandomHorizontalFlip", fast_peer=lambda _: augrs.HorizontalFlip(p=1)
    ),
    "RandomInvert": _make_unconditional_case("RandomInvert", **_COLOR),
    "RandomIoUCrop": Case(
        lambda lib, _: lib.Compose([lib.RandomIoUCrop(), lib.SanitizeBoundingBoxes()]), target="boxes"
    ),
    "RandomPerspective": _make_unconditional_case("RandomPerspective", 0.5),
    "RandomPhotometricDistort": _make_case("RandomPhotometricDistort", **_COLOR),
    "RandomPosterize": _make_unconditional_case("RandomPosterize", 4, **_COLOR),
    "RandomResize": _make_case("RandomResize", lambda side: (side, 2 * side)),
    "RandomResizedCrop": _make_case(
        "RandomResizedCrop", lambda side: (side,), fast_peer=lambda side: augrs.RandomResizedCrop(size=(side, side))
    ),
    "RandomRotation": _make_case("RandomRotation", lambda _: (30,)),
    "RandomShortestSize": _make_case("RandomShortestSize", lambda side: ([side, 2 * side], 3 * side)),
    "RandomSolarize": _make_unconditional_case("RandomSolarize", 0.5, **_COLOR),
    "RandomVerticalFlip": _make_unconditional_case("RandomVerticalFlip", fast_peer=lambda _: augrs.VerticalFlip(p=1)),
    "RandomZoomOut": _make_unconditional_case("RandomZoomOut", 0, (1, 2)),
    "Resize": _make_case(
        "Resize", lambda side: (side * 8 // 7,), fast_peer=lambda side: augrs.SmallestMaxSize(side * 8 // 7)
    ),
    "Resize, bicubic": _make_case("Resize", lambda side: (side * 8 // 7, _BICUBIC)),
    "Resize, nearest": _make_case("Resize", lambda side: (side * 8 // 7, v2.InterpolationMode.NEAREST)),
    "ScaleJitter": _make_case("ScaleJitter", lambda side: ((2 * side, 2 * side),)),
    "TenCrop": _make_case("TenCrop", lambda side: (side,)),
    "ToDtype": Case(
        lambda lib, _: lib.Compose([lib.ToImage(), lib.ToDtype(torch.float32, scale=True)]), requires_floats=False
    ),
    "TrivialAugmentWide": _make_case("TrivialAugmentWide", **_COLOR),
}


def _make_preset_case(
    steps: Callable[[int], list[Any]], call: Any = lambda preset, side: preset(side), **options: Any
) -> Case:
    """Return a preset's case. `steps` builds the closest torchvision pipeline, which never does more work."""
    return Case(
        lambda _, side: compose_with_normalization(v2, [v2.RGB(), *steps(side), v2.ToImage()]),
        (1, 3),
        preset=call,
        **options,
    )


def _build_crop_steps(side: int, *options: Any, **keywords: Any) -> list[Any]:
    return [v2.RandomResizedCrop(side, *options, **keywords), v2.RandomHorizontalFlip()]


def _build_view_steps(side: int) -> list[Any]:
    jitter = v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)
    return [
        *_build_crop_steps(side, interpolation=_BICUBIC),
        jitter,
        v2.RandomGrayscale(0.2),
        v2.RandomApply([v2.GaussianBlur(9)], 0.5),
    ]


def _make_views_case(sides: Callable[[int], list[int]], call: Any = lambda preset, side: preset(side)) -> Case:
    def steps(_: Any, side: int) -> Any:
        views = [
            compose_with_normalization(v2, [v2.RGB(), *_build_view_steps(view_side), v2.ToImage()])
            for view_side in sides(side)
        ]
        return lambda image: [view(image) for view in views]

    return Case(steps, (1, 3), preset=call)


def _build_fit_steps(long_side: int, *, is_training: bool) -> list[Any]:
    return [
        *([v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()] if is_training else []),
        v2.Resize(None, max_size=long_side),
        v2.CenterCrop(long_side),
    ]


def _get_workload_steps(name: str) -> Callable[[int], Any]:
    return lambda _: WORKLOADS[name].steps(v2)  # type: ignore[misc]


_BOXES: dict[str, Any] = {"target": "boxes"}
PRESETS = {
    "cifar_train": _make_preset_case(_get_workload_steps("cifar"), lambda preset, _: preset()),
    "classification_train": _make_preset_case(_build_crop_steps),
    "deit_train": _make_preset_case(
        lambda side: [*_build_crop_steps(side, interpolation=_BICUBIC), v2.RandAugment(1, interpolation=_BILINEAR)]
    ),
    "dino_multicrop": _make_views_case(
        lambda side: [side] * 2 + [side * 3 // 7] * 8, lambda preset, side: preset(side, side * 3 // 7)
    ),
    "imagenet_eval": _make_preset_case(lambda side: [v2.Resize(side * 8 // 7), v2.CenterCrop(side)]),
    "mae_train": _make_preset_case(lambda side: _build_crop_steps(side, (0.2, 1), interpolation=_BICUBIC)),
    "moco_train": _make_views_case(lambda side: [side] * 2),
    "mxnet_augmenter": _make_preset_case(
        _build_crop_steps, lambda preset, side: preset((3, side, side), random_resized_crop=True, rand_mirror=True)
    ),
    "resnet_train": _make_preset_case(lambda side: [*_build_crop_steps(side), v2.ColorJitter(0.4, 0.4, 0.4)]),
    "simclr_train": _make_views_case(lambda side: [side] * 2),
    "detection_train": _make_preset_case(
        lambda side: [
            v2.ScaleJitter((4 * side,) * 2),
            v2.RandomCrop(4 * side, pad_if_needed=True),
            v2.SanitizeBoundingBoxes(),
        ],
        lambda preset, side: preset("lsj", size=4 * side),
        **_BOXES,
    ),
    "detr_train": _make_preset_case(
        lambda side: [
            v2.RandomHorizontalFlip(),
            v2.RandomShortestSize([480, 640, 800], 5 * side),
            v2.SanitizeBoundingBoxes(),
        ],
        lambda preset, side: preset(max_size=5 * side),
        **_BOXES,
    ),
    "maskrcnn_mlperf_eval": _make_preset_case(
        lambda side: _build_fit_steps(4 * side, is_training=False),
        lambda preset, side: preset(3 * side, 5 * side),
        **_BOXES,
    ),
    "maskrcnn_mlperf_train": _make_preset_case(
        lambda side: _build_fit_steps(4 * side, is_training=True),
        lambda preset, side: preset(3 * side, 5 * side),
        **_BOXES,
    ),
    "retinanet_eval": _make_preset_case(
        lambda side: _build_fit_steps(3 * side, is_training=False), lambda preset, side: preset(3 * side), **_BOXES
    ),
    "retinanet_train": _make_preset_case(
        lambda side: _build_fit_steps(3 * side, is_training=True), lambda preset, side: preset(3 * side), **_BOXES
    ),
    "segmentation_train": _make_preset_case(
        lambda side: [
            v2.RandomResize(side, 4 * side),
            v2.RandomHorizontalFlip(),
            v2.RandomCrop(2 * side, pad_if_needed=True),
            v2.ToDtype({tv_tensors.Mask: torch.int64, "others": None}),
        ],
        lambda preset, side: preset(2 * side, 2 * side),
        target="classes",
    ),
    "yolo_eval": _make_preset_case(
        lambda side: _build_fit_steps(3 * side, is_training=False), lambda preset, side: preset(3 * side), **_BOXES
    ),
    "yolo_train": _make_preset_case(
        lambda side: [
            v2.ScaleJitter((3 * side,) * 2, (0.5, 1.5)),
            v2.RandomCrop(3 * side, pad_if_needed=True),
            v2.ColorJitter(0.4, 0, 0.7, 0.015),
            v2.RandomHorizontalFlip(),
            v2.SanitizeBoundingBoxes(),
        ],
        lambda preset, side: preset(3 * side),
        **_BOXES,
    ),
    "raft_eval": _make_preset_case(lambda _: [], lambda preset, _: preset(), target="flow"),
    "raft_train": _make_preset_case(
        lambda side: [v2.ColorJitter(0.4, 0.4, 0.4, 0.16), v2.RandomCrop(side), v2.RandomHorizontalFlip()],
        lambda preset, side: preset(crop_size=side),
        target="flow",
    ),
    "stereo_train": _make_preset_case(
        lambda side: [v2.ColorJitter(0.4, 0.4, (0, 1.4), 0.16), v2.RandomCrop(side)],
        lambda preset, side: preset(side),
        target="stereo",
    ),
}
assert set(PRESETS) == set(T.presets.__all__)
CASES = TRANSFORMS | PRESETS
