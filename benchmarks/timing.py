"""Times several candidates under equal conditions, and formats the results."""

import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch


def use_one_thread() -> None:
    """Limit torch and OpenCV to one thread."""
    import cv2  # the GPU benchmark runs without it

    torch.set_num_threads(1)
    cv2.setNumThreads(1)


def make_candidate(function: Callable[..., Any], samples: Iterable[Iterable[Any]]) -> Callable[[], None]:
    """Return a function that calls `function` with each sample's values, and discards the results."""
    samples = list(samples) if isinstance(samples, Iterator) else samples

    def run() -> None:
        for sample in samples:
            function(*sample)

    return run


def measure_best_times(candidates: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Return each candidate's minimum time in seconds. The runs are interleaved, so that load affects all equally."""
    best = dict.fromkeys(candidates, float("inf"))
    for _ in range(rounds):
        for name, run in candidates.items():
            # Equal seeds in every round; otherwise the minimum would select the cheapest random parameters.
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            start = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def measure_per_sample(candidates: Mapping[str, Callable[[], object]], count: int, rounds: int) -> dict[str, float]:
    """Return `measure_best_times` in microseconds per sample, for runs of `count` samples."""
    return {name: seconds * 1e6 / count for name, seconds in measure_best_times(candidates, rounds).items()}


def format_target(value: float, target: float, unit: str = "", *, is_upper_bound: bool = False) -> str:
    """Return a table cell with a measured `value`, its `target`, and a mark if it misses that."""
    is_missed = value > target if is_upper_bound else value < target
    return f"{value:.2f}{unit} ({target:g}{unit}{', missed' if is_missed else ''})"


def format_comparison(peer: float, package_time: float, target: float) -> str:
    """Return two table cells: `package_time`, and its speed-up over `peer`."""
    return f"{package_time:.{1 if package_time < 10 else 0}f} | {format_target(peer / package_time, target, 'x')}"
