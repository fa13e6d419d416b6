"""The torchvision transform that a built-in one stands for, which runs in its place where it cannot be fused."""

import copy
import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

from torchvision.transforms import v2

_POLICY_FUNCTIONALS = (
    "affine rotate adjust_brightness adjust_contrast adjust_saturation adjust_sharpness posterize solarize "
    "autocontrast equalize invert"
)
_JITTER_FUNCTIONALS = "adjust_brightness adjust_contrast adjust_saturation adjust_hue"

# By class name: the functionals through which torchvision's class dispatches to registered kernels.
_GEOMETRIC_FUNCTIONALS = {
    "CenterCrop": "center_crop",
    "ElasticTransform": "elastic",
    "FiveCrop": "five_crop",
    "Pad": "pad",
    "RandomAffine": "affine",
    "RandomCrop": "crop pad",
    "RandomHorizontalFlip": "horizontal_flip",
    "RandomIoUCrop": "crop",
    "RandomPerspective": "perspective",
    "RandomResizedCrop": "resized_crop",
    "RandomRotation": "rotate",
    "RandomVerticalFlip": "vertical_flip",
    "RandomZoomOut": "pad",
    "TenCrop": "ten_crop",
    **dict.fromkeys(("RandomResize", "RandomShortestSize", "Resize", "ScaleJitter"), "resize"),
    **dict.fromkeys(("AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide"), _POLICY_FUNCTIONALS),
}
_FUNCTIONALS = _GEOMETRIC_FUNCTIONALS | {
    "ColorJitter": _JITTER_FUNCTIONALS,
    "GaussianBlur": "gaussian_blur",
    "GaussianNoise": "gaussian_noise",
    "Normalize": "normalize",
    "RGB": "grayscale_to_rgb",
    "RandomAdjustSharpness": "adjust_sharpness",
    "RandomAutocontrast": "autocontrast",
    "RandomChannelPermutation": "permute_channels",
    "RandomEqualize": "equalize",
    "RandomErasing": "erase",
    "RandomInvert": "invert",
    "RandomPhotometricDistort": f"{_JITTER_FUNCTIONALS} permute_channels",
    "RandomPosterize": "posterize",
    "RandomSolarize": "solarize",
    **dict.fromkeys(("Grayscale", "RandomGrayscale"), "rgb_to_grayscale"),
    **dict.fromkeys(("ConvertImageDtype", "ToDtype"), "to_dtype"),
    **dict.fromkeys(("ClampBoundingBoxes", "ConvertBoundingBoxFormat", "SanitizeBoundingBoxes"), ""),
    **dict.fromkeys(("CutMix", "Identity", "MixUp", "PILToTensor", "ToImage", "ToPILImage", "ToTensor"), ""),
    "ToPureTensor": "",
}
# Pillow keeps the alpha channel in these, which the kernels cannot.
_ALPHA_PRESERVING_CLASSES = (v2.ColorJitter, v2.RandomAdjustSharpness, v2.RandomPhotometricDistort)
_NOT_EXTENSION_POINTS = frozenset({"forward", "extra_repr", "get_params", "_v1_transform_cls"})


def _get_shear(affine: Any) -> Any:
    return affine.shear and (affine.shear[0] if affine.shear[1] == (0, 0) else affine.shear[0] + affine.shear[1])


# Every other argument of torchvision's constructors is the attribute of its name.
_ARGUMENT_GETTERS: dict[tuple[type, str], Callable[[Any], Any]] = {
    (v2.AutoAugment, "policy"): lambda transform: v2.AutoAugmentPolicy(transform.policy),
    (v2.RandomAffine, "shear"): _get_shear,
    (v2.RandomIoUCrop, "sampler_options"): lambda crop: crop.options,
}


def find_counterpart_class(builtin_class: type) -> type[v2.Transform] | None:
    """Return torchvision's class for one of this package's fused transforms, if it has one."""
    is_exported = builtin_class.__module__.split(".")[1] in ("transforms", "auto")
    return getattr(v2, builtin_class.__name__) if is_exported and builtin_class.__name__ in _FUNCTIONALS else None


@functools.cache
def get_extension_points(counterpart_class: type) -> frozenset[str]:
    """Return the names of the methods and tables that a subclass of torchvision's class may override."""
    bases = (base for base in counterpart_class.__mro__ if base.__module__.startswith("torchvision."))
    return frozenset(name for base in bases for name in vars(base) if name[:2] != "__") - _NOT_EXTENSION_POINTS


def calls_functional(counterpart_class: type, names: set[str]) -> bool:
    """Return whether torchvision's class dispatches through one of the functionals in `names`."""
    return not names.isdisjoint(_FUNCTIONALS[counterpart_class.__name__].split())


def is_geometric(counterpart_class: type) -> bool:
    """Return whether torchvision's class moves pixels."""
    return counterpart_class.__name__ in _GEOMETRIC_FUNCTIONALS


def preserves_alpha(counterpart_class: type) -> bool:
    """Return whether only torchvision's class can transform a PIL image that has an alpha channel."""
    return counterpart_class in _ALPHA_PRESERVING_CLASSES


def build_counterpart(transform: object, builtin_class: type, counterpart_class: type) -> v2.Transform:
    """Return torchvision's transform with the arguments of `transform`. Raises TypeError if it takes no such ones."""
    arguments = {
        name: _ARGUMENT_GETTERS.get((counterpart_class, name), operator.attrgetter(name))(transform)
        for name in inspect.signature(counterpart_class).parameters
    }
    attributes = builtin_class(**arguments).get_attributes()
    if extensions := [
        name for name, value in attributes.items() if getattr(transform, name) != value and name != "policy"
    ]:
        raise TypeError(f"it lacks the options {extensions}")
    if counterpart_class is v2.ScaleJitter:
        arguments["target_size"] = arguments["target_size"][::-1]
    return counterpart_class(**arguments)


def bind_overrides(counterpart: v2.Transform, overrides: Mapping[str, Any]) -> v2.Transform:
    """Return a copy of `counterpart` that uses `overrides` in place of its attributes of those names."""
    bound = copy.copy(counterpart)
    vars(bound).update(overrides)
    return bound
