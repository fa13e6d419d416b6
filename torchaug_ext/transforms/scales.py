"""Random changes of scale, as detection and segmentation use them."""

from typing import Any, override

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.geometry import Fill
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Distribution, Limits
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, IntArg, InterpolationArg, RangeArg, SizeArg, ValidatedAttribute
from torchaug_ext.transforms.base import RandomlyApplied, Transform, draw_filter
from torchaug_ext.transforms.geometry import fit_sides


class Resizing(Transform):
    """A transform that resizes with its `interpolation` and `antialias`."""

    interpolation = ValidatedAttribute(arguments.interpolation())

    def __init__(self, interpolation: InterpolationArg, antialias: bool | None) -> None:
        super().__init__()
        self.interpolation = interpolation
        self.antialias = antialias

    def resize(self, draw: Draw, height: Value, width: Value, *, scatter_flow: bool = False) -> None:
        """Resize, with each side at least one pixel."""
        filter = draw_filter(draw, self.interpolation)
        draw.resize(v.maximum(height, 1), v.maximum(width, 1), filter, bool(self.antialias), scatter_flow=scatter_flow)

    def scale(self, draw: Draw, factor: Value) -> None:
        """Resize by `factor`, truncating the sides. A side within rounding error of an integer is not truncated."""
        self.resize(draw, *(v.truncated(side * factor + 1e-6) for side in draw.size))


class ScaleJitter(Resizing):
    """Resize to fit `target_size` times a random factor, keeping the aspect ratio (large-scale jitter).

    Args:
        target_size: (height, width), or one side for both, in pixels, at least 1.
        scale_range: The range of the factor, above 0.
        interpolation: The resampling filter, as for `Resize`.
        antialias: Whether to low-pass filter when downscaling.

    Example:
        >>> T.ScaleJitter((40, 40), scale_range=(2, 2))(torch.zeros(3, 10, 20)).shape
        torch.Size([3, 40, 80])
    """

    target_size = ValidatedAttribute(arguments.size)
    scale_range = ValidatedAttribute(arguments.interval(arguments.POSITIVE))

    def __init__(
        self,
        target_size: SizeArg,
        scale_range: RangeArg = (0.1, 2.0),
        interpolation: InterpolationArg = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        super().__init__(interpolation, antialias)
        self.target_size = target_size
        self.scale_range = scale_range

    @override
    def draw(self, draw: Draw) -> None:
        (height, width), (target_height, target_width) = draw.size, draw.pair(self.target_size)
        self.scale(draw, v.minimum(target_height / height, target_width / width) * draw.value(self.scale_range))


def _check_sides(value: object) -> Any:
    if isinstance(value, Distribution):
        return value.within(arguments.SIDE)
    return arguments.numbers(arguments.SIDE)(value)


class RandomShortestSize(Resizing):
    """Resize the shorter side to a length chosen from a list, keeping the aspect ratio.

    Args:
        min_size: The candidate lengths of the shorter side, or one length, in pixels, at least 1.
        max_size: The limit of the longer side, in pixels, at least 1. It takes precedence over `min_size`.
        interpolation: The resampling filter, as for `Resize`.
        antialias: Whether to low-pass filter when downscaling.

    Example:
        >>> T.RandomShortestSize([20, 30], max_size=32)(torch.zeros(3, 10, 20)).shape
        torch.Size([3, 16, 32])
    """

    min_size = ValidatedAttribute(_check_sides)
    max_size = ValidatedAttribute(arguments.optional(arguments.number(arguments.SIDE)))

    def __init__(
        self,
        min_size: SizeArg,
        max_size: IntArg | None = None,
        interpolation: InterpolationArg = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        super().__init__(interpolation, antialias)
        self.min_size = min_size
        self.max_size = max_size

    @override
    def draw(self, draw: Draw) -> None:
        (height, width), sides = draw.size, self.min_size
        side = v.pick(draw.integer(0, len(sides) - 1), sides) if type(sides) is tuple else draw.value(sides)
        factor = side / v.minimum(height, width)
        if self.max_size is not None:
            factor = v.minimum(factor, draw.value(self.max_size) / v.maximum(height, width))
        self.scale(draw, factor)


class RandomResize(Resizing):
    """Resize the shorter side to a uniformly random length, keeping the aspect ratio.

    Args:
        min_size: The inclusive lower bound of the length, in pixels, at least 1.
        max_size: The exclusive upper bound, in pixels, at least `min_size`.
        interpolation: The resampling filter, as for `Resize`.
        antialias: Whether to low-pass filter when downscaling.

    Example:
        >>> T.RandomResize(20, 40)(torch.zeros(3, 10, 20), seed=0).shape
        torch.Size([3, 36, 72])
    """

    min_size = ValidatedAttribute(arguments.number(arguments.SIDE))
    max_size = ValidatedAttribute(arguments.number(arguments.SIDE))

    def __init__(
        self,
        min_size: IntArg,
        max_size: IntArg,
        interpolation: InterpolationArg = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        super().__init__(interpolation, antialias)
        self.min_size = min_size
        self.max_size = max_size
        if isinstance(self.min_size, int) and isinstance(self.max_size, int) and self.min_size > self.max_size:
            raise ValueError(f"RandomResize: min_size must be at most max_size, got {min_size} and {max_size}")

    @override
    def draw(self, draw: Draw) -> None:
        low = draw.value(self.min_size)
        side = draw.integer(low, v.maximum(draw.value(self.max_size) - 1, low))
        self.resize(draw, *fit_sides(side, None, *draw.size))


class RandomZoomOut(RandomlyApplied):
    """Pad the image to a larger canvas, at a random position, with probability `p`.

    Args:
        fill: The value of the padding, as for `Pad`.
        side_range: The range of the canvas's sides, as a multiple of the image's, at least 1.
        p: The probability of padding, in [0, 1].

    Example:
        >>> T.RandomZoomOut(side_range=(2, 2), p=1)(torch.zeros(3, 10, 20)).shape
        torch.Size([3, 20, 40])
    """

    fill = ValidatedAttribute(arguments.fill)
    side_range = ValidatedAttribute(arguments.interval(Limits(1)))

    def __init__(self, fill: Fill = 0, side_range: RangeArg = (1.0, 4.0), p: FloatArg = 0.5) -> None:
        super().__init__(p)
        self.fill = fill
        self.side_range = side_range

    @override
    def draw_chosen(self, draw: Draw) -> None:
        factor = draw.value(self.side_range)
        padding_y, padding_x = (v.truncated(side * factor) - side for side in draw.size)
        top, left = draw.integer(0, padding_y), draw.integer(0, padding_x)
        draw.pad(left, top, padding_x - left, padding_y - top, fill=self.fill)
