"""Builds the training and evaluation pipelines from the command-line options."""

import argparse
import inspect
from collections.abc import Callable
from typing import Any

import torchaug_ext as T
from torchaug_ext.presets.classification import CIFAR10_MEAN, CIFAR10_STD, IMAGENET_MEAN, IMAGENET_STD


def _build_mxnet_pipeline(crop_size: int = 224) -> T.Compose:
    """Return MXNet's augmenter with the settings of an Inception crop."""
    mean, std = ([255 * value for value in values] for values in (IMAGENET_MEAN, IMAGENET_STD))
    crop = {"min_random_area": 0.08, "min_aspect_ratio": 3 / 4, "max_aspect_ratio": 4 / 3}
    shape = (3, crop_size, crop_size)
    return T.presets.mxnet_augmenter(shape, random_resized_crop=True, rand_mirror=True, mean=mean, std=std, **crop)


PRESETS: dict[str, Callable[..., T.Compose]] = {
    "classification_train": T.presets.classification_train,
    "resnet_train": T.presets.resnet_train,
    "deit_train": T.presets.deit_train,
    "mae_train": T.presets.mae_train,
    "cifar_train": T.presets.cifar_train,
    "mxnet_augmenter": _build_mxnet_pipeline,
}
# For each option, the names of the corresponding preset parameters.
_PARAMETER_NAMES = {
    "interpolation": ("interpolation",),
    "auto_augment": ("auto_augment_policy", "auto_augment"),
    "ra_magnitude": ("ra_magnitude",),
    "augmix_severity": ("augmix_severity",),
    "random_erase": ("random_erase_prob",),
}


def build_training_pipeline(options: argparse.Namespace, num_classes: int) -> T.Compose:
    """Return the preset, followed by MixUp or CutMix if their alphas are not 0."""
    preset = PRESETS[options.preset]
    preset_parameters = inspect.signature(preset).parameters
    arguments: dict[str, Any] = {"crop_size": options.train_crop_size} if "crop_size" in preset_parameters else {}
    for option, names in _PARAMETER_NAMES.items():
        if (value := getattr(options, option)) is not None:
            if not (matches := [name for name in names if name in preset_parameters]):
                raise SystemExit(f"{options.preset} takes no --{option.replace('_', '-')}")
            arguments[matches[0]] = value
    pipeline = preset(**arguments)
    alphas = {T.MixUp: options.mixup_alpha, T.CutMix: options.cutmix_alpha}
    if mixers := [mixer(alpha=alpha, num_classes=num_classes) for mixer, alpha in alphas.items() if alpha]:
        pipeline.transforms.append(T.RandomChoice(mixers))
    return pipeline


def build_evaluation_pipeline(options: argparse.Namespace) -> T.Compose:
    """Return a resize and a center crop with the training preset's normalization."""
    if options.preset == "cifar_train":
        return T.presets.imagenet_eval(32, resize_size=32, mean=CIFAR10_MEAN, std=CIFAR10_STD)
    default_interpolation = "bicubic" if options.preset in ("deit_train", "mae_train") else "bilinear"
    return T.presets.imagenet_eval(
        options.val_crop_size,
        resize_size=options.val_resize_size,
        interpolation=options.interpolation or default_interpolation,
    )
