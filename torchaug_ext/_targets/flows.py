"""Optical flow and its validity. With maps A1 and A2 on the two frames, the flow at A1(x) becomes A2(x + f) - A1(x)."""

import math
import re
from collections.abc import Sequence
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from torchaug_ext._ir.fragment import Fragment, Store
from torchaug_ext._ir.geometry import Displacement, GeometricOp, GeometryObserver, Size, inverse
from torchaug_ext._ir.ops import Op
from torchaug_ext._memory.transfer import move_tensor
from torchaug_ext._sample.custom_tensors import unwrap_tensor, wrap_result
from torchaug_ext._sample.flow_tensors import ValidMask
from torchaug_ext._sample.tree import Node
from torchaug_ext._targets.base import Target
from torchaug_ext._targets.remapping import move_flow

UNKNOWN_FROM = 1000  # a component this large marks a vector as unknown
UNKNOWN_MARKER = 1e10  # as in Middlebury's files
_NO_LIMIT = 3e38
_IDENTITY = np.eye(3)


class _FlowPass:
    """The moves that one flow step can make: at most one that resamples, and any crops, flips and padding."""

    def __init__(self, size: Size) -> None:
        self.size = size
        self.matrix = _IDENTITY
        self.window = self.shown = (0, 0, *size)  # top, left, height, width
        self.resamples = self.scatters = False

    def can_add(self, move: GeometricOp) -> bool:
        if move.op not in (Op.RESIZE, Op.WARP):
            return True
        return not self.resamples and self.shown == (0, 0, *self.size)

    def add(self, move: GeometricOp) -> None:
        height, width = move.new_size()
        if move.op in (Op.RESIZE, Op.WARP):
            (a, _, c), (_, b, d), _ = self.matrix.tolist()
            self.window = _transform_rectangle(self.shown, a, b, -a * c, -b * d)
            self.shown, self.resamples, self.scatters = (0, 0, height, width), True, move.scatters
        else:
            top, left, rows, columns = _transform_rectangle(self.shown, *move.get_scale_and_offset())
            top, bottom = (min(max(edge, 0), height) for edge in (top, top + rows))
            left, right = (min(max(edge, 0), width) for edge in (left, left + columns))
            self.shown = top, left, bottom - top, right - left
        self.matrix, self.size = move.matrix() @ self.matrix, (height, width)

    def get_matrices(self, second: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the matrices of `Op.FLOW`. `second` is the second frame's map, if that is another one."""
        backwards, second = inverse(self.matrix), self.matrix if second is None else second
        drift = second @ backwards - _IDENTITY
        drift[abs(drift) < 1e-9] = 0
        return backwards, drift, second[:, :2]

    def get_parameters(self, mask: int, limit: float, matrices: Sequence[np.ndarray]) -> tuple[Any, ...]:
        entries = np.concatenate(matrices, axis=None).clip(-1e30, 1e30).tolist()
        return mask, *self.size, self.scatters, limit, *self.window, *self.shown, *entries


def _transform_rectangle(rect: Sequence[int], a: float, b: float, c: float, d: float) -> tuple[int, int, int, int]:
    """A rectangle after (x, y) goes to (a x + c, b y + d), where a and b are 1 or -1."""
    top, left, height, width = rect
    return int(min(b * top, b * (top + height)) + d), int(min(a * left, a * (left + width)) + c), height, width


class Flows(Target):
    """A flow field, and the mask that came with it, if any."""

    _component_count = 2  # of the result

    def __init__(self, node: Node, tensor: Tensor, mask: Tensor | None, mask_node: Node | None) -> None:
        super().__init__(node, tensor)
        self.dtype = torch.float32
        self.mask_node = mask_node  # where the validity goes
        self.mask_class: type[Tensor] = Tensor if mask is None else type(mask)
        self.validity = None if mask is None else unwrap_tensor(mask)
        self.needs_update = False  # invalid vectors are to be cleared, even if nothing moves
        self.limit: float = UNKNOWN_FROM
        self.second_frame: np.ndarray | None = None  # its map, unless it is the first one's
        self._moves: tuple[GeometricOp, ...] = ()
        self._vector_store: int | None = None  # that of the validity, if it is returned, precedes it

    @override
    def follow(self, move: GeometricOp) -> None:
        if move.displacement:
            self._remap(move.displacement)
        elif move.op is not Op.RESIZE or move.new_size() != self.size:
            self._moves += (move,)
        self.size, self.needs_update = move.new_size(), True

    @override
    def tracks_flow(self) -> bool:
        return True

    def _remap(self, field: Displacement) -> None:
        """Move both ends of the vectors. Unlike other operations, this is not deferred."""
        is_valid = (self._source.abs() < self.limit).all(-3, keepdim=True)
        if self.validity is not None:
            is_valid = is_valid & self.validity.bool().unsqueeze(-3)
        self._source = move_flow(field, self._source.float().where(is_valid, torch.nan), torch.nan)
        self.validity, self.limit = None, _NO_LIMIT

    @override
    def has_records(self) -> bool:
        return self.needs_update

    @override
    def get_nodes(self) -> list[Node]:
        return [self.node] if self.mask_node is None else [self.node, self.mask_node]

    @override
    def set_nodes(self, nodes: Sequence[Node]) -> None:
        self.node, self.mask_node = nodes[0], nodes[1] if len(nodes) > 1 else None

    def expose_validity(self, tree: Node) -> Node:
        """Return `tree` with a node for the mask, which replaces a None after the flow or is inserted there."""
        self.needs_update = True
        if self.mask_node is not None:
            return tree
        self.mask_class = ValidMask if self.output_class is not Tensor else Tensor
        parent = tree.find_parent(self.node)
        if parent is None or parent.children is None:
            if tree is not self.node:
                raise ValueError("cannot add a mask inside a view; make it before the views")
            tree = parent = Node(children=[self.node])
        assert parent.children is not None
        after = parent.children.index(self.node) + 1
        if keys := parent.get_keys():
            key, count = re.subn("flow|disparity", "valid", keys[self.node])
            self.mask_node = parent.set_entry(key if count else "valid", None)
        elif after < len(parent.children) and (parent.children[after].column or [0])[0] is None:
            self.mask_node = parent.children[after]
        else:
            parent.children.insert(after, node := Node([None]))
            parent.template, self.mask_node = [] if isinstance(parent.template, list) else (), node
        return tree

    def _passes(self) -> list[_FlowPass]:
        passes = [_FlowPass((self._source.shape[-2], self._source.shape[-1]))]
        for move in self._moves:
            if not passes[-1].can_add(move):
                passes.append(_FlowPass(move.size))
            passes[-1].add(move)
        return passes

    def _get_vectors(self) -> Tensor:
        return self._source if self._source.dtype is torch.float32 else self._source.float()

    def _adapt_matrices(self, drift: np.ndarray, linear: np.ndarray, is_last: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrices that give the result from the position and from the vector."""
        return drift, linear

    def _restore_shape(self, vectors: Tensor) -> Tensor:
        return vectors.unflatten(0, self._source.shape[:-3]) if self._source.ndim > 4 else vectors

    @override
    def record(self, fragment: Fragment[Any]) -> None:
        if not self.needs_update:
            return
        source = self._get_vectors()
        buffer = self._add_load(fragment, source.flatten(0, -4) if source.ndim > 4 else source)
        mask_offset = 0
        if self.validity is not None:
            mask = self.validity.bool().view(torch.uint8).unsqueeze(-3)
            mask_offset = self._add_load(fragment, mask.flatten(0, -4) if mask.ndim > 4 else mask) - buffer

        *earlier, last = self._passes()
        second, limit = self.second_frame, self.limit
        for flow_pass in (*earlier, last):
            backwards, drift, linear = flow_pass.get_matrices(second if flow_pass is last else None)
            matrices = backwards, *self._adapt_matrices(drift, linear, flow_pass is last)
            fragment.add_record(Op.FLOW, buffer, *flow_pass.get_parameters(mask_offset, limit, matrices))
            if second is not None and flow_pass is not last:
                second = second @ inverse(flow_pass.matrix)
            mask_offset, limit = 0, _NO_LIMIT
        frames = (math.prod(source.shape[:-3]),) if source.ndim > 3 else ()
        if self.mask_node is not None:
            fragment.add_store(Store(buffer, (*frames, 1), *self.size, torch.uint8, op=Op.STORE_VALIDITY))
        if self._component_count == 1:
            fragment.add_record(Op.CHANNELS, buffer, 0)
        self._vector_store = fragment.add_store(
            Store(buffer, (*frames, self._component_count), *self.size, torch.float32)
        )

    @override
    def can_finish_without_pixels(self) -> bool:
        return self.mask_node is not None or not self.needs_update

    @override
    def finish(self, outputs: Sequence[Tensor]) -> None:
        frames = self._source.shape[:-3]
        if self._vector_store is None:
            vectors = move_tensor(self._source.float(), self.device)
        else:
            vectors = outputs[self._vector_store]
            if self.mask_node is None:  # invalid vectors are NaN, which would survive a multiplication by a mask
                vectors = (torch.nan_to_num if vectors.requires_grad else torch.nan_to_num_)(vectors, UNKNOWN_MARKER)
            vectors = self._restore_shape(vectors)
        self.node.column = [wrap_result(vectors, self.output_class, self.original)]
        if self.mask_node is None:
            return
        if self._vector_store is not None:
            validity = outputs[self._vector_store - 1].view(torch.bool).view((*frames, *self.size))
        else:
            assert self.validity is not None
            validity = move_tensor(self.validity.bool(), self.device)
        self.mask_node.column = [wrap_result(validity, self.mask_class, None)]


class SecondFrame(GeometryObserver):
    """Tells a flow where its vectors' ends went."""

    def __init__(self, flows: Flows) -> None:
        self.flows = flows
        flows.second_frame = _IDENTITY if flows.second_frame is None else flows.second_frame

    @override
    def tracks_flow(self) -> bool:
        return True

    @override
    def follow(self, move: GeometricOp) -> None:
        if move.displacement:  # the first frame's observer has moved both ends
            return
        assert self.flows.second_frame is not None  # set by __init__
        self.flows.second_frame, self.flows.needs_update = move.matrix() @ self.flows.second_frame, True
