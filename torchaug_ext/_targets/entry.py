"""Validates a sample's targets, and creates their state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors

from torchaug_ext._ir.geometry import GeometryObserver, Size
from torchaug_ext._sample import adapters
from torchaug_ext._sample.flow_tensors import Disparity, Flow, ValidMask
from torchaug_ext._sample.leaf_roles import TargetNodes
from torchaug_ext._sample.tree import Node
from torchaug_ext._targets.base import Target
from torchaug_ext._targets.coordinates import Boxes, Points, RotatedBoxes
from torchaug_ext._targets.disparities import Disparities
from torchaug_ext._targets.flows import Flows, SecondFrame
from torchaug_ext._targets.guards import UnmovableField
from torchaug_ext._targets.masks import Masks

_ROLES: dict[type, type] = {
    Boxes: tv_tensors.BoundingBoxes,
    RotatedBoxes: tv_tensors.BoundingBoxes,
    Points: tv_tensors.KeyPoints,
    Masks: tv_tensors.Mask,
    Flows: Flow,
    Disparities: Disparity,
}


def _get_tensor(tree: Node, node: Node) -> Tensor:
    value = node.column[0]
    if not isinstance(value, (Tensor, np.ndarray)):
        raise TypeError(f"{tree.describe_node(node)} must be a tensor, an array or None, got {type(value).__name__}")
    return adapters.as_tensor(value) if isinstance(value, np.ndarray) else value


def infer_canvas_size(targets: TargetNodes) -> Size:
    """Return the image size that a sample without an image implies."""
    if not targets:
        return 1, 1
    value = targets[0][1].column[0]
    height, width = getattr(value, "canvas_size", None) or (0, 0, *value.shape)[-2:]
    return height, width


def _create_coordinates(tree: Node, node: Node, tensor: Any) -> Target:
    if isinstance(tensor, tv_tensors.KeyPoints):
        return Points(node, tensor)
    boxes = (RotatedBoxes if tv_tensors.is_rotated_bounding_format(tensor.format) else Boxes)(node, tensor)
    if boxes.values.shape[1:] != (boxes.columns(),):
        raise ValueError(
            f"{tree.describe_node(node)} must have shape (N, {boxes.columns()}), got {tuple(tensor.shape)}"
        )
    if not np.isfinite(boxes.values).all():
        row = int(np.isfinite(boxes.values).all(1).argmin())
        raise ValueError(f"{tree.describe_node(node)} must be finite, got {boxes.values[row].tolist()} in row {row}")
    return boxes


def _create_flows(tree: Node, nodes: list[Node], mask_nodes: list[Node], size: Size) -> list[Target]:
    if len(mask_nodes) not in (0, len(nodes)):
        raise ValueError(
            f"each Flow or Disparity needs a ValidMask, or none does; got {len(nodes)} and {len(mask_nodes)}"
        )
    flows: list[Target] = []
    for index, node in enumerate(nodes):
        flow, mask_node = _get_tensor(tree, node), mask_nodes[index] if mask_nodes else None
        shape = tuple(flow.shape)
        if isinstance(flow, Disparity):
            if shape not in (size, (1, *size)):
                raise ValueError(
                    f"the disparity must have shape {size} or {(1, *size)}, to match the views, got {shape}"
                )
        elif shape[-3:] != (2, *size) or 0 in shape:
            hint = "; it looks like HWC, so put its last dimension first" if shape[-1:] == (2,) else ""
            raise ValueError(f"the flow must have shape {(2, *size)}, to match the frames, got {shape}{hint}")
        expected = (*shape[:-3], *size)
        mask = _get_tensor(tree, mask_node) if mask_node else None
        if mask is not None and mask.shape != expected:
            raise ValueError(
                f"the valid mask must have shape {expected}, for a flow of {shape}, got {tuple(mask.shape)}"
            )
        if isinstance(flow, Disparity):
            view_index = sum(isinstance(earlier, Disparities) for earlier in flows)
            flows.append(Disparities(node, flow, mask, mask_node, is_left=view_index == 0))
        else:
            flows.append(Flows(node, flow, mask, mask_node))
    return flows


def create_targets(tree: Node, labeled: TargetNodes, size: Size) -> list[Target]:
    """Return the targets of an image of `size`."""
    has_boxes = any(role is tv_tensors.BoundingBoxes for role, _ in labeled)
    flow_nodes = [node for role, node in labeled if role in (Flow, Disparity)]
    mask_nodes = [node for role, node in labeled if role is ValidMask]
    targets = _create_flows(tree, flow_nodes, mask_nodes, size) if flow_nodes else []
    for role, node in labeled:
        if role in (Flow, Disparity) or (role is ValidMask and flow_nodes):
            continue
        tensor = _get_tensor(tree, node)
        if role in (tv_tensors.BoundingBoxes, tv_tensors.KeyPoints):
            target, size_name = _create_coordinates(tree, node, tensor), "canvas_size"
        elif tensor.ndim < 2 or tensor.dtype.is_complex:
            raise ValueError(
                f"{tree.describe_node(node)} must be real, with a height and a width, got {tuple(tensor.shape)}"
            )
        else:
            target, size_name = Masks(node, tensor, has_boxes=has_boxes), "height and width"
            target.dtype = torch.bool if role is ValidMask else target.dtype
        if target.size != size:
            raise ValueError(f"{tree.describe_node(node)} has the {size_name} {target.size}, but the image is {size}")
        targets.append(target)
    return targets


def fork_observers(observers: Sequence[Sequence[GeometryObserver]]) -> list[tuple[GeometryObserver, ...]]:
    """Return copies of the targets among the observers of each of a sample's images."""
    copies: dict[Any, Any] = {each: each.fork() for group in observers for each in group if isinstance(each, Target)}

    def fork_observer(observer: GeometryObserver) -> GeometryObserver:
        return (
            SecondFrame(copies[observer.flows]) if isinstance(observer, SecondFrame) else copies.get(observer, observer)
        )

    forked_types = Target, SecondFrame, UnmovableField
    return [tuple(fork_observer(each) for each in group if isinstance(each, forked_types)) for group in observers]


def get_result_roles(targets: Sequence[Target]) -> dict[int, type]:
    """Return the role of each finished target by the id of its value, whose class a transform may have removed."""
    roles = {}
    for target in targets:
        roles[id(target.node.column[0])] = Tensor if target.rows is not None else _ROLES[type(target)]
        if isinstance(target, Flows) and target.mask_node:
            roles[id(target.mask_node.column[0])] = ValidMask
    return roles
