"""Wraps the values of a target in the `tv_tensors` classes that transforms act on, and rejects unknown formats."""

from collections.abc import Mapping
from typing import Any, override

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torchvision import tv_tensors

from torchaug_ext._runtime.eager import get_sample, reject_unmovable_fields
from torchaug_ext._sample import adapters
from torchaug_ext._sample.field_names import FieldType, classify_key
from torchaug_ext._sample.files import EncodedImage
from torchaug_ext._sample.leaf_roles import UNLABELED_IMAGE_TYPES, is_bare_image
from torchaug_ext._sample.tree import Node, rebuild_container
from torchaug_ext._targets.coordinates import Boxes
from torchaug_ext._trace.draw import Draw
from torchaug_ext.transforms.base import LabelingTransform

_CLASS_MAP_KEYS = ("mask", "masks")
_MAX_NORMALIZED_COORDINATE = 1.5  # annotations overhang the image
_FORMAT_REMEDY = 'pass a dict with "boxes" (x1, y1, x2, y2) and "labels", as wrap_dataset_for_transforms_v2 does'


def _to_tensor(draw: Draw, name: str, value: object) -> Tensor:
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor | np.ndarray):
            return torch.stack([_to_tensor(draw, name, item) for item in value])
        return adapters.as_tensor(value) if isinstance(value, np.ndarray) else torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        draw.fail(f"{name} must be a tensor, an array or a list of equal rows, got {value!r:.80}", TypeError)


def _is_image_property(key: object, value: object) -> bool:
    """Return whether an entry of a target without boxes is known to hold no unlabeled annotation."""
    if value is None or isinstance(value, str | tv_tensors.TVTensor):
        return True
    is_empty = (
        0 in value.shape if isinstance(value, Tensor | np.ndarray) else isinstance(value, list | tuple) and not value
    )
    return is_empty or FieldType.IMAGE_PROPERTY in classify_key(str(key))


def _label_boxes(draw: Draw, boxes: object, size: tuple[int, int]) -> tv_tensors.BoundingBoxes:
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        return boxes if boxes.is_floating_point() else tv_tensors.wrap(boxes.float(), like=boxes)
    tensor = _to_tensor(draw, "field 'boxes'", boxes)
    tensor = tensor if tensor.numel() else tensor.reshape(0, 4)
    return tv_tensors.BoundingBoxes(tensor.float(), format="XYXY", canvas_size=size)


def _label_pose(draw: Draw, keypoints: object, size: tuple[int, int]) -> tv_tensors.KeyPoints:
    tensor = _to_tensor(draw, "field 'keypoints'", keypoints)
    if tensor.ndim < 3 and not tensor.numel():
        tensor = tensor.reshape(0, 17, 3)
    elif tensor.ndim == 2 and tensor.shape[1] > 3 and tensor.shape[1] % 3 == 0 and tensor[:, 2::3].max() <= 2:
        tensor = tensor.unflatten(1, (-1, 3))  # COCO's files list x, y and the visibility in one row
    if tensor.ndim != 3 or tensor.shape[2] not in (2, 3):
        draw.fail(f"field 'keypoints' must have shape (N, K, 2) or (N, K, 3), got {tuple(tensor.shape)}")
    # The constructor takes only two columns.
    pose = (tensor if tensor.is_floating_point() else tensor.float()).as_subclass(tv_tensors.KeyPoints)
    vars(pose).update(canvas_size=size, is_pose=True)
    return pose


def _validate_box_format(draw: Draw, name: str, boxes: Boxes) -> None:
    """Reject boxes that are not in pixels, or not in their stated format, which sanitizing would drop."""
    if boxes.columns() != 4 or not len(boxes.values):
        return
    shorter_sides = boxes.sides().min(1)
    if boxes.values.max() < _MAX_NORMALIZED_COORDINATE < min(boxes.size) and shorter_sides.max() > 0:
        draw.fail(f"{name} must be in pixels, but all lie in [0, 1]; multiply them by the image's width and height")
    inverted_count = int((shorter_sides < 0).sum())
    if inverted_count == len(shorter_sides) or (inverted_count > 1 and 2 * inverted_count >= len(shorter_sides)):
        draw.fail(
            f"{name} must be x1, y1, x2, y2 with x1 <= x2 and y1 <= y2, got "
            f"{boxes.values[shorter_sides.argmin()].tolist()}; for x, y, width and height, pass "
            'tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=...)'
        )


