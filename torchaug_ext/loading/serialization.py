"""Hands a batch to the consumer, with the end of its plan still to run.

The batch is pickled, except for its tensors' data. The consumer writes or copies every result into its own memory.
"""

import io
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import Tensor

from torchaug_ext import _backends
from torchaug_ext._backends import decoding
from torchaug_ext._compat import get_storage_id
from torchaug_ext._ir.plan import OutputSpec, Plan
from torchaug_ext._memory import pool
from torchaug_ext._memory.transfer import move_tensor
from torchaug_ext.loading.collate import view_as_output
from torchaug_ext.loading.slots import ALIGNMENT, Slot, SlotAllocator, SlotFile

_MAX_INLINE_BYTES = 1 << 14
_CHUNK_BYTES = 16 << 20


class _SlotRange(NamedTuple):
    start: int
    length: int


class _LocalTensor(NamedTuple):
    position: int  # in `SerializedBatch.local_tensors`


type _StorageSource = int | _SlotRange | bytearray  # the index of a plan's output, shared memory, or inline bytes


class _DeferredPlan(NamedTuple):
    plan: Plan
    dtypes: set[torch.dtype]


class SerializedBatch(NamedTuple):
    """A batch whose last plan has not run."""

    deferred: _DeferredPlan | bytes | None  # pickled for another process
    contents: bytes
    slot: Slot | None = None
    local_tensors: Sequence[Tensor] = ()

    def open(self, slot_file: SlotFile | None, device: torch.device, moved_tensors: list[Tensor]) -> Any:
        """Run the plan on `device` and return the contents, whose storages are appended to `moved_tensors`."""
        memory = slot_file.get_bytes(self.slot) if slot_file and self.slot else np.empty(0, np.uint8)
        outputs: list[Tensor] = []

        def view_source(source: object) -> Tensor:
            if isinstance(source, _LocalTensor):
                return self.local_tensors[source.position]
            if isinstance(source, _SlotRange):
                return torch.from_numpy(memory[source.start : source.start + source.length])
            return torch.frombuffer(source, dtype=torch.uint8)

        def copy_source(source: _StorageSource | _LocalTensor) -> Tensor:
            if isinstance(source, int):
                return outputs[source]
            data = view_source(source)
            if device.type != "cpu":
                return move_tensor(data, device)
            if not isinstance(source, _SlotRange):
                return data
            copy = pool.allocate(OutputSpec((source.length,), torch.uint8, False))
            np.copyto(copy.numpy(), data.numpy())  # torch would wake its threads, which compete with the workers
            return copy

        try:
            deferred = (
                _Unpickler(self.deferred, view_source).load() if isinstance(self.deferred, bytes) else self.deferred
            )
            if deferred:
                plan, dtypes = deferred
                devices = [device] * len(plan.inputs)
                backend = "torch" if plan.backend == "torch" else _backends.select_backend(devices, dtypes, False)
                outputs += _backends.run(plan._replace(devices=devices, moves=device.type != "cpu", backend=backend))
            unpickler = _Unpickler(self.contents, copy_source)
            contents = unpickler.load()
            moved_tensors += unpickler.bases.values()
            return contents
        finally:
            if slot_file and self.slot:
                slot_file.release_slot(self.slot)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, fetch: Callable[[Any], Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._fetch = fetch
        self.bases: dict[int, Tensor] = {}

    @override
    def persistent_load(self, saved: Any) -> Tensor:
        key, source, *description = saved
        if key not in self.bases:
            self.bases[key] = self._fetch(source)
        base = self.bases[key]
        if not description:
            return base
        dtype, layout, tensor_class, state = description
        tensor = base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), *layout)
        if tensor_class is not Tensor:
            tensor = tensor.as_subclass(tensor_class)
            vars(tensor).update(state)
        return tensor


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, describe_tensor: Callable[[Tensor], Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._describe_tensor = describe_tensor

    @override
    def persistent_id(self, value: Any) -> Any:
        is_strided = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_quantized
        return self._describe_tensor(value) if is_strided else None


class BatchSerializer:
    """Serializes one batch: into a slot of `allocator`, or without one by references within this process."""

    def __init__(self, allocator: SlotAllocator | None) -> None:
        self._allocator = allocator
        if allocator:
            allocator.begin_batch()
        # By storage, each with a tensor that keeps its address from being reused.
        self._sources: dict[int, tuple[_StorageSource, Tensor]] = {}
        self._local_tensors: list[Tensor] = []
        self._deferred: _DeferredPlan | None = None
        self._chunk, self._chunk_offset = np.empty(0, np.uint8), 0  # from which regions are allocated

    def _register(self, tensor: Tensor, source: _StorageSource) -> Tensor:
        self._sources[get_storage_id(tensor)] = source, tensor
        return tensor

    def _allocate(self, output: OutputSpec) -> Tensor:
        if self._allocator is None:
            return pool.allocate(output)
        start, memory = self._allocator.allocate(output.byte_count())
        return view_as_output(self._register(torch.from_numpy(memory), _SlotRange(start, len(memory))), output)

    def _allocate_region(self, output: OutputSpec) -> Tensor:
        """Return planar uint8 memory for this process. It is faster than `pool.allocate` for many different sizes."""
        start, byte_count = self._chunk_offset, math.prod(output.shape)
        if start + byte_count > self._chunk.size:
            start, spec = 0, OutputSpec((max(byte_count, _CHUNK_BYTES),), torch.uint8, False)
            self._chunk = pool.allocate(spec).numpy()
        self._chunk_offset = start + byte_count + -byte_count % ALIGNMENT
        return torch.from_numpy(np.ndarray(output.shape, np.uint8, self._chunk, start))

    def run_now(self, plan: Plan) -> list[Tensor]:
        """Run a plan into the serialized batch."""
        return _backends.run(plan, self._allocate)

    def run_later(self, plan: Plan) -> list[Tensor]:
        """Put a plan into the serialized batch, and return tensors without data that stand for its outputs."""
        plan = plan.detach_records()
        if plan.backend == "torch":
            plan = decoding.decode_complete_files(plan)
        else:
            plan = decoding.decode_read_regions(plan, self._allocate if self._allocator else self._allocate_region)
        dtypes = {tensor.dtype for tensor in plan.inputs} | {output.dtype for output in plan.outputs}
        self._deferred = _DeferredPlan(plan, dtypes)
        empty = (torch.empty(output.dense_shape(), dtype=output.dtype, device="meta") for output in plan.outputs)
        return [self._register(plan.outputs[index].arrange(tensor), index) for index, tensor in enumerate(empty)]

    def _describe_tensor(self, value: Tensor) -> tuple[Any, ...]:
        if self._allocator is None and not value.is_meta:
            self._local_tensors.append(value)
            return id(value), _LocalTensor(len(self._local_tensors) - 1)
        tensor = value.as_subclass(Tensor).detach()
        if get_storage_id(tensor) not in self._sources:
            tensor = self._copy_in(tensor)
        key = get_storage_id(tensor)
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return key, self._sources[key][0], tensor.dtype, layout, type(value), vars(value)

    def _copy_in(self, tensor: Tensor) -> Tensor:
        """Return a copy inside the serialized batch. Interleaved pixels keep their layout, which is much faster."""
        is_interleaved = tensor.ndim > 2 and tensor.stride(-3) == 1
        output = OutputSpec(tuple(tensor.shape), tensor.dtype, is_interleaved)
        if (length := output.byte_count()) > _MAX_INLINE_BYTES:
            return self._allocate(output).copy_(tensor)
        data = bytearray(length + 8)  # a buffer may not be empty
        memory = self._register(torch.frombuffer(data, dtype=torch.uint8), data)
        return view_as_output(memory[:length], output).copy_(tensor)

    def _pickle_value(self, value: object) -> bytes:
        file = io.BytesIO()
        _Pickler(file, self._describe_tensor).dump(value)
        return file.getvalue()

    def serialize(self, contents: object) -> SerializedBatch:
        """Return the serialized batch with these contents."""
        pickled_contents = self._pickle_value(contents)
        if self._allocator is None:
            return SerializedBatch(self._deferred, pickled_contents, local_tensors=self._local_tensors)
        deferred = self._pickle_value(self._deferred)
        return SerializedBatch(deferred, pickled_contents, self._allocator.finish_batch())
