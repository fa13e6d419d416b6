"""Traced programs for samples that are held in eager mode, such as those with targets.

A run of steps that read only the images is traced once. Its program writes each sample's records, and between them
events, which are replayed on the sample: geometric operations for its targets, range checks and dtype conversions.
"""

import copy
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NoReturn, override

import torch

from torchaug_ext._ir.expr import ROOT_SCOPE, Expr, Scope, UntraceableError, Value, get_number_type
from torchaug_ext._ir.fragment import Conversion, RangeRequirement
from torchaug_ext._ir.geometry import GeometricOp, GeometryObserver
from torchaug_ext._ir.ops import HEADER_LENGTH, Op
from torchaug_ext._ir.program import compile_program
from torchaug_ext._native import evaluator
from torchaug_ext._runtime.eager import EagerSample, get_sample
from torchaug_ext._runtime.steps import PipelineStep, apply_steps, walk_steps
from torchaug_ext._runtime.symbolic import (
    EAGER_SAMPLE_COUNT,
    MAX_SIGNATURES,
    Signature,
    SymbolicSample,
    flatten_arguments,
)
from torchaug_ext._trace.draw import Draw
from torchaug_ext._trace.images import ImageState

type Event = Callable[[EagerSample, ImageState, list[float]], None]  # takes the parameters of its record

_OPS = list(Op)
_VARIABLE_TRAITS = ("output_class", "dtype", "mode", "is_pil", "is_flat", "channels", "max_value", "normalizations")
_FIXED_TRAITS = ("buffer", "device", "frames", "holds_indices", "mask_key")
_get_traits = operator.attrgetter(*_VARIABLE_TRAITS, *_FIXED_TRAITS)


def _replay_conversion(sample: EagerSample, image: ImageState, parameters: list[float]) -> None:
    image.conversion = Conversion(len(sample.tracer.fragment.records), *map(int, parameters))


@dataclass(frozen=True, slots=True)
class _GeometryEvent:
    """Passes `template`, with a record's size and parameters, to the image's observers."""

    transform: object
    template: GeometricOp
    types: Sequence[type]

    def __call__(self, sample: EagerSample, image: ImageState, numbers: list[float]) -> None:
        height, width, *parameters = map(operator.call, self.types, numbers)
        sample.tracer.transform = self.transform
        sample.tracer.notify_observers(
            image, GeometricOp(self.template.op, parameters, (height, width), *self.template[3:])
        )


@dataclass(frozen=True, slots=True)
class _RangeEvent:
    transform: object
    requirement: RangeRequirement

    def __call__(self, sample: EagerSample, image: ImageState, _: list[float]) -> None:
        sample.tracer.transform = self.transform
        sample.check_input_range(image, ROOT_SCOPE, self.requirement)


class _GeometryRecorder(GeometryObserver):
    """Stands for all observers of one image."""

    def __init__(self, sample: "_SymbolicCopy", image: ImageState) -> None:
        self._sample, self._image = sample, image

    @override
    def follow(self, move: GeometricOp) -> None:
        fills = move.fill.values() if isinstance(move.fill, dict) else [move.fill]
        if any(type(each) is Expr for fill in fills for each in (fill if isinstance(fill, tuple | list) else [fill])):
            raise UntraceableError("the fill of masks must be a constant")
        numbers = *move.size, *move.parameters
        types = [get_number_type(number) if type(number) is Expr else type(number) for number in numbers]
        template = move._replace(parameters=(), size=(0, 0), scope=ROOT_SCOPE)
        event = _GeometryEvent(self._sample.tracer.transform, template, types)
        self._sample.add_event(event, self._image, move.scope, numbers)


class _SymbolicCopy(SymbolicSample):
    """The `SampleHost` that stands for all open samples in the state of `draw`'s."""

    def __init__(self, draw: Draw) -> None:
        original = draw.tracer
        super().__init__(
            Signature((), False, draw.position, original.settings, flatten_arguments(original.arguments)[0], ())
        )
        tracer = self.tracer
        tracer.is_open, tracer.has_targets, tracer.is_stereo = True, original.has_targets, original.is_stereo
        tracer.fragment.buffer_count = original.fragment.buffer_count
        self.events: list[tuple[Event, int]] = []  # each with the index of its image
        for image in map(copy.copy, original.images):
            image.height, image.width = self.add_input(int), self.add_input(int)
            image.is_modified, image.conversion = False, None
            image.observers = (_GeometryRecorder(self, image),) if image.observers else ()
            tracer.images.append(image)

    def add_event(
        self, event: Event, image: ImageState, scope: Scope, numbers: Sequence[Value], index: int | None = None
    ) -> None:
        """Record `event`, at `index` or else last. Its operation code is the complement of its index in `events`."""
        records = self.tracer.fragment.records
        records.insert(len(records) if index is None else index, (~len(self.events), 0, scope, numbers))
        self.events.append((event, self.tracer.images.index(image)))

    @override
    def check_input_range(self, image: ImageState, scope: Scope, requirement: RangeRequirement) -> None:
        root = next(each for each in self.tracer.images if each.source_index == image.source_index)
        self.add_event(_RangeEvent(self.tracer.transform, requirement), root, scope, ())

    @override
    def fork_targets(self, images: Sequence[ImageState], forks: Sequence[ImageState]) -> NoReturn:
        raise UntraceableError("views change the structure of the sample")

    @override
    def replace_targets(self, views: Sequence[Sequence[ImageState]], container: type) -> NoReturn:
        raise UntraceableError("views change the structure of the sample")

    @override
    def swap_stereo_views(self, images: list[ImageState]) -> NoReturn:
        raise UntraceableError("a stereo flip changes the structure of the sample")


