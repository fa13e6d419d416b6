"""The samples of a batch step for detection, and the combination of their instances."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors

from torchaug_ext._sample.custom_tensors import unwrap_tensor
from torchaug_ext._sample.field_names import FieldType, classify_key
from torchaug_ext._sample.leaf_roles import is_bare_image
from torchaug_ext._sample.rows import count_rows, select_rows
from torchaug_ext._trace.tracer import Tracer

type DetectionTarget = dict[str, Any]


class DetectionBatch(NamedTuple):
    """Images, and a target for each, whose "boxes" are BoundingBoxes in the format XYXY."""

    images: Any  # a list or a stack
    targets: list[DetectionTarget]
    is_single_sample: bool

    def pack(self, images: Tensor, targets: list[DetectionTarget]) -> tuple[Any, Any]:
        """Return a stack and its targets in the form in which this batch came."""
        return (images[0], targets[0]) if self.is_single_sample else (images, targets)


def unpack_batch(tracer: Tracer, inputs: Sequence[Any]) -> DetectionBatch:
    """Read (images, targets), or one (image, target) as a batch of one."""
    values: Any = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], tuple | list) else inputs
    values = values if len(values) == 2 else (values, [None])
    images, targets = values
    is_single_sample = isinstance(targets, Mapping) and is_bare_image(images)
    if is_single_sample:
        images, targets = [images], [targets]
    boxes = (
        [target.get("boxes") if isinstance(target, Mapping) else None for target in targets]
        if isinstance(targets, list | tuple)
        else [None]
    )
    if not all(isinstance(each, tv_tensors.BoundingBoxes) and each.format.name == "XYXY" for each in boxes):
        message = 'takes images and a list of dicts whose "boxes" are BoundingBoxes in the format XYXY'
        tracer.fail(f'{message}; put detection.LabelTarget() and ConvertBoundingBoxFormat("XYXY") first', TypeError)
    if len(images) != len(targets):
        tracer.fail(f"needs a target for each image, got {len(targets)} for {len(images)}")
    for target in targets:
        for key, value in target.items():
            if is_instance_field(key, value) and count_rows(value) != count_rows(target["boxes"]):
                tracer.fail(f"field {key!r} has {len(value)} rows, but there are {len(target['boxes'])} boxes")
            if isinstance(value, tv_tensors.TVTensor) and key not in ("boxes", "masks", "keypoints"):
                tracer.fail(f'combines only "boxes", "masks" and "keypoints", and cannot move field {key!r}', TypeError)
    return DetectionBatch(
        list(images) if isinstance(images, tuple) else images, list(map(dict, targets)), is_single_sample
    )


def is_instance_field(key: object, value: object) -> bool:
    """Return whether an entry of a target has a row for each box."""
    return (key == "boxes" or FieldType.INSTANCE_ROWS in classify_key(str(key))) and count_rows(value) is not None


def _rewrap(tensor: Tensor, template: Any) -> Any:
    if type(template) is Tensor:
        return tensor
    wrapped = tensor.as_subclass(type(template))
    vars(wrapped).update(vars(template))
    return wrapped


def select_instances(target: DetectionTarget, indices: np.ndarray) -> DetectionTarget:
    """Return the target with only the instances at `indices`."""

    def select_field(value: Any) -> Any:
        if isinstance(value, Tensor):
            return _rewrap(select_rows(unwrap_tensor(value), indices), value)
        return select_rows(value, indices)

    return {key: select_field(value) if is_instance_field(key, value) else value for key, value in target.items()}


def concatenate_instances(tracer: Tracer, targets: Sequence[DetectionTarget]) -> DetectionTarget:
    """Return the instances of all `targets`, which share a canvas, with the first one's other fields."""
    populated = [target for target in targets if count_rows(target["boxes"])]
    keys = [{key for key, value in target.items() if is_instance_field(key, value)} for target in populated]
    if any(each != keys[0] for each in keys):
        tracer.fail(f"the targets must have the same instance fields, got {list(map(sorted, keys))}")
    if not populated:
        return targets[0]
    result = {key: value for key, value in targets[0].items() if key in keys[0] or not is_instance_field(key, value)}
    for key in filter(keys[0].__contains__, populated[0]):
        parts = [target[key] for target in populated]
        if len(parts) == 1:
            result[key] = parts[0]
        elif all(isinstance(part, Tensor) for part in parts):
            result[key] = _rewrap(torch.cat(list(map(unwrap_tensor, parts))), parts[0])
        else:
            result[key] = (
                np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [row for part in parts for row in part]
            )
    return result
