"""Datasets, samplers and callables for the loader's tests, which workers can unpickle."""

import pytest
import torch
from common import make_noise
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info

import torchaug_ext as T

START_METHODS = ["fork", "forkserver", "spawn"]
WARNING_FILTERS = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*use of fork", "ignore:.*cache has no effect"
)
FORK = {"multiprocessing_context": "fork"}
MODES = {"serial": {}, "threads": {"num_threads": 2}, "workers": {"num_workers": 2, **FORK}}
parametrize_modes = pytest.mark.parametrize("options", MODES.values(), ids=MODES)
# On a constant image, its output identifies the sample's seed.
NOISE_PIPELINE = T.Compose([T.ToDtype(torch.float32), T.GaussianNoise(clip=False)])


def make_blank_samples(count):
    return [(torch.zeros(1, 1, 2, dtype=torch.uint8), index) for index in range(count)]


def collect_outputs(loader):
    """Return each sample's (label, pixel values) for one epoch."""
    return [
        (label, tuple(image))
        for images, labels in loader
        for image, label in zip(images.flatten(1).tolist(), labels.tolist(), strict=True)
    ]


def get_labels(batches):
    return [label for _, labels in batches for label in labels.tolist()]


def mark_worker_label(image, label):
    return image, label + 100 * (get_worker_info() is not None)


def double_image(image, label):
    return image * 2, label


def negate_image(image, label):
    return -image, label


class BlankStream(IterableDataset):
    step = 1

    def __iter__(self):
        return iter(make_blank_samples(6)[:: self.step])


class ShardedStream(IterableDataset):
    """Each worker yields its own part of `samples`."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __iter__(self):
        worker = get_worker_info()
        indices = range(len(self.samples))[worker.id :: worker.num_workers] if worker else range(len(self.samples))
        return map(self.samples.__getitem__, indices)


class CustomBatch:
    def __init__(self, samples):
        self.samples = samples

    def pin_memory(self):
        return "custom"


def set_stream_step(_):
    get_worker_info().dataset.step = 2


class LargeFileDataset(torch.utils.data.Dataset):
    def __init__(self, count, small, large):
        self.count, self.files = count, (small, large)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return T.EncodedImage(self.files[index == self.count // 2]), index


class RepeatingSampler(DistributedSampler):
    """Repeated augmentation: each index three times in a row, distributed round-robin over the ranks."""

    def __iter__(self):
        return iter(torch.arange(len(self.dataset)).repeat_interleave(3)[self.rank :: self.num_replicas].tolist())


class ContiguousShardSampler(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank * self.num_samples, (self.rank + 1) * self.num_samples))


def make_noise_samples(count):
    return [(make_noise(3, 30 + index, 40, seed=index), index % 3) for index in range(count)]
