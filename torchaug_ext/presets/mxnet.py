"""The augmenter of MXNet's ImageRecordIter, under its option names."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, override

import torch

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.ops import Border, Filter
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Choice, Limits, Uniform, plain
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import IntArg, InterpolationArg, Numbers, RangeArg, SizeArg, ValidatedAttribute
from torchaug_ext.transforms.base import Transform, draw_filter
from torchaug_ext.transforms.color import RGB, ColorJitter, Grayscale, PCALighting
from torchaug_ext.transforms.containers import Compose
from torchaug_ext.transforms.conversion import Normalize, ToDtype
from torchaug_ext.transforms.geometry import Pad, RandomHorizontalFlip, RandomResizedCrop, Resize
from torchaug_ext.transforms.warps import affine_matrix, rotation

_FILTERS = ("nearest", "bilinear", "bicubic", "box", "lanczos")
_INTER_METHODS = {**dict(enumerate(_FILTERS)), 10: _FILTERS}


class _Affine(Transform):
    """Rotation, stretch, scale and shear about the center, on a canvas that grows with the scale alone."""

    degrees = ValidatedAttribute(arguments.number(Limits(is_integer=True)))
    shear = ValidatedAttribute(arguments.interval(arguments.FINITE, arguments.symmetric))
    scale = ValidatedAttribute(arguments.interval(arguments.POSITIVE))
    ratio = ValidatedAttribute(arguments.interval(arguments.POSITIVE))
    side_range = ValidatedAttribute(arguments.interval(arguments.NON_NEGATIVE))
    interpolation = ValidatedAttribute(arguments.interpolation())
    fill = ValidatedAttribute(arguments.fill)

    def __init__(self, **settings: object) -> None:
        super().__init__()
        for name, value in settings.items():
            setattr(self, name, value)

    @override
    def draw(self, draw: Draw) -> None:
        height, width = draw.size
        shear, (cos, _, sin, _) = draw.value(self.shear), rotation(draw.value(self.degrees))
        scale, ratio = draw.value(self.scale), draw.value(self.ratio)
        scale_x = 2 * scale / (1 + ratio)
        scale_y = ratio * scale_x
        inverse = (
            cos / scale_x,
            -cos * shear / scale_x - sin / scale_y,
            sin / scale_x,
            cos / scale_y - sin * shear / scale_x,
        )
        target_height, target_width = (
            v.maximum(v.truncated(v.clip(scale * side, *self.side_range)), 1) for side in (height, width)
        )
        filter = draw_filter(draw, self.interpolation)
        filter = v.where(filter == Filter.BOX, Filter.BILINEAR, v.minimum(filter, Filter.BICUBIC))  # no other in a warp
        matrix = affine_matrix(inverse, (target_width / 2, target_height / 2), (width / 2, height / 2))
        draw.warp(matrix, filter, self.fill, size=(target_height, target_width), border=Border.BLEND)


def _enlarge_to_cover(
    draw: Draw, size: Sequence[Value], min_size: Sequence[Value], filter: Value
) -> tuple[Value, Value]:
    """Resize an image of `size` only if a side is below that of `min_size`, and return its new size."""
    (height, width), (min_height, min_width) = size, min_size
    width, height = v.where(height < min_height, width * min_height // height, width), v.maximum(height, min_height)
    height, width = v.where(width < min_width, height * min_width // width, height), v.maximum(width, min_width)
    draw.resize(height, width, filter)
    return height, width


class _ResizedCrop(RandomResizedCrop):
    """The ratio is uniform, not log-uniform, and the sides are then swapped half the time.

    If ten attempts do not fit, it keeps the center at the image's own scale.
    """

    @override
    def draw(self, draw: Draw) -> None:
        fits, crop_height, crop_width = self._draw_box(draw)
        height, width = draw.size
        top, left = draw.integer(0, height - crop_height), draw.integer(0, width - crop_width)
        (target_height, target_width), filter = draw.pair(self.size), draw_filter(draw, self.interpolation)
        if fitting := draw.restrict(fits):
            fitting.crop(top, left, crop_height, crop_width)
        if failing := draw.restrict(fits ^ True):
            height, width = _enlarge_to_cover(failing, (height, width), (target_height, target_width), filter)
            failing.crop((height - target_height) // 2, (width - target_width) // 2, target_height, target_width)
        draw.resize(target_height, target_width, filter)

    @override
    def propose_box(self, draw: Draw, area: Value) -> tuple[Value, Value]:
        area, ratio = area * draw.value(self.scale), draw.value(self.ratio)
        ratio = v.where(draw.coin(), 1 / ratio, ratio)
        return v.rounded(v.sqrt(area / ratio)), v.rounded(v.sqrt(area * ratio))


class _Crop(Transform):
    """A square of a random `side`, resized to `size`; or, without one, `size` itself at the image's own scale."""

    size = ValidatedAttribute(arguments.size)
    side = ValidatedAttribute(arguments.optional(arguments.number(arguments.SIDE)))
    interpolation = ValidatedAttribute(arguments.interpolation())

    def __init__(self, size: SizeArg, side: IntArg | None, is_random: bool, interpolation: InterpolationArg) -> None:
        super().__init__()
        self.size = size
        self.side = side
        self.is_random = is_random
        self.interpolation = interpolation

    @override
    def draw(self, draw: Draw) -> None:
        (height, width), filter = draw.size, draw_filter(draw, self.interpolation)
        if self.side is None:
            target_height, target_width = self.size
            height, width = _enlarge_to_cover(draw, (height, width), self.size, filter)
        else:
            target_height = target_width = draw.value(self.side)
            draw.fail_where(
                v.minimum(height, width) < target_height,
                "a crop size of {} does not fit in {}x{}",
                target_height,
                height,
                width,
            )
        top = draw.integer(0, height - target_height) if self.is_random else (height - target_height) // 2
        left = draw.integer(0, width - target_width) if self.is_random else (width - target_width) // 2
        draw.crop(top, left, target_height, target_width)
        draw.resize(*draw.pair(self.size), filter)


