"""Transforms that change colors and tone curves."""

from collections.abc import Sequence
from typing import Any, override

import PIL.Image

from torchaug_ext import values as v
from torchaug_ext._ir.ops import Op
from torchaug_ext._ir.plan import get_max_value
from torchaug_ext._sample import adapters
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Distribution, Limits, plain
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, IntArg, Numbers, RangeArg, ValidatedAttribute
from torchaug_ext.transforms.base import RandomlyApplied, Transform

# The principal components of ImageNet's colors on [0, 1], one to a column.
IMAGENET_EIGENVALUES = (0.2175, 0.0188, 0.0045)
IMAGENET_EIGENVECTORS = ((-0.5675, 0.7192, 0.4009), (-0.5808, -0.0045, -0.8140), (-0.5836, -0.6948, 0.4203))

_JITTER_OPS = (Op.BRIGHTNESS, Op.CONTRAST, Op.SATURATION, Op.HUE)
_factor_range = arguments.interval(arguments.NON_NEGATIVE, lambda spread: (max(1 - spread, 0), 1 + spread))
_hue_range = arguments.interval(Limits(-0.5, 0.5), arguments.symmetric)


def _drop_neutral_range(check: arguments.Check, neutral: float) -> arguments.Check:
    return arguments.optional(lambda value: None if (checked := check(value)) == (neutral, neutral) else checked)


class ColorJitter(Transform):
    """Randomly change the brightness, contrast, saturation and hue, in a random order.

    A range, a distribution or an `Arg` gives the factor itself. None disables an adjustment.

    Args:
        brightness: The range of the brightness factor, at least 0. A number x means (max(0, 1 - x), 1 + x).
        contrast: The range of the contrast factor, in the same form.
        saturation: The range of the saturation factor, in the same form.
        hue: The range of the hue shift, in turns of the color wheel, in [-0.5, 0.5]. A number x means (-x, x).

    Example:
        >>> pixel = torch.tensor([100, 50, 20], dtype=torch.uint8).view(3, 1, 1)
        >>> T.ColorJitter(brightness=(2, 2))(pixel).flatten().tolist()
        [200, 100, 40]
    """

    brightness = ValidatedAttribute(_drop_neutral_range(_factor_range, 1))
    contrast = ValidatedAttribute(_drop_neutral_range(_factor_range, 1))
    saturation = ValidatedAttribute(_drop_neutral_range(_factor_range, 1))
    hue = ValidatedAttribute(_drop_neutral_range(_hue_range, 0))

    def __init__(
        self,
        brightness: RangeArg | None = None,
        contrast: RangeArg | None = None,
        saturation: RangeArg | None = None,
        hue: RangeArg | None = None,
    ) -> None:
        super().__init__()
        self.brightness = brightness
        self.contrast = contrast
        self.saturation = saturation
        self.hue = hue

    @override
    def draw(self, draw: Draw) -> None:
        steps = []
        for op, argument in zip(_JITTER_OPS, (self.brightness, self.contrast, self.saturation, self.hue), strict=True):
            if argument is not None:
                steps.append((op, draw.value(argument)))
        draw.adjust_in_turn(v.reordered(steps, draw.permutation(len(steps))))


def _check_basis(value: object) -> tuple[tuple[float, ...], ...]:
    rows = plain(value)
    if not isinstance(rows, list) or len(rows) != 3:
        raise ValueError("must be a 3x3 matrix with a component in each column")
    return tuple(map(arguments.numbers(arguments.FINITE, 3), rows))


class PCALighting(Transform):
    """Add AlexNet's lighting noise, `eigvec @ (eigval * alpha)` with a Gaussian `alpha`, to every pixel.

    The basis is for colors in [0, 1], whatever the dtype, and defaults to ImageNet's. A gray image gets the mean of the
    three offsets.

    Args:
        alphastd: The standard deviation of each component of `alpha`, at least 0.
        eigval: The three eigenvalues.
        eigvec: A 3x3 matrix with one eigenvector in each column.

    Example:
        >>> pixel = torch.full((3, 1, 1), 100, dtype=torch.uint8)
        >>> T.PCALighting(0.5)(pixel, seed=0).flatten().tolist()
        [98, 98, 100]
    """

    alphastd = ValidatedAttribute(arguments.number(arguments.NON_NEGATIVE))
    eigval = ValidatedAttribute(arguments.numbers(arguments.FINITE, 3))
    eigvec = ValidatedAttribute(_check_basis)

    def __init__(
        self,
        alphastd: FloatArg = 0.1,
        eigval: Numbers = IMAGENET_EIGENVALUES,
        eigvec: Sequence[Sequence[float]] | Numbers = IMAGENET_EIGENVECTORS,
    ) -> None:
        super().__init__()
        self.alphastd = alphastd
        self.eigval = eigval
        self.eigvec = eigvec

    @override
    def draw(self, draw: Draw) -> None:
        std = draw.value(self.alphastd)
        (a, b, c), (first, second, third) = draw.normals(3), self.eigval
        a, b, c = a * (std * first), b * (std * second), c * (std * third)
        offsets = [x * a + y * b + z * c for x, y, z in self.eigvec]
        for single in draw.each_image():
            single.offset([v.total(offsets) / 3] if single.images[0].channels == 1 else offsets)


