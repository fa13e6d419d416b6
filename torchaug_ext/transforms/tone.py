"""Tone curves and HSV jitter."""

from collections.abc import Sequence
from typing import Any, override

import numpy as np

from torchaug_ext._ir.expr import Expr, Value
from torchaug_ext._ir.ops import LOOKUP_LENGTH, MAX_TILES_PER_SIDE, Op
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Limits, plain
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, Numbers, RangeArg, ValidatedAttribute
from torchaug_ext.transforms.base import RandomlyApplied

_LEVELS = np.linspace(0, 1, LOOKUP_LENGTH)
_check_shift_range = arguments.interval(Limits(-1, 1), arguments.symmetric)
_check_gain_range = arguments.interval(arguments.NON_NEGATIVE, lambda spread: (max(1 - spread, 0), 1 + spread))


def record_curve(draw: Draw, curve: Any, *parameters: Value) -> None:
    """Record the lookup table of `curve(x, *parameters)`, which takes a number or an array of fractions as x."""
    if any(type(parameter) is Expr for parameter in parameters):
        draw.look_up([curve(level, *parameters) for level in _LEVELS.tolist()])
    else:
        draw.look_up(curve(_LEVELS, *parameters).tolist())


def _validate_tables(value: object) -> tuple[tuple[float, ...], ...]:
    rows = plain(value)
    rows = rows if isinstance(rows, list) and rows and isinstance(rows[0], list) else [rows]
    return tuple(map(arguments.numbers(Limits(0, 255), LOOKUP_LENGTH), rows))


class LookupTable(RandomlyApplied):
    """Map each value through a table, with probability `p`. Dtypes other than uint8 interpolate it over their range.

    Args:
        table: 256 values in [0, 255], or a list with one such table for each channel.
        p: The probability of the mapping, in [0, 1].

    Example:
        >>> T.LookupTable([level // 2 for level in range(256)])(torch.full((1, 1, 1), 9, dtype=torch.uint8)).item()
        4
    """

    table = ValidatedAttribute(_validate_tables)

    def __init__(self, table: Numbers | Sequence[Numbers], p: FloatArg = 1.0) -> None:
        super().__init__(p)
        self.table = table

    @override
    def draw_chosen(self, draw: Draw) -> None:
        draw.look_up([level / 255 for row in self.table for level in row])


class RandomGamma(RandomlyApplied):
    """Raise each value, as a fraction of the value range, to a random power, with probability `p`.

    Args:
        gamma: The range of the exponent, above 0. An exponent below 1 brightens.
        p: The probability of the adjustment, in [0, 1].

    Example:
        >>> T.RandomGamma((2, 2), p=1)(torch.tensor([[[0, 128, 255]]], dtype=torch.uint8)).tolist()
        [[[0, 64, 255]]]
    """

    gamma = ValidatedAttribute(arguments.interval(arguments.POSITIVE))

    def __init__(self, gamma: RangeArg = (0.8, 1.2), p: FloatArg = 0.5) -> None:
        super().__init__(p)
        self.gamma = gamma

    @override
    def draw_chosen(self, draw: Draw) -> None:
        record_curve(draw, pow, draw.value(self.gamma))


class RandomBrightnessContrast(RandomlyApplied):
    """Replace each value x, as a fraction of the value range, by `contrast * x + brightness`, with probability `p`.

    Args:
        brightness: The range of the offset, in [-1, 1]. A number b means (-b, b).
        contrast: The range of the factor, at least 0. A number c means (max(0, 1 - c), 1 + c).
        p: The probability of the adjustment, in [0, 1].

    Example:
        >>> adjust = T.RandomBrightnessContrast(brightness=(0.2, 0.2), contrast=(2, 2), p=1)
        >>> adjust(torch.tensor([[[0, 50, 200]]], dtype=torch.uint8)).tolist()
        [[[51, 151, 255]]]
    """

    brightness = ValidatedAttribute(_check_shift_range)
    contrast = ValidatedAttribute(_check_gain_range)

    def __init__(self, brightness: RangeArg = 0.2, contrast: RangeArg = 0.2, p: FloatArg = 0.5) -> None:
        super().__init__(p)
        self.brightness = brightness
        self.contrast = contrast

    @override
    def draw_chosen(self, draw: Draw) -> None:
        record_curve(
            draw, lambda x, gain, shift: gain * x + shift, draw.value(self.contrast), draw.value(self.brightness)
        )