@dataclass(frozen=True)
class _Options:
    """ImageRecordIter's options and defaults."""

    data_shape: Sequence[int]
    resize: int = -1
    pad: int = 0
    fill_value: int = 255
    inter_method: int = 1
    random_resized_crop: bool = False
    min_random_area: float = 1
    max_random_area: float = 1
    min_aspect_ratio: float | None = None
    max_aspect_ratio: float = 0
    rand_crop: bool = False
    min_crop_size: int = -1
    max_crop_size: int = -1
    max_rotate_angle: int = 0
    rotate: int = -1
    rotate_list: Sequence[int] | str = ()
    max_shear_ratio: float = 0
    min_random_scale: float = 1
    max_random_scale: float = 1
    min_img_size: float = 0
    max_img_size: float = 1e10
    brightness: float = 0
    contrast: float = 0
    saturation: float = 0
    pca_noise: float = 0
    mirror: bool = False
    rand_mirror: bool = False
    mean: Numbers | None = None
    mean_r: float = 0
    mean_g: float = 0
    mean_b: float = 0
    std: Numbers | None = None
    std_r: float = 1
    std_g: float = 1
    std_b: float = 1
    scale: float = 1

    @property
    def interpolation(self) -> Any:
        return _INTER_METHODS[self.inter_method]

    @property
    def aspect(self) -> tuple[float, float]:
        if self.min_aspect_ratio is None:
            return 1 - self.max_aspect_ratio, 1 + self.max_aspect_ratio
        return self.min_aspect_ratio, self.max_aspect_ratio

    def get_changed(self, *names: str) -> list[str]:
        """Return those of `names` whose options differ from their defaults."""
        return [
            option.name
            for option in fields(self)
            if option.name in names and getattr(self, option.name) != option.default
        ]


_UNSUPPORTED_OPTIONS = ("random_h", "random_s", "random_l", "max_random_contrast", "max_random_illumination")
_CROP_SIZES = ("min_crop_size", "max_crop_size")
_RANDOM_SCALES = ("min_random_scale", "max_random_scale")


def _parse_options(data_shape: Sequence[int], keywords: dict[str, Any]) -> _Options:
    known = [option.name for option in fields(_Options)]
    keywords = {name: plain(value) for name, value in keywords.items() if name not in _UNSUPPORTED_OPTIONS or value}
    if unknown := [name for name in keywords if name not in known]:
        raise ValueError(f"the options {unknown} are not supported; expected some of {known}")
    options = _Options(plain(data_shape), **keywords)
    if not isinstance(options.data_shape, list) or len(options.data_shape) != 3 or options.data_shape[0] not in (1, 3):
        raise ValueError(f"data_shape must be (1 or 3, height, width), got {data_shape}")
    if options.inter_method not in _INTER_METHODS:
        raise ValueError(f"inter_method must be one of {list(_INTER_METHODS)}, got {options.inter_method}")
    if options.random_resized_crop and (conflicts := options.get_changed("rand_crop", *_CROP_SIZES, *_RANDOM_SCALES)):
        raise ValueError(f"random_resized_crop conflicts with {conflicts}")
    if not options.random_resized_crop and (unused := options.get_changed("min_random_area", "max_random_area")):
        raise ValueError(f"{unused} need random_resized_crop=True")
    if options.get_changed(*_CROP_SIZES) and not 0 < options.min_crop_size <= options.max_crop_size:
        raise ValueError(
            f"needs 0 < min_crop_size <= max_crop_size, got {options.min_crop_size} and {options.max_crop_size}"
        )
    if not 0 < options.aspect[0] <= options.aspect[1]:
        raise ValueError(f"min_aspect_ratio and max_aspect_ratio must give a range above 0, got {options.aspect}")
    return options


