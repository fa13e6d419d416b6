"""Distributions and call-time arguments, which a transform accepts in place of a range or a magnitude."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, override

import numpy as np
import torch

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Value

__all__ = ["Arg", "Choice", "LogUniform", "Normal", "PerSample", "Uniform"]

_MAX_RANGE_LENGTH = 2**16  # bounds the memory of a range that is converted to a list


def is_sequence(value: object) -> bool:
    """Return whether `value` is a sequence other than a string."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def plain(value: Any) -> Any:
    """Convert NumPy and torch values to Python numbers and lists, at any depth."""
    if type(value) in (int, float):
        return value
    if isinstance(value, range) and value[_MAX_RANGE_LENGTH:]:
        raise ValueError(f"must have at most {_MAX_RANGE_LENGTH} values")
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if is_sequence(value):
        return [plain(item) for item in value]
    return value


@dataclass(frozen=True)
class Limits:
    """The values that an argument may take."""

    low: float = -math.inf
    high: float = math.inf
    is_integer: bool = False
    above_low: bool = False  # `low` itself is not allowed

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"is_integer" if name == "whole" else name: value for name, value in state.items()})  # 0.2.0

    def __str__(self) -> str:
        noun = "an integer" if self.is_integer else "a finite number"
        if self.high < math.inf:
            return f"{noun} in {'(' if self.above_low else '['}{self.low:.10g}, {self.high:.10g}]"
        if self.low > -math.inf:
            return f"{noun} {'above' if self.above_low else 'of at least'} {self.low:g}"
        return noun

    def check(self, value: object) -> Any:
        """Return `value` as a Python number. Raise TypeError or ValueError if it is not allowed."""
        number = plain(value)
        if isinstance(number, list) and len(number) == 1:
            number = number[0]
        if not isinstance(number, int | float):
            raise TypeError(f"must be {self}")
        in_range = self.low <= number <= self.high and not (self.above_low and number == self.low)
        if not (in_range and math.isfinite(number)) or (self.is_integer and number != int(number)):
            raise ValueError(f"must be {self}")
        return int(number) if self.is_integer else number


_ANY = Limits()


class Source(Protocol):
    """The random generator from which distributions are sampled."""

    def uniform(self, low: Value = ..., high: Value = ...) -> Value: ...
    def integer(self, low: Value, high: Value) -> Value: ...
    def normal(self, mean: Value = ..., std: Value = ...) -> Value: ...
    def choice(self, weights: Sequence[float]) -> Value: ...
    def argument(self, name: str) -> Value: ...


@dataclass(frozen=True)
class Distribution:
    """A value that is sampled independently for each sample."""

    limits: Limits = field(default=_ANY, kw_only=True, repr=False, compare=False)

    def within(self, limits: Limits) -> Self:
        """Return this distribution for an argument with `limits`. Raise ValueError if it could exceed them."""
        for value in self._get_bounds():
            limits.check(value)
        return dataclasses.replace(self, limits=limits)

    def sample(self, source: Source) -> Value:
        """Return one value for each of the source's samples."""
        raise NotImplementedError

    def _get_bounds(self) -> Sequence[float]:
        return ()

    def _validate_field(self, name: str, limits: Limits = _ANY) -> None:
        value = getattr(self, name)
        try:
            object.__setattr__(self, name, limits.check(value))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{type(self).__name__}: {name} {error}, got {value!r}") from None


