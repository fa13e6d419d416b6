"""Memory for outputs.

Page faults on new memory cost more than the kernels do, and the system's allocator unmaps large blocks
as soon as they are freed. So a block of a repeatedly requested size is reused, once the last tensor
on it has been freed.
"""

import contextlib
import itertools
import math
import mmap
import time
import weakref

import numpy as np
import torch

from torchaug_ext._ir.plan import OutputSpec

_MIN_POOLED_BYTES = 128 << 10  # below it, malloc reuses memory by itself
_MAX_OVERSIZE = 4  # the ratio of a block's size to that of an output which uses it
_HUGE_PAGE = 2 << 20
_MAX_POOLED_BYTES = 1 << 30  # unless three of the largest outputs take more
_MAX_TENSOR_CACHES = 8
_MAX_CACHED_BYTES = 4 << 20
_MAX_CACHED_TENSORS = 16
_IDLE_TIMEOUT_SECONDS = 10  # after the last request for a size
_SWEEP_INTERVAL = 64  # allocations

_NUMPY_DTYPES = {
    torch.uint8: np.uint8,
    torch.uint16: np.uint16,
    torch.float32: np.float32,
    torch.float16: np.float16,
    torch.bfloat16: np.int16,
}


class _Lease(weakref.ref):
    """A weak reference to the array that all tensors on `block` refer to."""

    __slots__ = ("block",)
    block: mmap.mmap


class _Pool:
    """The blocks of one size. All operations on it are atomic, so threads need no lock."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.blocks: list[mmap.mmap] = []
        self.leases: dict[int, _Lease] = {}
        self.last_used = time.monotonic()
        self.max_output_bytes = 0
        self.peak_leased_bytes = 0  # of all pools together, at the times when this one grew

    def create_array(self, output: OutputSpec, *, is_reusable: bool) -> np.ndarray:
        self.last_used = time.monotonic()
        try:
            block = self.blocks.pop()
        except IndexError:
            if larger := _find_larger_idle_pool(self.size):
                return larger.create_array(output, is_reusable=True)
            self.max_output_bytes = max(self.max_output_bytes, output.byte_count())
            is_reusable = is_reusable and _evict_for_block(self)
            block = _map_block(self.size)
        array: np.ndarray = np.ndarray(output.dense_shape(), _NUMPY_DTYPES[output.dtype], block)
        if is_reusable:
            lease = _Lease(array, self._release)
            lease.block = block
            self.leases[id(lease)] = lease
        return array

    def _release(self, lease: _Lease) -> None:
        if self.leases.pop(id(lease), None) is not None:
            self.blocks.append(lease.block)

    def close(self) -> None:
        """Release everything. Blocks in use are unmapped when their tensors are freed."""
        self.leases.clear()
        self.blocks.clear()


_pools: dict[int, _Pool] = {}


def _map_block(size: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"cannot allocate an output of {size} bytes: {error.strerror}") from None
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # the kernel has no huge pages
            block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _find_larger_idle_pool(size: int) -> _Pool | None:
    """Return the pool with the smallest idle block that may serve `size`, so that varying sizes need few blocks."""
    sizes = [each for each, pool in _pools.copy().items() if pool.blocks and size < each <= _MAX_OVERSIZE * size]
    return _pools.get(min(sizes)) if sizes else None


def _evict_for_block(growing: _Pool) -> bool:
    """Unmap the least recently used idle blocks until a new block of `growing` is within the limit, if it can be."""
    pools = sorted(_pools.copy().values(), key=lambda pool: pool.last_used) or [growing]
    leased_bytes = growing.size + sum(pool.size * len(pool.leases) for pool in pools)
    growing.peak_leased_bytes = max(growing.peak_leased_bytes, leased_bytes)
    working_set = min(max(pool.peak_leased_bytes for pool in pools) * 5 // 4, _MAX_POOLED_BYTES)
    limit = max(working_set, 3 * max(pool.max_output_bytes for pool in pools))
    excess = leased_bytes + sum(pool.size * len(pool.blocks) for pool in pools) - limit
    for pool in pools:
        with contextlib.suppress(IndexError):
            while excess > 0:
                pool.blocks.pop()
                excess -= pool.size
    return excess <= 0


def _create_tensor(output: OutputSpec) -> torch.Tensor:
    size = output.byte_count()
    if size < _MIN_POOLED_BYTES:
        return output.arrange(torch.empty(output.dense_shape(), dtype=output.dtype, device="cpu"))
    # Four sizes per power of two, so that images of many shapes share blocks. Pages past the end are never accessed.
    size += -size % (1 << size.bit_length() - 3)
    is_known = size in _pools  # a size that is requested only once is not pooled
    pool = _pools.get(size) or _pools.setdefault(size, _Pool(size))
    tensor = torch.from_numpy(pool.create_array(output, is_reusable=is_known))
    return output.arrange(tensor.view(output.dtype) if output.dtype is torch.bfloat16 else tensor)


class TensorCache:
    """Preallocated tensors of one spec. Allocation code is cold after a kernel, so it is run for several at once."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.refill_count = 1  # grows, so that a shape that is requested only twice wastes no memory
        self.last_used = time.monotonic()

    def refill(self, output: OutputSpec) -> torch.Tensor:
        self.last_used = time.monotonic()
        with torch.inference_mode(False):
            tensors = [_create_tensor(output) for _ in range(self.refill_count)]
        self.refill_count = min(
            self.refill_count + 1, _MAX_CACHED_BYTES // (output.byte_count() or 1) + 1, _MAX_CACHED_TENSORS
        )
        self.tensors += tensors[1:]
        return tensors[0]


_tensor_caches: dict[OutputSpec, TensorCache] = {}
_allocations = itertools.count()


def evict_idle_memory(seconds: float) -> None:
    """Release the memory of sizes that were not requested in the last `seconds`."""
    oldest = time.monotonic() - seconds
    for rank, (output, cache) in enumerate(sorted(_tensor_caches.copy().items(), key=lambda item: -item[1].last_used)):
        if rank >= _MAX_TENSOR_CACHES or cache.last_used < oldest:
            _tensor_caches.pop(output, None)
    for size, pool in _pools.copy().items():
        if pool.last_used < oldest:
            _pools.pop(size, None)
            pool.close()


def empty_cache() -> None:
    """Release the idle memory that is kept for outputs on the CPU. Tensors in use are not affected.

    Example:
        >>> T.empty_cache()
    """
    evict_idle_memory(-math.inf)


def allocate(output: OutputSpec) -> torch.Tensor:
    """Return an uninitialized CPU tensor that nothing else refers to."""
    if next(_allocations) % _SWEEP_INTERVAL == 0:
        evict_idle_memory(_IDLE_TIMEOUT_SECONDS)
    if cache := _tensor_caches.get(output):
        try:
            return cache.tensors.pop()
        except IndexError:
            return cache.refill(output)
    _tensor_caches[output] = TensorCache()
    return _create_tensor(output)
