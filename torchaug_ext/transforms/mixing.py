"""MixUp and CutMix: steps that act on a whole batch."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.geometry import Size
from torchaug_ext._ir.hashing import split_key
from torchaug_ext._ir.ops import Op
from torchaug_ext._memory import deferred_checks
from torchaug_ext._memory.transfer import get_upload_snapshot, move_tensor
from torchaug_ext._runtime import mixing
from torchaug_ext._runtime.eager import EagerSample, get_sample, reject_unlabeled
from torchaug_ext._runtime.keys import derive_key
from torchaug_ext._sample.images import describe_column
from torchaug_ext._sample.leaf_roles import find_default_labels, find_roles
from torchaug_ext._sample.tree import Node
from torchaug_ext._trace.draw import Draw
from torchaug_ext._trace.tracer import Tracer
from torchaug_ext.distributions import Limits
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, ValidatedAttribute
from torchaug_ext.transforms.base import Transform

_MAX_CLASSES = 2**24


def _validate_class_indices(transform_name: str, labels: Tensor, parts: list[Tensor], class_count: int) -> None:
    """Raise ValueError unless `labels`, the concatenation of `parts`, lie in [0, class_count).

    The error comes from a later call if the caller put the labels on a GPU, since reading them would wait for it.
    """

    def is_in_range(indices: Tensor) -> bool:
        return 0 <= indices.min().item() <= indices.max().item() < class_count

    def validate_indices(indices: Tensor, origin: str = "") -> None:
        if not is_in_range(indices):
            raise ValueError(
                f"{transform_name}: labels must be in [0, {class_count - 1}], "
                f"got {indices.min().item()} to {indices.max().item()}{origin}"
            )

    if labels.is_cpu:
        validate_indices(labels)
    elif labels.is_cuda:
        snapshots = [snapshot.flatten() for snapshot in map(get_upload_snapshot, parts) if snapshot is not None]
        if snapshots and not is_in_range(torch.cat(snapshots)):
            validate_indices(labels.cpu())  # the device's values decide, since they may have been edited
        report = deferred_checks.allocate_report(len(labels), labels.dtype).copy_(labels, non_blocking=True)
        validate_report = functools.partial(validate_indices, origin=" in an earlier call on a GPU")
        deferred_checks.defer_check(labels.device, report, validate_report)


class _Mixing(Transform):
    """Mixes each sample with the one before it, and their labels in the same proportions."""

    _OP: Op

    alpha = ValidatedAttribute(arguments.number(arguments.POSITIVE))
    num_classes = ValidatedAttribute(arguments.optional(Limits(1, _MAX_CLASSES, is_integer=True).check))
    labels_getter = ValidatedAttribute(arguments.labels_getter)
    label_smoothing = ValidatedAttribute(arguments.number(arguments.FRACTION))

    def __init__(
        self,
        *,
        alpha: FloatArg = 1.0,
        num_classes: int | None = None,
        labels_getter: str | Callable[[Any], Any] = "default",
        per_sample: bool = False,
        label_smoothing: FloatArg = 0.0,
    ) -> None:
        super().__init__()
        self.alpha = alpha
        self.num_classes = num_classes
        self.labels_getter = labels_getter
        self.per_sample = per_sample
        self.label_smoothing = label_smoothing

    def reads_images(self) -> bool:
        return False

    def mixes_samples(self) -> bool:
        return True

    def draw(self, draw: Draw) -> None:
        sample, key = get_sample(draw), derive_key(draw.seed())
        draw.call(lambda *inputs: self._mix(sample, key, inputs if len(inputs) > 1 else inputs[0]), type(self).__name__)

    @override
    def get_class_count(self) -> int | None:
        return self.num_classes if self.labels_getter == "default" else None

    def draw_parameters(self, draw: Draw, fraction: Value, size: Size) -> tuple[Value, ...]:
        """Return the fraction of each image that is kept, and then the parameters of `_OP` after its source."""
        raise NotImplementedError

    def _draw_values(self, sample: EagerSample, key: int, size: Size, count: int) -> Sequence[Value]:
        """Return the label smoothing and the result of `draw_parameters`, as numbers or as columns."""

        def draw_sample(draw: Draw) -> tuple[Value, ...]:
            if self.per_sample:
                draw.skip_position()  # seeds keep their results only with this offset
            parameters = self.draw_parameters(draw, draw.dirichlet(draw.value(self.alpha), 2)[0], size)
            return draw.value(self.label_smoothing), *parameters

        if not self.per_sample:
            return mixing.draw_values(draw_sample, sample, key)
        cache = self.get_pipeline().value_programs if self.is_cacheable() else {}
        return mixing.draw_value_columns(draw_sample, sample, split_key(key, count), cache, size)

    def _mix(self, sample: EagerSample, key: int, batch: object) -> Any:
        tracer = sample.tracer
        tree = Node([batch])
        labels = find_default_labels(batch) if self.labels_getter == "default" else self.labels_getter(batch)
        label_node = None if labels is None else tree.find_value(labels)
        if label_node is None:
            tracer.fail("found no labels; pass (images, labels), or give a labels_getter")
        label_node.column = [None]
        labels = self._encode_one_hot(tracer, labels)

        nodes, targets, others, *_ = find_roles(tree)
        if targets:
            tracer.fail(f"mixes only images and labels, and cannot mix {targets[0][0].__name__}", TypeError)
        stacks = [node.column[0] for node in nodes]
        if not stacks or any(
            not isinstance(stack, Tensor | np.ndarray) or stack.ndim < 4 or len(stack) != len(labels)
            for stack in stacks
        ):
            found = [tuple(stack.shape) if hasattr(stack, "shape") else type(stack).__name__ for stack in stacks]
            tracer.fail(f"needs an NCHW batch of {len(labels)} images of one size, to match the labels, got {found}")

        sources = [column for stack in stacks if (column := describe_column(stack))]
        sizes = tuple((column.height, column.width) for column in sources)
        if self._OP is Op.PASTE and len(set(sizes)) > 1:
            tracer.fail(f"a sample's images must have one size, got {sizes}")
        for size, node in itertools.product(sizes, others):
            reject_unlabeled(tracer, *size, node)
        smoothing, fraction, *parameters = self._draw_values(sample, key, sizes[0], len(labels))
        for node, result in zip(nodes, mixing.mix_with_previous(sample, sources, self._OP, parameters), strict=True):
            node.column = [result]
        fraction, smoothing = (
            move_tensor(torch.as_tensor(value, dtype=labels.dtype, device="cpu"), labels.device).view(-1, 1)
            for value in (fraction, smoothing)
        )
        mixed = torch.lerp(labels.roll(1, 0), labels, fraction)
        label_node.column = [mixed * (1 - smoothing) + smoothing / labels.shape[1]]
        return tree.get_rows()[0]

    def _encode_one_hot(self, tracer: Tracer, input_labels: Any) -> Tensor:
        try:
            is_list_of_tensors = isinstance(input_labels, list) and input_labels and isinstance(input_labels[0], Tensor)
            labels = torch.stack(input_labels) if is_list_of_tensors else torch.as_tensor(input_labels)
        except (TypeError, ValueError, RuntimeError):
            message = f"the labels are not numbers of one shape, got {input_labels!r:.80}"
            tracer.fail(f"{message}; pass the images and the labels as two arguments")
        class_count = self.num_classes
        if labels.ndim == 2 and len(labels) and class_count in (None, labels.shape[1]):
            return labels if labels.is_floating_point() else labels.float()
        if labels.ndim != 1 or not len(labels) or class_count is None or labels.is_floating_point():
            tracer.fail(
                f"labels must be class indices, with num_classes given, or rows of num_classes weights; "
                f"got shape {tuple(labels.shape)}, {labels.dtype} and num_classes={class_count}"
            )
        parts = input_labels if is_list_of_tensors else [labels]
        _validate_class_indices(type(self).__name__, labels, parts, class_count)
        # A comparison, since scatter's device assertion on a bad index would destroy the CUDA context.
        return (labels[:, None] == torch.arange(class_count, device=labels.device)).to(torch.get_default_dtype())


class MixUp(_Mixing):
    """Blend each image of an NCHW batch with the previous one, and mix their labels in the same proportion.

    The labels are returned as class weights of shape (N, `num_classes`).

    Args:
        alpha: The parameter of Beta(alpha, alpha), from which an image's own weight is sampled. Above 0.
        num_classes: The number of classes, in [1, 2^24]. It is required if the labels are class indices.
        labels_getter: "default" takes the second input, or the entry of a dict whose key contains "label". A callable
            receives the batch and returns the labels.
        per_sample: Whether to sample a weight for each image, instead of one for the batch.
        label_smoothing: The fraction of each label's weight that is spread evenly over all classes, in [0, 1].

    Example:
        >>> images, labels = T.MixUp(num_classes=3)(torch.rand(2, 3, 8, 8), torch.tensor([0, 2]), seed=0)
        >>> labels.round(decimals=2)
        tensor([[0.6400, 0.0000, 0.3600],
                [0.3600, 0.0000, 0.6400]])
    """

    _OP = Op.BLEND

    @override
    def draw_parameters(self, draw: Draw, fraction: Value, size: Size) -> tuple[Value, ...]:
        return fraction, 1 - fraction


class CutMix(_Mixing):
    """Paste a rectangle of the previous image into each image of an NCHW batch, and mix their labels by area.

    The labels are returned as class weights of shape (N, `num_classes`).

    Args:
        alpha: The parameter of Beta(alpha, alpha), from which the retained fraction of the area is sampled. Above 0.
        num_classes: The number of classes, in [1, 2^24]. It is required if the labels are class indices.
        labels_getter: Finds the labels, as for `MixUp`.
        per_sample: Whether to sample a rectangle for each image, instead of one for the batch.
        label_smoothing: The fraction of each label's weight that is spread evenly over all classes, in [0, 1].

    Example:
        >>> images = torch.stack([torch.zeros(3, 8, 8), torch.ones(3, 8, 8)])
        >>> images, labels = T.CutMix(num_classes=2)(images, torch.tensor([0, 1]), seed=0)
        >>> images[0].mean().item(), labels[0].tolist()
        (0.25, [0.75, 0.25])
    """

    _OP = Op.PASTE

    @override
    def draw_parameters(self, draw: Draw, fraction: Value, size: Size) -> tuple[Value, ...]:
        spans = []
        for length in size:
            center, radius = draw.integer(0, length - 1), v.truncated(v.sqrt(1 - fraction) / 2 * length)
            start = v.maximum(center - radius, 0)
            spans.append((start, v.minimum(center + radius, length) - start))
        (top, height), (left, width) = spans
        return 1 - height * width / (size[0] * size[1]), top, left, height, width