@dataclass(frozen=True)
class Uniform(Distribution):
    """A uniform distribution, sampled independently for each sample.

    For an integer argument, both bounds are inclusive.

    Args:
        low: The lower bound, in the units and within the range of the argument that it is passed as.
        high: The upper bound, at least `low`.
        limits: The range of that argument. The transform sets it.

    Example:
        >>> crop = T.CenterCrop(T.Uniform(2, 8))
        >>> [crop(torch.zeros(3, 8, 8), seed=seed).shape[-1] for seed in range(5)]
        [7, 2, 5, 2, 7]
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        self._validate_field("low")
        self._validate_field("high", Limits(self.low))

    @override
    def sample(self, source: Source) -> Value:
        return (source.integer if self.limits.is_integer else source.uniform)(self.low, self.high)

    @override
    def _get_bounds(self) -> Sequence[float]:
        return self.low, self.high


@dataclass(frozen=True)
class LogUniform(Uniform):
    """A distribution whose logarithm is uniform, so that `LogUniform(0.5, 2)` halves as often as it doubles.

    Args:
        low: The lower bound, above 0, in the units and within the range of the argument that it is passed as.
        high: The upper bound, at least `low`.
        limits: The range of that argument. The transform sets it.

    Example:
        >>> jitter = T.ColorJitter(brightness=T.LogUniform(0.5, 2))
        >>> T.Batched(jitter)(torch.full((4, 1, 1, 1), 100, dtype=torch.uint8), seed=0).flatten().tolist()
        [54, 79, 50, 88]
    """

    def __post_init__(self) -> None:
        self._validate_field("low", Limits(0, above_low=True))
        super().__post_init__()

    @override
    def sample(self, source: Source) -> Value:
        value = v.exp(source.uniform(math.log(self.low), math.log(self.high)))
        return v.rounded(value) if self.limits.is_integer else value


@dataclass(frozen=True)
class Normal(Distribution):
    """A Gaussian distribution, clipped to the range of the argument that it is passed as.

    Args:
        mean: The mean, in the units and within the range of that argument.
        std: The standard deviation, at least 0.
        limits: The range of that argument. The transform sets it.

    Example:
        >>> jitter = T.ColorJitter(brightness=T.Normal(1, 0.1))
        >>> T.Batched(jitter)(torch.full((4, 1, 1, 1), 100, dtype=torch.uint8), seed=0).flatten().tolist()
        [98, 109, 99, 95]
    """

    mean: float
    std: float

    def __post_init__(self) -> None:
        self._validate_field("mean")
        self._validate_field("std", Limits(0))

    @override
    def sample(self, source: Source) -> Value:
        low = self.limits.low + (1e-6 if self.limits.above_low else 0)
        value = v.clip(source.normal(self.mean, self.std), low, self.limits.high)
        return v.rounded(value) if self.limits.is_integer else value

    @override
    def within(self, limits: Limits) -> "Normal":
        dataclasses.replace(limits, is_integer=False).check(self.mean)
        return super().within(limits)


@dataclass(frozen=True)
class Choice(Distribution):
    """A categorical distribution over a list of values.

    Args:
        values: At least one value, each within the range of the argument that it is passed as.
        p: One weight for each value, at least 0 and not all 0. They are normalized. None means equal weights.
        limits: The range of that argument. The transform sets it.

    Example:
        >>> resize = T.Resize(T.Choice([16, 32]))
        >>> [resize(torch.zeros(3, 8, 8), seed=seed).shape[-1] for seed in range(5)]
        [32, 16, 16, 16, 32]
    """

    values: Sequence[Any]
    p: Sequence[float] | None = None

    def __post_init__(self) -> None:
        values, weights = plain(self.values), plain(self.p)
        if not isinstance(values, list) or not values:
            raise ValueError(f"Choice: values must be a list that is not empty, got {self.values!r}")
        if weights is not None and not are_weights(weights, len(values)):
            raise ValueError(f"Choice: p must be {len(values)} weights that are not all 0, got {self.p!r}")
        object.__setattr__(self, "values", tuple(values))
        object.__setattr__(self, "p", weights and tuple(weights))

    @override
    def within(self, limits: Limits) -> "Choice":
        return Choice([limits.check(value) for value in self.values], self.p, limits=limits)

    @override
    def sample(self, source: Source) -> Value:
        return v.pick(source.choice(self.p or [1] * len(self.values)), self.values)


def are_weights(weights: object, count: int) -> bool:
    """Return whether `weights` is a list of `count` finite, non-negative weights with a positive sum."""
    return (
        isinstance(weights, list)
        and len(weights) == count
        and all(isinstance(weight, int | float) and 0 <= weight < math.inf for weight in weights)
        and sum(weights) > 0
    )


@dataclass(frozen=True)
class Arg(Distribution):
    """A placeholder for an argument whose value is passed as a keyword with each call.

    Args:
        name: The keyword, which must not be "seed".
        limits: The range of the argument that it is passed as. The transform sets it.
        takes_pairs: Whether the value may be (height, width). The transform sets it.

    Example:
        >>> jitter = T.ColorJitter(brightness=T.Arg("gain"))
        >>> int(jitter(torch.full((3, 4, 4), 100, dtype=torch.uint8), gain=1.5).max())
        150
    """

    name: str
    takes_pairs: bool = field(default=False, kw_only=True, repr=False, compare=False)  # as a size does

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name == "seed":
            raise ValueError(f"Arg: name must be a string other than 'seed', got {self.name!r}")

    @override
    def sample(self, source: Source) -> Value:
        input_value = source.argument(self.name)
        if not self.limits.is_integer:
            return input_value
        return tuple(map(v.rounded, input_value)) if isinstance(input_value, tuple) else v.rounded(input_value)

    def validate_value(self, input_value: Any) -> Any:
        """Return one sample's value from the call. Raise TypeError or ValueError if it is not allowed."""
        is_pair = self.takes_pairs and isinstance(input_value, list) and len(input_value) == 2
        try:
            return tuple(map(self.limits.check, input_value)) if is_pair else self.limits.check(input_value)
        except (TypeError, ValueError) as error:
            hint = "; wrap per-sample values in PerSample" if isinstance(input_value, list) and not is_pair else ""
            raise type(error)(f"{self.name} {error}, got {input_value!r}{hint}") from None


class PerSample:
    """The value of an `Arg` that differs between the samples of a batch.

    Args:
        values: A list, an array or a tensor with one entry for each sample.

    Example:
        >>> jitter = T.Batched(T.ColorJitter(brightness=T.Arg("gain")))
        >>> images = torch.full((2, 1, 1, 1), 100, dtype=torch.uint8)
        >>> jitter(images, gain=T.PerSample([0.5, 2.0])).flatten().tolist()
        [50, 200]
    """

    def __init__(self, values: Sequence[object] | np.ndarray | torch.Tensor) -> None:
        self.values = plain(values)
        if not isinstance(self.values, list):
            raise TypeError(f"PerSample: values must be a list, an array or a tensor, got {values!r}")

    def __repr__(self) -> str:
        return f"PerSample({self.values})"
