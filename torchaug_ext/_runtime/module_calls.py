"""Calls a transform through `__call__`, for its hooks and overrides, with the random values of the outer call.

Hooks and overrides see only the sample, so the key and the Args reach the transform's `forward` through a table.
"""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import override

from torchaug_ext._ir.hashing import MASK
from torchaug_ext._runtime.call import ExternalFunction, Inputs, Keywords
from torchaug_ext._runtime.eager import get_sample
from torchaug_ext._runtime.pipeline import Pipeline, mixes_samples
from torchaug_ext._runtime.steps import PipelineStep
from torchaug_ext._sample.tree import SampleValue
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Arg

# By thread and transform: the draw that waits for the transform's `forward`.
waiting_draws: dict[tuple[int, int], Draw] = {}


def take_waiting_draw(transform: object) -> Draw | None:
    """Return the draw of the container that is calling `transform` in this thread, if there is one."""
    return waiting_draws.pop((threading.get_ident(), id(transform)), None)


def continue_draw(draw: Draw, pipeline: Pipeline, inputs: Inputs, keywords: Keywords) -> SampleValue:
    """Apply `pipeline` to a sample with the random values that it would have as a part of `draw`."""
    outer, tracer = get_sample(draw), draw.tracer
    inherited = {arg.name: tracer.arguments[arg.name] for arg in pipeline.args if arg.name in tracer.arguments}
    key = outer.get_key() + draw.key_offset & MASK
    call = pipeline.start_call(None, None, inherited | dict(keywords), len(inputs) > 1, key)
    call.position, call.settings, call.is_seeded = draw.position, tracer.settings, outer.parent_call.is_seeded
    result = pipeline.continue_sample(call, inputs)
    draw.position, tracer.settings = call.position, call.settings
    return result


@dataclass(frozen=True)
class ModuleCall(PipelineStep):
    """A transform of this package that a container has to call like any module."""

    transform: object
    call: ExternalFunction  # its `__call__`
    pipeline: Pipeline  # what the transform's `forward` runs
    reason: str
    has_override: bool  # it may draw from torch, and call `forward` any number of times
    keywords: Keywords | None = None  # of a direct call, which include the values of Args

    @override
    def get_args(self) -> Iterable[Arg]:
        return self.pipeline.args if self.keywords is None else ()

    @override
    def calls_external_code(self) -> bool:
        return True

    @override
    def mixes_samples(self) -> bool:
        return any(map(mixes_samples, self.pipeline.steps))

    @override
    def draw(self, draw: Draw) -> None:
        inner_draw = draw.split_off() if self.has_override else draw

        def call_transform(*inputs: object) -> SampleValue:
            waiting_draws[threading.get_ident(), id(self.transform)] = inner_draw
            try:
                return self.call(*inputs, **self.keywords or {})
            finally:
                take_waiting_draw(self.transform)

        draw.call(call_transform, f"{type(self.transform).__name__}, unfused: {self.reason}", seeded=self.has_override)