class LabelTarget(LabelingTransform):
    """Wrap the plain "boxes", "masks" and "keypoints" of a sample (image, target) in their `tv_tensors` classes.

    Boxes become floats, and plain ones must be (x1, y1, x2, y2) in pixels. Plain keypoints are poses: (N, K, 2), or (N,
    K, 3) with COCO's visibility. A target with only properties of the image, which torchvision's COCO wrapper returns
    for an image without annotations, gets empty boxes and labels. Other formats are errors.

    Args:
        adds_masks: Whether a target without instances also gets an empty "masks" field.

    Example:
        >>> flip = T.Compose([T.detection.LabelTarget(), T.RandomHorizontalFlip(p=1)])
        >>> _, target = flip(torch.zeros(3, 10, 20), {"boxes": [[0, 2, 5, 8]], "labels": [1]})
        >>> target["boxes"].tolist()
        [[15.0, 2.0, 20.0, 8.0]]
    """

    _is_deterministic = True

    def __init__(self, *, adds_masks: bool = False) -> None:
        super().__init__()
        self.adds_masks = adds_masks

    @override
    def draw(self, draw: Draw) -> None:
        # The image is opened first, since plain boxes need its size and a file should be read only once.
        host, targets = get_sample(draw), []

        def detach_target(sample: object) -> Any:
            sample = (sample, None) if is_bare_image(sample) else sample
            if not isinstance(sample, tuple | list) or len(sample) != 2:
                draw.fail(f"takes (image, target), got a {type(sample).__name__} of other values", TypeError)
            targets.append(sample[1])
            return sample[0], None

        host.edit(detach_target)
        host.open()
        assert host.tree.children is not None
        node = host.tree.children[1] = Node([self._label_target(draw, targets[0], draw.size)])
        roles = host.open_subtree(node)
        reject_unmovable_fields(draw, roles)
        for image_node in roles.images:
            if isinstance(image_node.column[0], UNLABELED_IMAGE_TYPES):
                draw.fail(
                    f"{host.tree.describe_node(image_node)} of the target is an image, and may hold class ids or "
                    'colors; wrap it in tv_tensors.Mask or tv_tensors.Image, or for segmentation name it "mask"',
                    TypeError,
                )
        for target in host.targets:
            if isinstance(target, Boxes):
                _validate_box_format(draw, host.tree.describe_node(target.node), target)

    def _label_target(self, draw: Draw, annotation: object, size: tuple[int, int]) -> Any:
        if not isinstance(annotation, Mapping | None):
            draw.fail(
                f"the target is a {type(annotation).__name__}, whose format is unknown; {_FORMAT_REMEDY}", TypeError
            )
        target = dict(annotation or {})
        if "boxes" not in target and not any(isinstance(value, tv_tensors.BoundingBoxes) for value in target.values()):
            if unknown := [key for key, value in target.items() if not _is_image_property(key, value)]:
                draw.fail(f'the target has the fields {unknown} but no "boxes"; {_FORMAT_REMEDY}', TypeError)
            target["boxes"] = torch.empty(0, 4, device="cpu")
            target.setdefault("labels", torch.empty(0, dtype=torch.int64, device="cpu"))
        if "boxes" in target:
            target["boxes"] = _label_boxes(draw, target["boxes"], size)
            if self.adds_masks and not len(target["boxes"]):
                target.setdefault("masks", torch.empty(0, *size, dtype=torch.uint8, device="cpu"))
        if not isinstance(target.get("masks"), tv_tensors.Mask | None):
            masks = _to_tensor(draw, "field 'masks'", target["masks"])
            target["masks"] = tv_tensors.Mask(masks if masks.numel() else masks.reshape(0, *size))
        if not isinstance(target.get("keypoints"), tv_tensors.KeyPoints | None):
            target["keypoints"] = _label_pose(draw, target["keypoints"], size)
        return target


