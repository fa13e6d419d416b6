"""Assembles the fragments of eagerly drawn samples into one plan, and runs it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchaug_ext import _backends
from torchaug_ext._ir.fragment import Fragment, split_at_dtype_conversion
from torchaug_ext._ir.ops import Op
from torchaug_ext._ir.plan import OutputSpec, Plan, RangeCheck
from torchaug_ext._native.workspace import write_records
from torchaug_ext._runtime.call import Call, PlanRunner
from torchaug_ext._sample.files import LoadedImageFile

type EagerSource = Tensor | LoadedImageFile
type OutputLocation = tuple[int, int]  # an output of the plan, and a row of it or -1


def _bind_stores(fragments: Sequence[Fragment[EagerSource]]) -> tuple[list[OutputSpec], list[list[OutputLocation]]]:
    """Return the outputs and each store's location. Stores that are equal in all samples share a stacked output."""
    specs = [[store.get_spec(int(store.height), int(store.width)) for store in each.stores] for each in fragments]
    if len(specs) == 1:
        return specs[0], [[(index, -1) for index in range(len(specs[0]))]]
    outputs: list[OutputSpec] = []
    stacks: dict[int, int] = {}
    for store_index, column in enumerate(zip(*specs, strict=False)):
        has_rows = any(fragment.stores[store_index].row_buffers for fragment in fragments)
        if column.count(column[0]) == len(column) and not has_rows:
            stacks[store_index] = len(outputs)
            outputs.append(column[0]._replace(shape=(len(column), *column[0].shape)))
    locations: list[list[OutputLocation]] = [[] for _ in fragments]
    for row, sample_specs in enumerate(specs):
        for store_index, spec in enumerate(sample_specs):
            if store_index in stacks:
                locations[row].append((stacks[store_index], row))
            else:
                locations[row].append((len(outputs), -1))
                outputs.append(spec)
    return outputs, locations


def assemble_plan(
    fragments: Sequence[Fragment[EagerSource]], sample_indices: Sequence[int | None]
) -> tuple[Plan, list[list[OutputLocation]]]:
    """Return the plan of `fragments`, which is valid until the thread's next one, and each store's location."""
    outputs, locations = _bind_stores(fragments)
    numbers: list[float] = []
    inputs: list[Tensor] = []
    range_checks: list[RangeCheck] = []
    devices, files = [], {}
    dtypes: set[torch.dtype] = set()
    target_buffers: set[int] = set()
    first_buffer, backend, needs_torch_ops = 0, "", False
    for fragment, sample_index, sample_locations in zip(fragments, sample_indices, locations, strict=True):
        for buffer, source, device, required_range in fragment.loads:
            if isinstance(source, LoadedImageFile):
                files[len(inputs)] = source, sample_index
                numbers += Op.DECODE, first_buffer + buffer, 5, len(inputs), *source.get_parameters()
                source = source.tensor
            else:
                numbers += Op.LOAD, first_buffer + buffer, 2, len(inputs), -1
            inputs.append(source)
            devices.append(device)
            if required_range:
                transform_name, low, high, _ = required_range
                numbers += Op.CHECK_RANGE, first_buffer + buffer, 3, len(range_checks), low, high
                range_checks.append(RangeCheck(transform_name, sample_index))
        for op, buffer, _, parameters in fragment.records:
            numbers += op, first_buffer + buffer, len(parameters), *parameters
        for store, location in zip(fragment.stores, sample_locations, strict=True):
            if not store.row_buffers:
                numbers += store.op, first_buffer + store.buffer, 2, *location
            for row, buffer in enumerate(store.row_buffers):
                numbers += store.op, first_buffer + buffer, 2, location[0], row
        for buffer in fragment.target_buffers:
            target_buffers.add(first_buffer + buffer)
        first_buffer += fragment.buffer_count
        dtypes |= fragment.dtypes
        backend, needs_torch_ops = backend or fragment.backend, needs_torch_ops or fragment.needs_torch_ops
    backend = backend or _backends.select_backend(devices, dtypes, needs_torch_ops)
    moves = [tensor.device for tensor in inputs] != devices
    is_eager = not all(fragment.is_traced or not fragment.stores for fragment in fragments)
    records, workspace = write_records(numbers)
    plan = Plan(
        records,
        inputs,
        devices,
        outputs,
        backend,
        workspace,
        moves,
        files,
        range_checks,
        None,
        is_eager,
        target_buffers,
    )
    return plan, locations


def run_fragments(
    fragments: Sequence[Fragment[EagerSource]], sample_indices: Sequence[int | None], call: Call, runner: PlanRunner
) -> list[list[Tensor]]:
    """Run `fragments` as one plan, and return a tensor for each of their stores."""
    if not any(fragment.stores for fragment in fragments):
        return [[] for _ in fragments]
    plan, locations = assemble_plan(fragments, sample_indices)
    outputs = call.run_plan(runner, plan)
    if len(fragments) == 1:
        return [outputs]
    rows = {index: outputs[index].unbind() for index, row in locations[0] if row >= 0}
    return [[outputs[index] if row < 0 else rows[index][row] for index, row in each] for each in locations]


def run_split_fragments(
    fragments: Sequence[Fragment[EagerSource]],
    sample_indices: Sequence[int | None],
    call: Call,
    run_head: PlanRunner,
    run_tail: PlanRunner,
) -> list[list[Tensor]]:
    """Act as `run_fragments`, with the operations after each image's conversion from uint8 in a second plan."""
    store_count = min(len(fragment.stores) for fragment in fragments)
    split_indices = [index for index in range(store_count) if all(each.can_split(index) for each in fragments)]
    heads, tails = zip(*(split_at_dtype_conversion(each, split_indices) for each in fragments), strict=True)
    results = run_fragments(heads, sample_indices, call, run_head)
    for tail, tensors in zip(tails, results, strict=True):
        tail.loads = [load._replace(source=tensors[load.source]) for load in tail.loads]
    for tensors, tail_tensors in zip(results, run_fragments(tails, sample_indices, call, run_tail), strict=True):
        for index, tensor in zip(split_indices, tail_tensors, strict=True):
            tensors[index] = tensor
    return results
