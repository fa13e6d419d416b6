"""Transforms that label the values of a flow sample by position, and that prepare it for a model."""

from collections.abc import Sequence
from typing import Any, override

import torch

from torchaug_ext._runtime.eager import get_sample, get_targets
from torchaug_ext._runtime.steps import PipelineStep
from torchaug_ext._sample.leaf_roles import FLOW_SAMPLE, is_flow_tuple
from torchaug_ext._targets.disparities import UNKNOWN_DISPARITY
from torchaug_ext._targets.flows import Flows
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Limits
from torchaug_ext.transforms import arguments, containers
from torchaug_ext.transforms.arguments import ValidatedAttribute
from torchaug_ext.transforms.base import Transform


class _ByPosition(PipelineStep):
    """Makes the rest of the call read a tuple as (img1, img2, flow, valid). `completes` pads it with None."""

    def __init__(self, *, completes: bool) -> None:
        self.completes = completes

    @override
    def labels_sample(self) -> bool:
        return True

    @override
    def draw(self, draw: Draw) -> None:
        tracer = draw.tracer
        if not tracer.settings.is_flow:
            get_sample(draw)  # a trace must not change how its sample is read
            tracer.settings = tracer.settings._replace(is_flow=True)
        if self.completes and not tracer.is_open:
            get_sample(draw).edit(
                lambda values: (*values, None, None)[: len(FLOW_SAMPLE)] if is_flow_tuple(values) else values
            )


class FlowTransform(Transform):
    """A transform that also works alone on (img1, img2, flow, valid) without labels."""

    @override
    def flattened(self) -> Sequence[PipelineStep]:
        return _ByPosition(completes=False), self


class Compose(containers.Compose):
    """A `Compose` that takes and returns (img1, img2, flow, valid), as torchvision's flow datasets require.

    The frames are PIL images, tensors, HWC arrays or `EncodedImage`s. The flow is (2, H, W) and the mask (H, W), as
    tensors or arrays, or None.

    Args:
        transforms: The transforms or other callables. The list may be edited later.
        device: The device to which the sample's tensors are moved on entry. None leaves them where they are.
        backend: "torch" forces the portable back end for the rest of the call. None selects by device.
        memory_format: The layout of the output frames: `torch.channels_last`, `torch.contiguous_format` or None.

    Example:
        >>> frame, flow = torch.rand(3, 4, 6), torch.ones(2, 4, 6)
        >>> _, _, flow, valid = T.flow.Compose([T.RandomHorizontalFlip(1)])(frame, frame, flow, None)
        >>> flow[:, 0, 0].tolist(), valid
        ([-1.0, 1.0], None)
    """

    @override
    def flattened(self) -> Sequence[PipelineStep]:
        return [_ByPosition(completes=True), *super().flattened()]

    @override
    def reads_images(self) -> bool:
        return False


class MakeValidFlowMask(FlowTransform):
    """Add the mask of valid vectors to the sample, and set the other vectors to 0.

    A vector is valid if its source vector was allowed by the input mask, and had components below `threshold`.

    Args:
        threshold: The exclusive limit of a component's magnitude, in input pixels, in (0, 1e8]. It is capped at 1000
            for flow and 1e8 for disparity, which are also the defaults.

    Example:
        >>> frame, flow = torch.zeros(3, 1, 2), torch.tensor([1.0, 500.0]).expand(2, 1, 2)
        >>> _, _, flow, valid = T.flow.MakeValidFlowMask(400)(frame, frame, flow, None)
        >>> flow[0].tolist(), valid.tolist()
        ([[1.0, 0.0]], [[True, False]])
    """

    _is_deterministic = True

    threshold = ValidatedAttribute(arguments.optional(Limits(0, UNKNOWN_DISPARITY, above_low=True).check))

    def __init__(self, threshold: float | None = None) -> None:
        super().__init__()
        self.threshold = threshold

    @override
    def draw(self, draw: Draw) -> None:
        for flows in get_targets(draw):
            if isinstance(flows, Flows):
                flows.limit = min(flows.limit, self.threshold or flows.limit)
                get_sample(draw).expose_validity(flows)


class ValidateModelInput(FlowTransform):
    """Raise ValueError unless the frames are float tensors of one shape and dtype.

    Example:
        >>> frame = torch.zeros(3, 4, 6, dtype=torch.uint8)
        >>> T.flow.ValidateModelInput()(frame, frame, None, None)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: ValidateModelInput: the frames must be float tensors of one dtype and shape, got ...
    """

    _is_deterministic = True

    @override
    def draw(self, draw: Draw) -> None:
        formats: list[Any] = [("PIL" if each.is_pil else each.dtype, each.describe_shape()) for each in draw.images]
        if not isinstance(formats[0][0], torch.dtype) or not formats[0][0].is_floating_point or len(set(formats)) > 1:
            draw.fail(f"the frames must be float tensors of one dtype and shape, got {formats}")
