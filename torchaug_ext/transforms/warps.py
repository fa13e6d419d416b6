"""Rotation, affine and perspective transforms."""

import math
from collections.abc import Sequence
from typing import Any, override

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.geometry import Fill
from torchaug_ext._ir.ops import Border
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Distribution, Limits, plain
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, InterpolationArg, Numbers, RangeArg, ValidatedAttribute
from torchaug_ext.transforms.base import RandomlyApplied, Transform, draw_filter

type Pair = tuple[Value, Value]  # (x, y)
DEGREE = math.pi / 180

BORDERS = {"constant": None, **{border.name.lower(): border for border in Border if border >= Border.EDGE}}
_check_angles = arguments.interval(Limits(-1e9, 1e9), arguments.symmetric)
_check_center = arguments.optional(arguments.numbers(arguments.FINITE, 2))


def affine_matrix(linear: Sequence[Value], output_point: Pair, input_point: Pair) -> tuple[Value, ...]:
    """Return the 2x3 matrix with the 2x2 part `linear` that maps `output_point` to `input_point`."""
    xx, xy, yx, yy = linear
    (x, y), (to_x, to_y) = output_point, input_point
    return xx, xy, to_x - xx * x - xy * y, yx, yy, to_y - yx * x - yy * y


def rotation(degrees: Value) -> tuple[Value, ...]:
    """Return the 2x2 matrix that rotates an image counterclockwise."""
    cos, sin = v.cos(degrees * DEGREE), v.sin(degrees * DEGREE)
    return cos, -sin, sin, cos


def _compute_expanded_length(length: Value, shift: Value, radius: Value) -> Value:
    """Return the pixel count that covers `radius` on both sides of the shifted center, ignoring rounding errors."""
    middle = length / 2 + shift
    return -v.floor(-(middle + radius) + 1e-4) - v.floor(middle - radius + 1e-4)


class _Warping(Transform):
    """A transform with a `padding_mode`: "constant" for the fill, "edge", "reflect", "symmetric" or "wrap"."""

    padding_mode = ValidatedAttribute(arguments.one_of(*BORDERS))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"padding_mode": state.get("padding_mode", "constant")})  # 0.2.0 has none


class RandomRotation(_Warping):
    """Rotate by a random angle.

    Args:
        degrees: The range of the counterclockwise angle, in degrees. A number x means (-x, x).
        interpolation: "nearest", "nearest-exact", "bilinear" or "bicubic", in any form that `Resize` accepts.
        expand: Whether to enlarge the output so that it holds the whole rotated image.
        center: The center of rotation (x, y), in pixels from the top left corner. None means the image's center.
        fill: The value of pixels outside the input, as for `Pad`.
        padding_mode: How to extend the input: "constant" for `fill`, "edge", "reflect", "symmetric" or "wrap".

    Example:
        >>> T.RandomRotation((90, 90))(torch.tensor([[[1, 2], [3, 4]]], dtype=torch.uint8)).tolist()
        [[[2, 4], [1, 3]]]
    """

    degrees = ValidatedAttribute(_check_angles)
    interpolation = ValidatedAttribute(arguments.interpolation(warps=True))
    center = ValidatedAttribute(_check_center)
    fill = ValidatedAttribute(arguments.fill)

    def __init__(
        self,
        degrees: RangeArg,
        interpolation: InterpolationArg = "nearest",
        expand: bool = False,
        center: Numbers | None = None,
        fill: Fill = 0,
        *,
        padding_mode: str = "constant",
    ) -> None:
        super().__init__()
        self.degrees = degrees
        self.interpolation = interpolation
        self.expand = expand
        self.center = center
        self.fill = fill
        self.padding_mode = padding_mode

    @override
    def draw(self, draw: Draw) -> None:
        angle, filter = draw.value(self.degrees), draw_filter(draw, self.interpolation)
        linear = rotation(angle)
        for single in draw.each_image():
            height, width = single.size
            pivot = self.center or (width / 2, height / 2)
            matrix = affine_matrix(linear, pivot, pivot)
            if self.expand:
                xx, xy, x1, yx, yy, y1 = matrix
                x, y = xx * width / 2 + xy * height / 2 + x1, yx * width / 2 + yy * height / 2 + y1
                bounding_width, bounding_height = abs(xx) * width + abs(xy) * height, abs(yx) * width + abs(yy) * height
                is_exact = (angle % 90 == 0) & (self.center is None)
                height, width = (
                    v.where(
                        is_exact,
                        v.rounded(bounding_height),
                        _compute_expanded_length(height, y - height / 2, bounding_height / 2),
                    ),
                    v.where(
                        is_exact,
                        v.rounded(bounding_width),
                        _compute_expanded_length(width, x - width / 2, bounding_width / 2),
                    ),
                )
                matrix = affine_matrix(linear, (width / 2, height / 2), (x, y))
            single.warp(matrix, filter, self.fill, size=(height, width), border=BORDERS[self.padding_mode])


