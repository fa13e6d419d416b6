"""One pass of a loader."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchaug_ext.loading.fetching import Skipped
from torchaug_ext.loading.prefetch import CudaPrefetchIterator
from torchaug_ext.loading.processes import ProcessOptions, WorkerPool
from torchaug_ext.loading.progress import Progress
from torchaug_ext.loading.sampling import BatchRequest
from torchaug_ext.loading.streams import StreamReader, StreamSettings
from torchaug_ext.loading.threads import ThreadPool
from torchaug_ext.loading.worker import BatchWorker, WorkerResult, report_skipped

DEFAULT_PREFETCH_FACTOR = 2


class RequestLog:
    """The requests of a map-style dataset's epoch. It keeps those without a result, so that they can be resent."""

    def __init__(self, requests: Iterator[BatchRequest]) -> None:
        self._requests = requests
        self.pending: dict[int, BatchRequest] = {}

    def _record_request(self, request: BatchRequest) -> BatchRequest:
        self.pending[request.position] = request
        return request

    def iterate_remaining(self) -> Iterator[BatchRequest]:
        """Return the requests that have no result yet."""
        return itertools.chain(list(self.pending.values()), map(self._record_request, self._requests))


class PassSettings(NamedTuple):
    """Everything that determines one pass."""

    dataset: Any
    batch_worker: BatchWorker
    requests: RequestLog | StreamSettings
    options: ProcessOptions
    thread_count: int
    pins_memory: bool
    worker_generator: torch.Generator
    get_persistent_pool: Callable[[], WorkerPool] | None


def _run_locally(dataset: object, batch_worker: BatchWorker, pins: bool, request: BatchRequest) -> WorkerResult:
    result = batch_worker.start(dataset, request)
    is_complete = batch_worker.get_device().type == "cpu"  # a GPU's work is queued by the consumer
    return batch_worker.finish(result, None, [], pins=pins) if is_complete else result


class _SerialRunner:
    """Runs requests on the caller's thread."""

    def __init__(self, results: Iterator[WorkerResult]) -> None:
        self.get_result = functools.partial(next, results, None)

    def close(self) -> None:
        pass


class _ResultReader:
    """Reads the results of a pass. If its workers fail or another pass takes them, it continues with new ones."""

    def __init__(self, settings: PassSettings, progress: Progress) -> None:
        self._settings, self._progress = settings, copy.deepcopy(progress)
        self._runner: WorkerPool | ThreadPool | _SerialRunner | None = None
        self._pass_number = 0
        self._is_persistent = False
        self._is_exhausted = False
        self._start_runner(settings.get_persistent_pool)

    def _start_runner(self, get_persistent_pool: Callable[[], WorkerPool] | None) -> None:
        settings, options = self._settings, self._settings.options
        requests: Iterator[BatchRequest] | StreamSettings
        if isinstance(settings.requests, StreamSettings):
            requests = settings.requests._replace(consumed_counts=tuple(self._progress.batch_counts))
        else:
            requests = settings.requests.iterate_remaining()
        self._is_persistent = get_persistent_pool is not None
        if options.num_workers:
            if get_persistent_pool:
                pool = get_persistent_pool()
            else:
                pool = WorkerPool(settings.dataset, settings.batch_worker, options._replace(persistent_workers=False))
            pool.start_pass(requests, settings.worker_generator.clone_state())
            self._runner, self._pass_number = pool, pool.pass_number
            return
        is_stream = isinstance(requests, StreamSettings)
        if isinstance(requests, StreamSettings):
            requests = StreamReader(settings.dataset, requests, is_in_worker=False)
        run_request = functools.partial(_run_locally, settings.dataset, settings.batch_worker, settings.pins_memory)
        if not settings.thread_count:
            self._runner = _SerialRunner(map(run_request, requests))
            return
        self._runner = ThreadPool(
            requests,
            run_request,
            thread_count=settings.thread_count,
            prefetch_factor=options.prefetch_factor or DEFAULT_PREFETCH_FACTOR,
            timeout=options.timeout,
            in_order=options.in_order,
            reads_in_thread=is_stream,
        )

    def _read_result(self, moved_tensors: list[Tensor]) -> WorkerResult | None:
        runner = self._runner
        if runner is None or (isinstance(runner, WorkerPool) and runner.pass_number != self._pass_number):
            self._start_runner(None)
            return self._read_result(moved_tensors)
        try:
            result = runner.get_result()
            while result and self._progress.contains(result.position, result.stream):
                result = runner.get_result()
            if result is None:
                return None
            is_pool = isinstance(runner, WorkerPool)
            slot_file = runner.slot_file if isinstance(runner, WorkerPool) else None
            pins = self._settings.pins_memory and is_pool
            return self._settings.batch_worker.finish(result, slot_file, moved_tensors, pins=pins)
        except BaseException:  # Ctrl-C, a dead worker, a timeout, or an error of the sampler
            self._runner = None
            runner.close()
            raise

    def read_results(self, moved_tensors: list[Tensor]) -> list[WorkerResult]:
        """Return the results up to the next batch or error. Raise StopIteration if there are none."""
        results: list[WorkerResult] = []
        while not self._is_exhausted and not (results and (results[-1].has_batch or results[-1].error)):
            if (result := self._read_result(moved_tensors)) is None:
                self._is_exhausted = True
                if self._runner and not self._is_persistent:
                    self._runner.close()
                self._runner = None
                continue
            self._progress.record(result)
            if isinstance(self._settings.requests, RequestLog):
                del self._settings.requests.pending[result.position]
            results.append(result)
        if not results:
            raise StopIteration
        return results


class EpochIterator(Iterator[Any]):
    """The batches of one pass. It is no generator, so it continues after an error.

    Args:
        settings: The pass.
        progress: Updated as the caller receives batches.
        skipped: Extended by the files that are skipped.
        mark_finished: Called at the end of the pass.
    """

    def __init__(
        self, settings: PassSettings, progress: Progress, skipped: list[Skipped], mark_finished: Callable[[], None]
    ) -> None:
        self._progress, self._skipped, self._mark_finished = progress, skipped, mark_finished
        read_results, device = _ResultReader(settings, progress).read_results, settings.batch_worker.get_device()
        self._read_results: Callable[[], list[WorkerResult]] = lambda: read_results([])
        if device.type == "cuda":
            self._read_results = CudaPrefetchIterator(read_results, device).__next__

    def _receive_result(self) -> WorkerResult:
        try:
            while True:
                for result in self._read_results():
                    self._progress.record(result)
                    self._skipped += result.skipped
                    report_skipped(result.skipped)
                    if result.has_batch or result.error:
                        return result
        except StopIteration:
            self._mark_finished()
            raise

    def __next__(self) -> Any:
        result = self._receive_result()
        if result.error:
            result.error.reraise()
        return result.batch
