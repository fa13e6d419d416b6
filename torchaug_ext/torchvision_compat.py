"""Converts pipelines that were built with torchvision to fused ones."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchaug_ext
from torchaug_ext import _compat
from torchaug_ext._compat import torchvision_presets
from torchaug_ext.presets.classification import create_normalization_steps
from torchaug_ext.transforms.containers import Batched, Compose, Container
from torchaug_ext.transforms.conversion import ToDtype, ToPureTensor
from torchaug_ext.transforms.geometry import CenterCrop, Resize

__all__ = ["from_torchvision"]


def from_torchvision(pipeline: Callable[..., Any]) -> Any:
    """Return the fused equivalent of a torchvision transform, container or `weights.transforms()`.

    A member without an equivalent is kept as the same object: other callables, subclasses, and transforms with hooks or
    with arguments that this package rejects.

    Args:
        pipeline: A transform of `torchvision.transforms` or its `v2`, or any other callable. It is not modified.

    Example:
        >>> from torchvision import transforms
        >>> T.from_torchvision(transforms.Compose([transforms.CenterCrop(8), abs]))
        Compose([
            CenterCrop(size=(8, 8)),
            <built-in function abs>,
        ])
    """
    if not callable(pipeline):
        raise TypeError(f"from_torchvision: pipeline must be callable, got {pipeline!r}")
    transform_class = type(pipeline)
    if _is_customized(pipeline):
        return pipeline
    try:
        if transform_class in _STEP_FACTORIES:
            return Compose(_STEP_FACTORIES[transform_class](pipeline))
        if counterpart := _find_counterpart(transform_class):
            return counterpart(**_get_arguments(pipeline))
    except (TypeError, ValueError):  # torchvision accepts a few arguments that are rejected here
        pass
    return pipeline


def _is_customized(transform: object) -> bool:
    """Return whether `transform` has behavior that its class and arguments do not determine."""
    if not isinstance(transform, nn.Module):
        return False
    state = vars(transform)
    if type(transform) in (v1.AutoAugment, v2.AutoAugment) and _compat.has_edited_policy(transform):
        return True
    overrides_method = any(inspect.isfunction(getattr(type(transform), name, None)) for name in state)
    return overrides_method or bool(_compat.get_forward_hooks(transform))


def _find_counterpart(transform_class: type) -> type | None:
    """Return this package's class of the same name. Its own containers count, since they may hold torchvision's."""
    name = transform_class.__name__
    fused_class = getattr(torchaug_ext, name, None)
    if transform_class is fused_class:
        return fused_class if issubclass(transform_class, Container | Batched) else None
    is_torchvision_class = transform_class in (getattr(v1, name, None), getattr(v2, name, None))
    return fused_class if is_torchvision_class and transform_class not in _UNCONVERTED_CLASSES else None


def _get_arguments(transform: Any) -> dict[str, Any]:
    """Return the constructor arguments that reproduce `transform`, with nested transforms converted."""
    transform_class, arguments = type(transform), {}
    for name, parameter in inspect.signature(transform_class).parameters.items():
        if (transform_class, name) in _ARGUMENT_GETTERS:
            arguments[name] = _ARGUMENT_GETTERS[transform_class, name](transform)
        elif name == "transforms":
            arguments[name] = _convert_each(transform.transforms)
        elif name == "transform":  # a container of one; the attribute of that name is a method
            (arguments[name],) = _convert_each(transform.transforms)
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            if not hasattr(transform, name):
                raise ValueError(f"this release of torchvision does not keep {name}")
            arguments[name] = getattr(transform, name)
    return arguments


def _convert_each(transforms: Any) -> list[Any]:
    return list(map(from_torchvision, transforms))


def _get_crop_padding(crop: v2.RandomCrop) -> tuple[int, ...] | None:
    if crop.padding is None:
        return None
    left, right, top, bottom = crop.padding
    return left, top, right, bottom


def _create_resize_steps(preset: Any) -> list[Any]:
    if preset.resize_size is None:
        return []
    # The video preset has no such attribute, and never antialiases.
    return [Resize(preset.resize_size, preset.interpolation, antialias=getattr(preset, "antialias", False))]


def _create_segmentation_steps(preset: Any) -> list[Any]:
    return [*_create_resize_steps(preset), *create_normalization_steps(preset.mean, preset.std, torch.float32)]


def _create_classification_steps(preset: Any) -> list[Any]:
    return [
        *_create_resize_steps(preset),
        CenterCrop(preset.crop_size),
        *create_normalization_steps(preset.mean, preset.std, torch.float32),
    ]


def channels_before_time(video: Tensor) -> Tensor:
    """Transpose (..., T, C, H, W) to (..., C, T, H, W), which torchvision's video models take."""
    return video.transpose(-4, -3)


def label_frames(*frames: object) -> tuple[Any, ...]:
    """Wrap plain tensors in `tv_tensors.Image`, since a sample may have only one unlabeled image."""
    return tuple(tv_tensors.Image(frame) if type(frame) is Tensor else frame for frame in frames)


# These are neither random nor fusable, and v1's Lambda takes the whole sample where v2's takes each value.
_UNCONVERTED_CLASSES = (v1.Lambda, v2.Lambda, v2.Transform)

# Every other argument is kept in the attribute of its name.
_ARGUMENT_GETTERS: dict[tuple[type, str], Callable[[Any], Any]] = {
    (v2.CutMix, "labels_getter"): _compat.get_labels_getter,
    (v2.MixUp, "labels_getter"): _compat.get_labels_getter,
    (v2.RandomCrop, "padding"): _get_crop_padding,
    (v2.RandomErasing, "value"): lambda erasing: "random" if erasing.value is None else erasing.value,
    (v2.RandomIoUCrop, "sampler_options"): lambda crop: crop.options,
    (v2.ScaleJitter, "target_size"): lambda jitter: jitter.target_size[::-1],  # its order is (width, height)
    (Batched, "transform"): lambda batched: from_torchvision(batched.pipeline),
}

# The classes that have no class of the same name here, and become a Compose of these steps.
_STEP_FACTORIES: dict[type, Callable[[Any], list[Any]]] = {
    nn.Sequential: _convert_each,
    torchvision_presets.ImageClassification: _create_classification_steps,
    torchvision_presets.ObjectDetection: lambda _: [ToDtype(torch.float32, scale=True)],
    torchvision_presets.OpticalFlow: lambda _: [
        label_frames,
        *create_normalization_steps([0.5] * 3, [0.5] * 3, torch.float32),
        ToPureTensor(),
    ],
    torchvision_presets.SemanticSegmentation: _create_segmentation_steps,
    torchvision_presets.VideoClassification: lambda preset: [
        *_create_classification_steps(preset),
        channels_before_time,
    ],
}
