"""Converts between samples and batches. All rules for what is stacked are here."""

from collections.abc import Mapping, Sequence, Set

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate
from torchvision import tv_tensors

from torchaug_ext._sample.custom_tensors import is_custom_class, unwrap_tensor
from torchaug_ext._sample.flow_tensors import FLOW_CLASSES, Disparity, Flow
from torchaug_ext._sample.leaf_roles import is_bare_image
from torchaug_ext._sample.tree import Constant, Node, SampleValue, get_items, is_container, rebuild_container


def _is_stack(value: object, min_rank: int = 1) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim >= min_rank


def _holds_columns(value: SampleValue) -> bool:
    """Return whether `value` is a dict of columns or a DataLoader's [images, labels], not a list of samples."""
    if isinstance(value, tuple | list):
        is_flow_batch = any(isinstance(item, Flow | Disparity) for item in value[1:3]) and not isinstance(
            value[0], Flow | Disparity
        )
        return len(value) > 1 and _is_stack(value[0], 4) and (is_flow_batch or not _is_stack(value[-1], 4))
    return isinstance(value, Mapping)


def _to_node(value: SampleValue, leaves: list[Node], *, is_outer: bool = False) -> Node:
    if is_outer or _holds_columns(value):
        return Node(template=value, children=[_to_node(item, leaves) for item in get_items(value)])
    leaves.append(Node(list(value) if isinstance(value, tuple | list) else value))
    return leaves[-1]


def create_column_tree(inputs: tuple[SampleValue, ...]) -> tuple[Node, list[Node]]:
    """Return the tree of a batch, whose columns are not validated, and its leaves."""
    leaves: list[Node] = []
    return _to_node(inputs if len(inputs) > 1 else inputs[0], leaves, is_outer=len(inputs) > 1), leaves


def to_columns(inputs: tuple[SampleValue, ...]) -> tuple[Node, int]:
    """Return the tree of a batch, and the number of its samples."""
    tree, leaves = create_column_tree(inputs)
    columns = [leaf for leaf in leaves if type(leaf.column) is list or _is_stack(leaf.column)]
    if not any(type(leaf.column) is list or _is_stack(leaf.column, 4) for leaf in columns):
        found = ", ".join(str(getattr(leaf.column, "shape", type(leaf.column).__name__)) for leaf in leaves)
        raise TypeError(f"Batched: takes an NCHW tensor or a list of images, got {found}")
    counts = [len(leaf.column) for leaf in columns]
    if len(set(counts)) > 1 or not counts[0]:
        raise ValueError(f"Batched: every argument must hold the same number of samples, at least 1, got {counts}")
    for leaf in leaves:
        if leaf not in columns:
            leaf.column = Constant(leaf.column, counts[0])
    return tree, counts[0]


def stack_rows(tensors: list[Tensor]) -> Tensor:
    """Return the stack of `tensors`, without a copy if they are the rows of one tensor already."""
    tensors = list(map(unwrap_tensor, tensors))
    first = tensors[0]
    storage, size = first.untyped_storage(), first.numel()
    fills_storage = storage.nbytes() == size * first.element_size() * len(tensors) and not first.requires_grad
    if fills_storage and all(
        tensor.untyped_storage() is storage
        and (tensor.storage_offset(), tensor.stride()) == (row * size, first.stride())
        for row, tensor in enumerate(tensors)
    ):
        return first.as_strided((len(tensors), *first.shape), (size, *first.stride()))
    return torch.stack(tensors)


def collate(
    tree: Node, input_tree: Node | None, ragged: Set[int] = frozenset(), maps: Set[int] = frozenset()
) -> SampleValue:
    """Return the results, nested as `input_tree` was. Images of one size are stacked.

    So are the tensors whose ids are in `maps`, whatever their rank, and never those in `ragged`.
    """
    input_column = input_tree and input_tree.column
    is_new_target = input_tree is None and type(tree.column) is list and isinstance(tree.column[0], Mapping)
    if is_new_target or (type(input_column) is list and is_container(type(input_column[0]))):
        return list(tree.get_rows())
    tree.split()
    if tree.children is not None:
        has_same_length = input_tree and input_tree.children and len(input_tree.children) == len(tree.children)
        input_children = (
            input_tree.children
            if input_tree and input_tree.children and has_same_length
            else [None] * len(tree.children)
        )
        return rebuild_container(
            tree.template,
            [
                collate(child, input_child, ragged, maps)
                for child, input_child in zip(tree.children, input_children, strict=True)
            ],
        )

    column = tree.column
    if isinstance(input_column, Constant) and all(value is input_column.value for value in column):
        return input_column.value
    if type(column) is not list:
        return column
    first = column[0]
    if (
        isinstance(first, Tensor)
        and id(first) not in ragged
        and (first.ndim >= 3 or id(first) in maps or _is_stack(input_column))
    ):
        traits = {(value.shape, value.dtype, value.device) if isinstance(value, Tensor) else None for value in column}
        if len(traits) > 1 or (is_custom_class(type(first)) and vars(first)):  # a stack has one set of metadata
            return column
        stack = stack_rows(column).as_subclass(type(first))
        if (
            type(input_column) is type(stack) is Tensor
            and stack.device == input_column.device
            and stack.is_set_to(input_column)
        ):
            return input_column
        vars(stack).update(vars(first))
        return stack
    if isinstance(input_column, np.ndarray) and len(set(map(np.shape, column))) == 1:
        return np.array(column)
    return column


