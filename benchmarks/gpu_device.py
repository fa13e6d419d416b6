"""The GPU time of each preset, relative to a device copy of the preset's output."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import torchaug_ext as T
from benchmarks.gpu_cases import CASES, Case
from benchmarks.timing import format_target

_SEEDS = range(5)
_MAX_CYCLES_PER_SECOND = 2e9


def measure_device_time(enqueue: Callable[[], Any]) -> tuple[float, Any]:
    """Return the microseconds from the first to the last operation that `enqueue` queues, and its result.

    The stream stalls until the host has queued everything, so that the host's time is not included.
    """
    start_time = time.perf_counter()
    enqueue()
    host_seconds = time.perf_counter() - start_time
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(int((1.3 * host_seconds + 0.002) * _MAX_CYCLES_PER_SECOND))
    start.record()
    gc.disable()  # a full collection would outlast the stall
    result = enqueue()
    gc.enable()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3, result


def _measure_copy_time(byte_count: int) -> float:
    source, destination = torch.ones(2, byte_count + -byte_count % 256, dtype=torch.uint8, device="cuda")
    return statistics.median(measure_device_time(lambda: destination.copy_(source))[0] for _ in range(3))


def measure_case(case: Case, images: torch.Tensor) -> tuple[float, float]:
    """Return the median microseconds of the case, and of a copy of its output, over several seeds."""
    batched, arguments = T.Batched(case.pipeline), case.make_arguments(images)
    times, byte_counts = [], []
    for seed in _SEEDS if len(arguments) == 1 else _SEEDS[:3]:
        microseconds, result = measure_device_time(lambda seed=seed: batched(*arguments, seed=seed))  # type: ignore[misc]
        times.append(microseconds)
        byte_counts.append(sum(leaf.nbytes for leaf in tree_leaves(result) if getattr(leaf, "is_cuda", False)))
        del result
    return statistics.median(times), _measure_copy_time(int(statistics.median(byte_counts)))


def report_device_times(images: torch.Tensor, name_prefixes: tuple[str, ...]) -> Iterator[str]:
    """Yield the lines of a table of the cases whose names start with one of `name_prefixes`."""
    yield "| Pipeline | GPU time, us | Copy of the output, us | Ratio (target) |\n|---|---|---|---|"
    for name, case in CASES.items():
        if name.startswith(name_prefixes):
            case_time, copy_time = measure_case(case, images)
            ratio = format_target(case_time / copy_time, case.copy_target, "x", is_upper_bound=True)
            yield f"| {name} | {case_time:.0f} | {copy_time:.0f} | {ratio} |"
