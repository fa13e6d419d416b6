"""The random distributions of `Draw`, all derived from one uniform value for each position."""

import itertools
import math
from collections.abc import Sequence

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Expr, UntraceableError, Value
from torchaug_ext._ir.hashing import MASK, NESTING_MULTIPLIER, POSITION_STRIDE

_MAX_TRACED_SORT_LENGTH = 32
_ANGLE_SCALE = math.tau * 2**20
# One uniform value selects any short permutation. Entry [length][slot] lists that slot of each permutation.
_PERMUTATION_TABLES = [list(zip(*itertools.permutations(range(length)), strict=True)) for length in range(5)]


def _restrict_domain(index: Value, low: Value, high: Value) -> Value:
    """Declare that a symbolic `index` lies in [low, high], so that `Draw.branches` can enumerate it."""
    if type(index) is Expr and isinstance(low, int) and isinstance(high, int) and low <= high:
        index.domain = range(low, high + 1)
    return index


def argsort(scores: Sequence[Value]) -> Sequence[Value]:
    """Return the indices of `scores` from the lowest score to the highest. Equal scores keep their order."""
    indices = range(len(scores))
    if not any(type(score) is Expr for score in scores):
        return sorted(indices, key=scores.__getitem__)
    if len(scores) > _MAX_TRACED_SORT_LENGTH:
        raise UntraceableError(f"a program sorts at most {_MAX_TRACED_SORT_LENGTH} values, since it compares all pairs")
    ranks = [
        v.total(scores[other] <= score if other < index else scores[other] < score for other in indices)
        for index, score in enumerate(scores)
    ]
    order = (v.total(v.where(rank == slot, index, 0) for index, rank in enumerate(ranks)) for slot in indices)
    return [_restrict_domain(index, 0, len(scores) - 1) for index in order]


class RandomStream:
    """A sequence of random decisions. Each call consumes the next position."""

    __slots__ = ("position",)
    position: int

    def skip_position(self) -> int:
        """Consume one position, and return it."""
        self.position = position = self.position + POSITION_STRIDE & MASK
        return position

    def _draw_unit(self) -> Value:
        """Return the uniform float in [0, 1) of the next position."""
        raise NotImplementedError

    def _open_nested_position(self) -> int:
        """Consume one position for a nested scope, however many decisions that makes."""
        return self.skip_position() * NESTING_MULTIPLIER & MASK

    def uniform(self, low: Value = 0.0, high: Value = 1.0) -> Value:
        """Return a float in [low, high).

        Args:
            low: The inclusive lower bound.
            high: The exclusive upper bound.
        """
        return low + self._draw_unit() * (high - low)

    def integer(self, low: Value, high: Value) -> Value:
        """Return an integer from `low` to `high`, both included.

        Args:
            low: The lower bound, an integer.
            high: The upper bound, an integer of at least `low`.
        """
        offset = v.truncated(self._draw_unit() * (high + (1 - low)))
        return _restrict_domain(offset if type(low) is int and not low else offset + low, low, high)

    def coin(self, p: Value = 0.5) -> Value:
        """Return True with probability `p`.

        Args:
            p: The probability, in [0, 1].
        """
        unit = self._draw_unit()
        return p >= 1 if type(p) in (int, float) and not 0 < p < 1 else unit < p  # a certain outcome needs no branch

    def _draw_standard_normal(self) -> Value:
        """Apply the Box-Muller transform. The high bits give the radius, and the low bits the angle."""
        unit = self._draw_unit()
        return v.sqrt(-2 * v.log(1 - unit)) * v.cos(unit * _ANGLE_SCALE)

    def normal(self, mean: Value = 0.0, std: Value = 1.0) -> Value:
        """Return a Gaussian value.

        Args:
            mean: The mean.
            std: The standard deviation, at least 0.
        """
        return mean + std * self._draw_standard_normal()

    def normals(self, count: int) -> Sequence[Value]:
        """Return `count` standard Gaussian values.

        Args:
            count: The number of values, a Python integer.
        """
        return [self._draw_standard_normal() for _ in range(count)]

    def gumbel(self) -> Value:
        """Return Gumbel noise. Added to log-weights, it makes their order a weighted sample without replacement."""
        return -v.log(-v.log(self.uniform(2.0**-53, 1.0)))

    def choice(self, weights: Sequence[float]) -> Value:
        """Return an index, with a probability in proportion to its weight.

        Args:
            weights: One Python number for each index, at least 0 and not all 0.
        """
        *limits, weight_sum = itertools.accumulate(weights)
        point = self.uniform(0.0, weight_sum)
        return _restrict_domain(v.total(point >= limit for limit in limits), 0, len(limits))

    def permutation(self, length: int) -> Sequence[Value]:
        """Return the integers below `length` in a random order.

        Args:
            length: A Python integer. Above 32, the transform runs in eager mode.
        """
        if length >= len(_PERMUTATION_TABLES):
            return argsort([self._draw_unit() for _ in range(length)])
        index = self.integer(0, math.factorial(length) - 1)
        return [v.pick(index, table) for table in _PERMUTATION_TABLES[length]]

    def seed(self) -> Value:
        """Return a 31-bit seed for another generator."""
        return v.truncated(self._draw_unit() * 2**31)
