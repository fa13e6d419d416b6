"""A flattened pipeline, and its calls on one sample or on a batch."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from torchaug_ext import _backends
from torchaug_ext._compat import is_func_transform_active
from torchaug_ext._ir.geometry import KeypointPairs
from torchaug_ext._ir.hashing import KeyArray
from torchaug_ext._ir.plan import Plan
from torchaug_ext._native.evaluator import Column, Evaluator
from torchaug_ext._runtime import inversion
from torchaug_ext._runtime.call import (
    DEFAULT_EXECUTOR,
    Call,
    Executor,
    Inputs,
    Keywords,
    bind_arguments,
    select_sample_arguments,
)
from torchaug_ext._runtime.direct import DirectCall, describe_batch, describe_sample
from torchaug_ext._runtime.keys import Seed
from torchaug_ext._runtime.segments import EagerResults, Segment, run_segments, split_into_segments
from torchaug_ext._runtime.steps import PipelineStep, walk_steps
from torchaug_ext._runtime.symbolic import MAX_SIGNATURES, ArgumentLengths, flatten_arguments
from torchaug_ext._sample.collation import collate, collate_samples, to_columns
from torchaug_ext._sample.images import ImageColumn
from torchaug_ext._sample.tree import Node, SampleValue


def mixes_samples(step: PipelineStep) -> bool:
    """Return whether `step` or one of its descendants acts on a whole batch."""
    return any(each.mixes_samples() for each in walk_steps([step]))


def _run_sample(segments: Sequence[Segment], call: Call, sample: SampleValue, executor: Executor) -> SampleValue:
    result = run_segments(segments, call, Node([sample]), executor)
    return (result.trees[0] if isinstance(result, EagerResults) else result).get_value()


class Pipeline:
    """A fixed list of steps. Its segments hold the program cache."""

    def __init__(self, name: str, steps: Sequence[PipelineStep]) -> None:
        self.name, self.steps = name, steps
        all_steps = list(walk_steps(steps))
        self.args = [arg for step in all_steps for arg in step.get_args()]
        self.is_random = any(step.draws_random_values() for step in all_steps)
        self.segments = split_into_segments(steps)
        first = self.segments[0]
        self._allows_direct_calls = len(self.segments) == 1 and first.is_traceable and first.is_cacheable
        self._direct_calls: dict[tuple[object, ...], DirectCall] = {}
        self._tensor_calls: dict[tuple[object, ...], DirectCall] = {}  # some of those, by traits that are cheap to read
        self.value_programs: dict[Hashable, Evaluator] = {}  # for a step that draws parameters for a whole batch

    @functools.cached_property
    def _batch_parts(self) -> list[tuple[bool, list[Segment]]]:
        """Alternating lists of segments that draw for each sample and segments that draw once for the batch."""
        groups = [(mixes, list(steps)) for mixes, steps in itertools.groupby(self.steps, mixes_samples)]
        if not any(mixes for mixes, _ in groups):
            return [(False, self.segments)]
        return [(mixes, split_into_segments(steps)) for mixes, steps in groups]

    def start_call(
        self,
        count: int | None,
        seed: Seed,
        keywords: Keywords,
        unpacks: bool,
        keys: int | KeyArray | None = None,
    ) -> Call:
        """Validate the seed and the keywords of a call on `count` samples, or with None on a single sample."""
        call = Call(count, seed, bind_arguments(self.name, self.args, keywords, count or 1), unpacks, keys)
        if self.is_random:  # so that the key precedes what external code draws from torch's generator
            call.get_keys()
        return call

    def _find_direct_call(
        self, column: ImageColumn, is_batch: bool, has_labels: bool, argument_lengths: ArgumentLengths = ()
    ) -> DirectCall | None:
        segment = self.segments[0]
        cache_key = column.format, is_batch, argument_lengths, segment.get_global_state()
        if (direct_call := self._direct_calls.get(cache_key)) is None:
            program = segment.get_cached_program(column.format, is_batch, argument_lengths)
            if program is None or not DirectCall.supports(program, column.format.source_type, is_batch):
                return None
            if len(self._direct_calls) >= MAX_SIGNATURES:
                self._direct_calls.clear()
                self._tensor_calls.clear()
            direct_call = self._direct_calls[cache_key] = DirectCall(program, self.is_random)
        return None if has_labels and direct_call.moves_labels else direct_call

    def run_sample(self, inputs: Inputs, seed: Seed, keywords: Keywords, *, plans: bool = False) -> SampleValue:
        """Return the transformed sample, or with `plans` its plan."""
        if not inputs:
            raise TypeError(f"{self.name}: the call needs a sample")
        key, unpacks = None, len(inputs) > 1
        traits = None
        if type(image := inputs[0]) is Tensor and not (unpacks or keywords or plans or is_func_transform_active()):
            shape = image.shape
            traits = shape[:-2], image.dtype, image.device, image.requires_grad, torch.get_default_dtype()
            if direct_call := self._tensor_calls.get(traits):
                result, key = direct_call.run_tensor(image, shape, seed)
                if result is not None:
                    return result
        column = describe_sample(inputs) if self._allows_direct_calls and not plans and key is None else None
        argument_lengths: ArgumentLengths = ()
        argument_inputs: Sequence[Column] = ()
        if column and (self.args or keywords):
            arguments = select_sample_arguments(bind_arguments(self.name, self.args, keywords, 1), 0)
            argument_lengths, argument_inputs = flatten_arguments(arguments)
        if column and (direct_call := self._find_direct_call(column, False, unpacks, argument_lengths)):
            if traits and not image.requires_grad and direct_call.can_run_tensor(column.format):
                self._tensor_calls[traits] = direct_call
            image, key = direct_call.run_sample(column, seed, argument_inputs)
            if image is not None:
                return (image, *inputs[1:]) if unpacks else image
        call = self.start_call(None, seed, keywords, unpacks, key)
        if plans:
            return self._capture_plan(call, functools.partial(self.continue_sample, call, inputs))
        return self.continue_sample(call, inputs)

    def continue_sample(self, call: Call, inputs: Inputs, executor: Executor = DEFAULT_EXECUTOR) -> SampleValue:
        """Apply the steps to one sample, with the key and from the position of `call`."""
        return _run_sample(self.segments, call, inputs if call.unpacks else inputs[0], executor)

    def run_batch(
        self,
        inputs: Inputs,
        seed: Seed,
        keywords: Keywords,
        executor: Executor = DEFAULT_EXECUTOR,
        *,
        plans: bool = False,
    ) -> SampleValue:
        """Return the transformed batch, or with `plans` its plan."""
        if not inputs:
            raise TypeError(f"{self.name}: the call needs a batch")
        keys, unpacks = None, len(inputs) > 1
        is_direct = self._allows_direct_calls and not (self.args or keywords or plans) and executor is DEFAULT_EXECUTOR
        column = describe_batch(inputs) if is_direct else None
        if column and (direct_call := self._find_direct_call(column, True, unpacks)):
            images, keys = direct_call.run_batch(column, seed)
            if images is not None:
                return (images, *inputs[1:]) if unpacks else images
        if isinstance(inputs[0], Tensor) and inputs[0].ndim > 3 and not inputs[0].shape[0]:
            return self.run_sample(inputs, 0, keywords, plans=plans)  # no sample draws, so only the format matters
        tree, count = to_columns(inputs)
        call = self.start_call(count, seed, keywords, unpacks, keys)
        batch = inputs if call.unpacks else inputs[0]
        if plans:
            return self._capture_plan(call, functools.partial(self.continue_batch, call, batch, tree))
        return self.continue_batch(call, batch, tree, executor)

    def continue_batch(self, call: Call, batch: SampleValue, tree: Node | None, executor: Executor) -> SampleValue:
        """Apply the steps to `batch`. `tree` has its columns if it is the caller's, and is None if it is collated."""
        parts = self._batch_parts
        if parts[0][0] and tree and not isinstance(batch[0] if call.unpacks else batch, Tensor):
            parts = [(False, [Segment([])]), *parts]  # stacks the samples
        for index, (mixes, segments) in enumerate(parts):
            part_executor = executor if index == len(parts) - 1 else DEFAULT_EXECUTOR
            if mixes:
                batch = self._run_jointly(segments, call, batch, part_executor)
            else:
                tree = tree or to_columns(batch if call.unpacks else (batch,))[0]
                result = run_segments(segments, call, tree.copy(), part_executor)
                batch = (
                    collate(result, tree)
                    if isinstance(result, Node)
                    else collate_samples(result.trees, tree, result.roles)
                )
            tree = None
        return batch

    def _run_jointly(
        self, segments: Sequence[Segment], call: Call, batch: SampleValue, executor: Executor
    ) -> SampleValue:
        for step in walk_steps(step for segment in segments for step in segment.steps):
            for arg in step.get_args():
                if isinstance(call.arguments[arg.name], np.ndarray):
                    raise ValueError(
                        f"Batched: {arg.name} belongs to a step that draws once per batch, so it cannot be PerSample"
                    )
        joint_call = call.derive_joint_call()
        batch = _run_sample(segments, joint_call, batch, executor)
        call.position, call.settings = joint_call.position, joint_call.settings
        return batch

    def _capture_plan(self, call: Call, run: Callable[[Executor], object]) -> inversion.Plan:
        plan = inversion.Plan(*_capture_plan(call, run))
        plan.keypoint_pairs = self._keypoint_pairs
        return plan

    @functools.cached_property
    def _keypoint_pairs(self) -> list[KeypointPairs | None]:
        steps = walk_steps(self.steps)
        return list({step.keypoint_pairs: None for step in steps if hasattr(step, "keypoint_pairs")})


class _PlanCaptured(Exception):
    """Ends a call just before its last plan would run."""


def _capture_plan(call: Call, run: Callable[[Executor], object]) -> Plan:
    def capture(plan: Plan) -> NoReturn:
        raise _PlanCaptured(plan.detach_records())

    history: list[Plan | str] = []
    call.history = history
    try:
        run(Executor(capture))
    except _PlanCaptured as captured:
        return captured.args[0]._replace(earlier=history)
    backends = [part.backend for part in history if isinstance(part, Plan)]
    backend = backends[-1] if backends else call.settings.backend or _backends.select_backend([], set(), False)
    return Plan(np.empty(0), [], [], [], backend, files={}, earlier=history)
