"""Arithmetic for `Transform.draw`, on Python numbers and on the symbolic values that stand for them during tracing.

Code that uses only these functions and the ordinary operators is traced once and evaluated natively.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

from torchaug_ext._ir.expr import Expr, Number, Value, apply_binary, apply_unary, infer_domain, promote_types
from torchaug_ext._ir.instructions import Opcode

__all__ = [
    "all_true",
    "any_true",
    "clip",
    "cos",
    "exp",
    "floor",
    "log",
    "maximum",
    "minimum",
    "pick",
    "reordered",
    "rounded",
    "sin",
    "sqrt",
    "tabulate",
    "tan",
    "total",
    "truncated",
    "where",
]


def sqrt(value: Value) -> Value:
    """Return the square root.

    Args:
        value: A number or a symbolic value, at least 0.

    Example:
        >>> T.values.sqrt(2.25)
        1.5
    """
    return apply_unary(Opcode.SQRT, value) if type(value) is Expr else math.sqrt(value)


def exp(value: Value) -> Value:
    """Return e to the power of `value`.

    Args:
        value: The exponent.

    Example:
        >>> T.values.exp(0)
        1.0
    """
    return apply_unary(Opcode.EXP, value) if type(value) is Expr else math.exp(value)


def log(value: Value) -> Value:
    """Return the natural logarithm.

    Args:
        value: A number or a symbolic value, above 0.

    Example:
        >>> T.values.log(1)
        0.0
    """
    return apply_unary(Opcode.LOG, value) if type(value) is Expr else math.log(value)


def sin(radians: Value) -> Value:
    """Return the sine.

    Args:
        radians: The angle, in radians.

    Example:
        >>> T.values.sin(torch.pi / 2)
        1.0
    """
    return apply_unary(Opcode.SIN, radians) if type(radians) is Expr else math.sin(radians)


def cos(radians: Value) -> Value:
    """Return the cosine.

    Args:
        radians: The angle, in radians.

    Example:
        >>> T.values.cos(torch.pi)
        -1.0
    """
    return apply_unary(Opcode.COS, radians) if type(radians) is Expr else math.cos(radians)


def tan(radians: Value) -> Value:
    """Return the tangent.

    Args:
        radians: The angle, in radians.

    Example:
        >>> round(T.values.tan(torch.pi / 4), 6)
        1.0
    """
    return apply_unary(Opcode.TAN, radians) if type(radians) is Expr else math.tan(radians)


def rounded(value: Value) -> Value:
    """Return the nearest integer. Ties go to the even one.

    Args:
        value: A finite number or a symbolic value.

    Example:
        >>> T.values.rounded(2.5), T.values.rounded(2.6)
        (2, 3)
    """
    return apply_unary(Opcode.ROUND, value, int) if type(value) is Expr else round(value)


def truncated(value: Value) -> Value:
    """Return the integer part.

    Args:
        value: A finite number or a symbolic value.

    Example:
        >>> T.values.truncated(-2.7)
        -2
    """
    return apply_unary(Opcode.TRUNCATE, value, int) if type(value) is Expr else int(value)


def floor(value: Value) -> Value:
    """Return the largest integer that is at most `value`.

    Args:
        value: A finite number or a symbolic value.

    Example:
        >>> T.values.floor(-2.7)
        -3
    """
    return apply_unary(Opcode.FLOOR, value, int) if type(value) is Expr else math.floor(value)


def any_true(condition: Value) -> bool:
    """Return whether `condition` may hold for a sample. Use it only to skip work that would have no effect.

    Args:
        condition: A bool or a symbolic condition. The result for a symbolic one is True.

    Example:
        >>> T.values.any_true(3 > 2)
        True
    """
    return type(condition) is Expr or bool(condition)


def all_true(condition: Value) -> bool:
    """Return whether `condition` is known to hold for every sample.

    Args:
        condition: A bool or a symbolic condition. The result for a symbolic one is False.

    Example:
        >>> T.values.all_true(3 > 2)
        True
    """
    return type(condition) is not Expr and bool(condition)


def where(condition: Value, if_true: Value, if_false: Value) -> Value:
    """Return `if_true` where `condition` holds, and `if_false` elsewhere.

    Args:
        condition: A bool or a symbolic condition.
        if_true: The result where it holds. Both alternatives are evaluated.
        if_false: The result elsewhere.

    Example:
        >>> T.values.where(3 > 2, 10, 20)
        10
    """
    if type(condition) is Expr:
        return Expr(Opcode.SELECT, (condition, if_true, if_false), promote_types(if_true, if_false))
    return if_true if condition else if_false


def minimum(a: Value, b: Value) -> Value:
    """Return the smaller of the two.

    Args:
        a: A number or a symbolic value.
        b: A number or a symbolic value.

    Example:
        >>> T.values.minimum(3, 5)
        3
    """
    return apply_binary(Opcode.MINIMUM, a, b) if type(a) is Expr or type(b) is Expr else min(a, b)


def maximum(a: Value, b: Value) -> Value:
    """Return the larger of the two.

    Args:
        a: A number or a symbolic value.
        b: A number or a symbolic value.

    Example:
        >>> T.values.maximum(3, 5)
        5
    """
    return apply_binary(Opcode.MAXIMUM, a, b) if type(a) is Expr or type(b) is Expr else max(a, b)


def clip(values: Value, low: Value, high: Value) -> Value:
    """Return the nearest value in [low, high].

    Args:
        values: A number or a symbolic value.
        low: The lower bound.
        high: The upper bound, which takes precedence if it is below `low`.

    Example:
        >>> T.values.clip(7, 0, 5)
        5
    """
    return minimum(maximum(values, low), high)


def total(terms: Iterable[Value]) -> Value:
    """Add `terms` from left to right. The built-in `sum` rounds Python floats differently from symbolic ones.

    Args:
        terms: Numbers or symbolic values.

    Example:
        >>> T.values.total([1, 2, 3.5])
        6.5
    """
    return functools.reduce(operator.add, terms, 0)


def pick(index: Value, options: Sequence[Value]) -> Value:
    """Return `options[index]`.

    Args:
        index: An integer or a symbolic one, in [0, len(options) - 1].
        options: Numbers or symbolic values.

    Example:
        >>> T.values.pick(1, [10, 20, 30])
        20
    """
    if type(index) is not Expr:
        return options[index]
    if not any(type(option) is Expr for option in options):
        return Expr(Opcode.LOOKUP, (index,), promote_types(*options), tuple(options))
    result = options[-1]
    for candidate, option in enumerate(options[:-1]):
        result = where(index == candidate, option, result)
    return result


def reordered(records: Sequence[Sequence[Value]], order: Sequence[Value]) -> Iterable[Sequence[Value]]:
    """Return `records[index]` for each index of `order`. The records have the same length.

    Args:
        records: Tuples of numbers or symbolic values.
        order: Indices into `records`, such as the result of `Draw.permutation`.

    Example:
        >>> list(T.values.reordered([(1, 10), (2, 20)], [1, 0]))
        [(2, 20), (1, 10)]
    """
    if not order or type(order[0]) is not Expr:
        return map(records.__getitem__, order)
    return [[pick(index, field) for field in zip(*records, strict=True)] for index in order]


def tabulate(function: Callable[[Number], Value], value: Value) -> Value:
    """Return `function(value)` for a function of Python numbers. `value` must have few possible values.

    Args:
        function: Any function of one Python number. A trace calls it for each possible value.
        value: A number, or a symbolic value with few possible values, such as the result of `Draw.choice`.

    Example:
        >>> T.values.tabulate(lambda bits: 1 << bits, 3)
        8
    """
    *candidates, last = infer_domain(value)
    result = function(last)
    for candidate in candidates:
        result = where(value == candidate, function(candidate), result)
    return result