def _check_translation(value: object) -> Any:
    """Return the largest shifts along x and y. A single distribution is sampled once for both."""
    if isinstance(value, Distribution):
        return value.within(arguments.FRACTION)
    return arguments.numbers(arguments.FRACTION, 2, each=arguments.number)(value)


def _check_shear(value: object) -> tuple[Any, ...]:
    """Return the ranges for x and y, from torchvision's 1, 2 or 4 numbers or from one or two ranges."""
    items = plain(value)
    if isinstance(items, list) and len(items) == 4:
        return _check_angles(items[:2]), _check_angles(items[2:])
    if isinstance(items, list) and len(items) == 2 and any(isinstance(item, list | Distribution) for item in items):
        return _check_angles(items[0]), _check_angles(items[1])
    return _check_angles(value), (0.0, 0.0)


class RandomAffine(_Warping):
    """Apply a random rotation, translation, scaling and shear, keeping the size of the image.

    Args:
        degrees: The range of the clockwise angle, in degrees. A number x means (-x, x).
        translate: The largest shifts (x, y), as fractions of the width and the height, in [0, 1].
        scale: The range of the scale factor, above 0.
        shear: The range of the shear along x, in degrees; a number x means (-x, x). Four numbers, or two ranges, give
            the ranges along x and y.
        interpolation: "nearest", "nearest-exact", "bilinear" or "bicubic", in any form that `Resize` accepts.
        fill: The value of pixels outside the input, as for `Pad`.
        center: The fixed point (x, y), in pixels from the top left corner. None means the image's center.
        padding_mode: How to extend the input: "constant" for `fill`, "edge", "reflect", "symmetric" or "wrap".

    Example:
        >>> T.RandomAffine((90, 90))(torch.tensor([[[1, 2], [3, 4]]], dtype=torch.uint8)).tolist()
        [[[3, 1], [4, 2]]]
    """

    degrees = ValidatedAttribute(_check_angles)
    translate = ValidatedAttribute(arguments.optional(_check_translation))
    scale = ValidatedAttribute(arguments.optional(arguments.interval(arguments.POSITIVE)))
    shear = ValidatedAttribute(arguments.optional(_check_shear))
    interpolation = ValidatedAttribute(arguments.interpolation(warps=True))
    fill = ValidatedAttribute(arguments.fill)
    center = ValidatedAttribute(_check_center)

    def __init__(
        self,
        degrees: RangeArg,
        translate: RangeArg | None = None,
        scale: RangeArg | None = None,
        shear: RangeArg | Sequence[RangeArg] | None = None,
        interpolation: InterpolationArg = "nearest",
        fill: Fill = 0,
        center: Numbers | None = None,
        *,
        padding_mode: str = "constant",
    ) -> None:
        super().__init__()
        self.degrees = degrees
        self.translate = translate
        self.scale = scale
        self.shear = shear
        self.interpolation = interpolation
        self.fill = fill
        self.center = center
        self.padding_mode = padding_mode

    @override
    def draw(self, draw: Draw) -> None:
        height, width = draw.size
        angle = draw.value(self.degrees) * DEGREE
        max_offset_x, max_offset_y = draw.pair(self.translate or 0)
        shift_x, shift_y = (
            v.rounded(draw.uniform(-1, 1) * max_offset_x * width),
            v.rounded(draw.uniform(-1, 1) * max_offset_y * height),
        )
        scale = draw.value(self.scale or 1)
        shear_x, shear_y = (degrees * DEGREE for degrees in draw.pair(self.shear or 0))

        # The forward map is rotation * shear_y * shear_x * scale. Without the scale, its determinant is 1.
        xx, yx = v.cos(angle - shear_y) / v.cos(shear_y), v.sin(angle - shear_y) / v.cos(shear_y)
        xy, yy = -xx * v.tan(shear_x) - v.sin(angle), v.cos(angle) - yx * v.tan(shear_x)
        inverse = (yy / scale, -xy / scale, -yx / scale, xx / scale)
        x, y = self.center or (width / 2, height / 2)
        matrix = affine_matrix(inverse, (x + shift_x, y + shift_y), (x, y))
        draw.warp(matrix, draw_filter(draw, self.interpolation), self.fill, border=BORDERS[self.padding_mode])


