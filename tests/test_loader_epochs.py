"""Loader's epochs and samplers, and the random parameters that follow from them."""

import itertools
import os

import loader_helpers
import pytest
import torch
from common import make_noise
from loader_helpers import FORK, MODES, NOISE_PIPELINE, collect_outputs, get_labels, make_blank_samples
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler
from torchvision.transforms import v2

import torchaug_ext as T

pytestmark = loader_helpers.WARNING_FILTERS
PERSISTENT = {"num_workers": 1, "persistent_workers": True, **FORK}


def test_epoch_that_the_user_sets_on_the_sampler_is_respected():
    sampler, reference = (
        DistributedSampler(make_blank_samples(20), 2, 1),
        DistributedSampler(make_blank_samples(20), 2, 1),
    )
    loader, passes = T.Loader(make_blank_samples(20), NOISE_PIPELINE, sampler=sampler, seed=0), []
    for epoch in (5, 5, None, 0):
        if epoch is not None:
            sampler.set_epoch(epoch)
            reference.set_epoch(epoch)
        passes.append(collect_outputs(loader))
        assert ([label for label, _ in passes[-1]], sampler.epoch) == (list(reference), reference.epoch)
    assert passes[0] == passes[1] != passes[2]
    label, values = passes[0][0]
    assert (
        tuple(NOISE_PIPELINE(make_blank_samples(1)[0][0], seed=loader.seed_of(label, epoch=5)).flatten().tolist())
        == values
    )


class EpochStream(data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield torch.zeros(1, 1, 2), (self.epoch, os.getpid())


def test_epoch_reaches_an_iterable_dataset_in_persistent_workers():
    dataset = EpochStream()
    loader, received = T.Loader(dataset, NOISE_PIPELINE, **PERSISTENT), []
    for set_epoch in (None, None, loader.set_epoch, None, dataset.set_epoch):
        if set_epoch:
            set_epoch(len(received) * 10)
        ((_, (epoch, pid)),) = loader
        received.append((epoch.item(), pid.item()))
    assert received == [(epoch, received[0][1]) for epoch in (0, 1, 20, 21, 40)]


@pytest.mark.parametrize("options", [PERSISTENT, MODES["threads"]], ids=["workers", "threads"])
@pytest.mark.parametrize("library", [T, v2], ids=["fused", "external"])
def test_pipeline_edits_take_effect_in_the_next_epoch(library, options):
    crop = library.CenterCrop(4)
    loader = T.Loader([(make_noise(), 0)] * 2, T.Compose([crop, lambda image, _: (image, os.getpid())]), **options)

    def run_epoch():
        return {(images.shape[-1], label.item()) for images, label in loader}

    assert run_epoch() == run_epoch()  # the workers persist
    crop.size = (8, 8)
    assert {size for size, _ in run_epoch()} == {8}
    loader.pipeline = T.CenterCrop(6)
    assert run_epoch() == {(6, 0)}
    loader.collate_fn = len
    assert list(loader) == [1, 1]


@pytest.mark.parametrize(
    "dataset", [make_blank_samples(9), loader_helpers.ShardedStream(make_blank_samples(9))], ids=["map", "iterable"]
)
@pytest.mark.parametrize("options", [*MODES.values(), PERSISTENT], ids=[*MODES, "persistent"])
def test_concurrent_iterators_are_consecutive_epochs(dataset, options):
    options = {"seed": 1, "batch_size": 2, "shuffle": isinstance(dataset, list), **options}
    loader, reference = (T.Loader(dataset, NOISE_PIPELINE, **options) for _ in range(2))
    first = iter(loader)
    first_batches = [next(first)]
    pairs = list(zip(first, second := iter(loader), strict=False))
    assert collect_outputs(first_batches + [batch for batch, _ in pairs]) == collect_outputs(reference)
    assert collect_outputs([batch for _, batch in pairs] + list(second)) == collect_outputs(reference)


def test_users_sampler_is_unchanged():
    sampler = RandomSampler(make_blank_samples(9))
    before, iterator = dict(vars(sampler)), iter(T.Loader(make_blank_samples(9), NOISE_PIPELINE, sampler=sampler))
    next(iterator)
    assert vars(sampler) == before


class CountingSampler:
    """A sharded sampler that counts the passes over all its copies."""

    pass_count = 0

    def __init__(self, create_indices, num_replicas):
        self.create_indices, self.num_replicas, self.rank = create_indices, num_replicas, 1

    def __len__(self):
        return 10**12

    def __iter__(self):
        CountingSampler.pass_count += 1
        return itertools.islice(self.create_indices(), self.rank, None, self.num_replicas)


class HugeDataset(data.Dataset):
    def __len__(self):
        return 10**12

    def __getitem__(self, index):
        return make_blank_samples(1)[0][0], index[0] if isinstance(index, tuple) else index


@pytest.mark.parametrize(
    "create_indices",
    [lambda: itertools.count(10**12 - 10**4), lambda: zip(itertools.count(), itertools.repeat(224))],
    ids=["integers", "tuples"],
)
def test_start_up_is_independent_of_the_rank_count_and_the_length(create_indices, monkeypatch):
    sampler = CountingSampler(create_indices, 256)
    expected = get_labels(itertools.islice(DataLoader(HugeDataset(), 2, sampler=sampler), 3))
    monkeypatch.setattr(CountingSampler, "pass_count", 0)
    assert (
        get_labels(itertools.islice(T.Loader(HugeDataset(), NOISE_PIPELINE, batch_size=2, sampler=sampler), 3))
        == expected
    )
    assert CountingSampler.pass_count == 2
    assert get_labels([next(iter(T.Loader(HugeDataset(), NOISE_PIPELINE, batch_size=2)))]) == [0, 1]


class DoublingBatchSampler(data.BatchSampler):
    def __iter__(self):
        return (indices * 2 for indices in super().__iter__())


@pytest.mark.parametrize("sampler", [RandomSampler(range(8)), DistributedSampler(range(16), 2, 1)])
def test_repeats_from_a_batch_sampler_get_new_parameters(sampler):
    assert (
        len(
            set(
                collect_outputs(
                    T.Loader(
                        make_blank_samples(16), NOISE_PIPELINE, batch_sampler=DoublingBatchSampler(sampler, 3, False)
                    )
                )
            )
        )
        == 16
    )


def test_repeats_of_a_large_index_get_new_parameters():
    assert len(set(collect_outputs(T.Loader(HugeDataset(), NOISE_PIPELINE, batch_size=2, sampler=[10**11] * 4)))) == 4


@pytest.mark.parametrize("replica_count", [2, 3, 7])
@pytest.mark.parametrize("sampler_class", [loader_helpers.RepeatingSampler, loader_helpers.ContiguousShardSampler])
def test_sharded_samplers_give_the_same_parameters_on_any_rank_count(sampler_class, replica_count):
    def run_rank(replica_count, rank):
        sampler = sampler_class(make_blank_samples(42), replica_count, rank)
        return collect_outputs(T.Loader(make_blank_samples(42), NOISE_PIPELINE, seed=3, batch_size=4, sampler=sampler))

    assert sorted(output for rank in range(replica_count) for output in run_rank(replica_count, rank)) == sorted(
        run_rank(1, 0)
    )
