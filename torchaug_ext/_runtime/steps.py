"""What the runtime requires of a transform, and the steps that it adds to a pipeline itself."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import override

import torch
from torchvision.transforms import v2

from torchaug_ext._runtime.call import ExternalFunction
from torchaug_ext._runtime.eager import get_sample
from torchaug_ext._sample.files import EncodedImage
from torchaug_ext._sample.flow_tensors import FLOW_CLASSES
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Arg

_TORCHVISION_POLICIES = (v2.AutoAugment, v2.RandAugment, v2.TrivialAugmentWide, v2.AugMix)


class PipelineStep:
    """One step of a flattened pipeline. Its predicates describe the step itself, not its children."""

    def draw(self, draw: Draw) -> None:
        """Draw parameters and record operations."""
        raise NotImplementedError

    def draw_irregular(self, draw: Draw) -> None:
        """Act as `draw` on a sample with custom tensors, an alpha channel or an ambiguous layout."""
        self.draw(draw)

    def get_children(self) -> Iterable["PipelineStep"]:
        """Return the steps that `draw` may apply."""
        return ()

    def get_args(self) -> Iterable[Arg]:
        """Return the `Arg`s that it uses."""
        return ()

    def reads_images(self) -> bool:
        """Return whether the sample must be open before `draw`."""
        return False

    def is_identity(self) -> bool:
        """Return whether `draw` does nothing."""
        return False

    def labels_sample(self) -> bool:
        """Return whether it assigns roles to the sample's values, and so must precede their move to a device."""
        return False

    def mixes_samples(self) -> bool:
        """Return whether it acts on a whole batch, and so draws once for it."""
        return False

    def calls_external_code(self) -> bool:
        """Return whether it passes every sample to code from outside the package."""
        return False

    def is_cacheable(self) -> bool:
        """Return whether `draw` depends only on its argument and on attributes whose edits are detected."""
        return True

    def get_class_count(self) -> int | None:
        """Return the number of classes if it always mixes (images, labels), and None otherwise."""
        return None

    def draws_random_values(self) -> bool:
        """Return whether it is known to draw random values."""
        return False


def walk_steps(steps: Iterable[PipelineStep]) -> Iterator[PipelineStep]:
    """Yield `steps` and all their descendants."""
    for step in steps:
        yield step
        yield from walk_steps(step.get_children())


def apply_steps(steps: Iterable[PipelineStep], draw: Draw) -> None:
    """Let each step draw in turn."""
    tracer = draw.tracer
    for step in steps:
        tracer.transform = step
        if not tracer.is_open and step.reads_images():
            draw.host.open()
        if tracer.has_irregular_inputs:
            step.draw_irregular(draw)
        else:
            step.draw(draw)


class CallableStep(PipelineStep):
    """A callable from outside the package."""

    def __init__(self, function: ExternalFunction) -> None:
        self.function = function

    @override
    def calls_external_code(self) -> bool:
        return True

    @override
    def draw(self, draw: Draw) -> None:
        if self.may_skip_flow() and (draw.tracer.settings.is_flow or get_sample(draw).tree.contains(FLOW_CLASSES)):
            name = type(self.function).__name__
            raise TypeError(f"torchvision's policies in {name} would leave the flow behind; use torchaug_ext's")
        draw.call(self.function, self.get_name())

    def get_name(self) -> str:
        """Return the name of the callable, for plans and errors."""
        return getattr(self.function, "__name__", type(self.function).__name__)

    def may_skip_flow(self) -> bool:
        """Return whether it holds a torchvision policy, which selects the image itself and so ignores a flow."""
        members = getattr(self.function, "transforms", None)
        members = members if isinstance(members, list) else (self.function,)
        return any(isinstance(member, _TORCHVISION_POLICIES) for member in members)


class DecodeFiles(PipelineStep):
    """Ends every eager call, so that files are decoded even if no step read them."""

    @override
    def draw(self, draw: Draw) -> None:
        if not draw.tracer.is_open and get_sample(draw).tree.contains(EncodedImage):
            draw.host.open()


@dataclass(frozen=True, slots=True)
class Placement(PipelineStep):
    """Applies a container's device, back end and layout options to the rest of the call."""

    device: torch.device | None
    backend: str | None
    memory_format: torch.memory_format | None

    @override
    def reads_images(self) -> bool:
        return self.device is not None

    @override
    def draw(self, draw: Draw) -> None:
        draw.require_unconditional()
        tracer = draw.tracer
        tracer.settings = tracer.settings._replace(backend=self.backend or tracer.settings.backend)
        if self.memory_format is not None:
            tracer.settings = tracer.settings._replace(channels_last=self.memory_format is torch.channels_last)
        if self.device is None:
            return
        device = torch.empty(0, device=self.device).device  # with its index
        if device.type != "cpu":
            draw.return_as_tensors()
        # Operations that are recorded but have not run move too, so it is the source that is transferred.
        for image in tracer.roots + tracer.images + tracer.forks:
            if image.device != device:
                image.device, image.is_modified = device, True
        # Later steps filter labels and read flags, which would wait for the GPU if those had moved already.
        tracer.pending_device = device
