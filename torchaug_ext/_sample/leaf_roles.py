"""Classifies the leaves of a sample as images, targets, or values that pass through.

A leaf's class decides first, then its key (see field_names.py), and then its shape.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import PIL.Image
from torch import Tensor
from torchvision import tv_tensors

from torchaug_ext._ir.expr import Value
from torchaug_ext._sample.custom_tensors import is_custom_class
from torchaug_ext._sample.field_names import FieldType, classify_key, get_annotation_type
from torchaug_ext._sample.files import EncodedImage
from torchaug_ext._sample.flow_tensors import FLOW_CLASSES, Flow, ValidMask
from torchaug_ext._sample.tree import Constant, Node, SampleColumn, SampleValue, is_container

type TargetNodes = list[tuple[type, Node]]

FLOW_SAMPLE = (tv_tensors.Image, tv_tensors.Image, Flow, ValidMask)
UNLABELED_IMAGE_TYPES = (PIL.Image.Image, EncodedImage)
_IMAGE_TYPES = (*UNLABELED_IMAGE_TYPES, tv_tensors.Image, tv_tensors.Video)
_ARRAY_TYPES = (Tensor, np.ndarray)
TARGET_TYPES = (tv_tensors.BoundingBoxes, tv_tensors.Mask, tv_tensors.KeyPoints, *FLOW_CLASSES)
MAX_MATRIX_SIDE = 4  # a plain value with such a height and width is more likely a pose than an image
_MAX_USUAL_CHANNELS = 4

_REMEDIES = {
    FieldType.BOXES: "wrap it in tv_tensors.BoundingBoxes, or put detection.LabelTarget() first",
    FieldType.KEYPOINTS: "wrap it in tv_tensors.KeyPoints, or put detection.LabelTarget() first",
    FieldType.DENSE_ANNOTATION: "wrap a tensor of the image's size in tv_tensors.Mask, Flow or Disparity",
}


class LeafRoles(NamedTuple):
    """The nodes of a sample, by role."""

    images: list[Node]
    targets: TargetNodes
    others: list[Node]  # the plain tensors and arrays that have a height and a width
    mask_keys: dict[Node, str]  # of the unlabeled images under a key such as "mask"
    unmovable: list[str]  # for each annotation without a class that says how it moves, the error message
    custom_classes: set[type]  # users' subclasses of TVTensor

    def has_only_images(self) -> bool:
        """Return whether a program that transforms `images` gives the whole result."""
        return bool(self.images) and not (self.targets or self.mask_keys or self.unmovable or self.custom_classes)


class _FieldTraits(NamedTuple):
    """What the class and the key of a value imply."""

    is_image: bool
    is_unlabeled_mask: bool  # it is an image by its class, and a mask by its key
    target_role: type | None
    is_custom: bool
    is_array: bool  # a tensor or an array
    annotation_type: FieldType | None


@functools.lru_cache(maxsize=1024)
def _classify_field(value_class: type, key: str) -> _FieldTraits:
    role = next((role for role in (*_IMAGE_TYPES, *TARGET_TYPES) if issubclass(value_class, role)), None)
    return _FieldTraits(
        is_image=role in _IMAGE_TYPES,
        is_unlabeled_mask=role in UNLABELED_IMAGE_TYPES and FieldType.MASK in classify_key(key),
        target_role=role if role in TARGET_TYPES else None,
        is_custom=is_custom_class(value_class),
        is_array=issubclass(value_class, _ARRAY_TYPES),
        annotation_type=get_annotation_type(key),
    )


def _get_representative(node: Node) -> SampleValue:
    """Return the first sample's value or the stack of all samples, or None for a container or a constant."""
    if node.children is not None or type(node.column) is Constant:
        return None
    return node.column[0] if type(node.column) is list else node.column


def _get_rank(node: Node) -> int:
    """Return the number of dimensions of each sample's value, or 0 if that is no numeric tensor or array."""
    value = _get_representative(node)
    is_numeric = isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "buif")
    return value.ndim - (value is node.column) if is_numeric else 0


