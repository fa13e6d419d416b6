"""Separates the values of a compiled call into a constant layout and the leaves that a graph can take.

Dynamo traces `describe_value` and `build_value`, so they use only what it supports, and a layout holds only literals.
"""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torchvision import tv_tensors

from torchaug_ext import _compat
from torchaug_ext._sample.files import EncodedImage
from torchaug_ext._sample.flow_tensors import FLOW_CLASSES
from torchaug_ext._sample.leaf_roles import MAX_MATRIX_SIDE
from torchaug_ext._sample.tree import SampleValue, get_items
from torchaug_ext.distributions import PerSample

# A tag and its fields. A container has its children's layouts, and a dict also its keys. A tensor has an index into
# TENSOR_CLASSES and the layout of its attributes. Any other leaf has no field, or the value of a constant.
type Layout = tuple[Any, ...]
# A tensor's dtype, device and dimensions. Those that may change without a recompilation are None.
type TensorTraits = tuple[torch.dtype, torch.device, tuple[int | None, ...]]

COORDINATE_CLASSES = (tv_tensors.BoundingBoxes, tv_tensors.KeyPoints)
_IMAGE_CLASSES = (Tensor, tv_tensors.Image, tv_tensors.Video)
TENSOR_CLASSES = (*_IMAGE_CLASSES, tv_tensors.Mask, *COORDINATE_CLASSES, *FLOW_CLASSES)
_CONTAINER_CLASSES = {"tuple": tuple, "list": list}
_BOX_FORMATS = tuple(tv_tensors.BoundingBoxFormat)


def _get_attributes(tensor: SampleValue) -> dict[str, object]:
    if isinstance(tensor, tv_tensors.BoundingBoxes):
        return {
            "canvas_size": tuple(tensor.canvas_size),
            "format": tensor.format,
            "clamping_mode": tensor.clamping_mode,
        }
    if isinstance(tensor, tv_tensors.KeyPoints):
        return {"canvas_size": tuple(tensor.canvas_size), **({"is_pose": True} if hasattr(tensor, "is_pose") else {})}
    return {}


def describe_value(value: SampleValue, leaves: list[SampleValue], *, is_parameter: bool = False) -> Layout:
    """Return the layout of `value`, and append its leaves to `leaves`.

    The pipeline reads the numbers of a parameter, such as a seed. Other numbers only pass through it.
    """
    value_class = type(value)
    if value_class is tuple or value_class is list or value_class is dict:
        items = value.values() if value_class is dict else value
        children = tuple([describe_value(item, leaves, is_parameter=is_parameter) for item in items])
        if value_class is dict:
            return "dict", children, tuple(value.keys())
        return "tuple" if value_class is tuple else "list", children
    if value_class is PerSample:
        return "per_sample", describe_value(value.values, leaves, is_parameter=True)
    for index, tensor_class in enumerate(TENSOR_CLASSES):
        if value_class is tensor_class:
            leaves.append(value)
            return "tensor", index, describe_value(_get_attributes(value), leaves, is_parameter=True)
    if is_parameter:
        if value is None or isinstance(value, (str, bool)):
            return "constant", value
        for index, box_format in enumerate(_BOX_FORMATS if value_class is tv_tensors.BoundingBoxFormat else ()):
            if value is box_format:
                return "box_format", index
        if isinstance(value, (int, float)):
            leaves.append(value)
            return ("integer",) if isinstance(value, int) else ("float",)
    elif not isinstance(value, (Tensor, np.ndarray, PIL.Image.Image, EncodedImage, tuple, list, Mapping)):
        leaves.append(value)
        return ("opaque",)
    return "unsupported", value_class.__name__


def build_value(layout: Layout, leaves: Iterator[SampleValue]) -> SampleValue:
    """Invert `describe_value`. A tensor among `leaves` may be plain, and then gets its class and attributes back."""
    tag = layout[0]
    if tag in _CONTAINER_CLASSES:
        return _CONTAINER_CLASSES[tag]([build_value(child, leaves) for child in layout[1]])
    if tag == "dict":
        return {key: build_value(child, leaves) for child, key in zip(layout[1], layout[2], strict=True)}
    if tag == "per_sample":
        return PerSample(build_value(layout[1], leaves))
    if tag == "constant":
        return layout[1]
    if tag == "box_format":
        return _BOX_FORMATS[layout[1]]
    leaf = next(leaves)
    if tag == "tensor":
        attributes = build_value(layout[2], leaves)
        if layout[1] and type(leaf) is Tensor:
            leaf = leaf.as_subclass(TENSOR_CLASSES[layout[1]])
            for name, attribute in attributes.items():
                setattr(leaf, name, attribute)
    return leaf


def list_leaf_layouts(layout: Layout) -> list[Layout]:
    """Return the layouts of the leaves, and of the unsupported values, in the order of `describe_value`."""
    tag = layout[0]
    if tag == "dict" or tag in _CONTAINER_CLASSES:
        return [leaf for child in layout[1] for leaf in list_leaf_layouts(child)]
    if tag == "per_sample":
        return list_leaf_layouts(layout[1])
    if tag == "tensor":
        return [layout, *list_leaf_layouts(layout[2])]
    return [] if tag in ("constant", "box_format") else [layout]


def to_plain_tensor(tensor: Tensor) -> Tensor:
    """Return `tensor` without its TVTensor class. Those with which torch traces keep their class."""
    return _compat.view_as_plain_tensor(tensor) if isinstance(tensor, tv_tensors.TVTensor) else tensor


def _list_stacks(values: Iterable[SampleValue]) -> list[Tensor]:
    """Return the tensors among a batch's arguments and their dicts."""
    nested = [_list_stacks(value.values()) if type(value) is dict else [value] for value in values]
    return [value for group in nested for value in group if isinstance(value, Tensor)]


def describe_tensors(
    tensors: Sequence[Tensor], inputs: tuple[SampleValue, ...], is_batch: bool
) -> tuple[TensorTraits, ...]:
    """Return what the analysis of a call on `inputs` may depend on. It makes Dynamo guard on those dimensions."""
    stacks = _list_stacks(inputs) if is_batch else []
    has_boxes = any(type(tensor) is tv_tensors.BoundingBoxes for tensor in tensors)
    traits = []
    for tensor in tensors:
        plain, is_stack = to_plain_tensor(tensor), any(tensor is stack for stack in stacks)
        is_image = any(type(tensor) is image_class for image_class in _IMAGE_CLASSES)
        is_ragged = has_boxes and isinstance(tensor, (tv_tensors.Mask, tv_tensors.KeyPoints))
        shape = plain.shape  # Dynamo cannot trace a TVTensor's properties
        sizes: list[int | None] = []
        # An image's frames and channels determine the trace, and those of a list's targets whether it is stacked.
        needs_leading_shape = is_image or (is_batch and not is_stack and not is_ragged)
        for axis in range(len(shape)):
            is_fixed = needs_leading_shape and int(is_stack) <= axis < len(shape) - 2
            sizes.append(operator.index(shape[axis]) if is_fixed else None)
        if is_image and len(shape) > 1 and shape[-2] <= MAX_MATRIX_SIDE and shape[-1] <= MAX_MATRIX_SIDE:
            sizes[-2:] = [MAX_MATRIX_SIDE] * 2
        traits.append((plain.dtype, plain.device, tuple(sizes)))
    return tuple(traits)


def list_values(value: SampleValue) -> list[SampleValue]:
    """Return all that the tuples, lists and dicts of `value` hold, in the order of `describe_value`."""
    if type(value) in (tuple, list, dict):
        return [leaf for item in get_items(value) for leaf in list_values(item)]
    return [value]
