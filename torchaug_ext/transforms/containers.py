"""Transforms made of other transforms."""

import itertools
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, override

import torch
from torch import nn

from torchaug_ext._compat import ListedChildren, skip_compilation
from torchaug_ext._runtime.inversion import Plan
from torchaug_ext._runtime.keys import DeferredSeed, Seed
from torchaug_ext._runtime.pipeline import Pipeline
from torchaug_ext._runtime.steps import CallableStep, PipelineStep, Placement, apply_steps
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Limits, are_weights, plain
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, IntArg, ValidatedAttribute
from torchaug_ext.transforms.base import Transform

type Callables = Sequence[Callable[..., Any]]


def flatten(transforms: Iterable[Callable[..., Any]]) -> list[PipelineStep]:
    """Return the pipeline steps of a list of transforms and other callables."""
    steps: list[PipelineStep] = []
    for transform in transforms:
        steps += transform.get_steps() if isinstance(transform, Transform) else [CallableStep(transform)]
    return steps


def _check_callables(value: object) -> list[Callable[..., Any]]:
    if not isinstance(value, Sequence | nn.ModuleList) or not all(map(callable, value)):
        raise TypeError("must be a list of callables")
    return value if isinstance(value, list) else list(value)


class Container(ListedChildren, Transform):
    """Holds `transforms`, a list that may be edited at any time. Its modules are this one's children."""

    _depends_on_layout = False

    transforms = ValidatedAttribute(_check_callables)

    def __init__(self, transforms: Callables) -> None:
        super().__init__()
        self.transforms = list(transforms) if isinstance(transforms, nn.ModuleList) else transforms

    @override
    def reads_images(self) -> bool:
        first_steps = (next((step for step in steps if not step.is_identity()), None) for steps in self._branches())
        return any(step is not None and step.reads_images() for step in first_steps)

    @override
    def get_children(self) -> Iterable[PipelineStep]:
        return flatten(self.transforms)

    @override
    def get_members(self) -> Callables:
        return self.transforms

    def _branches(self) -> Iterator[list[PipelineStep]]:
        return (flatten([transform]) for transform in self.transforms)

    def __repr__(self) -> str:
        settings = [
            f"{name}={value!r}"
            for name, value in self.get_attributes().items()
            if name != "transforms" and value is not None
        ]
        members = "[\n" + "".join(textwrap.indent(f"{transform!r},\n", "    ") for transform in self.transforms) + "]"
        return f"{type(self).__name__}({', '.join([members, *settings])})"


class Compose(Container):
    """Apply transforms in order, fused into as few passes over the pixels as possible.

    Args:
        transforms: The transforms. Any other callable is called once for each sample, between fused runs. The list may
            be edited later.
        device: The device to which the sample's tensors are moved on entry. None leaves them where they are.
        backend: "torch" forces the portable back end for the rest of the call. None selects by device.
        memory_format: The layout of the output images: `torch.channels_last`, `torch.contiguous_format` or None.

    Example:
        >>> train = T.Compose([T.RandomResizedCrop(8), T.RandomHorizontalFlip()])
        >>> train(torch.zeros(3, 20, 30, dtype=torch.uint8), seed=7).shape
        torch.Size([3, 8, 8])
    """

    _is_deterministic = True

    device = ValidatedAttribute(arguments.optional(arguments.device))
    backend = ValidatedAttribute(arguments.one_of(None, "torch"))
    memory_format = ValidatedAttribute(arguments.memory_format)

    def __init__(
        self,
        transforms: Callables,
        *,
        device: torch.device | str | int | None = None,
        backend: str | None = None,
        memory_format: torch.memory_format | None = None,
    ) -> None:
        super().__init__(transforms)
        self.device = device
        self.backend = backend
        self.memory_format = memory_format

    @override
    def flattened(self) -> Sequence[PipelineStep]:
        steps = flatten(self.transforms)
        if self.device is None and self.backend is None and self.memory_format is None:
            return steps
        labeling = list(itertools.takewhile(lambda step: step.labels_sample(), steps))
        return [*labeling, Placement(self.device, self.backend, self.memory_format), *steps[len(labeling) :]]

    @override
    def draw(self, draw: Draw) -> None:
        apply_steps(self.flattened(), draw)


class RandomApply(Container):
    """Apply a list of transforms with probability `p`, decided independently for each sample.

    Args:
        transforms: The transforms or other callables, which are applied together or not at all.
        p: The probability of applying them, in [0, 1].

    Example:
        >>> images = torch.zeros(4, 1, 1, 1, dtype=torch.uint8)
        >>> T.Batched(T.RandomApply([T.RandomInvert(p=1)], p=0.5))(images, seed=1).flatten().tolist()
        [255, 0, 255, 255]
    """

    p = ValidatedAttribute(arguments.probability)

    def __init__(self, transforms: Callables, p: FloatArg = 0.5) -> None:
        super().__init__(transforms)
        self.p = p

    @override
    def _branches(self) -> Iterator[list[PipelineStep]]:
        yield flatten(self.transforms)

    @override
    def draw(self, draw: Draw) -> None:
        if chosen := draw.where(draw.coin(draw.value(self.p))):
            apply_steps(flatten(self.transforms), chosen)