def _get_possible_sizes(value: Tensor | np.ndarray, rank: int) -> set[tuple[int, ...]]:
    """Return each possible (height, width). An array may be HWC, as images are, or CHW, as flow is."""
    shape = tuple(value.shape)
    return {shape[-2:], shape[-3:-1]} if isinstance(value, np.ndarray) and rank > 2 else {shape[-2:]}


def _list_fields(node: Node, key: str, fields: list[tuple[Node, str]]) -> list[tuple[Node, str]]:
    """Append each node, before its children, with its key. The items of a list share the list's key."""
    node.split()
    fields.append((node, key))
    if node.children:
        keys = node.get_keys()
        for child in node.children:
            _list_fields(child, keys.get(child, key), fields)
    return fields


def _get_image_shape(node: Node) -> tuple[int, int, int]:
    """Return the channels, the height and the width of a plain value, if it is an image."""
    first = _get_representative(node)
    shape = tuple(first.shape)
    if _get_rank(node) == 2:
        return 1, shape[-2], shape[-1]
    return (shape[-1], shape[-3], shape[-2]) if isinstance(first, np.ndarray) else (shape[-3], shape[-2], shape[-1])


def _select_image(tree: Node, candidates: dict[Node, str]) -> Node:
    """Return the plain value that is the sample's image. `candidates` has the key of each."""

    def get_priority(node: Node) -> tuple[bool, ...]:
        is_matrix = max(_get_image_shape(node)[1:]) <= MAX_MATRIX_SIDE
        return FieldType.IMAGE not in classify_key(candidates[node]), _get_rank(node) == 2, is_matrix

    if len(candidates) == 1:
        return next(iter(candidates))
    priorities = {node: get_priority(node) for node in candidates}
    best = [node for node, priority in priorities.items() if priority == min(priorities.values())]
    tensor, array = (
        next((node for node in best if isinstance(_get_representative(node), array_type)), None)
        for array_type in _ARRAY_TYPES
    )
    if tensor is None or array is None:
        return best[0]
    (tensor_channels, *tensor_size), (array_channels, *array_size) = _get_image_shape(tensor), _get_image_shape(array)
    if array_channels > _MAX_USUAL_CHANNELS or math.prod(array_size) <= math.prod(tensor_size):
        return tensor  # as in torchvision
    if tensor_channels > _MAX_USUAL_CHANNELS:
        return array
    raise TypeError(
        f"either {tree.describe_node(array)}, an array, or {tree.describe_node(tensor)}, a tensor, may be the image; "
        "wrap the image in tv_tensors.Image"
    )


def _is_annotation(node: Node, field_type: FieldType) -> bool:
    """Return whether the unlabeled leaf has a form that annotations of `field_type` take."""
    min_rank = 2 if field_type is FieldType.DENSE_ANNOTATION else 1
    return _get_rank(node) >= min_rank and 0 not in _get_representative(node).shape


def _is_raw_annotation(node: Node) -> bool:
    """Return whether the node is a list or a dict of numbers, as in COCO's and VOC's files."""
    first = _get_representative(node) if node.children is None else node.template
    is_filled = is_container(type(first)) and len(first) > 0
    return is_filled and not node.contains((*_ARRAY_TYPES, *UNLABELED_IMAGE_TYPES))


def find_roles(tree: Node, *, has_images: bool = False) -> LeafRoles:
    """Classify the leaves. Without a labeled image, one plain tensor or array is the image."""
    roles = LeafRoles([], [], [], {}, [], set())
    candidates: dict[Node, str] = {}
    annotations: dict[str, FieldType] = {}
    raw_annotations: dict[str, FieldType] = {}
    for node, key in _list_fields(tree, "", []):
        leaf_class: type = type(_get_representative(node))
        is_image, is_unlabeled_mask, target_role, is_custom, is_array, field_type = _classify_field(leaf_class, key)
        if is_custom:
            roles.custom_classes.add(leaf_class)
        if is_image:
            roles.images.append(node)
            if is_unlabeled_mask:
                roles.mask_keys[node] = key
        elif target_role is not None:
            roles.targets.append((target_role, node))
        elif not is_custom:
            if field_type and _is_raw_annotation(node):
                raw_annotations[key] = field_type
            elif field_type and _is_annotation(node, field_type):
                annotations[key] = field_type
            if is_array and _get_rank(node) >= 2:
                roles.others.append(node)
                if not field_type:
                    candidates[node] = key
    if candidates and not roles.images and not has_images:
        roles.images.append(_select_image(tree, candidates))
        roles.others.remove(roles.images[0])
    # torchvision's dataset wrappers can keep the raw lists beside the boxes that they made of them.
    if raw_annotations and not any(role is tv_tensors.BoundingBoxes for role, _ in roles.targets):
        annotations |= raw_annotations
    for key, field_type in annotations.items():
        roles.unmovable.append(f"field {key!r} is unlabeled, so it cannot move with the image; {_REMEDIES[field_type]}")
    return roles