class _TracedRun:
    """The program of some steps, for open samples in one state. It is not modified by calls."""

    def __init__(self, sample: _SymbolicCopy, step_count: int, end_position: int) -> None:
        tracer = sample.tracer
        conversions = [(image.conversion, image) for image in tracer.images if image.conversion]
        for (record_index, *format), image in sorted(conversions, key=lambda pair: -pair[0].record_index):
            sample.add_event(_replay_conversion, image, ROOT_SCOPE, format, record_index)
        records = [(scope, (op, buffer, len(fields), *fields)) for op, buffer, scope, fields in tracer.fragment.records]
        results = [value for image in tracer.images for value in (image.height, image.width, image.is_modified)]
        self._evaluator = evaluator.Evaluator(compile_program(sample.inputs, records, results, tracer.checks))
        self._end_traits = [{name: getattr(image, name) for name in _VARIABLE_TRAITS} for image in tracer.images]
        self._events, self._fragment, self._is_random = sample.events, tracer.fragment, sample.is_random
        self._fragment.records.clear()
        self.step_count, self._end_position = step_count, end_position

    def replay(self, draw: Draw, sample: EagerSample, inputs: list[evaluator.Column]) -> bool:
        """Apply the steps to `sample`. Return False, with no effect, if a check fails."""
        images, fragment, key = draw.images, draw.tracer.fragment, sample.get_key() if self._is_random else 0
        for image in images:
            inputs += image.height, image.width
        if (evaluation := self._evaluator.write_plan(key, inputs)) is None:
            return False
        numbers, results = evaluation[0].tolist(), iter(self._evaluator.read_results(key))
        start = 0
        while start < len(numbers):
            code, buffer, length = map(int, numbers[start : start + HEADER_LENGTH])
            start += HEADER_LENGTH + length
            if code < 0:
                event, image_index = self._events[~code]
                event(sample, images[image_index], numbers[start - length : start])
            else:
                fragment.records.append((_OPS[code], buffer, ROOT_SCOPE, numbers[start - length : start]))
                fragment.traced_record_count += 1
        for image, traits in zip(images, self._end_traits, strict=True):
            vars(image).update(traits, height=int(next(results)), width=int(next(results)))
            image.is_modified = bool(next(results)) or image.is_modified
        fragment.dtypes |= self._fragment.dtypes
        fragment.needs_torch_ops |= self._fragment.needs_torch_ops
        fragment.buffer_count, draw.position = self._fragment.buffer_count, self._end_position
        return True


class ReplayedSteps(PipelineStep):
    """Applies `steps` to a concrete sample: from programs where they can be traced, and eagerly in between."""

    def __init__(self, steps: Sequence[PipelineStep]) -> None:
        self._steps = steps
        # A step is also marked once tracing it has failed.
        self._is_traceable = [
            all(each.is_cacheable() and not each.calls_external_code() for each in walk_steps([step])) for step in steps
        ]
        self._runs: dict[Hashable, _TracedRun | int] = {}  # or the number of samples so far

    @override
    def draw(self, draw: Draw) -> None:
        index, tracer = 0, draw.tracer
        while index < len(self._steps):
            step, step_count = self._steps[index], 0
            if self._is_traceable[index] and step.reads_images():
                if not tracer.is_open:
                    tracer.transform = step
                    draw.host.open()
                step_count = self._replay_run(index, draw)
            if not step_count:
                apply_steps((step,), draw)
            index += step_count or 1

    def _replay_run(self, index: int, draw: Draw) -> int:
        """Apply the run that starts at step `index`, if there is a program for it. Return its number of steps, or 0."""
        sample, tracer = get_sample(draw), draw.tracer
        if (
            tracer.has_irregular_inputs
            or not tracer.has_pixels
            or len(tracer.images) != len(tracer.roots)
            or tracer.forks
        ):
            return 0
        argument_lengths, inputs = flatten_arguments(tracer.arguments)
        state = (
            *(index, draw.position, tracer.settings, tracer.has_targets, tracer.is_stereo),
            *(tracer.fragment.buffer_count, argument_lengths, torch.get_default_dtype()),
            *[(_get_traits(image), not image.observers) for image in tracer.images],
        )
        run: _TracedRun | int | None = self._runs.get(state, 0)
        if isinstance(run, int):
            is_due = run >= EAGER_SAMPLE_COUNT or sample.parent_call.history is not None
            run = self._trace_run(index, draw) if is_due else run + 1
            if len(self._runs) >= MAX_SIGNATURES:
                self._runs.clear()
            self._runs[state] = run or 0
        return run.step_count if isinstance(run, _TracedRun) and run.replay(draw, sample, inputs) else 0

    def _trace_run(self, start: int, original: Draw) -> _TracedRun | None:
        """Return the program of the longest traceable run from step `start`, or None if that is empty."""
        if not evaluator.is_available():
            self._is_traceable[start] = False
        while self._is_traceable[start]:
            sample, index = _SymbolicCopy(original), start
            draw = Draw(sample.tracer, sample, original.position)
            try:
                while index < len(self._steps) and self._is_traceable[index]:
                    apply_steps((self._steps[index],), draw)
                    if (
                        sample.tracer.settings != original.tracer.settings
                        or sample.tracer.pending_device
                        or sample.tracer.forks
                    ):
                        raise UntraceableError("the step changes more than the images")
                    index += 1
                index -= 1  # the step to leave out if the program is too large
                return _TracedRun(sample, index + 1 - start, draw.position)
            # Tracing visits branches that no sample may take. Eager mode raises the error again if a sample reaches it.
            except Exception:
                self._is_traceable[index] = False
        return None
