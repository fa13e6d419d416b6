"""Fitting images to a canvas."""

from typing import override

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.geometry import Fill
from torchaug_ext._ir.plan import get_max_value
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Limits
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import IntArg, InterpolationArg, RangeArg, SizeArg, ValidatedAttribute
from torchaug_ext.transforms.base import Transform
from torchaug_ext.transforms.scales import Resizing


def _crop_to_at_most(draw: Draw, target_height: Value, target_width: Value) -> None:
    height, width = draw.size
    target_height, target_width = v.minimum(target_height, height), v.minimum(target_width, width)
    draw.crop(
        draw.integer(0, height - target_height), draw.integer(0, width - target_width), target_height, target_width
    )


def _pad_to(draw: Draw, target_height: Value, target_width: Value, fill: Fill) -> None:
    height, width = draw.size
    draw.pad(0, 0, target_width - width, target_height - height, fill=fill)


def _orient_sides(draw: Draw, short: Value, long: Value) -> tuple[Value, Value]:
    """Return the two sides as (height, width) in the image's orientation. A square counts as portrait."""
    height, width = draw.size
    return v.where(height < width, short, long), v.where(height < width, long, short)


class ResizeToFit(Resizing):
    """Resize to the largest size within limits on the longer and the shorter side, keeping the aspect ratio.

    Args:
        long_side: The limit of the longer side, in pixels, at least 1.
        short_side: The limit of the shorter side, in pixels, at least 1. None means `long_side`.
        scale_range: The range of an additional factor, above 0. A result that exceeds the limits is cropped at a random
            offset.
        interpolation: The resampling filter, as for `Resize`.
        antialias: Whether to low-pass filter when downscaling.

    Example:
        >>> T.detection.ResizeToFit(1333, 800)(torch.zeros(3, 48, 64, dtype=torch.uint8)).shape
        torch.Size([3, 800, 1067])
    """

    long_side = ValidatedAttribute(arguments.number(arguments.SIDE))
    short_side = ValidatedAttribute(arguments.optional(arguments.number(arguments.SIDE)))
    scale_range = ValidatedAttribute(arguments.optional(arguments.interval(arguments.POSITIVE)))

    def __init__(
        self,
        long_side: IntArg,
        short_side: IntArg | None = None,
        scale_range: RangeArg | None = None,
        interpolation: InterpolationArg = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        super().__init__(interpolation, antialias)
        self.long_side = long_side
        self.short_side = short_side
        self.scale_range = scale_range

    @override
    def draw(self, draw: Draw) -> None:
        long = draw.value(self.long_side)
        (height, width), (target_height, target_width) = (
            draw.size,
            _orient_sides(draw, draw.value(self.short_side) if self.short_side else long, long),
        )
        factor = v.minimum(target_height / height, target_width / width) * draw.value(self.scale_range or 1)
        self.resize(draw, v.rounded(height * factor), v.rounded(width * factor))
        _crop_to_at_most(draw, target_height, target_width)


class Letterbox(Resizing):
    """Resize to fit `size` without changing the aspect ratio, and center the result on a canvas of that size.

    Args:
        size: (height, width) of the canvas, or one side for both, in pixels, at least 1.
        fill: The value of the padding, or one for each channel, in [0, 255]. It is rescaled for dtypes other than
            uint8. Masks are padded with 0.
        stride: If set, the padding of each axis is reduced modulo this many pixels. At least 1.
        enlarges: Whether an image that is smaller than the canvas is upscaled.
        interpolation: The resampling filter, as for `Resize`.
        antialias: Whether to low-pass filter when downscaling.

    Example:
        >>> T.detection.Letterbox(4)(torch.zeros(1, 4, 8, dtype=torch.uint8))[0, :, 0].tolist()
        [114, 0, 0, 114]
    """

    _is_deterministic = True

    size = ValidatedAttribute(arguments.size)
    fill = ValidatedAttribute(arguments.numbers(Limits(0, 255)))
    stride = ValidatedAttribute(arguments.optional(arguments.SIDE.check))

    def __init__(
        self,
        size: SizeArg = 640,
        fill: Fill = 114,
        *,
        stride: int | None = None,
        enlarges: bool = True,
        interpolation: InterpolationArg = "bilinear",
        antialias: bool | None = False,
    ) -> None:
        super().__init__(interpolation, antialias)
        self.size = size
        self.fill = fill
        self.stride = stride
        self.enlarges = enlarges

    @override
    def draw(self, draw: Draw) -> None:
        (height, width), (canvas_height, canvas_width) = draw.size, draw.pair(self.size)
        factor = v.minimum(canvas_height / height, canvas_width / width)
        factor = factor if self.enlarges else v.minimum(factor, 1)
        self.resize(draw, v.rounded(height * factor), v.rounded(width * factor))
        rows, columns = canvas_height - draw.size[0], canvas_width - draw.size[1]
        if self.stride:
            rows, columns = rows % self.stride, columns % self.stride
        for single in draw.each_image():
            fill = [level * get_max_value(single.images[0].dtype) / 255 for level in self.fill]
            single.pad(columns // 2, rows // 2, columns - columns // 2, rows - rows // 2, fill=fill)


class PadToCanvas(Transform):
    """Pad at the bottom and the right to a fixed size. A larger image is an error.

    Args:
        size: (height, width) of the canvas, or one side for both, in pixels, at least 1.
        fill: The value of the padding, as for `Pad`.
        transposes: Whether to orient the canvas like the image: landscape for a wide image, and otherwise portrait.

    Example:
        >>> T.detection.PadToCanvas((8, 16), transposes=True)(torch.zeros(3, 10, 6)).shape
        torch.Size([3, 16, 8])
    """

    _is_deterministic = True

    size = ValidatedAttribute(arguments.size)
    fill = ValidatedAttribute(arguments.fill)

    def __init__(self, size: SizeArg, fill: Fill = 0, *, transposes: bool = False) -> None:
        super().__init__()
        self.size = size
        self.fill = fill
        self.transposes = transposes

    @override
    def draw(self, draw: Draw) -> None:
        (height, width), (target_height, target_width) = draw.size, draw.pair(self.size)
        if self.transposes:
            target_height, target_width = _orient_sides(
                draw, v.minimum(target_height, target_width), v.maximum(target_height, target_width)
            )
        message = "an image of {}x{} does not fit a canvas of {}x{}"
        draw.fail_where(
            (height > target_height) | (width > target_width), message, height, width, target_height, target_width
        )
        _pad_to(draw, target_height, target_width, self.fill)


class PadToStride(Transform):
    """Pad at the bottom and the right until both sides are multiples of `stride`.

    Args:
        stride: The divisor of the padded sides, in pixels, at least 1.
        fill: The value of the padding, as for `Pad`.

    Example:
        >>> T.detection.PadToStride(32)(torch.zeros(3, 50, 70)).shape
        torch.Size([3, 64, 96])
    """

    _is_deterministic = True

    stride = ValidatedAttribute(arguments.number(arguments.SIDE))
    fill = ValidatedAttribute(arguments.fill)

    def __init__(self, stride: IntArg = 32, fill: Fill = 0) -> None:
        super().__init__()
        self.stride = stride
        self.fill = fill

    @override
    def draw(self, draw: Draw) -> None:
        (height, width), stride = draw.size, draw.value(self.stride)
        draw.pad(0, 0, -width % stride, -height % stride, fill=self.fill)


class FixedSizeCrop(Transform):
    """Crop a side that is longer than `size` at a random offset, and pad a shorter one at the bottom or the right.

    Args:
        size: (height, width) of the output, or one side for both, in pixels, at least 1.
        fill: The value of the padding, as for `Pad`.

    Example:
        >>> T.detection.FixedSizeCrop(2, fill=9)(torch.ones(1, 1, 5, dtype=torch.uint8)).tolist()
        [[[1, 1], [9, 9]]]
    """

    size = ValidatedAttribute(arguments.size)
    fill = ValidatedAttribute(arguments.fill)

    def __init__(self, size: SizeArg, fill: Fill = 0) -> None:
        super().__init__()
        self.size = size
        self.fill = fill

    @override
    def draw(self, draw: Draw) -> None:
        target_height, target_width = draw.pair(self.size)
        _crop_to_at_most(draw, target_height, target_width)
        _pad_to(draw, target_height, target_width, self.fill)


class RandomSizeCrop(Transform):
    """Apply DETR's crop, whose height and width are sampled independently and are at most the image's.

    Args:
        min_size: The inclusive lower bound of each side, in pixels, at least 1.
        max_size: The inclusive upper bound, in pixels, at least `min_size`.

    Example:
        >>> T.detection.RandomSizeCrop(10, 50)(torch.zeros(3, 60, 80), seed=0).shape
        torch.Size([3, 44, 22])
    """

    min_size = ValidatedAttribute(arguments.number(arguments.SIDE))
    max_size = ValidatedAttribute(arguments.number(arguments.SIDE))

    def __init__(self, min_size: IntArg, max_size: IntArg) -> None:
        super().__init__()
        self.min_size = min_size
        self.max_size = max_size

    @override
    def draw(self, draw: Draw) -> None:
        low, high = draw.value(self.min_size), draw.value(self.max_size)
        draw.fail_where(low > high, "min_size must be at most max_size, got {} and {}", low, high)
        target_height, target_width = (draw.integer(v.minimum(low, side), v.minimum(high, side)) for side in draw.size)
        _crop_to_at_most(draw, target_height, target_width)
