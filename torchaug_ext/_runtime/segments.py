"""Runs a list of steps on samples: with cached programs where possible, and eagerly otherwise."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from torchaug_ext._native import evaluator
from torchaug_ext._runtime import columns
from torchaug_ext._runtime.call import DEFAULT_EXECUTOR, DEFAULT_SETTINGS, Call, Executor, select_sample_arguments
from torchaug_ext._runtime.compiled import CompiledSegment
from torchaug_ext._runtime.eager import EagerSample, close_samples
from torchaug_ext._runtime.replay import ReplayedSteps
from torchaug_ext._runtime.steps import CallableStep, DecodeFiles, PipelineStep, Placement, apply_steps, walk_steps
from torchaug_ext._runtime.symbolic import (
    EAGER_SAMPLE_COUNT,
    MAX_SIGNATURES,
    ArgumentLengths,
    Signature,
    flatten_arguments,
)
from torchaug_ext._sample import leaf_roles
from torchaug_ext._sample.files import EncodedImage, preload_files
from torchaug_ext._sample.images import ImageColumn, ImageFormat, SourceType, describe_column
from torchaug_ext._sample.tree import Node, SampleValue
from torchaug_ext._targets.entry import get_result_roles
from torchaug_ext._trace.draw import Draw

_DECODE_FILES = DecodeFiles()


class Segment:
    """Consecutive steps that are either all fused or all calls of external code, with the programs traced for them."""

    def __init__(self, steps: Sequence[PipelineStep], *, is_external: bool = False) -> None:
        self.steps, self.is_external = steps, is_external
        all_steps = list(walk_steps(steps))
        self.is_traceable = any(step.reads_images() for step in steps) and not any(
            step.calls_external_code() or step.labels_sample() or step.mixes_samples() for step in all_steps
        )
        self.is_cacheable = all(step.is_cacheable() for step in all_steps)
        self._sets_device = any(isinstance(step, Placement) and step.device for step in all_steps)
        # A program, None if tracing failed, or the number of samples so far if it has not been traced.
        self._programs: dict[Signature, CompiledSegment | int | None] = {}

    @functools.cached_property
    def replayed_steps(self) -> ReplayedSteps:
        """The steps, for samples that no program of the whole segment serves."""
        return ReplayedSteps(self.steps)

    def get_global_state(self) -> tuple[object, ...]:
        """Return torch's defaults that the steps may read."""
        is_gpu_selected = self._sets_device and torch.cuda.is_initialized()
        return torch.get_default_dtype(), torch.cuda.current_device() if is_gpu_selected else 0

    def find_program(self, signature: Signature, call: Call) -> CompiledSegment | None:
        """Return the program for `signature`, tracing it if necessary, or None if the call should run eagerly."""
        entry = self._programs.get(signature, 0)
        if isinstance(entry, int):
            entry += call.count or 1
            # A plan shows the steady state, torch's tracers cannot split a stack, and labels should move as one tensor.
            needs_program = call.history is not None or not signature.formats[0].is_readable
            if entry > EAGER_SAMPLE_COUNT or needs_program or (signature.is_batch and self._sets_device):
                entry = self.trace(signature)
            if self.is_cacheable:
                if len(self._programs) >= MAX_SIGNATURES:
                    self._programs.clear()
                self._programs[signature] = entry
        return None if isinstance(entry, int) else entry

    def get_cached_program(
        self, format: ImageFormat, is_batch: bool, argument_lengths: ArgumentLengths
    ) -> CompiledSegment | None:
        """Return the program for one image of `format` at the start of a pipeline, if it is cached."""
        entry = self._programs.get(
            Signature((format,), is_batch, 0, DEFAULT_SETTINGS, argument_lengths, self.get_global_state())
        )
        return entry if isinstance(entry, CompiledSegment) else None

    def trace(self, signature: Signature) -> CompiledSegment | None:
        """Return a new program for `signature`, or None if the steps cannot be traced."""
        if not evaluator.is_available():
            return None
        try:
            return CompiledSegment(self.steps, signature)
        # Tracing visits branches that no sample may take. Eager mode raises the error again if a sample reaches it.
        except Exception:
            return None


def split_into_segments(steps: Sequence[PipelineStep]) -> list[Segment]:
    """Return at least one segment."""
    groups = itertools.groupby(
        (step for step in steps if not step.is_identity()), lambda step: step.calls_external_code()
    )
    return [Segment(list(group), is_external=is_external) for is_external, group in groups] or [Segment([])]


def _find_image_nodes(tree: Node, is_batch: bool) -> tuple[list[Node], list[Node]] | None:
    """Return the nodes of the images and of other large tensors, or None for samples that must be drawn eagerly."""
    if is_batch and not tree.is_uniform():
        return None
    if not is_batch and tree.children is None and leaf_roles.is_bare_image(tree.column[0]):
        return [tree], []
    if not is_batch and tree.contains(leaf_roles.TARGET_TYPES):  # cheaper than classifying the leaves twice
        return None
    try:
        roles = leaf_roles.find_roles(tree)
    except TypeError:
        return None
    return (roles.images, roles.others) if roles.has_only_images() else None


