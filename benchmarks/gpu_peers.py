"""The GPU workloads in the peers' APIs, and the speed-ups over the peers that are installed."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchvision.transforms import v2

import torchaug_ext as T
from benchmarks import workloads
from benchmarks.timing import format_target, measure_best_times
from torchaug_ext.presets.classification import IMAGENET_MEAN, IMAGENET_STD

Run = Callable[[], object]


def build_torchvision(name: str, batch: torch.Tensor) -> Run:
    """Return a run with one call per sample, because a batched call would share its random parameters."""
    steps = workloads.WORKLOADS[name].steps
    if steps is None:  # torchvision's closest equivalent of DeiT's recipe
        crop = [v2.RandomResizedCrop(224, interpolation=v2.InterpolationMode.BICUBIC), v2.RandomHorizontalFlip()]
        policy = [v2.RandomApply([v2.RandAugment(1, 27, interpolation=v2.InterpolationMode.BILINEAR)])] * 2
        pipeline = v2.Compose(
            [workloads.compose_with_normalization(v2, crop + policy), v2.RandomErasing(0.25, value="random")]
        )
    else:
        pipeline = workloads.compose_with_normalization(v2, steps(v2))
    return lambda: torch.stack([pipeline(image) for image in batch])


def build_kornia(name: str, batch: torch.Tensor) -> Run | None:
    """Return Kornia's run. Its RandAugment samples the operations once per batch, so that is not compared."""
    library = importlib.import_module("kornia.augmentation")
    if name not in ("crop", "resnet"):
        return None
    jitter = [library.ColorJitter(0.4, 0.4, 0.4)] if name == "resnet" else []
    crop = library.RandomResizedCrop((224, 224), cropping_mode="resample")
    pipeline = torch.nn.Sequential(
        crop, library.RandomHorizontalFlip(), *jitter, library.Normalize(IMAGENET_MEAN, IMAGENET_STD)
    )
    return lambda: pipeline(batch / 255)


def build_torchtransform(name: str, batch: torch.Tensor) -> Run | None:
    """Return torchtransform's run. It has no RandAugment."""
    library = importlib.import_module("torchtransform")
    if name not in ("crop", "resnet"):
        return None
    jitter = [library.ColorJitter(0.4, 0.4, 0.4)] if name == "resnet" else []
    pipeline = library.Compose(
        library.RandomResizedCrop(224),
        library.HorizontalFlip(),
        *jitter,
        library.Normalize(IMAGENET_MEAN, IMAGENET_STD),
    )
    return lambda: pipeline(batch / 255)


def build_dali(name: str, batch: torch.Tensor) -> Run | None:
    """Return DALI's run. It has no equivalent of DeiT's recipe."""
    library = importlib.import_module("nvidia.dali")
    rand_augment = importlib.import_module("nvidia.dali.auto_aug.rand_augment").rand_augment
    if name == "deit":
        return None
    fn, images = library.fn, batch.movedim(1, -1).contiguous()

    source = images if batch.is_cuda else images.numpy()

    def define_graph() -> Any:
        image = fn.external_source(lambda: source, device="gpu" if batch.is_cuda else "cpu", layout="HWC", no_copy=True)
        image = fn.random_resized_crop(image, size=224)
        if name == "resnet":
            factors = {key: fn.random.uniform(range=(0.6, 1.4)) for key in ("brightness", "contrast", "saturation")}
            image = fn.color_twist(image, **factors)
        if name == "randaugment":
            image = rand_augment(image, n=2, m=9)
        mean, std = ([255 * value for value in values] for values in (IMAGENET_MEAN, IMAGENET_STD))
        return fn.crop_mirror_normalize(image, mean=mean, std=std, mirror=fn.random.coin_flip())

    settings = {"batch_size": len(batch), "num_threads": 4, "device_id": batch.device.index, "prefetch_queue_depth": 1}
    pipeline = library.pipeline_def(define_graph, enable_conditionals=name == "randaugment", **settings)()
    pipeline.build()
    return pipeline.run


# Each function returns None where its library lacks the recipe. The target refers to the first two.
PEERS = {
    "torchvision": build_torchvision,
    "Kornia": build_kornia,
    "torchtransform": build_torchtransform,
    "DALI": build_dali,
}
_TARGET_PEERS = ("torchvision", "Kornia")
_TARGET_SPEEDUP = 10
_ROUND_COUNT = 3
_BATCHES_PER_ROUND = 4  # consecutive, so that the host's work overlaps the GPU's, as it does in training


def _run_round(run: Run) -> None:
    for _ in range(_BATCHES_PER_ROUND):
        run()
    torch.cuda.synchronize()


def report_speedups(batch: torch.Tensor) -> Iterator[str]:
    """Yield the lines of a table of wall times, which include the host's work."""
    yield "| Wall time, ms | Peers | torchaug_ext | Speed-up (target) |\n|---|---|---|---|"
    missing_peers = set()
    for name in ("crop", "resnet", "randaugment", "deit"):
        batched = T.Batched(workloads.build_pipeline(workloads.WORKLOADS[name]))
        runs: dict[str, Run] = {"torchaug_ext": functools.partial(batched.forward, batch)}
        for peer, build_peer in PEERS.items():
            try:
                if run := build_peer(name, batch):
                    runs[peer] = run
            except ModuleNotFoundError:
                missing_peers.add(peer)
        seconds = measure_best_times(
            {key: functools.partial(_run_round, run) for key, run in runs.items()}, _ROUND_COUNT
        )
        times = {key: value * 1e3 / _BATCHES_PER_ROUND for key, value in seconds.items()}
        package_time = times.pop("torchaug_ext")
        speedup = min(times[peer] for peer in _TARGET_PEERS if peer in times) / package_time
        peer_times = ", ".join(f"{peer} {times[peer]:.3g}" for peer in sorted(times, key=times.__getitem__))
        yield f"| {name} | {peer_times} | {package_time:.2f} | {format_target(speedup, _TARGET_SPEEDUP, 'x')} |"
    if missing_peers:
        yield f"\nNot installed: {', '.join(sorted(missing_peers))}"
