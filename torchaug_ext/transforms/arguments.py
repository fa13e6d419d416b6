"""Validators, which check and normalize a transform's arguments whenever they are set."""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torchvision.transforms import InterpolationMode

from torchaug_ext._ir.ops import MAX_PIXELS, Filter, PadMode
from torchaug_ext._ir.plan import DTYPE_CODES
from torchaug_ext.distributions import Arg, Choice, Distribution, Limits, is_sequence, plain

type Check = Callable[[Any], Any]
type FloatArg = float | Distribution
type IntArg = int | Distribution
type Numbers = float | Sequence[float] | np.ndarray | torch.Tensor
type RangeArg = Numbers | Sequence[FloatArg] | Distribution
type SizeArg = IntArg | Sequence[IntArg] | np.ndarray | torch.Tensor
type InterpolationArg = InterpolationMode | str | int | Sequence[InterpolationMode | str | int] | Choice

NON_NEGATIVE = Limits(0)
POSITIVE = Limits(0, above_low=True)
FRACTION = Limits(0, 1)
FINITE = Limits()
SIDE = Limits(1, MAX_PIXELS, is_integer=True)


class ValidatedAttribute[ValueT]:
    """An attribute that is validated by `check` on assignment. Reads bypass the descriptor."""

    def __init__(self, check: Callable[[Any], ValueT]) -> None:
        self._check = check

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, transform: object, value: Any) -> None:
        try:
            checked = self._check(value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{type(transform).__name__}: {self._name} {error}, got {value!r:.200}") from None
        state = transform.__dict__
        state[self._name] = checked
        public_values = [attribute for name, attribute in state.items() if name[0] != "_"]
        state["_args"] = tuple(each for each in find_distributions(public_values) if isinstance(each, Arg))

    if TYPE_CHECKING:

        def __get__(self, transform: object, owner: type) -> ValueT: ...


def find_distributions(values: Iterable[object]) -> list[Distribution]:
    """Return the distributions among attributes, which may be nested tuples."""
    found = []
    for value in values:
        if isinstance(value, Distribution):
            found.append(value)
        elif type(value) is tuple:
            found += find_distributions(value)
    return found


def optional(check: Check) -> Check:
    """Return a validator that accepts None, or what `check` accepts."""
    return lambda value: None if value is None else check(value)


def number(limits: Limits) -> Check:
    """Return a validator for a number, a distribution or an `Arg` within `limits`."""
    return lambda value: value.within(limits) if isinstance(value, Distribution) else limits.check(value)


probability = number(FRACTION)


def numbers(limits: Limits, *lengths: int, each: Callable[[Limits], Check] = lambda limits: limits.check) -> Check:
    """Return a validator for a tuple with one of `lengths`, or any length. A number counts as a tuple of one."""

    def check(value: object) -> tuple[Any, ...]:
        items = plain(value)
        items = items if isinstance(items, list) else [items]
        if not items or (lengths and len(items) not in lengths):
            raise ValueError(f"must have {' or '.join(map(str, lengths)) or '1 or more'} values")
        return tuple(map(each(limits), items))

    return check


def interval(limits: Limits, around: Callable[[float], tuple[float, float]] | None = None) -> Check:
    """Return a validator for a range (low, high), a distribution or an `Arg`. `around` expands a single number."""

    def check(value: Any) -> Any:
        if isinstance(value, Distribution):
            return value.within(limits)
        ends = numbers(FINITE, *((1, 2) if around else (2,)))(value)
        if around and len(ends) == 1:
            ends = around(NON_NEGATIVE.check(ends[0]))
        low, high = (float(limits.check(end)) for end in ends)
        if low > high:
            raise ValueError("must be a range (low, high) with low <= high")
        return low, high

    return check


def symmetric(radius: float) -> tuple[float, float]:
    """Return the range that a single number means for angles and shifts."""
    return -radius, radius


def size(value: Any) -> Any:
    """Return (height, width), from one side or both. A single distribution is sampled once for both."""
    if isinstance(value, Arg):
        value = dataclasses.replace(value, takes_pairs=True)
    if isinstance(value, Distribution):
        return value.within(SIDE)
    sides = numbers(SIDE, 1, 2, each=number)(value)
    sides = sides * (2 // len(sides))
    if all(isinstance(side, int) for side in sides) and sides[0] * sides[1] > MAX_PIXELS:
        raise ValueError("must be at most 2^28 pixels")
    return sides


def padding(value: Any) -> Any:
    """Return (left, top, right, bottom), from 1, 2 or 4 values. A distribution is sampled once for all sides."""
    limits = Limits(-MAX_PIXELS, MAX_PIXELS, is_integer=True)
    if isinstance(value, Distribution):
        return value.within(limits)
    sides = numbers(limits, 1, 2, 4)(value)
    return sides * (4 // len(sides))


def one_of(*options: object) -> Check:
    """Return a validator that accepts only `options`."""

    def check(value: Any) -> Any:
        if plain(value) not in options:
            raise ValueError(f"must be one of {list(options)}")
        return options[options.index(plain(value))]

    return check


PAD_MODES = {mode.name.lower(): mode for mode in PadMode}
pad_mode = one_of(*PAD_MODES)


def _check_pixel_value(value: object) -> float:
    return value if isinstance(value, float) and not math.isfinite(value) else FINITE.check(value)


# One value, or one for each channel. Float images can hold NaN and infinities too.
pixel_values = numbers(FINITE, each=lambda _: _check_pixel_value)


def keypoint_pairs(value: object) -> tuple[tuple[int, ...], ...]:
    """Return pairs of keypoint indices, in which no index may occur twice."""
    rows = plain(value)
    if not isinstance(rows, list) or not all(isinstance(row, list) and len(row) == 2 for row in rows):
        raise ValueError("must be a list of pairs of indices")
    pairs = tuple(map(numbers(Limits(0, is_integer=True)), rows))
    if len({index for pair in pairs for index in pair}) < 2 * len(pairs):
        raise ValueError("must not contain an index twice")
    return pairs


def fill(value: Any) -> Any:
    """Validate None, a number, one for each channel, or a dict of those by class, with "others" as the default."""
    if isinstance(value, Mapping):
        return {tensor_class: fill(entry) for tensor_class, entry in value.items()}
    if value is None:
        return None
    values = pixel_values(value)
    return values if isinstance(plain(value), list) else values[0]


def dtype(value: object) -> torch.dtype:
    """Validate a dtype that images may have."""
    if not isinstance(value, torch.dtype) or value not in DTYPE_CODES:
        raise ValueError(f"must be one of {list(DTYPE_CODES)}")
    return value


FILTERS = {mode: Filter[mode.name] for mode in InterpolationMode}
_PILLOW_CODES = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")


def interpolation(*, warps: bool = False) -> Check:
    """Return a validator for an `InterpolationMode`, its name, Pillow's code, or a list or `Choice` of those."""
    allowed = [mode.value for mode, code in FILTERS.items() if not warps or code <= Filter.BICUBIC]

    def check_one(value: object) -> InterpolationMode:
        name = value.value if isinstance(value, enum.Enum) else plain(value)
        if isinstance(name, int) and 0 <= name < len(_PILLOW_CODES):
            name = _PILLOW_CODES[name]
        if name not in allowed:
            raise ValueError(f"must be one of {allowed}, an InterpolationMode, Pillow's code, or a list of those")
        return InterpolationMode(name)

    def check(value: Any) -> Any:
        if is_sequence(value):
            value = Choice(value)
        return Choice(list(map(check_one, value.values)), value.p) if isinstance(value, Choice) else check_one(value)

    return check


memory_format = one_of(None, torch.contiguous_format, torch.channels_last)


def labels_getter(value: Any) -> Any:
    """Validate a callable that finds the labels, or "default"."""
    if value != "default" and not callable(value):
        raise ValueError('must be "default" or a callable that finds the labels')
    return value


def device(value: Any) -> torch.device:
    """Return the device for a device or its name."""
    try:
        return torch.device(value)
    except (RuntimeError, TypeError):
        raise ValueError('must be a device, such as "cuda" or "cpu"') from None