class RandomHSV(RandomlyApplied):
    """Shift the hue, and scale and shift the saturation and the value of HSV. The defaults are YOLO's.

    Args:
        hue: The range of the hue shift, in turns of the color wheel, in [-0.5, 0.5]. A number h means (-h, h).
        saturation_gain: The range of the saturation's factor, at least 0. A number g means (max(0, 1 - g), 1 + g).
        value_gain: The range of the value's factor, in the same form.
        saturation_shift: The range of the offset that is then added to the saturation, in [-1, 1]. A number s means
            (-s, s).
        value_shift: The range of the value's offset, in the same form.
        p: The probability of the adjustment, in [0, 1].

    Example:
        >>> red = torch.tensor([200, 0, 0], dtype=torch.uint8).view(3, 1, 1)
        >>> T.RandomHSV(hue=(1 / 3, 1 / 3), saturation_gain=0, value_gain=(0.5, 0.5))(red).flatten().tolist()
        [0, 100, 0]
    """

    hue = ValidatedAttribute(arguments.interval(Limits(-0.5, 0.5), arguments.symmetric))
    saturation_gain = ValidatedAttribute(_check_gain_range)
    value_gain = ValidatedAttribute(_check_gain_range)
    saturation_shift = ValidatedAttribute(_check_shift_range)
    value_shift = ValidatedAttribute(_check_shift_range)

    def __init__(
        self,
        hue: RangeArg = 0.015,
        saturation_gain: RangeArg = 0.7,
        value_gain: RangeArg = 0.4,
        saturation_shift: RangeArg = 0.0,
        value_shift: RangeArg = 0.0,
        p: FloatArg = 1.0,
    ) -> None:
        super().__init__(p)
        self.hue = hue
        self.saturation_gain = saturation_gain
        self.value_gain = value_gain
        self.saturation_shift = saturation_shift
        self.value_shift = value_shift

    @override
    def draw_chosen(self, draw: Draw) -> None:
        draw.adjust(Op.HUE, draw.value(self.hue))
        ranges = self.saturation_gain, self.saturation_shift, self.value_gain, self.value_shift
        draw.adjust_saturation_and_value(*map(draw.value, ranges))


class CLAHE(RandomlyApplied):
    """Equalize the histograms of tiles with a limit on the contrast, as OpenCV's CLAHE does.

    An RGB image is equalized in the lightness of Lab. Every dtype is computed at 8 bits.

    Args:
        clip_limit: The range of the largest count of a level in a tile, as a multiple of the mean count. 0 is no limit.
        tile_grid_size: The number of tiles as (rows, columns), or one number for both, from 1 to 64.
        p: The probability of the equalization, in [0, 1].

    Example:
        >>> T.CLAHE((0, 0), 1, p=1)(torch.tensor([[[100, 101, 102]]], dtype=torch.uint8)).tolist()
        [[[85, 170, 255]]]
    """

    clip_limit = ValidatedAttribute(arguments.interval(arguments.NON_NEGATIVE))
    tile_grid_size = ValidatedAttribute(arguments.numbers(Limits(1, MAX_TILES_PER_SIDE, is_integer=True), 1, 2))

    def __init__(self, clip_limit: RangeArg = (1.0, 4.0), tile_grid_size: Numbers = (8, 8), p: FloatArg = 0.5) -> None:
        super().__init__(p)
        self.clip_limit = clip_limit
        self.tile_grid_size = tile_grid_size

    @override
    def draw_chosen(self, draw: Draw) -> None:
        draw.equalize_locally(draw.value(self.clip_limit), self.tile_grid_size[0], self.tile_grid_size[-1])
