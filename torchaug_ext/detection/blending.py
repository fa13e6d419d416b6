"""Batch steps that add the instances of one sample to another of the same size."""

from collections.abc import Sequence
from typing import Any, override

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.ops import masks_to_boxes

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.hashing import hash_array, split_key
from torchaug_ext._ir.ops import Op
from torchaug_ext._runtime import mixing
from torchaug_ext._runtime.eager import EagerSample
from torchaug_ext._sample.images import describe_column
from torchaug_ext._trace.draw import Draw
from torchaug_ext.detection.batch_step import BatchStep
from torchaug_ext.detection.batch_targets import (
    DetectionTarget,
    concatenate_instances,
    select_instances,
    unpack_batch,
)
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, ValidatedAttribute


class _PairStep(BatchStep):
    """Combines each sample, with probability `p`, with the one before it in the batch."""

    p = ValidatedAttribute(arguments.probability)

    def __init__(self, p: FloatArg) -> None:
        super().__init__()
        self.p = p

    def _draw_values(self, draw: Draw) -> Sequence[Value]:
        """Return whether a sample is chosen, and its other parameters."""
        raise NotImplementedError

    def _combine(
        self, sample: EagerSample, images: Tensor, targets: list[DetectionTarget], values: Sequence[np.ndarray]
    ) -> tuple[Tensor, list[DetectionTarget]]:
        raise NotImplementedError

    @override
    def _transform_batch(self, sample: EagerSample, key: int, inputs: Sequence[Any]) -> Any:
        batch = unpack_batch(sample.tracer, inputs)
        if len(batch.targets) == 1:  # there is no other sample
            return inputs if len(inputs) > 1 else inputs[0]
        if not isinstance(batch.images, Tensor) or batch.images.ndim != 4:
            shapes = sorted({tuple(getattr(image, "shape", ())) for image in batch.images})
            sample.tracer.fail(
                f"needs an NCHW batch of images of one size, got {shapes}; crop, resize or pad them first"
            )
        cache = self.get_pipeline().value_programs if self.is_cacheable() else {}
        values = mixing.draw_value_columns(self._draw_values, sample, split_key(key, len(batch.targets)), cache, None)
        if not np.any(values[0]):
            return batch.images, batch.targets
        return self._combine(sample, batch.images, batch.targets, values)


class MixUp(_PairStep):
    """Blend each image of a batch with the previous one, and give it the instances of both.

    The images must have one size. Targets are those of `LabelTarget`, with boxes in the format XYXY.

    Args:
        alpha: The parameter of Beta(alpha, alpha), from which an image's own weight is sampled. Above 0.
        p: The probability of blending, for each sample, in [0, 1].

    Example:
        >>> targets = [{"boxes": [[0, 0, 4, 4]], "labels": torch.tensor([label])} for label in (1, 2)]
        >>> mix = T.Batched(T.Compose([T.detection.LabelTarget(), T.detection.MixUp(p=1)]))
        >>> images, targets = mix(torch.rand(2, 3, 8, 8), targets)
        >>> targets[0]["labels"]
        tensor([1, 2])
    """

    alpha = ValidatedAttribute(arguments.number(arguments.POSITIVE))

    def __init__(self, alpha: FloatArg = 32.0, p: FloatArg = 0.5) -> None:
        super().__init__(p)
        self.alpha = alpha

    @override
    def _draw_values(self, draw: Draw) -> Sequence[Value]:
        is_chosen = draw.coin(draw.value(self.p))
        return is_chosen, v.where(is_chosen, draw.dirichlet(draw.value(self.alpha), 2)[1], 0.0)

    @override
    def _combine(
        self, sample: EagerSample, images: Tensor, targets: list[DetectionTarget], values: Sequence[np.ndarray]
    ) -> tuple[Tensor, list[DetectionTarget]]:
        column = describe_column(images)
        assert column is not None
        (blended,) = mixing.mix_with_previous(sample, [column], Op.BLEND, [values[1]])
        return blended, [
            concatenate_instances(sample.tracer, [target, targets[index - 1]]) if values[0][index] else target
            for index, target in enumerate(targets)
        ]


class CopyPaste(_PairStep):
    """Paste instances of the previous sample onto each sample of a batch, by their "masks" (Ghiasi et al., 2021).

    Occluded masks lose the covered pixels and get new boxes, and a fully occluded instance is dropped. The images must
    have one size. Targets are those of `LabelTarget`, with boxes in the format XYXY.

    Args:
        fraction: The probability that each instance is pasted, in [0, 1].
        p: The probability of pasting, for each sample, in [0, 1].

    Example:
        >>> left = {"boxes": [[0, 0, 1, 2]], "masks": [[[1, 0], [1, 0]]]}
        >>> right = {"boxes": [[1, 0, 2, 2]], "masks": [[[0, 1], [0, 1]]]}
        >>> paste = T.Batched(T.Compose([T.detection.LabelTarget(), T.detection.CopyPaste(fraction=1, p=1)]))
        >>> images, targets = paste([torch.zeros(3, 2, 2), torch.ones(3, 2, 2)], [left, right])
        >>> images[0, 0].tolist(), len(targets[0]["boxes"])
        ([[0.0, 1.0], [0.0, 1.0]], 2)
    """

    fraction = ValidatedAttribute(arguments.probability)

    def __init__(self, fraction: FloatArg = 0.5, p: FloatArg = 0.5) -> None:
        super().__init__(p)
        self.fraction = fraction

    @override
    def _draw_values(self, draw: Draw) -> Sequence[Value]:
        return draw.coin(draw.value(self.p)), draw.value(self.fraction), draw.seed()

    @override
    def _combine(
        self, sample: EagerSample, images: Tensor, targets: list[DetectionTarget], values: Sequence[np.ndarray]
    ) -> tuple[Tensor, list[DetectionTarget]]:
        for target in targets:
            if len(target["boxes"]) and not isinstance(target.get("masks"), tv_tensors.Mask):
                message = f'needs the instances\' "masks" in every target, as a Mask; got the fields {list(target)}'
                sample.tracer.fail(message, TypeError)
        results, new_targets = images.clone(), targets.copy()
        for index, (is_chosen, fraction, seed) in enumerate(zip(*values, strict=True)):
            source = targets[index - 1]
            units = hash_array(split_key(int(seed), len(source["boxes"]))) * 2.0**-64
            if is_chosen and len(indices := (units < fraction).nonzero()[0]):
                pasted = select_instances(source, indices)
                is_covered = pasted["masks"].as_subclass(Tensor).bool().any(0)
                results[index] = torch.where(is_covered.to(images.device), images[index - 1], images[index])
                new_targets[index] = concatenate_instances(
                    sample.tracer, [_occlude(targets[index], is_covered), pasted]
                )
        return results, new_targets


def _occlude(target: DetectionTarget, is_covered: Tensor) -> DetectionTarget:
    """Return the target without the covered pixels."""
    if not len(target["boxes"]):
        return target
    original_masks = target["masks"].as_subclass(Tensor)
    masks, boxes = original_masks * ~is_covered, target["boxes"].clone()
    is_changed, is_visible = (masks != original_masks).flatten(1).any(1), masks.flatten(1).bool().any(1)
    rows = is_changed & is_visible
    # masks_to_boxes gives the indices of the last pixels, and boxes end after them.
    boxes[rows] = (masks_to_boxes(masks[rows]) + torch.tensor([0, 0, 1, 1], device=masks.device)).to(boxes)
    kept = (is_visible | ~is_changed).nonzero()[:, 0].numpy(force=True)
    return select_instances(target | {"boxes": boxes, "masks": tv_tensors.Mask(masks)}, kept)
