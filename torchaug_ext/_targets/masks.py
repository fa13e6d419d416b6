"""Label maps and instance masks. Their steps wait until the run ends, when it is known which instances are left."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors

from torchaug_ext._ir.fragment import Fragment, Store
from torchaug_ext._ir.geometry import GeometricOp, inverse
from torchaug_ext._ir.ops import Border, DType, Filter, Op, PadMode
from torchaug_ext._ir.plan import OutputSpec
from torchaug_ext._memory import pool
from torchaug_ext._memory.transfer import move_tensor
from torchaug_ext._sample.custom_tensors import wrap_result
from torchaug_ext._sample.flow_tensors import Depth, ValidMask
from torchaug_ext._sample.rows import select_rows
from torchaug_ext._sample.tree import Node
from torchaug_ext._targets.base import Target


class _Cuts(NamedTuple):
    matrices: np.ndarray  # for each instance, from its small mask to the source
    side: int
    border: int


@functools.lru_cache(maxsize=64)
def _encode_value(value: float, dtype: torch.dtype) -> tuple[int, ...] | None:
    """The value's bytes in that dtype, or None if it cannot hold it."""
    if not dtype.is_floating_point and dtype is not torch.bool:
        limits = torch.iinfo(dtype)
        if not limits.min <= value <= limits.max:
            return None
    return tuple(torch.tensor([value], dtype=torch.float64, device="cpu").to(dtype).view(torch.uint8).tolist())


def _view_as_bytes(mask: Tensor) -> Tensor:
    """Return `mask` as uint8 of shape (planes, bytes of a value, height, width)."""
    *_, height, width = mask.shape
    if mask.dtype is torch.uint8:
        return mask.reshape(-1, 1, height, width)
    return mask.detach().reshape(-1, height, width).unsqueeze(-1).view(torch.uint8).permute(0, 3, 1, 2)


