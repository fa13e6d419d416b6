"""Compiles expression graphs to the programs that the native evaluator runs."""

import heapq
import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from torchaug_ext._ir.expr import ROOT_SCOPE, Expr, Scope, UntraceableError, Value, get_number_type
from torchaug_ext._ir.instructions import HEADER_FIELDS, MAX_REGISTERS, Opcode

SAMPLE_INDEX = Expr(None, (), int)

type ScopedRecord = tuple[Scope, Sequence[Value]]  # the numbers that the samples of a scope append to the plan


class Program(NamedTuple):
    """Maps each sample's key and inputs to its records and results. `instructions.py` defines the encoding."""

    code: bytes
    input_count: int
    result_count: int
    max_plan_length: int  # for one sample


def _find_common_scope(first: Scope, second: Scope) -> Scope:
    while first is not second:
        if first.depth > second.depth:
            first = first.parent
        else:
            second = second.parent
    return first


def _schedule(roots: Sequence[tuple[Value, Scope]]) -> list[tuple[Expr, Scope]]:
    """Return the expressions that `roots` need, in creation order, each with the innermost scope of all its uses."""
    scopes: dict[int, Scope] = {}
    pending: list[tuple[int, Expr]] = []

    def add_use(value: Value, scope: Scope) -> None:
        if not isinstance(value, Expr) or value.opcode is None or value is ROOT_SCOPE:
            return
        if (known := scopes.get(value.order)) is None:
            scopes[value.order] = scope
            heapq.heappush(pending, (-value.order, value))
        elif known is not scope:
            scopes[value.order] = _find_common_scope(known, scope)

    for value, scope in roots:
        add_use(value, scope)
    schedule = []
    while pending:
        _, expr = heapq.heappop(pending)
        scope = expr.parent if isinstance(expr, Scope) else scopes[expr.order]
        while scope.order > expr.order:  # a scope cannot be used before it is defined
            scope = scope.parent
        add_use(scope, scope)
        if expr.opcode is Opcode.MERGE:
            add_use(expr.immediate, expr.immediate)
            add_use(expr.operands[0], expr.immediate)
            add_use(expr.operands[1], scope)
        else:
            for operand in expr.operands:
                add_use(operand, scope)
        schedule.append((expr, scope))
    return schedule[::-1]


def _find_skip_targets(scopes: Sequence[Scope]) -> list[int]:
    """For each instruction, return the index of the next one that lies outside its scope."""
    targets = [len(scopes)] * len(scopes)
    for index in reversed(range(len(scopes))):
        scope, target = scopes[index], index + 1
        while target < len(scopes) and (scopes[target] is scope or _find_common_scope(scope, scopes[target]) is scope):
            target = targets[target]
        targets[index] = target
    return targets


def _allocate_temporaries(schedule: Sequence[tuple[Expr, Scope]], outputs: Sequence[Value]) -> dict[int, int]:
    """Return each expression's temporary. Reusing those of dead values keeps a batch's registers in the L1 cache."""
    # Operands precede their uses, so the first use that a backward pass finds is the last one.
    seen = {ROOT_SCOPE.order, *(value.order for value in outputs if isinstance(value, Expr))}
    last_uses: list[tuple[int, int]] = []  # the orders of an expression and of an operand that is dead after it
    for expr, _ in reversed(schedule):
        for operand in expr.operands:
            if isinstance(operand, Expr) and operand.opcode is not None and operand.order not in seen:
                seen.add(operand.order)
                last_uses.append((expr.order, operand.order))
    temporaries: dict[int, int] = {}
    free: list[int] = []
    new_temporaries = itertools.count()
    for expr, _ in schedule:
        temporaries[expr.order] = free.pop() if free else next(new_temporaries)
        while last_uses and last_uses[-1][0] == expr.order:
            free.append(temporaries[last_uses.pop()[1]])
    return temporaries


def compile_program(
    inputs: Sequence[Expr], records: Sequence[ScopedRecord], results: Sequence[Value], checks: Sequence[Expr] = ()
) -> Program:
    """Return the program that runs `checks`, appends `records` and returns `results`. Unused values are dropped."""
    roots = [(check, check.immediate) for check in checks] + [(result, ROOT_SCOPE) for result in results]
    roots += [(value, scope) for scope, numbers in records for value in (scope, *numbers)]
    schedule = _schedule(roots)

    constants: dict[float, int] = {}
    outputs = [value for value, _ in roots]
    for value in outputs + [operand for expr, _ in schedule for operand in expr.operands]:
        if not isinstance(value, Expr):
            get_number_type(value)
            constants.setdefault(float(value), len(constants))
    registers = {expr.order: index for index, expr in enumerate((*inputs, SAMPLE_INDEX), len(constants))}
    first_temporary = len(constants) + len(registers)
    temporaries = _allocate_temporaries(schedule, outputs)
    registers |= {order: first_temporary + index for order, index in temporaries.items()}
    temporary_count = max(temporaries.values(), default=-1) + 1
    if first_temporary + len(schedule) > MAX_REGISTERS:
        raise UntraceableError(f"a program has at most {MAX_REGISTERS} values")

    def get_register(value: Value) -> int:
        return registers[value.order] if isinstance(value, Expr) else constants[float(value)]

    scope_numbers = {ROOT_SCOPE.order: 0}
    tables: list[float] = []
    words: list[int] = []
    for (expr, scope), skip_to in zip(schedule, _find_skip_targets([scope for _, scope in schedule]), strict=True):
        fields = list(map(get_register, expr.operands))
        if expr.opcode is Opcode.LOOKUP:
            fields += len(tables), len(expr.immediate)
            tables += expr.immediate
        elif expr.opcode is Opcode.UNIFORM:
            fields.append(expr.immediate)
        elif expr.opcode is Opcode.SCOPE:
            fields.append(scope_numbers.setdefault(expr.order, len(scope_numbers)))
        elif expr.opcode is Opcode.MERGE:
            fields.append(scope_numbers[expr.immediate.order])
        assert expr.opcode is not None
        words += expr.opcode, scope_numbers[scope.order], skip_to, registers[expr.order], *(*fields, 0, 0)[:3]
    words += map(get_register, results)
    for scope, numbers in records:
        words += scope_numbers[scope.order], len(numbers), *map(get_register, numbers)

    max_plan_length = sum(len(numbers) for _, numbers in records)
    header = {
        "constant_count": len(constants),
        "table_length": len(tables),
        "instruction_count": len(schedule),
        "result_count": len(results),
        "record_word_count": max_plan_length + 2 * len(records),
        "input_count": len(inputs),
        "temporary_count": temporary_count,
        "scope_count": len(scope_numbers),
        "max_plan_length": max_plan_length,
    }
    layout = f"{len(header)}q{len(constants) + len(tables)}d{len(words)}Q"
    code = struct.pack(layout, *(header[name] for name in HEADER_FIELDS), *constants, *tables, *words)
    return Program(code, len(inputs), len(results), max_plan_length)