def _read_class_ids(draw: Draw, name: str, value: object) -> Tensor:
    """Return the class ids of an image, an array or a tensor, in a dtype that can also hold an ignore index."""
    if isinstance(value, EncodedImage):
        value = value.open_with_pillow()
    if isinstance(value, PIL.Image.Image):
        tensor = adapters.from_pil(value)
        planes = tensor[:-1] if value.mode in ("LA", "PA", "RGBA", "RGBX") else tensor
        tensor = planes[0] != 0 if value.mode == "1" else planes[0]
    else:
        planes = tensor = _to_tensor(draw, name, value)
        if isinstance(value, np.ndarray) and tensor.shape[:2] == draw.size != tensor.shape[-2:]:
            planes = tensor.movedim(-1, 0)
            tensor = planes[0]
        elif tensor.shape[:-2] != (3,) or tensor.dtype is not torch.uint8 or tensor.max() <= 1:
            planes = tensor[None]  # it is one map, or a stack of them
    if len(planes) > 1 and (planes != planes[0]).any():
        draw.fail(f"{name} is color-coded, since its channels differ; map its colors to class ids of shape (H, W)")
    return tensor


def _label_class_map(draw: Draw, name: str, value: object) -> tv_tensors.Mask:
    mask = value if isinstance(value, tv_tensors.Mask) else tv_tensors.Mask(_read_class_ids(draw, name, value))
    if mask.is_floating_point() and (fractions := mask.frac()).any():
        draw.fail(f"{name} must hold class ids, got {mask[fractions != 0][0].item():.4g}; do not scale it to [0, 1]")
    return tv_tensors.wrap(mask.to(torch.uint8), like=mask) if mask.dtype is torch.bool else mask


def _is_class_map(value: Any) -> bool:
    is_plain = type(value) in (Tensor, np.ndarray) and value.ndim > 1
    return is_plain or isinstance(value, (*UNLABELED_IMAGE_TYPES, tv_tensors.Mask))


class LabelClassMap(LabelTarget):
    """Wrap the second value of (image, target) in a `Mask` of class ids. A palette image gives its indices.

    The value may be a PIL image, an `EncodedImage`, an array, a tensor, or a tuple of those. In a dict without boxes,
    "mask" and "masks" are wrapped. Any other dict is handled as by `LabelTarget`.

    Args:
        adds_masks: Whether a detection target without instances gets an empty "masks" field.

    Example:
        >>> flip = T.Compose([T.detection.LabelClassMap(), T.RandomHorizontalFlip(p=1)])
        >>> _, mask = flip(torch.zeros(3, 2, 2), torch.tensor([[0, 5], [0, 7]]))
        >>> type(mask).__name__, mask.tolist()
        ('Mask', [[5, 0], [7, 0]])
    """

    @override
    def _label_target(self, draw: Draw, annotation: object, size: tuple[int, int]) -> Any:
        if annotation is None or (isinstance(annotation, tv_tensors.TVTensor) and not _is_class_map(annotation)):
            return annotation
        if _is_class_map(annotation):
            return _label_class_map(draw, "the target", annotation)
        if isinstance(annotation, tuple | list) and Node([annotation]).contains(
            (*UNLABELED_IMAGE_TYPES, Tensor, np.ndarray)
        ):
            items = [
                self._label_target(draw, item, size) if _is_class_map(item) or isinstance(item, Mapping) else item
                for item in annotation
            ]
            return rebuild_container(annotation, items)
        if not isinstance(annotation, Mapping):
            message = "the target must be a mask of class ids, alone or in a dict or a tuple"
            draw.fail(f"{message}, got {annotation!r:.80}", TypeError)
        keys = [
            key
            for key, value in annotation.items()
            if isinstance(value, tv_tensors.Mask) or (key in _CLASS_MAP_KEYS and value is not None)
        ]
        if "boxes" in annotation:
            keys = [key for key in keys if key == "mask"]
        labeled = {**annotation, **{key: _label_class_map(draw, f"field {key!r}", annotation[key]) for key in keys}}
        return super()._label_target(draw, labeled, size) if "boxes" in annotation or not keys else labeled
