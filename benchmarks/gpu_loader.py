"""The rate at which loaders deliver ResNet batches from JPEG files to a GPU."""

import itertools
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import PIL.Image
import torch
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import torchaug_ext as T
from benchmarks import workloads
from benchmarks.gpu_cases import BATCH_SIZE

# In batches for each worker. The first ones start the worker and map its shared memory.
_WARMUP_ROUNDS = 6
_TIMED_ROUNDS = 6


def _measure_rate(batches: Iterable[Any], worker_count: int) -> float:
    iterator = iter(batches)

    def consume_rounds(round_count: int) -> float:
        for images, labels in itertools.islice(iterator, round_count * worker_count):
            images.cuda(non_blocking=True), labels.cuda(non_blocking=True)
        torch.cuda.synchronize()
        return time.perf_counter()

    start_time = consume_rounds(_WARMUP_ROUNDS)
    return _TIMED_ROUNDS * worker_count * BATCH_SIZE / (consume_rounds(_TIMED_ROUNDS) - start_time)


def report_loader_rates(images: list[PIL.Image.Image]) -> Iterator[str]:
    """Yield the lines of a table. The files are `images` at quality 92, in the page cache."""
    resnet = workloads.WORKLOADS["resnet"]
    assert resnet.steps
    worker_count = max(len(os.sched_getaffinity(0)) - 2, 1)
    with tempfile.TemporaryDirectory() as root:
        (class_directory := Path(root, "class")).mkdir()
        for index, image in enumerate(images):
            image.save(class_directory / f"{index}.jpg", quality=92)
        options: dict[str, Any] = {
            "batch_size": BATCH_SIZE,
            "num_workers": worker_count,
            "sampler": RandomSampler(range(len(images)), num_samples=10**6),
        }
        peer_dataset = ImageFolder(
            root, workloads.compose_with_normalization(v2, [*resnet.steps(v2), v2.PILToTensor()])
        )
        peer_rate = _measure_rate(DataLoader(peer_dataset, pin_memory=True, **options), worker_count)
        loader = T.Loader(
            ImageFolder(root, loader=T.EncodedImage), workloads.build_pipeline(resnet), device="cuda", **options
        )
        rate = _measure_rate(loader, worker_count)
        loader.num_workers, loader.num_threads = 0, worker_count
        thread_rate = _measure_rate(loader, worker_count)
    yield f"| From JPEG files, {worker_count} workers | Images per second |\n|---|---|"
    yield f"| torchvision's DataLoader | {peer_rate:.0f} |"
    yield f'| `Loader(device="cuda")` | {rate:.0f} ({rate / peer_rate:.1f}x) |'
    yield f"| The same with as many threads | {thread_rate:.0f} ({thread_rate / peer_rate:.1f}x) |"