def _view_as_mask(planes: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Invert `_view_as_bytes`."""
    return (planes if dtype is torch.uint8 else planes.permute(0, 2, 3, 1).flatten().view(dtype)).reshape(shape)


def pad_rows(tensor: Tensor, count: int, value: int) -> Tensor:
    """The tensor with rows of `value` added, or of 0 if the dtype has no such value."""
    shape = (count, *tensor.shape[1:])
    if tensor.is_cpu and tensor.dtype is torch.uint8:  # NumPy's zeros cost nothing until they are touched
        result = torch.from_numpy(np.zeros(shape, np.uint8))
    else:
        is_pooled = tensor.is_cpu and tensor.dtype is torch.float32 and not tensor.requires_grad
        result = (
            pool.allocate(OutputSpec(shape, tensor.dtype, channels_last=False))
            if is_pooled
            else tensor.new_empty(shape)
        )
        result[len(tensor) :] = value if tensor.dtype.is_signed else 0
    result[: len(tensor)] = tensor
    return result


class Masks(Target):
    """Sampled at pixel centers. Each byte of a value travels as a channel, so every dtype is exact and native."""

    def __init__(self, node: Node, tensor: Tensor, *, has_boxes: bool) -> None:
        super().__init__(node, tensor)
        self._label = type(tensor)
        self._is_class_map = not isinstance(tensor, (ValidMask, Depth))
        self._takes_any_number = self._is_class_map and not (has_boxes and self._source.ndim > 2)
        self._moves: tuple[GeometricOp, ...] = ()
        self._kept: np.ndarray | None = None
        self._cuts: _Cuts | None = None
        self._store_index: int | None = None

    @override
    def follow(self, move: GeometricOp) -> None:
        self._moves += (move,)
        self.size = move.new_size()

    @override
    def instances(self) -> int | None:
        if self._source.ndim < 3 or not self._is_class_map:
            return None
        return (self._source if self._kept is None else self._kept).shape[0]

    @override
    def keep(self, indices: np.ndarray) -> None:
        self._kept = indices if self._kept is None else self._kept[indices]
        if self._cuts:
            self._cuts = self._cuts._replace(matrices=self._cuts.matrices[indices])

    def is_distorted(self) -> bool:
        """Return whether a pending operation has no matrix, so that `cut` cannot sample the source."""
        return any(move.displacement for move in self._moves)

    def cut(self, boxes: np.ndarray, side: int, border: int, *, align_corners: bool) -> None:
        """Become a small soft mask of each instance, sampled from the source. The boxes are on the present canvas."""
        forwards = functools.reduce(lambda earlier, move: move.matrix() @ earlier, self._moves, np.eye(3))
        matrices = np.zeros((len(boxes), 3, 3))
        matrices[:, (0, 1), (0, 1)], matrices[:, :2, 2], matrices[:, 2, 2] = (
            (boxes[:, 2:] - boxes[:, :2]) / side,
            boxes[:, :2],
            1,
        )
        matrices = inverse(forwards) @ matrices
        if align_corners:
            # The ends of the box go to those of the samples, and the ends of the source to its outer centers.
            spread = side / max(side - 1, 1)
            height, width = self._source.shape[-2:]
            outer = np.array(((1 - 1 / width, 0, 0.5), (0, 1 - 1 / height, 0.5), (0, 0, 1)))
            start = -spread / 2 if side > 1 else 0
            matrices = outer @ matrices @ np.array(((spread, 0, start), (0, spread, start), (0, 0, 1)))
        self._cuts = _Cuts(matrices, side, border)
        self.output_class, self.dtype, self.size = Tensor, torch.float32, (side + 2 * border, side + 2 * border)

    def _fill(self, move: GeometricOp) -> float:
        fill: Any = move.fill
        if type(fill) is dict:
            fill_value = fill.get(self._label, fill.get(tv_tensors.Mask) if self._is_class_map else None)
            if fill_value is not None:
                return np.ravel(fill_value)[0].item()
            fill = fill.get("others")
        # A color is not meant for masks. Nor is a single number if it would put instances outside their boxes.
        is_storable = isinstance(fill, (int, float)) and (self._source.is_floating_point() or math.isfinite(fill))
        return fill if is_storable and self._takes_any_number else 0

    @override
    def record(self, fragment: Fragment[Any]) -> None:
        if self._cuts:
            self._record_cuts(fragment, self._cuts)
            return
        if self._kept is not None and (self._source.ndim > 3 or not self._moves or not len(self._kept)):
            self._source, self._kept = select_rows(self._source, self._kept), None
        if not self._moves or not self._source.numel():
            return
        fills = [self._fill(move) for move in self._moves]
        if any(_encode_value(fill, self._source.dtype) is None for fill in fills):
            self._source = self._source.to(self.dtype)
        source = _view_as_bytes(self._source)
        # Each remaining instance is loaded by itself, since selecting them would copy them.
        parts = [source] if self._kept is None else [source[index] for index in self._kept.tolist()]
        buffers = [self._add_load(fragment, part) for part in parts]
        for move, fill in zip(self._moves, fills, strict=True):
            self._record_move(fragment, buffers, move, fill)
        plane_count, byte_count, _, _ = source.shape
        store = Store(buffers[0], (plane_count, byte_count), *self.size, torch.uint8, channels_last=byte_count > 1)
        if self._kept is not None:
            store = store._replace(leading_shape=(len(buffers), byte_count), row_buffers=buffers)
        self._store_index = fragment.add_store(store)

    def _record_move(self, fragment: Fragment[Any], buffers: list[int], move: GeometricOp, fill: float) -> None:
        fill_value = _encode_value(fill, self._source.dtype)
        if fill_value is None:
            raise ValueError(f"a mask of {self._source.dtype} cannot hold the fill {fill}")
        parameters = _get_nearest_parameters(move, fill_value)
        if field := move.displacement:
            field_buffer = self._add_load(fragment, field.values)
            for buffer in buffers:
                fragment.add_record(move.op, buffer, field_buffer - buffer, *parameters, field.row_spacing, *fill_value)
        else:
            for buffer in buffers:
                fragment.add_record(move.op, buffer, *parameters)

    def _record_cuts(self, fragment: Fragment[Any], cuts: _Cuts) -> None:
        source = self._source.view(torch.uint8) if self._source.dtype is torch.bool else self._source
        source = source if source.dtype is torch.uint8 else source.float()
        buffers = []
        indices = range(len(source)) if self._kept is None else self._kept.tolist()
        for index, matrix in zip(indices, cuts.matrices.reshape(-1, 9).tolist(), strict=True):
            buffers.append(buffer := self._add_load(fragment, source[index : index + 1]))
            fragment.add_record(Op.CONVERT, buffer, DType.FLOAT32, False)
            fragment.add_record(Op.WARP, buffer, cuts.side, cuts.side, Filter.BILINEAR, Border.HARD, *matrix, 0)
            fragment.add_record(Op.PAD, buffer, *[cuts.border] * 4, PadMode.CONSTANT, 0)
        if buffers:
            shape = (self.rows or len(buffers), 1)
            store = Store(buffers[0], shape, *self.size, torch.float32, row_buffers=buffers)
            self._store_index = fragment.add_store(store)

    @override
    def has_records(self) -> bool:
        return bool(self._moves or self._cuts)

    @override
    def can_finish_without_pixels(self) -> bool:
        return not self._cuts and self.rows is None and self.dtype is self._source.dtype

    @override
    def finish(self, outputs: Sequence[Tensor]) -> None:
        count = self.instances()
        shape = (*(self._source.shape[:-2] if self._kept is None else (count,)), *self.size)
        if self._store_index is None:
            result = move_tensor(
                torch.empty(shape, device="cpu") if self._cuts else self._source.reshape(shape), self.device
            )
        elif self._cuts:
            result = outputs[self._store_index].squeeze(1)
            if len(result) != count:
                result[count:] = -1
        else:
            result = _view_as_mask(outputs[self._store_index], self._source.dtype, shape)
        if result.dtype is not self.dtype:
            result = result.to(self.dtype)
        if self.rows is not None and not (self._cuts and count):
            result = pad_rows(result, self.rows, -1)
        self.node.column = [wrap_result(result, self.output_class, self.original)]


def _get_mask_border(border: Border) -> Border:
    return border if border > Border.EDGE else Border.HARD


def _get_nearest_parameters(move: GeometricOp, fill: Sequence[int]) -> Sequence[Any]:
    """The parameters of the same step for a mask."""
    if move.op is Op.RESIZE:
        return *move.parameters[:2], Filter.NEAREST_EXACT, False
    if move.op is Op.WARP:
        height, width, _, border, *matrix = move.parameters
        return height, width, Filter.NEAREST, _get_mask_border(border), *matrix, *fill
    if move.op is Op.REMAP:
        return Filter.NEAREST, _get_mask_border(move.parameters[1])
    return (*move.parameters, *fill) if move.op in (Op.PAD, Op.SHIFT) else move.parameters
