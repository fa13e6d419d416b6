"""The one flattening of the tuples, lists and dicts of samples. It handles a whole batch at once."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import PIL.Image
import torch

from torchaug_ext._sample.files import EncodedImage

type SampleValue = Any  # a sample or a part of one, which is arbitrary user data
# One value of each sample: a list, a `Constant`, or a tensor or an array whose first dimension counts the samples.
type SampleColumn = Sequence[SampleValue] | torch.Tensor | np.ndarray
type Container = tuple[SampleValue, ...] | list[SampleValue] | Mapping[SampleValue, SampleValue]
type ClassInfo = type | tuple[type, ...]

_SEQUENCE_TYPES = (tuple, list)


class Constant(Sequence[SampleValue]):
    """The column of a value that all samples share."""

    def __init__(self, value: object, count: int) -> None:
        self.value = value
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int | slice) -> SampleValue:
        range(self._count)[index]
        return self.value


def _is_container(value_class: type) -> bool:
    return issubclass(value_class, tuple | list | Mapping) and value_class is not torch.Size


# Returns whether the values of a class hold other values. Checking against Mapping is slow.
is_container: Callable[[type], bool] = functools.cache(_is_container)


def get_items(container: Container) -> list[SampleValue]:
    """Return the values of `container`, in order."""
    return list(container if isinstance(container, _SEQUENCE_TYPES) else container.values())


def rebuild_container(template: Container, items: Iterable[object]) -> SampleValue:
    """Return a container with the class and the keys of `template`, and with `items` as its values."""
    if isinstance(template, _SEQUENCE_TYPES):
        sequence_class: type = type(template)
        return sequence_class(*items) if hasattr(template, "_fields") else sequence_class(items)
    if type(template) is dict or not hasattr(template, "__setitem__"):
        return dict(zip(template, items, strict=True))
    rebuilt = copy.copy(template)
    for key, item in zip(template, items, strict=True):
        rebuilt[key] = item
    return rebuilt


class Node:
    """One position in the samples of a batch: a column with each one's value there, or a container of nodes."""

    __slots__ = ("children", "column", "template")

    def __init__(
        self, column: SampleColumn = (), template: Container = (), children: "list[Node] | None" = None
    ) -> None:
        self.column = column
        self.template = template  # provides the class and the keys of a container
        self.children = children

    def copy(self) -> "Node":
        """Return a tree of new nodes on the same columns."""
        return Node(self.column, self.template, self.children and [child.copy() for child in self.children])

    def split(self) -> bool:
        """Become a container if every sample has one of the same structure here. Return False for a ragged column."""
        column = self.column
        if self.children is not None or type(column) is not list:
            return True
        first, is_batch = column[0], len(column) > 1
        if is_batch and len(classes := set(map(type, column))) > 1:
            return not any(map(_may_hold_images, classes)) or _are_pil_images(classes)
        if not is_container(type(first)):
            return True
        if is_batch and len(set(map(len if isinstance(first, _SEQUENCE_TYPES) else tuple, column))) > 1:
            return False
        if len(first):
            self.template = first
            self.children = [Node([*values]) for values in zip(*map(get_items, column), strict=True)]
        return True

    def get_leaves(self) -> "list[Node]":
        """Split every container, and return the columns. One whose samples differ in structure is not split."""
        self.split()
        if self.children is None:
            return [self]
        return [leaf for child in self.children for leaf in child.get_leaves()]

    def is_uniform(self) -> bool:
        """Split every container, and return whether all samples have the same structure."""
        return self.split() and (self.children is None or all(child.is_uniform() for child in self.children))

    def get_value(self) -> SampleValue:
        """Return the value of a single sample."""
        if self.children is None:
            return self.column[0]
        return rebuild_container(self.template, [child.get_value() for child in self.children])

    def get_rows(self) -> Sequence[SampleValue] | np.ndarray:
        """Return each sample's value."""
        if self.children is not None:
            return [
                rebuild_container(self.template, items)
                for items in zip(*(child.get_rows() for child in self.children), strict=True)
            ]
        if type(self.column) is torch.Tensor:
            return list(self.column.unbind())
        if isinstance(self.column, torch.Tensor):
            rows = [row.as_subclass(type(self.column)) for row in self.column.as_subclass(torch.Tensor).unbind()]
            if metadata := vars(self.column):  # the canvas of stacked keypoints
                for row in rows:
                    vars(row).update(metadata)
            return rows
        return self.column

    def replace_with_views(self, count: int, container: type) -> "list[Node]":
        """Become a `container` of `count` empty nodes, and return them."""
        self.template, self.children = container(), [Node() for _ in range(count)]
        return self.children

    def find_value(self, value: object) -> "Node | None":
        """Return the node of a single sample that holds the object `value`."""
        if len(self.column) and self.column[0] is value:
            return self
        self.split()
        for child in self.children or ():
            if node := child.find_value(value):
                return node
        return None

    def contains(self, value_class: ClassInfo) -> bool:
        """Return whether any sample has an instance of `value_class`."""
        if self.children is not None:
            return any(child.contains(value_class) for child in self.children)
        return type(self.column) is list and _contains(self.column, value_class)

    def find_parent(self, node: "Node") -> "Node | None":
        """Return the container that holds `node`."""
        for child in self.children or ():
            if child is node:
                return self
            if child.children and (parent := child.find_parent(node)):
                return parent
        return None

    def is_dict(self) -> bool:
        """Return whether the node has been split, and its children have keys."""
        return self.children is not None and not isinstance(self.template, _SEQUENCE_TYPES)

    def get_keys(self) -> "dict[Node, str]":
        """Return the key of each child, if this is a dict."""
        return (
            dict(zip(self.children, map(str, self.template), strict=True)) if self.children and self.is_dict() else {}
        )

    def describe_node(self, node: "Node") -> str:
        """Return the name of `node` for error messages."""
        parent = self.find_parent(node)
        if parent is None or parent.children is None:
            return "the sample"
        return f"field {parent.get_keys()[node]!r}" if parent.get_keys() else f"value {parent.children.index(node)}"

    def find_last_dict(self) -> "Node | None":
        """Return the sample if it is a dict, or else the last of its values that is one."""
        nodes = [node for node in (self, *reversed(self.children or ())) if node.children or type(node.column) is list]
        return next(
            (node for node in nodes if isinstance(node.column[0] if node.children is None else node.template, Mapping)),
            None,
        )

    def set_entry(self, key: str, value: object) -> "Node":
        """Set an entry of a single sample's dict."""
        template: SampleValue = self.column[0] if self.children is None else self.template
        items = self.template = rebuild_container(template, get_items(template))
        items[key] = value
        index, node = list(items).index(key), Node([value])
        self.children = [*(self.children or ())[:index], node, *(self.children or ())[index + 1 :]]
        return node


def _contains(values: list[SampleValue], value_class: ClassInfo) -> bool:
    value_type: type
    for value_type in set(map(type, values)):
        if issubclass(value_type, value_class):
            return True
        if is_container(value_type):
            items = [
                item for value in values if value_type is type(value) for item in get_items(cast(Container, value))
            ]
            if _contains(items, value_class):
                return True
    return False


def _may_hold_images(value_class: type) -> bool:
    return is_container(value_class) or issubclass(
        value_class, torch.Tensor | np.ndarray | PIL.Image.Image | EncodedImage
    )


def _are_pil_images(classes: set[type]) -> bool:
    """Pillow has a class for each file format."""
    return all(issubclass(value_class, PIL.Image.Image) for value_class in classes)
