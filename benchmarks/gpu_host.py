"""The host's time for a GPU batch, from the call to the last enqueue."""

import contextlib
import ctypes
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any, override
from unittest import mock

import PIL.Image
import torch

import torchaug_ext as T
from benchmarks.gpu_cases import CASES, stack_images
from benchmarks.images import FORMS
from benchmarks.timing import format_target
from torchaug_ext._backends import cuda, override_backend
from torchaug_ext._backends.implementations import CpuBackend
from torchaug_ext._ir.plan import Allocator, Plan

_CALL_COUNT = 300
_TARGET_MILLISECONDS = 0.25
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


class _HostBuildBackend(CpuBackend):
    """Enqueues CPU plans as the CUDA back end does. Pooled outputs stand in for torch's caching allocator."""

    @override
    def execute(self, plan: Plan, allocate: Allocator) -> list[torch.Tensor]:
        outputs = list(map(allocate, plan.outputs))
        cuda.enqueue(plan, outputs, transfers_inputs=False)
        return outputs


@contextlib.contextmanager
def use_empty_launches() -> Iterator[None]:
    """Send CPU plans through the host build of the CUDA back end, which then skips the kernels."""
    library = cuda.LIBRARY.with_name("_C_cuda_on_host.so")
    if not library.exists():
        raise SystemExit(f"without a GPU this benchmark needs {library.name}, which `make test` builds")
    os.environ["TORCHAUG_EXT_EMPTY_LAUNCH"] = "1"
    torch.set_num_threads(1)  # the upload is a copy on the host here, which would wake other threads
    # As torch's CUDA allocators do, malloc then reuses freed blocks instead of mapping new pages in every call.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    torch.ops.load_library(str(library))
    operator = torch.ops.torchaug_ext_cuda_on_host.run.default

    with mock.patch.object(cuda, "get_operator", lambda: operator), override_backend("cpu", _HostBuildBackend()):
        yield


def _measure_host_time(batched: T.Batched, batch: Any) -> float:
    """Return the median milliseconds of a call. The GPU is idle at each start, so the launch queue never blocks."""
    times = []
    for _ in range(_CALL_COUNT):
        start_time = time.perf_counter()
        result = batched(batch)
        times.append(time.perf_counter() - start_time)
        del result
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    return statistics.median(times) * 1e3


def report_host_times(images: list[PIL.Image.Image]) -> Iterator[str]:
    """Yield the lines of a table. Without a GPU, the launches are empty."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batches = stack_images(images).to(device), [FORMS["planar"](image).to(device) for image in images]
    yield "| Host time, ms | Stacked batch (target) | List of mixed sizes |\n|---|---|---|"
    with contextlib.nullcontext() if device == "cuda" else use_empty_launches():
        for name in ("crop", "resnet_train", "classification_train, ra", "deit_train"):
            stacked, listed = (_measure_host_time(T.Batched(CASES[name].pipeline), batch) for batch in batches)
            has_target = name == "resnet_train"
            cell = format_target(stacked, _TARGET_MILLISECONDS, is_upper_bound=True) if has_target else f"{stacked:.2f}"
            yield f"| {name} | {cell} | {listed:.2f} |"
