"""The pipelines that are timed, in each library's API. All end in normalized float32."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torchvision.transforms import v2

import torchaug_ext as T
from torchaug_ext.presets.classification import IMAGENET_MEAN, IMAGENET_STD

os.environ.update(ALBUMENTATIONS_NO_TELEMETRY="1", ALBUMENTATIONS_OFFLINE="1")

_BILINEAR = v2.InterpolationMode.BILINEAR
type Steps = Callable[[Any], list[Any]]  # from a library's module to its transforms


@dataclass(frozen=True)
class Workload:
    """A pipeline, and the speed-ups over the fastest peer that it should reach."""

    steps: Steps | None  # in torchvision's API; None for DeiT's recipe, which needs timm's
    batched_target: float
    single_target: float
    albumentations_steps: Steps | None = None  # augrs has the same API
    extra_steps: Steps = lambda _: []  # only for torchaug_ext, because no peer has them
    single_peer: str | None = None  # if the target for one sample is not against the fastest
    side: int | None = None  # of the images, if they are not photographs of mixed sizes
    batch_size: int = 64


def _build_crop_steps(lib: Any) -> list[Any]:
    return [lib.RandomResizedCrop(224), lib.RandomHorizontalFlip()]


def _build_albumentations_crop_steps(lib: Any) -> list[Any]:
    return [lib.RandomResizedCrop(size=(224, 224)), lib.HorizontalFlip()]


def _build_albumentations_jitter(lib: Any, saturation: float, hue: float, p: float) -> Any:
    ranges = {
        "brightness": (0.6, 1.4),
        "contrast": (0.6, 1.4),
        "saturation": (1 - saturation, 1 + saturation),
        "hue": (-hue, hue),
    }
    return lib.ColorJitter(*ranges.values(), p=p)


WORKLOADS = {
    "crop": Workload(_build_crop_steps, 4.5, 3.25, _build_albumentations_crop_steps),
    "resnet": Workload(
        lambda lib: [*_build_crop_steps(lib), lib.ColorJitter(0.4, 0.4, 0.4)],
        5.5,
        4,
        lambda lib: [*_build_albumentations_crop_steps(lib), _build_albumentations_jitter(lib, 0.4, 0, 1)],
        extra_steps=lambda lib: [lib.PCALighting(0.1)],
    ),
    "eval": Workload(
        lambda lib: [lib.Resize(256), lib.CenterCrop(224)],
        6,
        4.5,
        lambda lib: [lib.SmallestMaxSize(256), lib.CenterCrop(224, 224)],
    ),
    "cifar": Workload(
        lambda lib: [lib.RandomCrop(32, padding=4), lib.RandomHorizontalFlip()],
        8,
        5,
        lambda lib: [lib.PadIfNeeded(40, 40), lib.RandomCrop(32, 32), lib.HorizontalFlip()],
        single_peer="torchvision",
        side=32,
        batch_size=512,
    ),
    "autoaugment": Workload(lambda lib: [*_build_crop_steps(lib), lib.AutoAugment(interpolation=_BILINEAR)], 15, 10),
    "randaugment": Workload(lambda lib: [*_build_crop_steps(lib), lib.RandAugment(interpolation=_BILINEAR)], 15, 10),
    "trivialaugment": Workload(
        lambda lib: [*_build_crop_steps(lib), lib.TrivialAugmentWide(interpolation=_BILINEAR)], 15, 10
    ),
    "deit": Workload(None, 13, 10),
    "ssl": Workload(
        lambda lib: [
            *_build_crop_steps(lib),
            lib.RandomApply([lib.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            lib.RandomGrayscale(0.2),
            lib.RandomApply([lib.GaussianBlur(9)], 0.5),
        ],
        6,
        4.5,
        lambda lib: [
            *_build_albumentations_crop_steps(lib),
            _build_albumentations_jitter(lib, 0.2, 0.1, 0.8),
            lib.ToGray(p=0.2),
            lib.GaussianBlur((9, 9), (0.1, 2.0), p=0.5),
        ],
    ),
}


def compose_with_normalization(lib: Any, steps: list[Any]) -> Any:
    """Return a Compose of `steps` followed by normalization, in torchvision's API."""
    return lib.Compose([*steps, lib.ToDtype(torch.float32, scale=True), lib.Normalize(IMAGENET_MEAN, IMAGENET_STD)])


def build_pipeline(workload: Workload) -> T.Compose:
    """Return the workload's torchaug_ext pipeline."""
    if workload.steps is None:
        return T.presets.deit_train()
    return compose_with_normalization(T, workload.steps(T) + workload.extra_steps(T))


def _build_albumentations_pipeline(module: str, steps: Steps) -> Callable[[Any], Any]:
    lib = importlib.import_module(module)
    pipeline = lib.Compose([*steps(lib), lib.Normalize(IMAGENET_MEAN, IMAGENET_STD)])
    return lambda image: pipeline(image=image)["image"]


def build_peer_pipelines(workload: Workload) -> dict[str, tuple[Callable[[Any], Any], str]]:
    """Return each peer's pipeline, and the input format on which it is fastest."""
    if workload.steps is None:
        recipe = {
            "auto_augment": "rand-m9-mstd0.5-inc1",
            "interpolation": "bicubic",
            "re_prob": 0.25,
            "re_mode": "pixel",
        }
        return {"timm": (importlib.import_module("timm.data").create_transform(224, is_training=True, **recipe), "pil")}
    pipelines = {"torchvision": (compose_with_normalization(v2, workload.steps(v2)), "interleaved")}
    if workload.albumentations_steps:
        pipelines["augrs"] = _build_albumentations_pipeline("augrs", workload.albumentations_steps), "numpy"
        pipelines["AlbumentationsX"] = (
            _build_albumentations_pipeline("albumentations", workload.albumentations_steps),
            "numpy",
        )
    return pipelines