def is_bare_image(value: SampleValue) -> bool:
    """Return whether `value` is one image, and no container or target."""
    return (type(value) in _ARRAY_TYPES and value.ndim > 1) or isinstance(value, _IMAGE_TYPES)


@functools.lru_cache(maxsize=64)
def _matches_flow_sample(*value_classes: type) -> bool:
    return not any(
        is_container(value_class)
        or (issubclass(value_class, tv_tensors.TVTensor) and not issubclass(value_class, role))
        for value_class, role in zip(value_classes, FLOW_SAMPLE, strict=False)
    )


def is_flow_tuple(sample: object) -> bool:
    """Return whether `sample` can be read by position, as (img1, img2, flow, valid) or a prefix of that."""
    if not isinstance(sample, (tuple, list)) or not 2 <= len(sample) <= len(FLOW_SAMPLE):
        return False
    return is_bare_image(sample[0]) and is_bare_image(sample[1]) and _matches_flow_sample(*map(type, sample))


def find_by_position(tree: Node) -> LeafRoles:
    """Act as `find_roles` for a flow tuple."""
    tree.split()
    nodes = tree.children or []
    pairs = zip(FLOW_SAMPLE[2:], nodes[2:], strict=False)
    return LeafRoles(nodes[:2], [(role, node) for role, node in pairs if node.column[0] is not None], [], {}, [], set())


def with_flow_labels(function: Callable[[SampleValue], SampleValue]) -> Callable[[SampleValue], SampleValue]:
    """Wrap `function` so that it receives a flow tuple's plain tensors labeled, and cannot silently skip one."""

    def call(sample: SampleValue) -> SampleValue:
        if not is_flow_tuple(sample):
            return function(sample)
        pairs = list(zip(sample, FLOW_SAMPLE, strict=False))
        result = function(tuple(value.as_subclass(role) if type(value) is Tensor else value for value, role in pairs))
        if not is_flow_tuple(result) or len(result) != len(sample):
            return result
        return tuple(
            new.as_subclass(Tensor) if type(old) is Tensor and type(new) is role else new
            for new, (old, role) in zip(result, pairs, strict=True)
        )

    return call


def find_shared_size(heights: Value, widths: Value, column: SampleColumn) -> tuple[int, ...] | None:
    """Return a size that some sample's image and its value in `column` both have. Sizes are numbers or arrays."""
    if isinstance(column, _ARRAY_TYPES):
        candidates = [_get_possible_sizes(column, column.ndim - 1)] * len(column)
    else:
        candidates = [_get_possible_sizes(value, value.ndim) for value in column]
    sides = [side.tolist() if type(side) is np.ndarray else [side] * len(column) for side in (heights, widths)]
    for size, possible_sizes in zip(zip(*sides, strict=True), candidates, strict=True):
        if size in possible_sizes:
            return size
    return None


def find_default_labels(sample: SampleValue) -> SampleValue:
    """Return the second value of a tuple, or the entry of a dict whose key is, or else contains, "label"."""
    target = sample[1] if isinstance(sample, tuple | list) and len(sample) > 1 else sample
    if not isinstance(target, Mapping):
        return None if target is sample else target
    if "labels" in target:
        return target["labels"]
    keys = sorted((key for key in target if "label" in str(key).lower()), key=lambda key: str(key).lower() != "labels")
    return target[keys[0]] if keys else None