def _create_affine_steps(options: _Options) -> list[Transform]:
    angles = options.rotate_list
    angles = [int(angle) for angle in angles.split(",") if angle] if isinstance(angles, str) else angles
    degrees: RangeArg = Uniform(-options.max_rotate_angle, options.max_rotate_angle) if options.max_rotate_angle else 0
    degrees = Choice(angles) if angles else degrees if options.rotate in (-1, 0) else options.rotate
    ratio = (1, 1) if options.random_resized_crop else options.aspect
    if not (
        degrees
        or ratio != (1, 1)
        or options.get_changed("max_shear_ratio", "min_img_size", "max_img_size", *_RANDOM_SCALES)
    ):
        return []
    return [
        _Affine(
            degrees=degrees,
            shear=options.max_shear_ratio,
            scale=(options.min_random_scale, options.max_random_scale),
            ratio=ratio,
            side_range=(options.min_img_size, options.max_img_size),
            interpolation=options.interpolation,
            fill=options.fill_value,
        )
    ]


def _create_crop(options: _Options) -> Transform:
    size = options.data_shape[1:]
    if options.random_resized_crop:
        return _ResizedCrop(
            size, (options.min_random_area, options.max_random_area), options.aspect, options.interpolation
        )
    side = Uniform(options.min_crop_size, options.max_crop_size) if options.get_changed(*_CROP_SIZES) else None
    return _Crop(size, side, bool(options.rand_crop), options.interpolation)


def _create_steps(options: _Options) -> list[Transform]:
    channels = options.data_shape[0]
    steps: list[Transform] = [RGB() if channels == 3 else Grayscale()]
    if options.resize > 0:
        steps.append(Resize(options.resize, options.interpolation))
    steps += _create_affine_steps(options)
    if options.pad:
        steps.append(Pad(options.pad, options.fill_value))
    steps.append(_create_crop(options))
    if options.get_changed("brightness", "contrast", "saturation"):
        steps.append(ColorJitter(options.brightness, options.contrast, options.saturation))
    if options.pca_noise:
        steps.append(PCALighting(options.pca_noise))
    if options.mirror or options.rand_mirror:
        steps.append(RandomHorizontalFlip(1.0 if options.mirror else 0.5))
    mean = [options.mean_r, options.mean_g, options.mean_b][:channels] if options.mean is None else options.mean
    std = [options.std_r, options.std_g, options.std_b][:channels] if options.std is None else options.std
    if not options.scale:
        raise ValueError(f"scale must not be 0, got {options.scale!r}")
    return [*steps, ToDtype(torch.float32), Normalize(mean, torch.tensor(std, dtype=torch.float64) / options.scale)]


def mxnet_augmenter(data_shape: Sequence[int] = (3, 224, 224), **options: object) -> Compose:
    """Build the augmentation of MXNet's ImageRecordIter from its options, for 8-bit images.

    The stages keep its order: resize, rotation and shear, padding, one of three crops, jitter, lighting, mirror, and
    `(x - mean) * scale / std` on values in [0, 255]. Conflicting crop options are errors, and so are the unsupported
    ones: the HLS shift, random contrast and illumination, and `inter_method=9`.

    Args:
        data_shape: (channels, height, width) of the output, with 1 or 3 channels.
        **options: ImageRecordIter's options, with its defaults: `resize`, `pad`, `fill_value`, `inter_method`,
            `rand_crop`, `random_resized_crop`, `rotate`, `rotate_list`, `max_rotate_angle`, `max_shear_ratio`,
            `brightness`, `contrast`, `saturation`, `pca_noise`, `mirror`, `rand_mirror`, `scale`, `mean` and `std`
            (also with the suffixes `_r`, `_g` and `_b`), and `min_` and `max_` of `random_area`, `aspect_ratio`,
            `crop_size`, `random_scale` and `img_size`.

    Example:
        >>> augment = T.presets.mxnet_augmenter((3, 8, 8), resize=12, rand_crop=True, mean_r=100)
        >>> image = augment(torch.zeros(3, 20, 30, dtype=torch.uint8))
        >>> image.shape, image[:, 0, 0].tolist()
        (torch.Size([3, 8, 8]), [-100.0, 0.0, 0.0])
    """
    try:
        return Compose(_create_steps(_parse_options(data_shape, options)))
    except ValueError as error:
        raise ValueError(f"mxnet_augmenter: {error}") from None