def collate_samples(trees: Sequence[Node], input_tree: Node | None, roles: Mapping[int, type]) -> SampleValue:
    """Collate separately transformed samples. `roles` overrides the classes of the first one's values, by id."""
    samples = Node([tree.get_value() for tree in trees])
    values = [leaf.column[0] for leaf in trees[0].get_leaves()]
    roles = {id(value): type(value) for value in values} | dict(roles)
    maps = {key for key, role in roles.items() if issubclass(role, (tv_tensors.Mask, *FLOW_CLASSES))}
    ragged = set()
    if any(issubclass(role, tv_tensors.BoundingBoxes) for role in roles.values()):
        per_instance = tv_tensors.Mask, tv_tensors.KeyPoints
        ragged = {id(value) for value in values if issubclass(roles[id(value)], per_instance) and value.ndim > 2}
    return collate(samples, input_tree, ragged, maps)


def to_inputs(samples: Sequence[SampleValue]) -> tuple[SampleValue, ...]:
    """Return `Batched`'s arguments: a list for each position of tuples, a dict of lists for dicts, or one list."""
    first = samples[0]
    if isinstance(first, Mapping):
        if any(sample.keys() != first.keys() for sample in samples):
            raise ValueError(f"the samples of a batch must have the same keys, got {[list(each) for each in samples]}")
        return ({key: [sample[key] for sample in samples] for key in first},)
    if not isinstance(first, tuple | list):
        return (list(samples),)
    # Flow datasets leave the mask out if they have none.
    length = max(map(len, samples))
    return tuple([sample[index] if index < len(sample) else None for sample in samples] for index in range(length))


def _has_boxes(value: SampleValue) -> bool:
    if not is_container(type(value)):
        return isinstance(value, tv_tensors.BoundingBoxes)
    return (isinstance(value, Mapping) and "boxes" in value) or any(map(_has_boxes, get_items(value)))


def _collate_nested_column(column: list[SampleValue]) -> SampleValue:
    """Return a container of collated fields, or `column` itself if its containers differ or hold instances."""
    node = Node(column)
    if not node.split() or node.children is None or any(map(_has_boxes, column)):
        return column
    fields = [child.column if is_container(type(child.column[0])) else collate(child, None) for child in node.children]
    return rebuild_container(node.template, [_collate_label_column(field, False) for field in fields])


def _collate_label_column(column: SampleValue, has_instances: bool) -> SampleValue:
    if type(column) is not list or not column:
        return column
    first = column[0]
    if all(value is None for value in column):
        return None
    value_classes = set(map(type, column))
    if value_classes == {int}:  # faster than `default_collate`
        return torch.as_tensor(np.array(column, np.int64))
    if all(issubclass(value_class, int | float | np.number | np.bool_) for value_class in value_classes):
        return default_collate(column)
    if isinstance(first, tuple | Mapping):  # lists may count instances, so their equal lengths are no evidence
        return column if has_instances else _collate_nested_column(column)
    is_plain = type(first) is np.ndarray or (type(first) is Tensor and first.ndim < 3 and not first.is_meta)
    if is_plain and (first.ndim == 0 or not has_instances):
        are_uniform = (
            len({(type(value), getattr(value, "shape", 0), getattr(value, "dtype", 0)) for value in column}) == 1
        )
        if are_uniform and (type(first) is Tensor or first.dtype.kind in "biufc"):
            return torch.stack(column) if type(first) is Tensor else torch.from_numpy(np.stack(column))
    return column


def collate_labels(batch: SampleValue, samples: Sequence[SampleValue]) -> SampleValue:
    """Return `batch` with its labels as `default_collate` gives them. Targets and instance fields stay lists."""
    first = samples[0]
    if is_bare_image(first) and not isinstance(batch, tuple):
        return batch
    is_sequence = isinstance(first, tuple | list)
    if is_sequence and len(first) == 1 and not isinstance(batch, tuple):
        batch = (batch,)
    values = first.values() if isinstance(first, Mapping) else first if is_sequence else ()
    has_instances = any(isinstance(value, tv_tensors.BoundingBoxes) for value in values)
    if isinstance(batch, Mapping):
        return {key: _collate_label_column(column, has_instances) for key, column in batch.items()}
    if not isinstance(batch, tuple):
        return batch
    columns = [
        column if _is_target_column(column) else _collate_label_column(column, has_instances) for column in batch
    ]
    return rebuild_container(first, columns) if len(getattr(first, "_fields", ())) == len(columns) else tuple(columns)


def _is_target_column(column: SampleValue) -> bool:
    return type(column) is list and bool(column) and isinstance(column[0], Mapping)
