"""Runs requests in threads of this process."""

import collections
import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from torchaug_ext import _compat
from torchaug_ext.loading.errors import LoadingCancelled, set_cancellation_event
from torchaug_ext.loading.sampling import BatchRequest
from torchaug_ext.loading.worker import WorkerResult

type RequestRunner = Callable[[BatchRequest], WorkerResult]

_SHUTDOWN_TIMEOUT_SECONDS = 1  # then a thread that is blocked in the dataset ends in the background
_stop_events: weakref.WeakSet[threading.Event] = weakref.WeakSet()


def _stop_all_threads() -> None:
    for event in list(_stop_events):
        event.set()


_compat.register_before_thread_join(_stop_all_threads)


def _initialize_thread(stop_event: threading.Event, threads: list[threading.Thread]) -> None:
    threads.append(threading.current_thread())
    set_cancellation_event(stop_event)
    _compat.disable_intra_op_threads()


def _read_request(requests: Iterator[BatchRequest]) -> BatchRequest | None:
    try:
        return next(requests, None)
    except LoadingCancelled:
        return None


def _run_after_read(run_request: RequestRunner, read: Future[BatchRequest | None]) -> WorkerResult | None:
    request = read.result()
    return request and run_request(request)


class ThreadPool:
    """The threads of one pass, each of which processes whole batches. It stops when it is collected.

    Args:
        requests: Read on the caller's thread, or with `reads_in_thread` on one additional thread.
        run_request: Called on the threads.
        thread_count: The number of threads that call `run_request`.
        prefetch_factor: The number of outstanding batches for each thread.
        timeout: The longest wait for a result in seconds, or 0 for no limit.
        in_order: Whether results keep the order of the requests.
        reads_in_thread: Whether `requests` reads an iterable dataset.
    """

    def __init__(
        self,
        requests: Iterator[BatchRequest],
        run_request: RequestRunner,
        *,
        thread_count: int,
        prefetch_factor: int,
        timeout: float,
        in_order: bool,
        reads_in_thread: bool,
    ) -> None:
        self._requests, self._run_request, self._timeout = requests, run_request, timeout
        self._in_order, self._reads_in_thread = in_order or reads_in_thread, reads_in_thread
        self._futures: collections.deque[Future[Any]] = collections.deque()
        self._threads: list[threading.Thread] = []
        self._stop_event = threading.Event()
        _stop_events.add(self._stop_event)
        self._executor, self._reader = (
            ThreadPoolExecutor(count, "torchaug_ext.Loader", _initialize_thread, (self._stop_event, self._threads))
            for count in (thread_count, 1)
        )
        for _ in range(thread_count * prefetch_factor):
            self._submit_request()

    def _submit_request(self) -> None:
        if self._reads_in_thread:
            read = self._reader.submit(_read_request, self._requests)
            self._futures.append(self._executor.submit(_run_after_read, self._run_request, read))
        elif request := next(self._requests, None):
            self._futures.append(self._executor.submit(self._run_request, request))

    def get_result(self) -> WorkerResult | None:
        """Wait for the next result, or return None at the end of the pass."""
        if not self._futures:
            return None
        candidates = [self._futures[0]] if self._in_order else self._futures
        done = wait(candidates, self._timeout or None, FIRST_COMPLETED).done
        if not done:
            raise RuntimeError(f"Loader timed out after {self._timeout} seconds")
        future = next(future for future in self._futures if future in done)
        self._futures.remove(future)
        self._submit_request()
        return future.result()

    def close(self) -> None:
        """Cancel the outstanding batches, and wait for the threads."""
        self._stop_event.set()
        self._futures.clear()
        for executor in (self._reader, self._executor):
            executor.shutdown(wait=False, cancel_futures=True)
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
        while self._threads:
            with contextlib.suppress(RuntimeError):  # the garbage collector may run this on one of the threads
                self._threads.pop().join(max(deadline - time.monotonic(), 0))

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then the exit handlers have run, and modules may be cleared
            self.close()
