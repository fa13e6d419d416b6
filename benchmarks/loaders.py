"""Time whole loaders on a directory of JPEG files, in microseconds of wall time for each sample."""

import argparse
import contextlib
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import augrs
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets
from torchvision.transforms import v2

import torchaug_ext as T
from benchmarks import workloads
from benchmarks.files import decode_with_opencv
from benchmarks.images import find_image_files, load_images
from benchmarks.targets import build_large_scale_jitter
from benchmarks.timing import format_comparison, format_target, measure_per_sample, use_one_thread
from torchaug_ext import coco
from torchaug_ext.presets.classification import IMAGENET_MEAN, IMAGENET_STD

_RESNET = workloads.WORKLOADS["resnet"]
_BATCH_SIZE = 64
_COCO_BATCH_SIZE = 4
_COCO_SAMPLE_COUNT = 64
# Forked workers inherit the peer's lambdas and OpenCV's thread count.
_WORKERS: dict[str, Any] = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}


def _run_epoch(loader: Iterable[Any], finish_images: Callable[[Any], object] = len) -> None:
    for images, _ in loader:
        finish_images(images)


def _time_epochs(candidates: dict[str, Callable[[], None]], sample_count: int, rounds: int) -> dict[str, float]:
    for run_epoch in candidates.values():  # starts the workers and fills the caches
        run_epoch()
    return measure_per_sample(candidates, sample_count, rounds)


@contextlib.contextmanager
def create_image_directory(data_directory: Path | None, file_count: int) -> Iterator[Path]:
    """Yield the root of one class directory of `file_count` files, which repeat those of `data_directory`."""
    with tempfile.TemporaryDirectory() as root:
        (directory := Path(root, "class")).mkdir()
        if data_directory:
            sources = find_image_files(data_directory)
        else:
            sources = [Path(root, f"{index}.jpg") for index in range(64)]
            for image, path in zip(load_images(None, len(sources)), sources, strict=True):
                image.save(path, quality=92)
        for index in range(file_count):
            shutil.copyfile(sources[index % len(sources)], directory / f"{index}.jpg")
        yield Path(root)


def time_classification(root: Path, rounds: int) -> dict[str, float]:
    """Time the ResNet recipe. The peer's workers send uint8, which its consumer normalizes."""
    assert _RESNET.albumentations_steps
    options: dict[str, Any] = {"batch_size": _BATCH_SIZE, "shuffle": True}
    augment = augrs.Compose(_RESNET.albumentations_steps(augrs))
    scale = 1 / (255 * torch.tensor(IMAGENET_STD))
    shift = -255 * torch.tensor(IMAGENET_MEAN) * scale
    scale, shift = scale.repeat(224), shift.repeat(224)  # whole rows, which torch vectorizes
    peer_dataset = datasets.ImageFolder(
        root,
        lambda image: augment(image=image)["image"],
        loader=lambda path: decode_with_opencv(Path(path).read_bytes()),
    )
    dataset, pipeline = datasets.ImageFolder(root, loader=T.EncodedImage), workloads.build_pipeline(_RESNET)
    loaders = {
        "collate": DataLoader(dataset, collate_fn=T.Collate(pipeline), **options, **_WORKERS),
        "workers": T.Loader(dataset, pipeline, **options, **_WORKERS),
        "threads": T.Loader(dataset, pipeline, num_threads=2, **options),
        "cached workers": T.Loader(dataset, pipeline, cache="4GB", **options, **_WORKERS),
        "cached threads": T.Loader(dataset, pipeline, cache="4GB", num_threads=2, **options),
    }
    candidates: dict[str, Callable[[], None]] = {
        name: functools.partial(_run_epoch, loader) for name, loader in loaders.items()
    }
    candidates["peer"] = functools.partial(
        _run_epoch,
        DataLoader(peer_dataset, **options, **_WORKERS),
        lambda images: images.flatten(2).float().mul_(scale).add_(shift),
    )
    return _time_epochs(candidates, len(dataset), rounds)


