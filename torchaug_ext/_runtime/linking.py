"""Compiles a symbolic fragment together with its loads and stores, and evaluates it to plans."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torchaug_ext import _backends
from torchaug_ext import values as v
from torchaug_ext._ir.expr import ROOT_SCOPE, Expr, Scope, Value
from torchaug_ext._ir.fragment import Fragment, Record
from torchaug_ext._ir.hashing import KeyArray
from torchaug_ext._ir.ops import Op
from torchaug_ext._ir.plan import OutputSpec, Plan, RangeCheck
from torchaug_ext._ir.program import SAMPLE_INDEX, compile_program
from torchaug_ext._native.evaluator import Column, Evaluator
from torchaug_ext._sample.files import LoadedImageFile


class SymbolicSource(NamedTuple):
    """The source of a load in a traced fragment."""

    column_index: int
    file_size: tuple[Value, Value] | None = None  # set if it is a file


class BoundSource(NamedTuple):
    """The tensors of one load for all samples."""

    tensors: list[Tensor]
    is_stack: bool
    files: Sequence[LoadedImageFile] = ()
    checks_range: bool = False


@functools.lru_cache(maxsize=16)
def _get_range_checks(transform_name: str, count: int | None) -> tuple[RangeCheck, ...]:
    return tuple(RangeCheck(transform_name, sample) for sample in ([None] if count is None else range(count)))


class LinkedFragment:
    """The program of a fragment. Tensor indices are inputs, so it serves stacks and lists of any length."""

    def __init__(
        self,
        fragment: Fragment[SymbolicSource],
        inputs: Sequence[Expr],
        checks: Sequence[Expr],
        results: Sequence[Expr] = (),
    ) -> None:
        self.loads, self.stores = fragment.loads, fragment.stores
        all_inputs = list(inputs)

        def add_input() -> Expr:
            all_inputs.append(Expr(None, (), float))
            return all_inputs[-1]

        def bind_tensor() -> tuple[Value, Value]:
            first_tensor, is_stack = add_input(), add_input()
            return v.where(is_stack, first_tensor, first_tensor + SAMPLE_INDEX), v.where(is_stack, SAMPLE_INDEX, -1)

        records: list[Record] = []
        for buffer, source, _, required_range in self.loads:
            tensor, row = bind_tensor()
            if source.file_size:
                records.append((Op.DECODE, buffer, ROOT_SCOPE, (tensor, *source.file_size, add_input(), add_input())))
            else:
                records.append((Op.LOAD, buffer, ROOT_SCOPE, (tensor, row)))
            if required_range:
                first_slot = add_input()
                scope, bounds = Scope(ROOT_SCOPE, first_slot >= 0), (required_range.low, required_range.high)
                records.append((Op.CHECK_RANGE, buffer, scope, (first_slot + SAMPLE_INDEX, *bounds)))
        records += fragment.records
        records += [(store.op, store.buffer, ROOT_SCOPE, bind_tensor()) for store in self.stores]

        first_buffer = SAMPLE_INDEX * float(fragment.buffer_count)
        buffers = [first_buffer + buffer for buffer in range(fragment.buffer_count)]
        numbers = [(scope, (op, buffers[buffer], len(fields), *fields)) for op, buffer, scope, fields in records]
        self.evaluator = Evaluator(compile_program(all_inputs, numbers, results, checks))
        self._fragment = fragment

    @functools.cached_property
    def backend(self) -> str:
        """The back end's name. It is selected outside the trace, since a GPU's first use may warn or raise."""
        fragment, devices = self._fragment, [load.device for load in self.loads]
        return fragment.backend or _backends.select_backend(devices, fragment.dtypes, fragment.needs_torch_ops)

    def build_plan(
        self,
        keys: int | KeyArray,
        inputs: list[Column],
        sources: Sequence[BoundSource],
        outputs: Sequence[tuple[list[OutputSpec], bool]],
        moves: bool,
    ) -> Plan | None:
        """Return the plan, or None if a check fails. `outputs` has each store's specs, and whether they are a stack."""
        count = None if isinstance(keys, int) else len(keys)
        inputs = inputs.copy()
        tensors: list[Tensor] = []
        devices = []
        specs: list[OutputSpec] = []
        files: dict[int, tuple[LoadedImageFile, int | None]] = {}
        range_checks: tuple[RangeCheck, ...] = ()
        for load, source in zip(self.loads, sources, strict=True):
            inputs += len(tensors), source.is_stack
            if source.files:
                orientations, reductions = zip(*(file.get_parameters()[2:] for file in source.files), strict=True)
                inputs += (orientations[0], reductions[0]) if count is None else (orientations, reductions)
                files |= {len(tensors) + row: (file, count and row) for row, file in enumerate(source.files)}
            if load.required_range:
                inputs.append(len(range_checks) if source.checks_range else -1)
                if source.checks_range:
                    range_checks += _get_range_checks(load.required_range.transform_name, count)
            tensors += source.tensors
            devices += [load.device] * len(source.tensors)
        for store_specs, is_stack in outputs:
            inputs += len(specs), is_stack
            specs += store_specs
        if (evaluation := self.evaluator.write_plan(keys, inputs)) is None:
            return None
        records, workspace = evaluation
        return Plan(records, tensors, devices, specs, self.backend, workspace, moves, files, range_checks)