def _run_compiled(segment: Segment, call: Call, tree: Node, executor: Executor) -> bool:
    """Replace the images of `tree` by the segment's results. Return False, with no effect, to request eager mode."""
    if not segment.is_traceable or call.settings.is_flow:
        return False
    is_batch = call.count is not None
    if not segment.is_cacheable and not is_batch:  # one sample does not amortize a trace
        return False
    if (found := _find_image_nodes(tree, is_batch)) is None:
        return False
    nodes, others = found
    sources: list[ImageColumn] = []
    for node in nodes:
        if (column := describe_column(node.column)) is None:
            return False
        sources.append(column)
    argument_lengths, inputs = flatten_arguments(
        call.arguments if is_batch else select_sample_arguments(call.arguments, 0)
    )
    formats = tuple([column.format for column in sources])
    signature = Signature(formats, is_batch, call.position, call.settings, argument_lengths, segment.get_global_state())
    if (program := segment.find_program(signature, call)) is None:
        return False
    for index, column in enumerate(sources):
        if column.format.source_type is SourceType.FILE:
            if (loaded := column.load_files(None if is_batch else [None])) is None:
                return False
            sources[index] = column = loaded
        for other in others:
            if leaf_roles.find_shared_size(column.height, column.width, other.column):
                return False
    if (loaded_formats := tuple([column.format for column in sources])) != formats:  # a file has more than 8 bits
        program = segment.find_program(signature._replace(formats=loaded_formats), call)
    if program is None or (results := program.run(call, sources, inputs, executor)) is None:
        return False
    if program.device:
        columns.move_other_tensors(tree.get_leaves(), nodes, program.device)
    program.store_results(results, nodes)
    call.position, call.settings = program.end_position, program.end_settings
    return True


def draw_eagerly(steps: Sequence[PipelineStep], call: Call, values: Iterable[SampleValue]) -> list[EagerSample]:
    """Apply `steps` to each sample of `values`, without closing it."""
    samples, start = [], call.position
    for index, value in enumerate(values):
        sample = EagerSample(call, value, None if call.count is None else index)
        draw = Draw(sample.tracer, sample, start)
        apply_steps(steps, draw)
        samples.append(sample)
    call.position, call.settings = draw.position, samples[0].tracer.settings
    return samples


def _preload_first_files(call: Call, tree: Node) -> contextlib.AbstractContextManager[None]:
    """Load each sample's first file in one batch, and so in threads. A later file may be a mask, which is not RGB."""
    if call.count:
        for leaf in tree.get_leaves():
            if type(leaf.column) is list and isinstance(leaf.column[0], EncodedImage):
                return preload_files(leaf.column)
    return contextlib.nullcontext()


def _run_external(steps: Sequence[PipelineStep], call: Call, tree: Node) -> list[SampleValue]:
    """Return the samples of `tree` after `steps`, which call external code."""
    step = steps[0]
    is_plain_call = len(steps) == 1 and call.history is None and not tree.contains(EncodedImage)
    if is_plain_call and type(step) is CallableStep and not step.may_skip_flow():  # it needs no tracer
        return [step.function(*sample) if call.unpacks else step.function(sample) for sample in tree.get_rows()]
    samples = draw_eagerly(steps, call, tree.get_rows())
    close_samples(samples, DEFAULT_EXECUTOR)
    return [sample.tree.get_value() for sample in samples]


class EagerResults(NamedTuple):
    """Samples that ended in eager mode, each in a tree of its own."""

    trees: list[Node]
    roles: dict[int, type]  # of the first sample's targets, by the id of their values


def run_segments(segments: Sequence[Segment], call: Call, tree: Node, executor: Executor) -> Node | EagerResults:
    """Transform the samples of `tree`, which may be modified. `executor` runs the last plan."""
    for index, segment in enumerate(segments):
        is_last = index == len(segments) - 1
        if not segment.steps and not tree.contains(EncodedImage):
            continue
        if segment.is_external and not is_last and not call.settings.is_flow:
            tree = Node(_run_external(segment.steps, call, tree))
        elif not _run_compiled(segment, call, tree, executor if is_last else DEFAULT_EXECUTOR):
            steps = [remaining.replayed_steps for remaining in segments[index:]]
            with _preload_first_files(call, tree):
                samples = draw_eagerly([*steps, _DECODE_FILES], call, tree.get_rows())
            targets = samples[0].targets
            close_samples(samples, executor)
            return EagerResults([sample.tree for sample in samples], get_result_roles(targets) if call.count else {})
    return tree