def time_serial_part(root: Path, rounds: int) -> float:
    """Return the microseconds of CPU time for each sample outside the native operators and the dataset.

    That is the part of a thread's work that holds the GIL, without the conversion of the operators' arguments.
    """
    dataset = datasets.ImageFolder(root, loader=T.EncodedImage)
    samples = list(map(dataset.__getitem__, range(len(dataset)))) * 2
    loader = T.Loader(samples, workloads.build_pipeline(_RESNET), batch_size=256, shuffle=True, num_threads=1)
    operator_class, native_times = type(torch.ops.aten.add.default), []
    call_operator = operator_class.__call__

    def call_and_time(*arguments: Any) -> Any:
        start = time.thread_time()
        result = call_operator(*arguments)
        native_times.append(time.thread_time() - start)
        return result

    def time_epoch() -> float:
        native_times.clear()
        start = time.process_time()
        _run_epoch(loader)
        return time.process_time() - start - sum(native_times)

    with mock.patch.object(operator_class, "__call__", call_and_time):
        return min(time_epoch() for _ in range(rounds + 1)) * 1e6 / len(samples)


def _collate_columns(samples: list[Any]) -> tuple[Any, ...]:
    return tuple(zip(*samples, strict=True))


class CocoFileDataset(Dataset[Any]):
    """The samples of torchvision's wrapped `CocoDetection`, with files that are not decoded."""

    def __init__(self, directory: Path, annotations: Any, image_ids: list[int]) -> None:
        self.directory, self.annotations, self.image_ids = directory, annotations, image_ids

    def __len__(self) -> int:
        return len(self.image_ids)

    def __getitem__(self, index: int) -> tuple[T.EncodedImage, dict[str, Any]]:
        image_id = self.image_ids[index]
        image = T.EncodedImage(self.directory / self.annotations.imgs[image_id]["file_name"])
        return image, coco.build_target(self.annotations, image_id, with_masks=True)


def time_detection(directory: Path, rounds: int) -> dict[str, float]:
    """Time large-scale jitter on COCO's files, with the conversion of their polygons to masks."""
    with contextlib.redirect_stdout(None):
        coco_dataset = datasets.CocoDetection(directory, directory / "instances.json")
    annotated_ids = [image_id for image_id in coco_dataset.ids if coco_dataset.coco.imgToAnns[image_id]]
    coco_dataset.ids = (annotated_ids * _COCO_SAMPLE_COUNT)[:_COCO_SAMPLE_COUNT]
    coco_dataset.transforms = v2.Compose([v2.ToImage(), build_large_scale_jitter(v2)])
    peer_dataset = datasets.wrap_dataset_for_transforms_v2(coco_dataset, {"boxes", "labels", "masks"})
    dataset = CocoFileDataset(directory, coco_dataset.coco, coco_dataset.ids)
    pipeline = T.Compose([T.detection.LabelTarget(), build_large_scale_jitter(T)])
    options: dict[str, Any] = {"batch_size": _COCO_BATCH_SIZE, "shuffle": True}
    loaders = {
        "peer": DataLoader(peer_dataset, collate_fn=_collate_columns, **options, **_WORKERS),
        "workers": T.Loader(dataset, pipeline, **options, **_WORKERS),
        "threads": T.Loader(dataset, pipeline, num_threads=2, **options),
    }
    return _time_epochs(
        {name: functools.partial(_run_epoch, loader) for name, loader in loaders.items()}, len(dataset), rounds
    )


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory of JPEG photographs; generated images by default")
    parser.add_argument("--coco", type=Path, help="a directory of images with their instances.json")
    parser.add_argument("--files", type=int, default=2048, help="the number of files in an epoch")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    use_one_thread()

    def print_row(name: str, peer_name: str, peer_time: float, loader_time: float, target: float) -> None:
        print(
            f"| {name} | {peer_name} {peer_time:.0f} | {format_comparison(peer_time, loader_time, target)} |",
            flush=True,
        )

    print("| Workload | Against | This package | Speed-up (target) |\n|---|---|---|---|")
    with create_image_directory(options.data, options.files) as root:
        times = time_classification(root, options.rounds)
        for key, name, target in (
            ("workers", "`Loader`, 2 workers", 3),
            ("threads", "`Loader`, 2 threads", 3),
            ("cached workers", "`Loader`, 2 workers and `cache`", 8),
            ("cached threads", "`Loader`, 2 threads and `cache`", 8),
            ("collate", "`Collate`, 2 workers", 1),
        ):
            print_row(name, "OpenCV + augrs", times["peer"], times[key], target)
        serial_time = time_serial_part(root, options.rounds)
    if options.coco:
        times = time_detection(options.coco, min(options.rounds, 3))
        for key in ("workers", "threads"):
            print_row(f"COCO with masks, 2 {key}", "torchvision", times["peer"], times[key], 8)
    print(f"\nSerial Python time for each sample: {format_target(serial_time, 10, ' µs', is_upper_bound=True)}")


if __name__ == "__main__":
    main()
