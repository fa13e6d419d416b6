"""Blur, sharpness and noise."""

import math
from collections.abc import Iterable, Sequence
from typing import override

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Expr, Value
from torchaug_ext._ir.ops import MAX_MEDIAN_SIZE, Op, PadMode
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Limits
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, Numbers, RangeArg, ValidatedAttribute
from torchaug_ext.transforms.base import RandomlyApplied, Transform

_MAX_KERNEL_SIZE = 4095
_MAX_BOX_SIDE = 63
_MAX_RADIUS = 100
_DEFAULT_TRACED_RADIUS = 3
_MAX_TRACED_RADIUS = 10


def _to_constant_range(value: float) -> tuple[float, float]:
    return value, value


def _check_kernel_size(value: object) -> tuple[int, ...]:
    sides = arguments.numbers(Limits(1, _MAX_KERNEL_SIZE, is_integer=True), 1, 2)(value)
    if any(side % 2 == 0 for side in sides):
        raise ValueError("must be odd")
    return sides * (2 // len(sides))


def _create_side_range_check(max_side: int) -> arguments.Check:
    def check(value: object) -> tuple[int, ...]:
        smallest, largest = _check_kernel_size(value)
        if not smallest <= largest <= max_side:
            raise ValueError(f"must be (smallest, largest), and at most {max_side}")
        return smallest, largest

    return check


def draw_radius(draw: Draw, side_range: Sequence[float]) -> Value:
    """Return the radius of a square whose odd side is uniform in `side_range`."""
    return draw.integer(int(side_range[0]) // 2, int(side_range[1]) // 2)


def compute_gaussian_kernel(length: int, sigma: Value) -> list[Value]:
    """Return an odd number of weights that sum to 1."""
    half = [v.exp(-0.5 * (distance / sigma) ** 2) for distance in range(1, length // 2 + 1)]
    center = 1 / (1 + 2 * v.total(half))
    half = [weight * center for weight in half]
    return [*reversed(half), center, *half]


class GaussianBlur(Transform):
    """Blur with a Gaussian kernel whose standard deviation is random. The borders are reflected.

    Args:
        kernel_size: (width, height) of the kernel, or one side for both, in pixels. Each is odd and in [1, 4095].
        sigma: The standard deviation or its range, in pixels, above 0.

    Example:
        >>> impulse = torch.tensor([[[0, 0, 100, 0, 0]]], dtype=torch.uint8)
        >>> T.GaussianBlur((3, 1), sigma=1.0)(impulse).tolist()
        [[[0, 27, 45, 27, 0]]]
    """

    kernel_size = ValidatedAttribute(_check_kernel_size)
    sigma = ValidatedAttribute(arguments.interval(Limits(1e-9), _to_constant_range))

    def __init__(self, kernel_size: Numbers, sigma: RangeArg = (0.1, 2.0)) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.sigma = sigma

    @override
    def draw(self, draw: Draw) -> None:
        sigma = draw.value(self.sigma)
        width, height = self.kernel_size
        kernel_x = compute_gaussian_kernel(width, sigma)
        draw.convolve(kernel_x, kernel_x if height == width else compute_gaussian_kernel(height, sigma))


class BoxBlur(RandomlyApplied):
    """Replace each pixel by the mean of a square around it, with probability `p`.

    Args:
        kernel_size: The side of the square or its inclusive range, in pixels. Each value is odd and in [1, 63].
        p: The probability of the blur, in [0, 1].

    Example:
        >>> line = torch.tensor([0, 0, 90, 0, 0], dtype=torch.uint8).expand(1, 3, 5)
        >>> T.BoxBlur(3, p=1)(line)[0, 1].tolist()
        [0, 30, 30, 30, 0]
    """

    kernel_size = ValidatedAttribute(_create_side_range_check(_MAX_BOX_SIDE))

    def __init__(self, kernel_size: Numbers = (3, 7), p: FloatArg = 0.5) -> None:
        super().__init__(p)
        self.kernel_size = kernel_size

    @override
    def draw_chosen(self, draw: Draw) -> None:
        for radius, chosen in draw.branches(draw_radius(draw, self.kernel_size)):
            weights = [1 / (2 * radius + 1)] * (2 * radius + 1)
            chosen.convolve(weights, weights)


class MedianBlur(RandomlyApplied):
    """Replace each value by the median of a square around it, which removes impulse noise and keeps edges.

    Args:
        kernel_size: The side of the square or its inclusive range, in pixels. Each value is odd and in [1, 15].
        p: The probability of the blur, in [0, 1].

    Example:
        >>> T.MedianBlur(3, p=1)(torch.tensor([[[1, 1, 200, 1, 1]]], dtype=torch.uint8)).tolist()
        [[[1, 1, 1, 1, 1]]]
    """

    kernel_size = ValidatedAttribute(_create_side_range_check(MAX_MEDIAN_SIZE))

    def __init__(self, kernel_size: Numbers = (3, 7), p: FloatArg = 0.5) -> None:
        super().__init__(p)
        self.kernel_size = kernel_size

    @override
    def draw_chosen(self, draw: Draw) -> None:
        draw.median_blur(2 * draw_radius(draw, self.kernel_size) + 1)


def record_motion_blur(draw: Draw, radius: int, degrees: float, direction: float, is_shifted: bool) -> None:
    """Record the mean of the pixels on a line, which is rasterized from one point for each row of the kernel."""
    side, angle = 2 * radius + 1, math.radians(degrees)
    shift_x, shift_y = (float(draw.uniform(-0.5, 0.5)) * radius if is_shifted else 0 for _ in "xy")
    start, end = radius * (max(direction, 0) - 1), radius * (min(direction, 0) + 1)
    pixels = {
        tuple(
            min(max(round(radius + slope * (start + (end - start) * index / max(side - 1, 1)) + shift), 0), side - 1)
            for slope, shift in ((math.sin(angle), shift_y), (math.cos(angle), shift_x))
        )
        for index in range(side)
    }
    draw.filter_2d([[((y, x) in pixels) / len(pixels) for x in range(side)] for y in range(side)])


class MotionBlur(RandomlyApplied):
    """Average along a short line, as a moving camera does. Boxes and masks stay as they are.

    Args:
        kernel_size: The length of the line or its inclusive range, in pixels. Each value is odd and in [1, 63].
        degrees: The range of the line's angle, in degrees clockwise from the x axis. A number d means (-d, d).
        direction: The range of the line's asymmetry, in [-1, 1]. At 0 it is centered on the pixel, and at ±1 only
            one half of it is left. A number d means (-d, d).
        p: The probability of the blur, in [0, 1].

    Example:
        >>> T.MotionBlur(3, degrees=0, p=1)(torch.tensor([[[0, 0, 90, 0, 0]]], dtype=torch.uint8)).tolist()
        [[[0, 30, 30, 30, 0]]]
    """

    kernel_size = ValidatedAttribute(_create_side_range_check(_MAX_BOX_SIDE))
    degrees = ValidatedAttribute(arguments.interval(Limits(-1e9, 1e9), arguments.symmetric))
    direction = ValidatedAttribute(arguments.interval(Limits(-1, 1), arguments.symmetric))

    def __init__(
        self, kernel_size: Numbers = (3, 7), degrees: RangeArg = 180, direction: RangeArg = 0, p: FloatArg = 0.5
    ) -> None:
        super().__init__(p)
        self.kernel_size = kernel_size
        self.degrees = degrees
        self.direction = direction

    @override
    def draw_chosen(self, draw: Draw) -> None:
        radius, degrees = int(draw_radius(draw, self.kernel_size)), float(draw.value(self.degrees))
        record_motion_blur(draw, radius, degrees, float(draw.value(self.direction)), is_shifted=False)


class Sharpen(RandomlyApplied):
    """Blend the image with its correlation with a 3x3 kernel of -1 whose center is 8 + `lightness`.

    Args:
        alpha: The range of the filtered image's weight, in [0, 1].
        lightness: The range of the kernel's sum, at least 0. At 1, flat areas keep their values.
        p: The probability of the sharpening, in [0, 1].

    Example:
        >>> T.Sharpen((0.5, 0.5), (1, 1), p=1)(torch.tensor([[[50, 50, 60, 60]]], dtype=torch.uint8)).tolist()
        [[[50, 35, 75, 60]]]
    """

    alpha = ValidatedAttribute(arguments.interval(arguments.FRACTION))
    lightness = ValidatedAttribute(arguments.interval(arguments.NON_NEGATIVE))

    def __init__(self, alpha: RangeArg = (0.2, 0.5), lightness: RangeArg = (0.5, 1.0), p: FloatArg = 0.5) -> None:
        super().__init__(p)
        self.alpha = alpha
        self.lightness = lightness

    @override
    def draw_chosen(self, draw: Draw) -> None:
        record_sharpening(draw, draw.value(self.alpha), draw.value(self.lightness))


def record_sharpening(draw: Draw, alpha: Value, lightness: Value) -> None:
    """Record the filter of `Sharpen`."""
    edge = [-alpha] * 3
    draw.filter_2d([edge, [-alpha, 1 + alpha * (7 + lightness), -alpha], edge])
    for single in draw.each_image():
        if single.images[0].dtype.is_floating_point:
            single.offset([0])  # clamps to [0, 1], as integers saturate


def _convolve(first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
    result: list[Value] = [0.0] * (len(first) + len(second) - 1)
    for i, a in enumerate(first):
        for j, b in enumerate(second):
            result[i + j] = result[i + j] + a * b
    return result


def _get_box_radius(variance: Value) -> Value:
    return v.floor((v.sqrt(12 * variance + 1) - 1) / 2)


def pillow_blur(draw: Draw, radius: Value, max_radius: float = _DEFAULT_TRACED_RADIUS) -> None:
    """Record Pillow's Gaussian blur: three box filters whose ends are weighted to give the variance.

    The kernel's length depends on `radius`, so a program has one branch for each length up to that of `max_radius`.
    """
    variance = radius * radius / 3
    box_radius = _get_box_radius(variance)
    lengths: Iterable[int] = [box_radius]
    if type(box_radius) is Expr:
        lengths = range(_get_box_radius(min(max_radius, _MAX_TRACED_RADIUS) ** 2 / 3) + 1)
        draw.fail_where(box_radius >= len(lengths), "no branch fits")  # only makes this call run eagerly
    for length in lengths:
        if chosen := draw.restrict(box_radius == length):
            end = (2 * length + 1) * (length * (length + 1) - 3 * variance) / (6 * (variance - (length + 1) ** 2))
            taps = range(-length - 1, length + 2)
            box = [v.clip(length + end + 1 - abs(tap), 0, 1) / (2 * (length + end) + 1) for tap in taps]
            weights = _convolve(_convolve(box, box), box)
            # Repeating the edge in each of three short passes equals mirroring it once.
            chosen.convolve(weights, weights, PadMode.SYMMETRIC)


class PillowBlur(Transform):
    """Apply the blur of `PIL.ImageFilter.GaussianBlur` with a random radius, as MoCo and DeiT III do.

    Args:
        radius: The standard deviation or its range, in pixels, in [0, 100].

    Example:
        >>> line = torch.tensor([0, 0, 0, 100, 0, 0, 0], dtype=torch.uint8).expand(1, 7, 7)
        >>> T.PillowBlur(1.0)(line)[0, 3].tolist()
        [0, 6, 24, 41, 24, 6, 0]
    """

    radius = ValidatedAttribute(arguments.interval(Limits(0, _MAX_RADIUS), _to_constant_range))

    def __init__(self, radius: RangeArg = (0.1, 2.0)) -> None:
        super().__init__()
        self.radius = radius

    @override
    def draw(self, draw: Draw) -> None:
        max_radius = self.radius[1] if type(self.radius) is tuple else _DEFAULT_TRACED_RADIUS
        pillow_blur(draw, draw.value(self.radius), max_radius)


class RandomAdjustSharpness(RandomlyApplied):
    """Sharpen or blur with probability `p`.

    Args:
        sharpness_factor: At least 0. A factor of 0 gives the blurred image, 1 the original, and more sharpens it.
        p: The probability of the adjustment, in [0, 1].

    Example:
        >>> edge = torch.tensor([50, 50, 150, 150], dtype=torch.uint8).expand(1, 3, 4)
        >>> T.RandomAdjustSharpness(2, p=1)(edge)[0, 1].tolist()
        [50, 27, 173, 150]
    """

    sharpness_factor = ValidatedAttribute(arguments.number(arguments.NON_NEGATIVE))

    def __init__(self, sharpness_factor: FloatArg, p: FloatArg = 0.5) -> None:
        super().__init__(p)
        self.sharpness_factor = sharpness_factor

    @override
    def draw_chosen(self, draw: Draw) -> None:
        draw.adjust(Op.SHARPNESS, draw.value(self.sharpness_factor))


class GaussianNoise(Transform):
    """Add independent Gaussian noise to each value.

    Args:
        mean: The mean of the noise, as a fraction of the value range.
        sigma: The standard deviation of the noise, as a fraction of the value range, at least 0.
        clip: Whether to clamp float results to [0, 1]. Integer images always saturate.

    Example:
        >>> noisy = T.GaussianNoise(sigma=0.1)(torch.full((3, 64, 64), 0.5), seed=0)
        >>> round(noisy.mean().item(), 2), round(noisy.std().item(), 2)
        (0.5, 0.1)
    """

    mean = ValidatedAttribute(arguments.number(arguments.FINITE))
    sigma = ValidatedAttribute(arguments.number(arguments.NON_NEGATIVE))

    def __init__(self, mean: FloatArg = 0.0, sigma: FloatArg = 0.1, clip: bool = True) -> None:
        super().__init__()
        self.mean = mean
        self.sigma = sigma
        self.clip = clip

    @override
    def draw(self, draw: Draw) -> None:
        draw.add_noise(draw.value(self.mean), draw.value(self.sigma), clip=bool(self.clip))
