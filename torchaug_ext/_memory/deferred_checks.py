"""Validation of values that are on a GPU, without waiting for it.

Queued work writes its findings to a report in pinned host memory. A later call reads the completed reports.
"""

import collections
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class _PendingCheck(NamedTuple):
    completion: torch.cuda.Event
    report: Tensor
    validate: Callable[[Tensor], None]


_pending_checks: collections.deque[_PendingCheck] = collections.deque()
_lock = threading.Lock()


def allocate_report(length: int, dtype: torch.dtype) -> Tensor:
    """Return `length` zeros in host memory that kernels and asynchronous copies can write."""
    return torch.zeros(length, dtype=dtype, device="cpu", pin_memory=True)


def defer_check(device: torch.device, report: Tensor, validate: Callable[[Tensor], None]) -> None:
    """Have a later call run `validate(report)`, once the work now queued on the current stream has completed."""
    _pending_checks.append(_PendingCheck(torch.cuda.current_stream(device).record_event(), report, validate))


def run_completed_checks() -> None:
    """Validate the completed reports in order. Each is validated once, and its exception propagates."""
    while _pending_checks:
        with _lock:
            if not _pending_checks or not _pending_checks[0].completion.query():
                return
            check = _pending_checks.popleft()
        check.validate(check.report)
