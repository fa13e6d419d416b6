"""Traces steps on a symbolic sample, which stands for all samples of one signature."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from torchaug_ext._ir.expr import Expr, Scope, UntraceableError, Value, merge
from torchaug_ext._ir.fragment import RangeRequirement
from torchaug_ext._native.evaluator import Column
from torchaug_ext._runtime.call import BoundArguments, ExternalFunction
from torchaug_ext._runtime.steps import PipelineStep, apply_steps
from torchaug_ext._sample.custom_tensors import is_custom_class
from torchaug_ext._sample.images import ImageFormat
from torchaug_ext._sample.tree import Node
from torchaug_ext._trace import value_ranges
from torchaug_ext._trace.draw import Draw
from torchaug_ext._trace.images import ImageState
from torchaug_ext._trace.tracer import Settings, Tracer

type ArgumentLengths = tuple[tuple[str, int], ...]  # by name: 2 for a pair, and 1 for a number

# Tracing costs as much as drawing tens of samples, so a signature's first samples are drawn eagerly.
EAGER_SAMPLE_COUNT = 2
MAX_SIGNATURES = 64


class Signature(NamedTuple):
    """All that a trace depends on, other than the steps. Sizes, counts and the values of Args are not part of it."""

    formats: tuple[ImageFormat, ...]
    is_batch: bool
    position: int
    settings: Settings
    argument_lengths: ArgumentLengths
    global_state: tuple[object, ...]  # torch's defaults that transforms read


def flatten_arguments(arguments: BoundArguments) -> tuple[ArgumentLengths, list[Column]]:
    """Return `Signature.argument_lengths`, and the numbers or columns that a program takes for `arguments`."""
    lengths = []
    inputs: list[Column] = []
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            parts = tuple(np.atleast_2d(value.T))
        else:
            parts = value if isinstance(value, tuple) else (value,)
        lengths.append((name, len(parts)))
        inputs += parts
    return tuple(lengths), inputs


class RangeRequest(NamedTuple):
    """A source whose range must be checked if `is_needed` holds for any sample."""

    is_needed: Value
    requirement: RangeRequirement
    is_on_gpu: bool


class SymbolicSample:
    """The `SampleHost` of a signature. The inputs are the Args, and then each image's height and width."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.inputs: list[Expr] = []
        arguments = {}
        for name, length in signature.argument_lengths:
            parts = tuple(self.add_input(float) for _ in range(length))
            arguments[name] = parts if length > 1 else parts[0]
        self.sizes = [(self.add_input(int), self.add_input(int)) for _ in signature.formats]
        self.nodes = [Node() for _ in signature.formats]  # they become containers if a step makes views
        self.tracer = Tracer(signature.settings, arguments)
        self.tracer.is_symbolic = True
        self.range_requests: dict[int, RangeRequest] = {}  # by source
        self.is_random = False

    def add_input(self, number_type: type) -> Expr:
        """Return a new input of the program."""
        self.inputs.append(Expr(None, (), number_type))
        return self.inputs[-1]

    def trace(self, steps: Sequence[PipelineStep]) -> int:
        """Record `steps`, and return the random position after them."""
        draw = Draw(self.tracer, self, self.signature.position)
        apply_steps(steps, draw)
        self.tracer.transform = None  # the program cache must not refer to its owner
        return draw.position

    def open(self) -> None:
        for index, format in enumerate(self.signature.formats):
            if is_custom_class(format.output_class):
                raise UntraceableError(f"{format.output_class.__name__} may have metadata and kernels of its own")
            self.tracer.add_image(self.nodes[index], index, format, *self.sizes[index])
        self.tracer.is_open = True

    def get_key(self) -> None:
        self.is_random = True

    def check_input_range(self, image: ImageState, scope: Scope, requirement: RangeRequirement) -> None:
        format = self.signature.formats[image.source_index]
        is_on_gpu = value_ranges.is_checked_on_gpu(format, image)
        if is_on_gpu or value_ranges.is_checked_on_host(format):
            earlier = self.range_requests.get(image.source_index, RangeRequest(False, requirement, is_on_gpu))
            self.range_requests[image.source_index] = RangeRequest(
                merge(scope, True, earlier.is_needed), earlier.requirement.intersect(requirement), earlier.is_on_gpu
            )

    def fork_targets(self, images: Sequence[ImageState], forks: Sequence[ImageState]) -> None:
        """Do nothing: the signature has no targets."""

    def replace_targets(self, views: Sequence[Sequence[ImageState]], container: type) -> None:
        """Do nothing: the signature has no targets."""

    def swap_stereo_views(self, images: list[ImageState]) -> None:
        """Do nothing: the signature has no targets."""

    def call(self, function: ExternalFunction, name: str, get_seed: Callable[[], int] | None) -> NoReturn:
        raise UntraceableError(f"{name} needs pixels")

    def map_images(
        self,
        images: Sequence[ImageState],
        function: ExternalFunction,
        name: str,
        get_seed: Callable[[], int] | None,
    ) -> NoReturn:
        self.call(function, name, get_seed)
