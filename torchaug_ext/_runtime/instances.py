"""A sample's fields that have a row for each instance, so that one decision filters or pads them all."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors

from torchaug_ext._runtime.eager import get_sample, get_targets
from torchaug_ext._sample.field_names import FieldType, classify_key
from torchaug_ext._sample.leaf_roles import find_default_labels
from torchaug_ext._sample.rows import count_rows, select_rows
from torchaug_ext._sample.tree import Node, SampleValue, rebuild_container
from torchaug_ext._targets.base import Target
from torchaug_ext._targets.coordinates import Boxes
from torchaug_ext._targets.masks import Masks, pad_rows
from torchaug_ext._trace.draw import Draw

type LabelsGetter = Callable[[SampleValue], SampleValue] | str | None  # the only string is "default"


def get_boxes(draw: Draw) -> list[Boxes]:
    """Return the boxes that follow the selected images. Plain ones, which the step would skip, are an error."""
    found = [target for target in get_targets(draw) if isinstance(target, Boxes)]
    if not found and (target := get_sample(draw).tree.find_last_dict()) and "boxes" in target.get_keys().values():
        draw.fail('field "boxes" is not a tv_tensors.BoundingBoxes; put detection.LabelTarget() first', TypeError)
    return found


def _count_rows(node: Node) -> int | None:
    if node.children is not None:
        return None if node.is_dict() else len(node.children)
    return count_rows(node.column[0])


def _is_vector(node: Node) -> bool:
    value = node.get_value()
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | float | str) for item in value)
    return getattr(value, "ndim", 0) == 1


class Instances:
    """The fields that go with the first boxes: those of known keys, or those that `labels_getter` returns."""

    def __init__(self, draw: Draw, boxes: Boxes, labels_getter: LabelsGetter = "default") -> None:
        sample = get_sample(draw)
        if draw.images is not draw.tracer.images or boxes not in sample.targets:
            draw.fail("cannot change the instances inside a view, since the views share their labels")
        self._draw, self._tree, self.count = draw, sample.tree, boxes.instances()
        parent = sample.tree.find_parent(boxes.node)
        self._keys = {} if parent is None else parent.get_keys()
        nodes_in_use = sample.get_nodes_in_use()
        self._undecided: list[Node] = []  # the values of a tuple that may or may not have a row for each box
        nodes = self._find_labels(labels_getter)
        if labels_getter == "default" and parent is not None:
            siblings = [node for node in parent.children or () if node not in nodes_in_use]
            nodes += self._find_named_fields(siblings) if self._keys else self._find_unnamed_fields(siblings)
        self.fields = [node for node in dict.fromkeys(nodes) if node not in nodes_in_use]
        self.targets = [
            target
            for target in sample.targets
            if target is boxes or target.node in nodes or self._has_instances(target)
        ]
        for node in self.fields:
            self._require_count(node, _count_rows(node))
        for target in self.targets:
            self._require_count(target.node, target.instances())

    def _require_count(self, node: Node, length: int | None) -> None:
        if length != self.count:
            self._draw.fail(f"{self._tree.describe_node(node)} has {length} rows, but there are {self.count} boxes")

    def _has_instances(self, target: Target) -> bool:
        if (length := target.instances()) is None:
            return False
        if (key := self._keys.get(target.node)) is None:
            parent = self._tree.find_parent(target.node)
            key = "" if parent is None else parent.get_keys().get(target.node, "")
        if FieldType.INSTANCE_ROWS in classify_key(key):
            return True
        if key not in ("", "mask"):
            return False
        # Only its class describes it, so torchvision's rule applies. One plane may be a label map.
        return length == self.count or (isinstance(target, Masks) and length != 1 and not key)

    def _find_named_fields(self, siblings: list[Node]) -> list[Node]:
        is_coco = "category_id" in self._keys.values()  # then "id" is that of each annotation
        return [
            node
            for node in siblings
            if _count_rows(node) is not None
            and (FieldType.INSTANCE_ROWS in classify_key(self._keys[node]) or (is_coco and self._keys[node] == "id"))
        ]

    def _find_unnamed_fields(self, siblings: list[Node]) -> list[Node]:
        """Return the first vector of a tuple, which holds the labels."""
        vectors = [node for node in siblings if _is_vector(node)]
        self._undecided = [node for node in vectors[1:] if _count_rows(node) == self.count]
        return vectors[:1]

    def _find_labels(self, labels_getter: LabelsGetter) -> list[Node]:
        if labels_getter is None:
            return []
        sample, is_default = self._tree.get_value(), labels_getter == "default"
        found = find_default_labels(sample) if isinstance(labels_getter, str) else labels_getter(sample)
        nodes = []
        for labels in found if isinstance(found, tuple | list) and not is_default else (found,):
            node = self._tree.find_value(labels) if getattr(labels, "ndim", 0) else None
            if node is None and labels is not None and not is_default:
                message = f"labels_getter must return tensors of the sample, or None, got {type(labels).__name__}"
                self._draw.fail(message)
            if node is not None and not (is_default and isinstance(labels, tv_tensors.TVTensor)):
                nodes.append(node)
        return nodes

    def _reject_undecided(self) -> None:
        for node in self._undecided:
            self._draw.fail(
                f"{self._tree.describe_node(node)} has as many rows as there are boxes, and may describe them; "
                "return all such values from labels_getter, or pass a dict"
            )

    def get_field(self, key: str) -> SampleValue:
        """Return the value of the field `key`, or None."""
        return next((node.get_value() for node in self.fields if self._keys.get(node) == key), None)

    def keep(self, is_kept: np.ndarray) -> None:
        """Drop the other instances from every field."""
        (indices,) = is_kept.nonzero()
        if len(indices) == self.count:
            return
        self._reject_undecided()
        for target in self.targets:
            target.keep(indices)
        for node in self.fields:
            value = node.get_value()
            kept = select_rows(value, indices)
            node.column, node.children = [rebuild_container(value, kept) if type(kept) is list else kept], None

    def pad(self, count: int) -> None:
        """Give every numeric field `count` rows, as a plain tensor that no longer moves. Flags get 0, all else -1."""
        self._reject_undecided()
        for target in self.targets:
            target.pad_instances(count)
        self._draw.release(self.targets)
        for node in self.fields:
            value = node.get_value()
            try:
                tensor: Tensor = torch.as_tensor(value)
            except (TypeError, ValueError):  # names and polygons stay as they are
                continue
            tensor = tensor.long() if tensor.dtype is torch.uint8 else tensor
            is_flag = self._keys.get(node, "").replace("_", "") in ("iscrowd", "difficult")
            node.column, node.children = [pad_rows(tensor, count, 0 if is_flag else -1)], None