def _replace_zero(value: Value) -> Value:
    return v.where(value == 0, 1e-9, value)


def _compute_homography(corners: Sequence[Pair], width: Value, height: Value) -> list[Value]:
    """Return the homography from four corners, clockwise from the top left, to a rectangle at the origin."""
    (x0, y0), (x1, y1), (x2, y2), (x3, y3) = corners
    # Heckbert's map from the unit square to the corners, and then its adjugate.
    skew_x, skew_y = x0 - x1 + x2 - x3, y0 - y1 + y2 - y3
    area = _replace_zero((x1 - x2) * (y3 - y2) - (x3 - x2) * (y1 - y2))
    g = (skew_x * (y3 - y2) - (x3 - x2) * skew_y) / area
    h = ((x1 - x2) * skew_y - skew_x * (y1 - y2)) / area
    a, b, d, e = x1 - x0 + g * x1, x3 - x0 + h * x3, y1 - y0 + g * y1, y3 - y0 + h * y3
    depth = _replace_zero(a * e - b * d)
    rows = (
        (width, (e - y0 * h, x0 * h - b, b * y0 - x0 * e)),
        (height, (y0 * g - d, a - x0 * g, x0 * d - a * y0)),
        (1, (d * h - e * g, b * g - a * h, depth)),
    )
    return [v.clip(entry * scale / depth, -1e30, 1e30) for scale, row in rows for entry in row]


class RandomPerspective(_Warping, RandomlyApplied):
    """Apply a perspective warp that moves each corner inwards by a random amount, with probability `p`.

    Args:
        distortion_scale: The largest displacement of a corner, as a fraction of half the side, in [0, 1].
        p: The probability of the warp, in [0, 1].
        interpolation: "nearest", "nearest-exact", "bilinear" or "bicubic", in any form that `Resize` accepts.
        fill: The value of pixels outside the input, as for `Pad`.
        padding_mode: How to extend the input: "constant" for `fill`, "edge", "reflect", "symmetric" or "wrap".

    Example:
        >>> warped = T.RandomPerspective(p=1)(torch.ones(1, 64, 64), seed=0)
        >>> warped[0, 0, 0].item(), warped[0, 32, 32].item()  # a corner is filled, and the center is not
        (0.0, 1.0)
    """

    distortion_scale = ValidatedAttribute(arguments.number(arguments.FRACTION))
    interpolation = ValidatedAttribute(arguments.interpolation(warps=True))
    fill = ValidatedAttribute(arguments.fill)

    def __init__(
        self,
        distortion_scale: FloatArg = 0.5,
        p: FloatArg = 0.5,
        interpolation: InterpolationArg = "bilinear",
        fill: Fill = 0,
        *,
        padding_mode: str = "constant",
    ) -> None:
        super().__init__(p)
        self.distortion_scale = distortion_scale
        self.interpolation = interpolation
        self.fill = fill
        self.padding_mode = padding_mode

    @override
    def draw_chosen(self, draw: Draw) -> None:
        height, width = draw.size
        scale = draw.value(self.distortion_scale)
        max_offset_x, max_offset_y = v.truncated(scale * (width // 2)), v.truncated(scale * (height // 2))
        # As in torchvision, the corners are those of the first and last pixels' indices.
        right, bottom = v.maximum(width - 1, 1), v.maximum(height - 1, 1)
        corners = [
            (abs(x - draw.integer(0, max_offset_x)), abs(y - draw.integer(0, max_offset_y)))
            for x, y in ((0, 0), (right, 0), (right, bottom), (0, bottom))
        ]
        draw.warp(
            _compute_homography(corners, right, bottom),
            draw_filter(draw, self.interpolation),
            self.fill,
            border=BORDERS[self.padding_mode],
        )
