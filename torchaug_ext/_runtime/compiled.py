"""A segment that was traced for one signature: its programs, and the execution of a call with them."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from torchaug_ext._ir.expr import Expr, Value, find_sources
from torchaug_ext._ir.fragment import Load, Store, split_at_dtype_conversion
from torchaug_ext._ir.hashing import KeyArray
from torchaug_ext._ir.instructions import Opcode
from torchaug_ext._ir.plan import OutputSpec
from torchaug_ext._ir.program import compile_program
from torchaug_ext._native.evaluator import Column, Evaluator
from torchaug_ext._runtime import columns
from torchaug_ext._runtime.call import Call, Executor, PlanRunner
from torchaug_ext._runtime.linking import BoundSource, LinkedFragment, SymbolicSource
from torchaug_ext._runtime.steps import PipelineStep
from torchaug_ext._runtime.symbolic import Signature, SymbolicSample
from torchaug_ext._sample.images import ImageColumn, SourceType
from torchaug_ext._sample.tree import Node, SampleColumn
from torchaug_ext._trace.value_ranges import find_range_violation

type Resolver = Callable[[Value], Column]  # from a traced value to a number, or to a column for a batch
type StoreOutputs = tuple[list[Tensor], bool]  # the tensors of one store, and whether they are one stack


def _resolve_constant(value: Value) -> Value:
    return value


def _holds_for_any(flags: Column) -> bool:
    return bool(flags.any() if isinstance(flags, np.ndarray) else flags)


def _broadcast_pairs(first: Column, second: Column, count: int) -> list[tuple[int, int]]:
    if not isinstance(first, np.ndarray) and not isinstance(second, np.ndarray):
        return [(int(first), int(second))] * count
    return list(zip(np.full(count, first, int).tolist(), np.full(count, second, int).tolist(), strict=True))


def _infer_outputs(store: Store, resolve: Resolver, count: int | None) -> tuple[list[OutputSpec], bool]:
    """Return the store's outputs, and whether they are one stack."""
    height, width = resolve(store.height), resolve(store.width)
    if count is None:
        return [store.get_spec(int(height), int(width))], False
    if not isinstance(height, np.ndarray) and not isinstance(width, np.ndarray):
        return [store.get_spec(int(height), int(width), count)], True
    sizes = _broadcast_pairs(height, width, count)
    if sizes.count(sizes[0]) == count:
        return [store.get_spec(*sizes[0], count)], True
    return [store.get_spec(*size) for size in sizes], False


def _copy_results(template: Node, results: dict[Node, SampleColumn], destination: Node) -> None:
    if template.children is None:
        destination.column = results[template]
        return
    children = destination.replace_with_views(len(template.children), type(template.template))
    for template_child, child in zip(template.children, children, strict=True):
        _copy_results(template_child, results, child)