def _convert_pil_modes(draw: Draw, mode: str) -> None:
    """Convert PIL images with a palette, alpha or another color space to `mode`, with Pillow."""

    def convert(image: Any) -> Any:
        needs_conversion = isinstance(image, PIL.Image.Image) and image.mode not in ("L", "RGB")
        return adapters.to_mode(image, mode) if needs_conversion else image

    if any(images.mode not in (None, "L", "RGB") for images in draw.images):
        draw.map_images(convert, f"convert({mode!r})", keeps_geometry=True)


class Grayscale(Transform):
    """Convert images to grayscale.

    Args:
        num_output_channels: 1, or 3 for three equal channels.

    Example:
        >>> red = torch.tensor([255, 0, 0], dtype=torch.uint8).view(3, 1, 1)
        >>> T.Grayscale()(red).tolist()
        [[[76]]]
    """

    _is_deterministic = True

    num_output_channels = ValidatedAttribute(arguments.one_of(1, 3))

    def __init__(self, num_output_channels: int = 1) -> None:
        super().__init__()
        self.num_output_channels = num_output_channels

    @override
    def draw(self, draw: Draw) -> None:
        _convert_pil_modes(draw, "L")
        draw.grayscale(self.num_output_channels)


class RandomGrayscale(RandomlyApplied):
    """Convert images to grayscale with probability `p`, keeping the number of channels.

    Args:
        p: The probability of the conversion, in [0, 1].

    Example:
        >>> red = torch.tensor([255, 0, 0], dtype=torch.uint8).view(3, 1, 1)
        >>> T.RandomGrayscale(p=1)(red).flatten().tolist()
        [76, 76, 76]
    """

    def __init__(self, p: FloatArg = 0.1) -> None:
        super().__init__(p)

    @override
    def draw_chosen(self, draw: Draw) -> None:
        draw.grayscale()


class RGB(Transform):
    """Expand a gray image to three equal channels, and convert a PIL image of any mode to RGB.

    Example:
        >>> T.RGB()(torch.zeros(1, 4, 6)).shape
        torch.Size([3, 4, 6])
    """

    _is_deterministic = True

    @override
    def draw(self, draw: Draw) -> None:
        _convert_pil_modes(draw, "RGB")
        for single in draw.each_image():
            if single.images[0].channels == 2:
                single.fail("needs 1 channel, or 3 or more, got 2", TypeError)
            if single.images[0].channels == 1:
                single.select_channels((0, 0, 0))


def _permute_channels(draw: Draw) -> None:
    counts = {images.channels for images in draw.images}
    if len(counts) > 1:
        draw.fail(f"all images of a sample must have the same number of channels, got {sorted(counts)}")
    draw.select_channels(draw.permutation(counts.pop()))


class RandomChannelPermutation(Transform):
    """Randomly permute the channels.

    Example:
        >>> pixel = torch.tensor([10, 20, 30], dtype=torch.uint8).view(3, 1, 1)
        >>> T.RandomChannelPermutation()(pixel, seed=0).flatten().tolist()
        [20, 30, 10]
    """

    @override
    def draw(self, draw: Draw) -> None:
        if scope := draw.where(True):  # a scope, since the number of draws depends on the image
            _permute_channels(scope)


