"""Show how time and peak memory grow with ten times the pixels, and ten times the batch."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import torchaug_ext as T
from benchmarks.images import FORMS, generate_image
from benchmarks.targets import make_instances
from benchmarks.timing import measure_best_times, use_one_thread
from torchaug_ext._memory import pool

# Each maps an image size to a pipeline with a proportional output size, and a function that adds the targets.
_WORKLOADS: dict[str, Callable[[tuple[int, int]], tuple[Any, Callable[[Any], tuple[Any, ...]]]]] = {
    "resnet": lambda size: (T.presets.resnet_train(size[0] * 3 // 5), lambda image: (image,)),
    "flow": lambda size: (
        T.presets.raft_train(crop_size=size[0] * 3 // 5),
        lambda image: (image, image, torch.ones(2, *size)),
    ),
    "detection": lambda size: (
        T.presets.detection_train("lsj", size=size[0]),
        lambda image: (image, make_instances(size)),
    ),
}


def _read_status_megabytes(field: str) -> float:
    match = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) / 1024


def measure_batch(name: str, size: tuple[int, int], count: int) -> tuple[float, float]:
    """Return the seconds of one batch of `count` samples, and its peak memory increase in megabytes."""
    pipeline, make_sample = _WORKLOADS[name](size)
    samples, collate = (
        [make_sample(FORMS["interleaved"](generate_image(0).resize(size[::-1])))] * count,
        T.Collate(pipeline),
    )
    pool.evict_idle_memory(seconds=0)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    initial_megabytes = _read_status_megabytes("VmRSS")
    collate(samples, seed=0)
    peak = _read_status_megabytes("VmHWM") - initial_megabytes
    return measure_best_times({name: lambda: collate(samples, seed=0)}, 4)[name], peak


def main() -> None:
    """Run the benchmark."""
    use_one_thread()
    print("| Workload | 10x the pixels: time, memory | 10x the batch: time, memory |\n|---|---|---|")
    for name in _WORKLOADS:
        measure_batch(name, (375, 500), 4)
        baseline, *larger = (
            measure_batch(name, *case) for case in (((375, 500), 32), ((1186, 1581), 32), ((375, 500), 320))
        )
        ratios = (f"{time / baseline[0]:.1f}x, {peak / baseline[1]:.1f}x" for time, peak in larger)
        print(f"| {name} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main()
