"""Finds the fused form of one of Albumentations' transforms, from its node of `to_dict()`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from torchaug_ext._ir.ops import MAX_MEDIAN_SIZE, MAX_TILES_PER_SIDE
from torchaug_ext._trace.draw import Draw
from torchaug_ext.albumentations_compat import distortions, geometry, pixels
from torchaug_ext.distributions import plain
from torchaug_ext.transforms.base import Transform
from torchaug_ext.transforms.color import ColorJitter
from torchaug_ext.transforms.distortions import Field
from torchaug_ext.transforms.geometry import RandomResizedCrop

type DrawFunction = Callable[[Draw], None]


class UnsupportedTransformError(Exception):
    """The transform, or one of its arguments, has no fused form."""


@lru_cache(maxsize=64)  # validating the arguments takes longer than drawing
def _create_transform(transform_class: Callable[..., Transform], *arguments: object, **keywords: object) -> Transform:
    return transform_class(*arguments, **keywords)


def _freeze_list(value: object) -> object:
    return tuple(value) if isinstance(value, list) else value


def _crop_and_resize(draw: Draw, size: object, scale: object, ratio: object, interpolation: int) -> None:
    arguments = *map(_freeze_list, (size, scale, ratio)), geometry.FILTERS[interpolation].name.lower()
    _create_transform(RandomResizedCrop, *arguments, antialias=False).draw(draw)


def _jitter_colors(
    draw: Draw, brightness_range: object, contrast_range: object, saturation_range: object, hue_range: object
) -> None:
    _create_transform(
        ColorJitter, *map(_freeze_list, (brightness_range, contrast_range, saturation_range, hue_range))
    ).draw(draw)


def _do_nothing(draw: Draw) -> None:
    pass


_GEOMETRIC_FUNCTIONS: dict[str, Callable[..., None]] = {
    "Affine": geometry.warp_affine,
    "CenterCrop": partial(geometry.crop, is_random=False),
    "D4": partial(geometry.apply_symmetry, mirrors=True),
    "HorizontalFlip": partial(geometry.flip, vertical=False),
    "LongestMaxSize": partial(geometry.resize_side, is_longest=True),
    "PadIfNeeded": geometry.pad,
    "RandomCrop": partial(geometry.crop, is_random=True),
    "RandomResizedCrop": _crop_and_resize,
    "RandomRotate90": partial(geometry.apply_symmetry, mirrors=False),
    "Resize": geometry.resize,
    "Rotate": geometry.warp_affine,
    "ShiftScaleRotate": geometry.shift_scale_rotate,
    "SmallestMaxSize": partial(geometry.resize_side, is_longest=False),
    "Transpose": geometry.transpose,
    "VerticalFlip": partial(geometry.flip, vertical=True),
}
# The fields of 2.0.8 and of AlbumentationsX.
_DISTORTION_FIELDS: dict[str, Sequence[Callable[..., Field]]] = {
    "ElasticTransform": (distortions.draw_noise_field, distortions.draw_spline_field),
    "GridDistortion": (distortions.draw_stepped_grid_field, distortions.draw_continuous_grid_field),
    "OpticalDistortion": [partial(distortions.draw_lens_field, is_x=is_x) for is_x in (False, True)],
}
_FUNCTIONS: dict[str, Callable[..., None]] = {
    **_GEOMETRIC_FUNCTIONS,
    "CLAHE": pixels.equalize_locally,
    "ImageCompression": pixels.compress,
    "MedianBlur": pixels.blur_median,
    "MotionBlur": pixels.blur_motion,
    "Sharpen": pixels.sharpen,
    "Blur": pixels.blur_box,
    "CoarseDropout": pixels.drop_rectangles,
    "ColorJitter": _jitter_colors,
    "Downscale": pixels.downscale,
    "GaussNoise": pixels.add_noise,
    "GaussianBlur": pixels.blur_gaussian,
    "HueSaturationValue": pixels.shift_hsv,
    "NoOp": _do_nothing,
    "Normalize": pixels.normalize,
    "RGBShift": pixels.shift_rgb,
    "RandomBrightnessContrast": pixels.adjust_brightness_and_contrast,
    "RandomGamma": pixels.adjust_gamma,
    "ToGray": pixels.convert_to_gray,
}
# The values, other than None and False, that an argument may have if its function does not take it.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "approximation": (1,),
    "mask_interpolation": (0, 6),
    "keypoint_remapping_method": ("mask", "direct"),
    "map_resolution_range": ([1, 1],),
    "method": ("weighted_average", "kernel"),
    "noise_scale_factor": (1,),
    "noise_type": ("uniform",),
    "normalization": ("standard",),
    "per_channel": (True,),
    "rotate_method": ("largest_box",),
    "sampling_method": ("standard",),
    "spatial_mode": ("constant",),
    "volume_mode": ("slice",),
}
_DERIVED_ARGUMENTS = ("__class_fullname__", "p", "noise_params", "padding")
_UNSHARP_MASK_ARGUMENTS = ("kernel_size", "sigma")  # Sharpen ignores them under its default method


def _rename_argument(class_name: str, name: str) -> str:
    """Return the name that the functions use, which is mostly that of AlbumentationsX."""
    if name in ("limit", "angle_range"):
        return "rotate"
    if class_name == "ColorJitter" or (class_name == "Sharpen" and name in ("alpha", "lightness")):
        return f"{name.removesuffix('_range')}_range"
    return name.replace("_limit", "_range")


def _find_unsupported_value(
    class_name: str, arguments: Mapping[str, Any], is_x: bool, has_instances: bool
) -> str | None:
    """Return the name of an argument whose value the fused function cannot reproduce."""
    border_modes = geometry.PAD_MODES if "Crop" in class_name or "Pad" in class_name else geometry.BORDERS
    border_mode = arguments.get("border_mode", 0) if arguments.get("pad_if_needed", True) else 0
    are_supported = {
        # Albumentations adds the boxes and keypoints of the mirror images.
        "border_mode": border_mode in border_modes and (border_mode < 2 or not has_instances),
        "interpolation": arguments.get("interpolation", 0) in geometry.FILTERS,
        "interpolation_pair": all(
            code in geometry.FILTERS for code in arguments.get("interpolation_pair", {}).values()
        ),
        "brightness_by_max": arguments.get("brightness_by_max", True) or is_x,
        "per_channel": arguments.get("per_channel", True) or class_name == "GaussNoise",
        "blur_range": class_name != "MedianBlur" or max(arguments.get("blur_range", [0])) <= MAX_MEDIAN_SIZE,
        "tile_grid_size": max(arguments.get("tile_grid_size", [0])) <= MAX_TILES_PER_SIDE,
        "fill": not isinstance(arguments.get("fill"), str),
        "fill_mask": arguments.get("fill_mask") is None or class_name != "CoarseDropout",
    }
    return next((name for name, is_supported in are_supported.items() if not is_supported), None)


def convert_transform(
    node: Mapping[str, Any], *, is_x: bool, has_instances: bool, can_move_instances: bool
) -> tuple[DrawFunction, bool]:
    """Return the function that draws the transform, and whether it is geometric.

    `is_x` selects the semantics of AlbumentationsX, and `has_instances` is set if there are boxes or keypoints.
    """
    class_name = node["__class_fullname__"]
    fields = _DISTORTION_FIELDS.get(class_name)
    function = distortions.Distortion(fields[is_x]) if fields else _FUNCTIONS.get(class_name)
    is_geometric = bool(fields) or class_name in _GEOMETRIC_FUNCTIONS
    if function is None:
        raise UnsupportedTransformError(f"{class_name} has no fused form")
    if (is_geometric and not can_move_instances) or (class_name == "CoarseDropout" and has_instances):
        raise UnsupportedTransformError(f"{class_name} has no fused form for these bbox_params and keypoint_params")
    arguments = {
        _rename_argument(class_name, name): plain(value)
        for name, value in node.items()
        if name not in _DERIVED_ARGUMENTS and not (class_name == "Sharpen" and name in _UNSHARP_MASK_ARGUMENTS)
    }
    arguments |= {"ShiftScaleRotate": {"keep_ratio": is_x}, "GaussianBlur": {"uses_pillow": is_x}}.get(class_name, {})
    signature = inspect.signature(function)
    unsupported = [_find_unsupported_value(class_name, arguments, is_x, has_instances)]
    for name in arguments.keys() - signature.parameters.keys():
        if arguments[name] is not None and arguments[name] is not False:
            unsupported += [name] * (arguments[name] not in _NEUTRAL_VALUES.get(name, ()))
    for name in filter(None, unsupported):
        raise UnsupportedTransformError(f"{class_name} has no fused form for {name}={arguments[name]!r}")
    taken = {name: value for name, value in arguments.items() if name in signature.parameters}
    try:
        signature.bind(None, **taken)
    except TypeError as error:
        raise UnsupportedTransformError(f"{class_name} is {error}") from None
    return partial(function, **taken), is_geometric