class RandomPhotometricDistort(Transform):
    """Apply SSD's color distortion: brightness, contrast, saturation, hue and a channel permutation.

    Args:
        brightness: The range of the brightness factor, at least 0. A number x means (max(0, 1 - x), 1 + x).
        contrast: The range of the contrast factor, in the same form.
        saturation: The range of the saturation factor, in the same form.
        hue: The range of the hue shift, in turns of the color wheel, in [-0.5, 0.5]. A number x means (-x, x).
        p: The probability of each of the five operations, in [0, 1].

    Example:
        >>> pixel = torch.tensor([100, 50, 20], dtype=torch.uint8).view(3, 1, 1)
        >>> T.RandomPhotometricDistort(p=1)(pixel, seed=0).flatten().tolist()
        [116, 50, 17]
    """

    brightness = ValidatedAttribute(_factor_range)
    contrast = ValidatedAttribute(_factor_range)
    saturation = ValidatedAttribute(_factor_range)
    hue = ValidatedAttribute(_hue_range)
    p = ValidatedAttribute(arguments.probability)

    def __init__(
        self,
        brightness: RangeArg = (0.875, 1.125),
        contrast: RangeArg = (0.5, 1.5),
        saturation: RangeArg = (0.5, 1.5),
        hue: RangeArg = (-0.05, 0.05),
        p: FloatArg = 0.5,
    ) -> None:
        super().__init__()
        self.brightness = brightness
        self.contrast = contrast
        self.saturation = saturation
        self.hue = hue
        self.p = p

    @override
    def draw(self, draw: Draw) -> None:
        p = draw.value(self.p)
        has_contrast, order = draw.coin(p), draw.uniform()
        for condition, op, argument in (
            (draw.coin(p), Op.BRIGHTNESS, self.brightness),
            (has_contrast & (order < 0.5), Op.CONTRAST, self.contrast),
            (draw.coin(p), Op.SATURATION, self.saturation),
            (draw.coin(p), Op.HUE, self.hue),
            (has_contrast & (order >= 0.5), Op.CONTRAST, self.contrast),
        ):
            if chosen := draw.where(condition):
                chosen.adjust(op, chosen.value(argument))
        if chosen := draw.where(draw.coin(p)):
            _permute_channels(chosen)


class RandomInvert(RandomlyApplied):
    """Invert the colors with probability `p`.

    Args:
        p: The probability of the inversion, in [0, 1].

    Example:
        >>> T.RandomInvert(p=1)(torch.tensor([[[0, 55, 255]]], dtype=torch.uint8)).tolist()
        [[[255, 200, 0]]]
    """

    @override
    def draw_chosen(self, draw: Draw) -> None:
        draw.invert()


class RandomAutocontrast(RandomlyApplied):
    """Rescale each channel so that it spans the full value range, with probability `p`.

    Args:
        p: The probability of the rescaling, in [0, 1].

    Example:
        >>> T.RandomAutocontrast(p=1)(torch.tensor([[[100, 110, 150]]], dtype=torch.uint8)).tolist()
        [[[0, 51, 255]]]
    """

    @override
    def draw_chosen(self, draw: Draw) -> None:
        draw.autocontrast()


class RandomEqualize(RandomlyApplied):
    """Equalize each channel's histogram with probability `p`.

    Args:
        p: The probability of the equalization, in [0, 1].

    Example:
        >>> image = torch.tensor([100, 101, 102, 103], dtype=torch.uint8).expand(1, 255, 4)
        >>> T.RandomEqualize(p=1)(image)[0, 0].tolist()
        [0, 85, 170, 255]
    """

    @override
    def draw_chosen(self, draw: Draw) -> None:
        draw.equalize()


class RandomPosterize(RandomlyApplied):
    """Keep only the most significant bits of each value, with probability `p`.

    Args:
        bits: The number of bits to keep out of 8, in [0, 8].
        p: The probability of the posterization, in [0, 1].

    Example:
        >>> T.RandomPosterize(2, p=1)(torch.tensor([[[63, 100, 255]]], dtype=torch.uint8)).tolist()
        [[[0, 64, 192]]]
    """

    bits = ValidatedAttribute(arguments.number(Limits(0, 8, is_integer=True)))

    def __init__(self, bits: IntArg, p: FloatArg = 0.5) -> None:
        super().__init__(p)
        self.bits = bits

    @override
    def draw_chosen(self, draw: Draw) -> None:
        draw.posterize(draw.value(self.bits))


class RandomSolarize(RandomlyApplied):
    """Invert the values at or above a threshold, with probability `p`.

    Args:
        threshold: The lowest value to invert, in the image's own units: at most 255 for uint8, and 1 for floats.
        p: The probability of the solarization, in [0, 1].

    Example:
        >>> T.RandomSolarize(128, p=1)(torch.tensor([[[100, 200, 255]]], dtype=torch.uint8)).tolist()
        [[[100, 55, 0]]]
    """

    threshold = ValidatedAttribute(arguments.number(arguments.FINITE))

    def __init__(self, threshold: FloatArg, p: FloatArg = 0.5) -> None:
        super().__init__(p)
        self.threshold = threshold

    @override
    def draw_chosen(self, draw: Draw) -> None:
        threshold = draw.value(self.threshold)
        for single in draw.each_image():
            dtype = single.images[0].dtype
            max_value = get_max_value(dtype)
            if not isinstance(self.threshold, Distribution) and threshold > max_value:
                single.fail(f"threshold must be at most {max_value} for {dtype}, got {threshold}")
            single.solarize(threshold / max_value)
