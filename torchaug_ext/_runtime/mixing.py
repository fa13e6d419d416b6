"""Combines each image of a stacked batch with the one before it."""

from collections.abc import Callable, Hashable, Sequence
from typing import cast

import numpy as np
from torch import Tensor

from torchaug_ext import _backends
from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.hashing import KeyArray
from torchaug_ext._ir.ops import Op
from torchaug_ext._ir.plan import Plan
from torchaug_ext._ir.program import compile_program
from torchaug_ext._native import evaluator
from torchaug_ext._runtime import columns
from torchaug_ext._runtime.call import DEFAULT_SETTINGS
from torchaug_ext._runtime.eager import EagerSample
from torchaug_ext._runtime.symbolic import Signature, SymbolicSample, flatten_arguments
from torchaug_ext._sample.images import ImageColumn
from torchaug_ext._sample.tree import Node
from torchaug_ext._trace.draw import Draw
from torchaug_ext._trace.tracer import Tracer

type ValueFunction = Callable[[Draw], Sequence[Value]]


def draw_values(function: ValueFunction, batch: EagerSample, key: int) -> Sequence[Value]:
    """Return `function(draw)` for one key, with the arguments of `batch`."""
    sample = EagerSample(batch.parent_call.derive_joint_call(key), None, None)
    return function(Draw(batch.tracer, sample))


def draw_value_columns(
    function: ValueFunction,
    batch: EagerSample,
    keys: KeyArray,
    cache: dict[Hashable, evaluator.Evaluator],
    cache_key: Hashable,
) -> Sequence[Value]:
    """Return a column for each value of `function(draw)`. Its program is kept in `cache`, which holds one."""
    argument_lengths, inputs = flatten_arguments(batch.tracer.arguments)
    if evaluator.is_available():
        cache_key = cache_key, argument_lengths
        if (program := cache.get(cache_key)) is None:
            sample = SymbolicSample(Signature((), True, 0, DEFAULT_SETTINGS, argument_lengths, ()))
            values = function(Draw(sample.tracer, sample))
            program = evaluator.Evaluator(compile_program(sample.inputs, (), values, sample.tracer.checks))
            cache.clear()
            cache[cache_key] = program
        if (results := program.compute_results(keys, inputs)) is not None:
            return results
    return list(np.array([draw_values(function, batch, key) for key in keys.tolist()]).T)


def mix_with_previous(
    batch: EagerSample, sources: Sequence[ImageColumn], op: Op, parameters: Sequence[Value]
) -> list[Tensor]:
    """Apply `op` to each image of each stack, with the previous image as its source, and return the new stacks."""
    tracer, rows = Tracer(batch.tracer.settings, {}), np.arange(len(sources[0].values))
    tracer.transform = batch.tracer.transform
    for index, column in enumerate(sources):
        tracer.add_image(Node(), index, column.format, column.height, column.width)
    images = tracer.store_images(tracer.images, is_in_batch=True)
    fragment, records = tracer.fragment, []
    for index in range(len(sources)):
        buffers = 2 * index * len(rows) + rows
        forks = buffers + len(rows)
        steps: tuple[tuple[Value, ...], ...] = (
            (Op.LOAD, buffers, 2, index, rows),
            (Op.FORK, forks, 1, -len(rows)),
            (op, buffers, 1 + len(parameters), np.roll(forks, 1) - buffers, *parameters),
            (Op.STORE, buffers, 2, index, rows),
        )
        for fields in steps:
            records.append(block := np.empty((len(rows), len(fields))))
            for field_index, field in enumerate(fields):
                block[:, field_index] = field
    inputs, devices = [column.get_tensors()[0] for column in sources], [image.device for image in images]
    outputs = [store.get_spec(store.height, store.width, len(rows)) for store in fragment.stores]
    backend = fragment.backend or _backends.select_backend(devices, fragment.dtypes, fragment.needs_torch_ops)
    plan = Plan(np.concatenate(records, axis=None), inputs, devices, outputs, backend)
    stacks = batch.parent_call.run_plan(_backends.run, plan)
    return [
        cast(Tensor, columns.convert_outputs(image, column, [stack], is_stack=True))
        for image, column, stack in zip(images, sources, stacks, strict=True)
    ]