class CompiledSegment:
    """The programs of some steps for one signature. It is not modified by calls, so threads may share it.

    One program writes the plan. If binding tensors to it needs drawn values, such as output sizes, a smaller
    program, the probe, computes those first.
    """

    def __init__(self, steps: Sequence[PipelineStep], signature: Signature) -> None:
        sample = SymbolicSample(signature)
        self.end_position = sample.trace(steps)
        tracer = sample.tracer
        self.is_random, self.end_settings, self.device = sample.is_random, tracer.settings, tracer.pending_device
        self.images, self._nodes, self.range_requests = tracer.images, sample.nodes, sample.range_requests
        self._stored_images = tracer.store_images(tracer.images, is_in_batch=signature.is_batch)
        self._roots = [root for root in tracer.roots if root.is_modified is not False]
        self.input_sizes, self.read_rows = sample.sizes, {}
        self._fragment, self._inputs, self._checks = tracer.fragment, sample.inputs, tracer.checks
        for root in self._roots:
            index, source_type = root.source_index, signature.formats[root.source_index].source_type
            source = SymbolicSource(index, sample.sizes[index] if source_type is SourceType.FILE else None)
            request = self.range_requests.get(index)
            required_range = request.requirement if request and request.is_on_gpu else None
            self._fragment.loads.append(Load(root.buffer, source, root.device, required_range))
            if source_type is SourceType.PIL and (rows := tracer.get_read_rows(root)):
                self.read_rows[index] = rows
        self.moves = any(root.device != signature.formats[root.source_index].device for root in self._roots)

        values = [root.is_modified for root in self._roots] + [each.is_needed for each in self.range_requests.values()]
        values += [bound for rows in self.read_rows.values() for bound in rows]
        for store in self._fragment.stores:
            values += store.height, store.width, *(store.conversion or ())[2:]
        probed = list({value.order: value for value in values if type(value) is Expr}.values())
        self.probed_orders = [value.order for value in probed]
        self.unsplit = LinkedFragment(self._fragment, self._inputs, self._checks, probed)
        self._probe = (
            Evaluator(compile_program(self._inputs, (), probed, self._checks)) if probed or not self._roots else None
        )

    @functools.cached_property
    def _split_fragments(self) -> tuple[LinkedFragment, LinkedFragment]:
        indices = [index for index in range(len(self._fragment.stores)) if self._fragment.can_split(index)]
        head, tail = split_at_dtype_conversion(self._fragment, indices)
        tail.loads = [load._replace(source=SymbolicSource(load.source)) for load in tail.loads]
        return LinkedFragment(head, self._inputs, self._checks), LinkedFragment(tail, self._inputs, ())

    @functools.cached_property
    def has_random_size(self) -> bool:
        """Whether the size of an output depends on a random value."""
        sides = [side for store in self.unsplit.stores for side in (store.height, store.width)]
        return any(source.opcode is Opcode.UNIFORM for source in find_sources(*sides))

    def makes_views(self) -> bool:
        """Return whether an image is replaced by a container of images."""
        return any(node.children is not None for node in self._nodes)

    def run_probe(self, keys: int | KeyArray, inputs: list[Column]) -> Resolver | None:
        """Return the function that gives the probed values, or None if a check fails."""
        if self._probe is None:
            return _resolve_constant
        if (results := self._probe.compute_results(keys, inputs)) is None:
            return None
        by_order = dict(zip(self.probed_orders, results, strict=True))
        return lambda value: by_order[value.order] if type(value) is Expr else value

    def _bind_source(self, index: int, column: ImageColumn, resolve: Resolver) -> BoundSource | None:
        """Return the tensors of image `index`, or None if its floats are out of range."""
        if column.format.source_type is SourceType.FILE:
            return BoundSource([file.tensor for file in column.sources], False, column.sources)
        request = self.range_requests.get(index)
        checks_range = request is not None and _holds_for_any(resolve(request.is_needed))
        if checks_range and request and not request.is_on_gpu and find_range_violation(column, request.requirement):
            return None
        rows = self.read_rows.get(index)
        row_ranges = rows and _broadcast_pairs(resolve(rows[0]), resolve(rows[1]), len(column.sources))
        return BoundSource(column.get_tensors(row_ranges), type(column.values) is not list, (), checks_range)

    def run(
        self, call: Call, sources: Sequence[ImageColumn], inputs: list[Column], executor: Executor
    ) -> list[SampleColumn] | None:
        """Return the column of each of `images`, or None, before any plan has run, if the call must run eagerly."""
        count = call.count
        keys = call.get_keys() if self.is_random else 0 if count is None else np.zeros(count, np.uint64)
        for column in sources:
            inputs += column.height, column.width
        if (resolve := self.run_probe(keys, inputs)) is None:
            return None
        are_modified = [_holds_for_any(resolve(root.is_modified)) for root in self._roots]
        if not any(are_modified):
            return [columns.convert_unmodified(image, sources[image.source_index]) for image in self.images]
        candidates = [self._bind_source(root.source_index, sources[root.source_index], resolve) for root in self._roots]
        bound = list(filter(None, candidates))
        if not all(are_modified) or len(bound) < len(candidates):
            return None

        def run_fragment(
            fragment: LinkedFragment, bound: list[BoundSource], runner: PlanRunner
        ) -> list[StoreOutputs] | None:
            outputs = [_infer_outputs(store, resolve, count) for store in fragment.stores]
            if (plan := fragment.build_plan(keys, inputs, bound, outputs, self.moves)) is None:
                return None
            tensors, results = call.run_plan(runner, plan), []
            for specs, is_stack in outputs:
                results.append((tensors[: len(specs)], is_stack))
                tensors = tensors[len(specs) :]
            return results

        if executor.run_tail is None:
            results = run_fragment(self.unsplit, bound, executor.run)
        elif executor.defers_unsplit_plan and not any(image.is_pil for image in self.images):
            results = run_fragment(self.unsplit, bound, executor.run_tail)
        else:
            head, tail = self._split_fragments
            results = run_fragment(head, bound, executor.run)
            if results and tail.stores:
                indices = [load.source.column_index for load in tail.loads]
                tail_results = run_fragment(
                    tail, [BoundSource(*results[index]) for index in indices], executor.run_tail
                )
                if tail_results is None:
                    return None
                for index, outputs in zip(indices, tail_results, strict=True):
                    results[index] = outputs
        if results is None:
            return None
        stored = dict(zip(self._stored_images, results, strict=True))
        return [
            columns.convert_outputs(image, sources[image.source_index], *stored[image])
            if image in stored
            else columns.convert_unmodified(image, sources[image.source_index])
            for image in self.images
        ]

    def store_results(self, results: Sequence[SampleColumn], nodes: Sequence[Node]) -> None:
        """Put the columns that `run` returned into the nodes of the input images."""
        by_node = {image.node: column for image, column in zip(self.images, results, strict=True)}
        for template, node in zip(self._nodes, nodes, strict=True):
            _copy_results(template, by_node, node)
