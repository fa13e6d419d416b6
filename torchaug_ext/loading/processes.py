"""Runs requests in the worker processes of an inner DataLoader."""

import contextlib
import functools
import multiprocessing
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from torchaug_ext import _compat
from torchaug_ext.loading.sampling import BatchRequest
from torchaug_ext.loading.slots import SlotAllocator, SlotFile
from torchaug_ext.loading.streams import StreamReader, StreamSettings
from torchaug_ext.loading.worker import BatchWorker, WorkerResult

_SHUTDOWN_TIMEOUT_SECONDS = 0.5  # then busy workers are terminated


class ProcessOptions(NamedTuple):
    """The options of DataLoader that concern its workers."""

    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    timeout: float
    in_order: bool
    multiprocessing_context: Any
    worker_init_fn: Callable[[int], None] | None


class _WorkerDataset:
    """The base of the inner DataLoader's datasets, whose items are whole batches."""

    def __init__(self, dataset: object, batch_worker: BatchWorker, slot_file: SlotFile) -> None:
        self.dataset, self.batch_worker, self.slot_file = dataset, batch_worker, slot_file

    @functools.cached_property
    def allocator(self) -> SlotAllocator:
        worker = get_worker_info()
        assert worker is not None
        return SlotAllocator(self.slot_file, worker.id, worker.num_workers)


class _MapBatches(_WorkerDataset, Dataset[WorkerResult]):
    _pass_number = 0

    def __getitem__(self, item: tuple[int, BatchRequest]) -> WorkerResult:
        pass_number, request = item
        if pass_number != self._pass_number:
            self._pass_number = pass_number
            self.allocator.release_all()
        return self.batch_worker.start(self.dataset, request, self.allocator)


class _StreamBatches(_WorkerDataset, IterableDataset[WorkerResult]):
    def __iter__(self) -> Iterator[WorkerResult]:
        self.allocator.release_all()
        for request in StreamReader(self.dataset, self.slot_file.read_message(), is_in_worker=True):
            yield self.batch_worker.start(self.dataset, request, self.allocator)


class _RequestSampler:
    """The inner DataLoader's sampler."""

    items: Iterator[tuple[int, BatchRequest]] = iter(())

    def __iter__(self) -> Iterator[tuple[int, BatchRequest]]:
        return self.items


def _exit_with_parent() -> None:
    """End this worker when the loader's process dies. torch's own check misses that under forkserver."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _initialize_worker(user_function: Callable[[int], None] | None, worker_id: int) -> None:
    """Make `get_worker_info` show the user's dataset, and call the user's `worker_init_fn`."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # it is frozen
    if user_function is not None:
        user_function(worker_id)


def _return_unchanged(value: object) -> Any:
    return value


def _terminate_processes(processes: list[multiprocessing.Process]) -> None:
    for process in processes:
        process.terminate()


class WorkerPool:
    """Worker processes and their shared memory. It serves one pass at a time, and stops when it is collected."""

    _iterator: Any = None

    def __init__(self, dataset: object, batch_worker: BatchWorker, options: ProcessOptions) -> None:
        self.slot_file = SlotFile()
        self.pass_number = 0
        self._pid = os.getpid()
        self._sampler = _RequestSampler()
        is_iterable = isinstance(dataset, IterableDataset)
        self._loader: DataLoader[Any] = DataLoader(
            (_StreamBatches if is_iterable else _MapBatches)(dataset, batch_worker, self.slot_file),
            batch_size=None,
            sampler=None if is_iterable else self._sampler,
            collate_fn=_return_unchanged,
            **options._replace(worker_init_fn=functools.partial(_initialize_worker, options.worker_init_fn))._asdict(),
        )

    def start_pass(self, requests: Iterator[BatchRequest] | StreamSettings, generator: torch.Generator) -> None:
        """Abandon the current pass, and start one. `generator` seeds new workers."""
        pass_number = self.pass_number = self.pass_number + 1
        if isinstance(requests, StreamSettings):
            self.slot_file.write_message(requests)
        else:
            self._sampler.items = ((pass_number, request) for request in requests)
        self._loader.generator = generator
        try:
            self._iterator = iter(self._loader)
        except BaseException:
            self.close()
            raise
        if pass_number == 1:
            # If the pool dies in a reference cycle, the collector must not close the queues before `close` uses them.
            weakref.finalize(self, list.clear, _compat.get_worker_queues(self._iterator))

    def get_result(self) -> WorkerResult | None:
        """Wait for the next result of the pass, or return None at its end."""
        return next(self._iterator, None)

    def is_running(self) -> bool:
        """Return whether all workers are alive."""
        processes = [] if self._iterator is None else _compat.get_worker_processes(self._iterator)
        return bool(processes) and all(process.is_alive() for process in processes)

    def close(self) -> None:
        """Stop the workers without waiting for their batches."""
        iterator, self._iterator = self._iterator, None
        if iterator is None or os.getpid() != self._pid:  # a forked process may collect its copy
            return
        processes = [process for process in _compat.get_worker_processes(iterator) if process.is_alive()]
        timer = threading.Timer(_SHUTDOWN_TIMEOUT_SECONDS, _terminate_processes, [processes])
        if processes:
            with contextlib.suppress(RuntimeError):  # no thread starts in an exit handler
                timer.start()
        try:
            _compat.shut_down_workers(iterator)
        finally:
            timer.cancel()
            if timer.is_alive():
                timer.join()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then the exit handlers have run, and modules may be cleared
            self.close()
