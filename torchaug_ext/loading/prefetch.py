"""Prefetches a loader's batches on a CUDA side stream."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchaug_ext._compat import tree_leaves


class _QueuedBatch(NamedTuple):
    batch: Any
    tensors: list[Tensor]  # allocated on the side stream
    completion: torch.cuda.Event


@functools.cache
def _get_side_stream(device_index: int) -> torch.cuda.Stream:
    # torch's allocator keeps a memory pool for each stream, so all epochs and loaders share one.
    return torch.cuda.Stream(device_index)


class CudaPrefetchIterator(Iterator[Any]):
    """Queues each batch on a side stream before the caller receives the previous one.

    Args:
        load_batch: returns the next batch or raises StopIteration. It appends the tensors that it moves to the
            device to its argument, since a batch may hold them in objects that cannot be traversed.
        device: the GPU of the batches.
    """

    def __init__(self, load_batch: Callable[[list[Tensor]], Any], device: torch.device) -> None:
        self._load_batch = load_batch
        self._device_index = torch.cuda.current_device() if device.index is None else device.index
        self._stream = _get_side_stream(self._device_index)
        self._queued = self._queue_batch()

    def _queue_batch(self) -> _QueuedBatch | Exception:
        # The dataset may hold GPU tensors that the caller's stream is still writing.
        self._stream.wait_stream(torch.cuda.current_stream(self._device_index))
        tensors: list[Tensor] = []
        is_grad_enabled = torch.is_grad_enabled()
        try:
            # The caller may receive this batch outside the inference mode that it is in now.
            with torch.cuda.stream(self._stream), torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
                batch = self._load_batch(tensors)
        except StopIteration:
            return StopIteration()  # a traceback would keep the last batch in a reference cycle with this iterator
        except Exception as error:  # raised when the caller reaches this batch
            return error
        tensors += [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
        return _QueuedBatch(batch, tensors, self._stream.record_event())

    def __next__(self) -> Any:
        if isinstance(self._queued, StopIteration):
            raise StopIteration
        current, self._queued = self._queued, self._queue_batch()
        if isinstance(current, Exception):
            raise current
        consumer_stream = torch.cuda.current_stream(self._device_index)
        consumer_stream.wait_event(current.completion)
        for tensor in current.tensors:
            if tensor.is_cuda:  # otherwise the side stream could reuse its memory while the caller still reads it
                tensor.record_stream(consumer_stream)
        return current.batch
