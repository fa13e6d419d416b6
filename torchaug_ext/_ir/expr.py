"""Symbolic numbers. Arithmetic on them builds the graph from which a program is compiled."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from torchaug_ext._ir.instructions import MAX_INTEGER, Opcode

# A bool, an int, a float or an `Expr`. Eager and symbolic tracing run the same arithmetic, whose result type depends
# on its operands' values, so no static union can describe it.
type Value = Any
type Number = bool | int | float

_MAX_DOMAIN_SIZE = 1024
_creation_order = itertools.count()


class UntraceableError(TypeError):
    """Code needs concrete values or pixels, which a symbolic trace does not have. The call then runs eagerly."""


def get_number_type(value: Value) -> type:
    """Return bool, int or float for a number or an expression."""
    if isinstance(value, Expr):
        return value.number_type
    if isinstance(value, (float, np.floating)):
        return float
    if isinstance(value, (bool, np.bool_)):
        return bool
    if isinstance(value, (int, np.integer)) and abs(int(value)) < MAX_INTEGER:
        return int
    raise UntraceableError(f"a symbolic value cannot be combined with {type(value).__name__}")


def promote_types(*values: Value) -> type:
    """Return the narrowest of bool, int and float that holds all `values`."""
    types = set(map(get_number_type, values))
    return float if float in types else int if int in types else bool


def _build_arithmetic(opcode: Opcode, a: Value, b: Value) -> "Expr":
    is_float = float in (get_number_type(a), get_number_type(b))
    return Expr(opcode, (a, b), float if is_float else int)


def _build_comparison(opcode: Opcode, a: Value, b: Value) -> "Expr":
    promote_types(a, b)
    return Expr(opcode, (a, b), bool)


def _build_bitwise(for_integers: Opcode, for_booleans: Opcode, a: Value, b: Value) -> "Expr":
    number_type = promote_types(a, b)
    if number_type is float:
        raise UntraceableError("bitwise operators take bools and ints, got a float")
    return Expr(for_booleans if number_type is bool else for_integers, (a, b), number_type)


def _check_overflow(product: "Expr") -> "Expr":
    """Pass an integer through `Opcode.FLOOR`, which fails beyond `MAX_INTEGER`."""
    return Expr(Opcode.FLOOR, (product,), int) if product.number_type is int else product


def _skip_identity(a: Value, b: Value, identity: int) -> "Expr | None":
    """Return the operand that is a float expression if the other is the number `identity`."""
    expr, other = (a, b) if isinstance(a, Expr) else (b, a)
    return expr if expr.number_type is float and type(other) in (int, float) and other == identity else None


def _add(a: Value, b: Value) -> "Expr":
    if (operand := _skip_identity(a, b, 0)) is not None:
        return operand
    return _build_arithmetic(Opcode.ADD, a, b)


def _subtract(a: Value, b: Value) -> "Expr":
    return _build_arithmetic(Opcode.SUBTRACT, a, b)


def _multiply(a: Value, b: Value) -> "Expr":
    if (operand := _skip_identity(a, b, 1)) is not None:
        return operand
    return _check_overflow(_build_arithmetic(Opcode.MULTIPLY, a, b))


def _divide(a: Value, b: Value) -> "Expr":
    promote_types(a, b)
    return Expr(Opcode.DIVIDE, (a, b), float)


def _floor_divide(a: Value, b: Value) -> "Expr":
    if promote_types(a, b) is float:
        return Expr(Opcode.ROUND, (_divide(a - _modulo(a, b), b),), float)
    return Expr(Opcode.FLOOR, (_divide(a, b),), int)


def _modulo(a: Value, b: Value) -> "Expr":
    remainder = _build_arithmetic(Opcode.MODULO, a, b)
    if remainder.number_type is int and isinstance(b, int) and 0 < b <= _MAX_DOMAIN_SIZE:
        remainder.domain = range(b)
    return remainder


def _power(a: Value, b: Value) -> "Expr":
    power = _build_arithmetic(Opcode.POWER, a, b)
    if isinstance(b, Expr) or b < 0:  # a negative exponent gives a float
        power.number_type = float
    return _check_overflow(power)


def _and(a: Value, b: Value) -> "Expr":
    return _build_bitwise(Opcode.BIT_AND, Opcode.MINIMUM, a, b)


def _or(a: Value, b: Value) -> "Expr":
    return _build_bitwise(Opcode.BIT_OR, Opcode.MAXIMUM, a, b)


def _xor(a: Value, b: Value) -> "Expr":
    return _build_bitwise(Opcode.BIT_XOR, Opcode.NOT_EQUAL, a, b)


def _swap_operands(function: Callable[[Value, Value], "Expr"]) -> Callable[[Value, Value], "Expr"]:
    return lambda a, b: function(b, a)


class Expr:
    """A symbolic bool, int or float, which has one value for each sample when its program is evaluated."""

    __slots__ = ("domain", "immediate", "number_type", "opcode", "operands", "order")

    def __init__(
        self, opcode: Opcode | None, operands: tuple[Value, ...], number_type: type, immediate: Value = None
    ) -> None:
        self.opcode = opcode  # None for an input of the program
        self.operands = operands
        self.number_type = number_type
        self.immediate = immediate  # the table of LOOKUP, the offset of UNIFORM, or the scope of MERGE and CHECK
        self.domain: Sequence[Number] | None = None  # the possible values, where the operands do not imply them
        self.order = next(_creation_order)

    __add__, __radd__ = _add, _swap_operands(_add)
    __sub__, __rsub__ = _subtract, _swap_operands(_subtract)
    __mul__, __rmul__ = _multiply, _swap_operands(_multiply)
    __truediv__, __rtruediv__ = _divide, _swap_operands(_divide)
    __floordiv__, __rfloordiv__ = _floor_divide, _swap_operands(_floor_divide)
    __mod__, __rmod__ = _modulo, _swap_operands(_modulo)
    __pow__, __rpow__ = _power, _swap_operands(_power)
    __and__ = __rand__ = _and
    __or__ = __ror__ = _or
    __xor__ = __rxor__ = _xor

    def __neg__(self) -> "Expr":
        return _build_arithmetic(Opcode.MULTIPLY, self, -1)

    def __abs__(self) -> "Expr":
        return Expr(Opcode.ABSOLUTE, (self,), promote_types(self, 0))

    def __invert__(self) -> "Expr":
        return _xor(self, True if self.number_type is bool else -1)

    def __lt__(self, other: Value) -> "Expr":
        return _build_comparison(Opcode.LESS, self, other)

    def __le__(self, other: Value) -> "Expr":
        return _build_comparison(Opcode.LESS_EQUAL, self, other)

    def __gt__(self, other: Value) -> "Expr":
        return _build_comparison(Opcode.LESS, other, self)

    def __ge__(self, other: Value) -> "Expr":
        return _build_comparison(Opcode.LESS_EQUAL, other, self)

    def __eq__(self, other: Value) -> "Expr":  # type: ignore[override]
        return _build_comparison(Opcode.EQUAL, self, other)

    def __ne__(self, other: Value) -> "Expr":  # type: ignore[override]
        return _build_comparison(Opcode.NOT_EQUAL, self, other)

    def _reject_conversion(self, *_: object, **__: object) -> NoReturn:
        raise UntraceableError(
            "a drawn value is symbolic while a pipeline is traced; branch with draw.where or draw.branches, and "
            "compute with the functions of torchaug_ext.values"
        )

    __bool__ = __index__ = __int__ = __float__ = __round__ = __array__ = _reject_conversion

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Value, **options: object) -> Value:
        if method != "__call__" or options or ufunc not in UFUNCS:
            raise UntraceableError(f"numpy.{ufunc.__name__} does not take symbolic values")
        return UFUNCS[ufunc](*(each.item() if isinstance(each, np.generic) else each for each in operands))

    def __repr__(self) -> str:
        return f"<symbolic {self.number_type.__name__}>"


def apply_unary(opcode: Opcode, value: Value, number_type: type = float) -> Expr:
    """Return the expression `opcode(value)`."""
    return Expr(opcode, (value,), number_type)


def apply_binary(opcode: Opcode, a: Value, b: Value) -> Expr:
    """Return the expression `opcode(a, b)`, with the promoted type of the operands."""
    return Expr(opcode, (a, b), promote_types(a, b))


def _bind_unary(opcode: Opcode) -> Callable[[Value], Expr]:
    return lambda value: apply_unary(opcode, value)


UFUNCS: dict[np.ufunc, Callable[..., Value]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.negative: operator.neg,
    np.absolute: operator.abs,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.logical_not: lambda value: value == 0,
    np.minimum: lambda a, b: apply_binary(Opcode.MINIMUM, a, b),
    np.maximum: lambda a, b: apply_binary(Opcode.MAXIMUM, a, b),
    np.rint: _bind_unary(Opcode.ROUND),
    np.trunc: _bind_unary(Opcode.TRUNCATE),
    **{
        getattr(np, name): _bind_unary(Opcode[name.upper()])
        for name in ("floor", "sqrt", "exp", "log", "sin", "cos", "tan")
    },
}


class Scope(Expr):
    """The samples of `parent` for which `condition` holds. Scopes form a tree whose root has all samples."""

    __slots__ = ("depth", "parent")

    def __init__(self, parent: "Scope | None", condition: Value) -> None:
        super().__init__(Opcode.SCOPE, (condition,), bool)
        self.parent: Scope = self if parent is None else parent
        self.depth: int = 0 if parent is None else parent.depth + 1


ROOT_SCOPE = Scope(None, True)


def _is_merge(value: Value, scope: Scope) -> bool:
    return type(value) is Expr and value.opcode is Opcode.MERGE and value.immediate is scope


def merge(scope: Scope, inside: Value, outside: Value) -> Value:
    """Return `inside` for the samples of `scope`, and `outside` for the others."""
    if _is_merge(outside, scope):
        outside = outside.operands[1]
    if scope is ROOT_SCOPE or inside is outside or (type(inside) is type(outside) is int and inside == outside):
        return inside
    return Expr(Opcode.MERGE, (inside, outside), promote_types(inside, outside), scope)


def fold_branches(value: Value, branches: Sequence[Scope]) -> Value:
    """Simplify `value` if it was set to the same integer in each of `branches`, which partition their parent."""
    insides, outside = [], value
    for scope in reversed(branches):
        if not _is_merge(outside, scope) or type(outside.operands[0]) is not int:
            return value
        inside, outside = outside.operands
        insides.append(inside)
    return merge(branches[0].parent, insides[0], outside) if len(set(insides)) == 1 else value


def find_sources(*values: Value) -> list[Expr]:
    """Return the random values and the inputs from which any of `values` is computed."""
    pending, visited, sources = list(values), set(), []
    while pending:
        if isinstance(value := pending.pop(), Expr) and value.order not in visited:
            if value.opcode is None or value.opcode is Opcode.UNIFORM:
                sources.append(value)
            visited.add(value.order)
            pending += *value.operands, value.parent if isinstance(value, Scope) else value.immediate
    return sources


_FOLDS: dict[Opcode | None, Callable[..., Number]] = {
    Opcode.ADD: operator.add,
    Opcode.SUBTRACT: operator.sub,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: operator.truediv,
    Opcode.MINIMUM: min,
    Opcode.MAXIMUM: max,
    Opcode.ABSOLUTE: abs,
    Opcode.ROUND: round,
    Opcode.FLOOR: lambda value: int(value // 1),
    Opcode.TRUNCATE: int,
}


def infer_domain(value: Value) -> list[Number]:
    """Return a sorted superset of the values that `value` can take, or raise UntraceableError if there are too many."""
    if not isinstance(value, Expr):
        return [value]
    domain: Sequence[Number] | None = value.domain
    if value.number_type is bool:
        domain = (False, True)
    elif value.opcode is Opcode.LOOKUP:
        domain = value.immediate
    elif value.opcode in (Opcode.SELECT, Opcode.MERGE):
        domain = [*infer_domain(value.operands[-2]), *infer_domain(value.operands[-1])]
    elif domain is None and value.opcode in _FOLDS:
        domain = list(
            set(itertools.starmap(_FOLDS[value.opcode], itertools.product(*map(infer_domain, value.operands))))
        )
    if domain is None or len(domain) > _MAX_DOMAIN_SIZE:
        raise UntraceableError(f"a drawn value must have at most {_MAX_DOMAIN_SIZE} possible values to be enumerated")
    return sorted(set(domain))