class RandomChoice(Container):
    """Apply one transform of a list, chosen independently for each sample.

    Args:
        transforms: The transforms or other callables to choose from. At least one.
        p: One weight for each transform, at least 0 and not all 0. They are normalized. None means equal weights.

    Example:
        >>> crop = T.RandomChoice([T.CenterCrop(2), T.CenterCrop(4)], p=[1, 3])
        >>> [crop(torch.zeros(3, 8, 8), seed=seed).shape[-1] for seed in range(6)]
        [4, 2, 4, 2, 4, 4]
    """

    p = ValidatedAttribute(arguments.optional(arguments.numbers(arguments.NON_NEGATIVE)))

    def __init__(self, transforms: Callables, p: arguments.Numbers | None = None) -> None:
        super().__init__(transforms)
        self.p = p
        self._get_weights()

    @override
    def get_class_count(self) -> int | None:
        counts = {steps[0].get_class_count() if len(steps) == 1 else None for steps in self._branches()}
        return counts.pop() if len(counts) == 1 else None

    def _get_weights(self) -> Sequence[float]:
        weights = plain(self.p) or [1] * len(self.transforms)
        if not are_weights(weights, len(self.transforms)):
            raise ValueError(
                f"RandomChoice: transforms must not be empty, and p must have a weight for each, not all 0; "
                f"got {len(self.transforms)} transforms and p={self.p}"
            )
        return weights

    @override
    def draw(self, draw: Draw) -> None:
        for index, chosen in draw.branches(draw.choice(self._get_weights())):
            apply_steps(flatten([self.transforms[index]]), chosen)


class RandomOrder(Container):
    """Apply all transforms of a list, in an order that is sampled independently for each sample.

    Args:
        transforms: The transforms or other callables.

    Example:
        >>> transform = T.RandomOrder([T.CenterCrop(2), T.Pad(1)])
        >>> [transform(torch.zeros(3, 8, 8), seed=seed).shape[-1] for seed in range(4)]
        [2, 4, 4, 4]
    """

    @override
    def draw(self, draw: Draw) -> None:
        branches = list(self._branches())
        for slot in draw.permutation(len(branches)):
            for index, chosen in draw.branches(slot):
                apply_steps(branches[index], chosen)


class SomeOf(Container):
    """Apply a uniformly sampled subset of a list of transforms, in the order of the list.

    Args:
        transforms: The transforms or other callables. The list may be edited later.
        count: The size of the subset, at least 0. A count above the length of the list selects all.

    Example:
        >>> T.SomeOf([T.Pad(1), T.Pad(1), T.Pad(1)], count=2)(torch.zeros(3, 8, 8)).shape
        torch.Size([3, 12, 12])
    """

    count = ValidatedAttribute(arguments.number(Limits(0, is_integer=True)))

    def __init__(self, transforms: Callables, count: IntArg = 1) -> None:
        super().__init__(transforms)
        self.count = count

    @override
    def draw(self, draw: Draw) -> None:
        remaining = draw.value(self.count)
        for index, steps in enumerate(self._branches()):  # Knuth's selection sampling
            is_selected = draw.uniform() * (len(self.transforms) - index) < remaining
            remaining = remaining - is_selected
            if selected := draw.where(is_selected):
                apply_steps(steps, selected)


class Batched(Transform):
    """Apply a transform to a batch, with random parameters that are sampled independently for each sample.

    Each input of a call holds one entry for each sample: an NCHW tensor, a list, or a dict of those. Any other input is
    a constant. Output images of one size are stacked, and others are returned as a list. `seed` is one integer or one
    for each sample; the latter equals single calls with those seeds.

    Args:
        transform: A transform, or any callable that takes one sample.
        memory_format: The layout of the output images: `torch.channels_last`, `torch.contiguous_format` or None.

    Example:
        >>> images = [torch.zeros(3, 20, 30), torch.zeros(3, 9, 7)]
        >>> T.Batched(T.RandomResizedCrop(8))(images, seed=[1, 2]).shape
        torch.Size([2, 3, 8, 8])
    """

    _is_deterministic = True

    _depends_on_layout = False
    _takes_batch = True

    memory_format = ValidatedAttribute(arguments.memory_format)

    def __init__(self, transform: Callable[..., Any], *, memory_format: torch.memory_format | None = None) -> None:
        super().__init__()
        if not callable(transform):
            raise TypeError(f"Batched: transform must be callable, got {transform!r}")
        self.pipeline = transform
        self.memory_format = memory_format

    @override
    def get_children(self) -> list[PipelineStep]:
        steps = flatten([self.pipeline])
        return steps if self.memory_format is None else [Placement(None, None, self.memory_format), *steps]

    @override
    def build_pipeline(self) -> Pipeline:
        return Pipeline("Batched", self.get_children())

    @skip_compilation
    @override
    def run_outside_graph(self, inputs: tuple[Any, ...], seed: Seed, arguments: dict[str, Any]) -> Any:
        return self.get_pipeline().run_batch(inputs, seed, arguments)

    @override
    def plan(self, *inputs: object, seed: Seed = None, **arguments: object) -> Plan:
        """Return the plan that a call with the same batch and arguments would run."""
        return self.get_pipeline().run_batch(inputs, seed, arguments, plans=True)

    # Inside another container, the sample is itself a batch.
    @override
    def draw(self, draw: Draw) -> None:
        seed = DeferredSeed(draw.defer_seed())
        keywords = {arg.name: draw.argument(arg.name) for arg in self.get_pipeline().args}
        draw.call(lambda *batch: Transform.forward(self, *batch, seed=seed, **keywords), "Batched")

    @override
    def get_members(self) -> Callables:
        return (self.pipeline,)

    @override
    def reads_images(self) -> bool:
        return False

    @override
    def mixes_samples(self) -> bool:
        return True


class Identity(Transform):
    """Return the sample unchanged.

    Example:
        >>> image = torch.zeros(3, 4, 4)
        >>> T.Identity()(image) is image
        True
    """

    _depends_on_layout = False
    _is_deterministic = True

    @override
    def draw(self, draw: Draw) -> None:
        pass

    @override
    def is_identity(self) -> bool:
        return type(self).draw is Identity.draw

    @override
    def reads_images(self) -> bool:
        return False
