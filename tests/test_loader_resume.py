"""Loader's `state_dict` and `load_state_dict`."""

import io
import itertools
import random
import threading

import hypothesis
import hypothesis.strategies as st
import loader_helpers
import numpy as np
import pytest
import torch
from loader_helpers import FORK, MODES, NOISE_PIPELINE, collect_outputs, get_labels, make_blank_samples
from torch.utils.data import DistributedSampler, WeightedRandomSampler

import torchaug_ext as T

pytestmark = loader_helpers.WARNING_FILTERS


def save_and_load(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


class GlobalRandomSampler:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(torch.randperm(self.length)[np.random.permutation(self.length)].roll(random.randrange(9)).tolist())


ORDERS = {
    "sequential": lambda length: {},
    "shuffle": lambda length: {"shuffle": True},
    "generator": lambda length: {"shuffle": True, "generator": torch.Generator().manual_seed(random.getrandbits(32))},
    "weighted": lambda length: {"sampler": WeightedRandomSampler([1] * length, 2 * length)},
    "distributed": lambda length: {"sampler": DistributedSampler(range(length), 2, 1)},
    "repeating": lambda length: {"sampler": loader_helpers.RepeatingSampler(range(length), 2, 1)},
    "global": lambda length: {"sampler": GlobalRandomSampler(length)},
}
modes = st.sampled_from(["serial", "serial", "threads", "workers"])


@hypothesis.given(st.sampled_from(list(ORDERS)), st.integers(2, 11), st.integers(1, 4), modes, modes, st.data())
def test_resumed_loader_yields_the_remaining_batches(order, length, batch_size, saved_mode, resumed_mode, data):
    def create_loader(mode):
        return T.Loader(
            make_blank_samples(length), NOISE_PIPELINE, batch_size=batch_size, **ORDERS[order](length), **MODES[mode]
        )

    loader = create_loader(saved_mode)
    collect_outputs(loader)
    iterator = iter(loader)
    consumed_count = data.draw(st.integers(0, len(loader)))
    list(itertools.islice(iterator, consumed_count))
    state = save_and_load(loader.state_dict())
    expected = [collect_outputs(iterator), collect_outputs(loader)][consumed_count == len(loader) :]
    resumed = create_loader(resumed_mode)
    resumed.load_state_dict(state)
    assert resumed.state_dict()["epoch"] == resumed.epoch == 3 - len(expected)
    if order == "global":  # later epochs depend on the generators that the caller restores
        expected = expected[:-1]
    assert [collect_outputs(resumed) for _ in expected] == expected


class RecordingDataset(list):
    def __init__(self, samples):
        super().__init__(samples)
        self.fetched = []

    def __getitem__(self, index):
        self.fetched.append(index)
        return super().__getitem__(index)


def test_each_batch_can_be_loaded_by_a_new_loader_without_the_earlier_samples():
    options = {"batch_size": 2, "shuffle": True}
    reference, dataset = (
        T.Loader(make_blank_samples(7), NOISE_PIPELINE, seed=4, **options),
        RecordingDataset(make_blank_samples(7)),
    )
    state, batches = reference.state_dict(), []
    for _ in range(8):
        loader = T.Loader(dataset, NOISE_PIPELINE, **options)
        loader.load_state_dict(state)
        loader.set_epoch(state["epoch"])
        batches.append(next(iter(loader)))
        state = loader.state_dict()
    assert collect_outputs(batches) == collect_outputs(reference) + collect_outputs(reference)
    assert dataset.fetched == get_labels(batches)
    assert (state["version"], state["seed"], state["epoch"]) == (1, 4, 2)


@pytest.mark.parametrize("consumed_count", [1, 4, 5])
@pytest.mark.parametrize("mode", MODES)
def test_iterable_dataset_resumes_without_transforming_earlier_samples(mode, consumed_count):
    loader = T.Loader(loader_helpers.ShardedStream(make_blank_samples(11)), NOISE_PIPELINE, batch_size=2, **MODES[mode])
    iterator = iter(loader)
    consumed_labels = get_labels(itertools.islice(iterator, consumed_count))
    # The pipeline rejects strings.
    samples = [
        ("consumed", label) if label in consumed_labels else (image, label) for image, label in make_blank_samples(11)
    ]
    resumed = T.Loader(loader_helpers.ShardedStream(samples), NOISE_PIPELINE, batch_size=2, **MODES[mode])
    resumed.load_state_dict(save_and_load(loader.state_dict()))
    assert collect_outputs(resumed) == collect_outputs(iterator)
    assert resumed.state_dict()["epoch"] == 1


def test_unordered_batches_resume():
    can_finish = threading.Event()

    def delay_first_sample(image, label):
        assert label or can_finish.wait(60)
        return image, label

    loader = T.Loader(make_blank_samples(8), delay_first_sample, num_threads=2, in_order=False)
    iterator = iter(loader)
    assert get_labels(itertools.islice(iterator, 3)) == [1, 2, 3]
    can_finish.set()
    resumed = T.Loader(make_blank_samples(8), NOISE_PIPELINE)
    resumed.load_state_dict(loader.state_dict())
    assert get_labels(resumed) == [0, 4, 5, 6, 7]


def save_after_one_batch(loader):
    next(iter(loader))
    return loader.state_dict()


def test_another_epoch_discards_the_loaded_position():
    sampler = DistributedSampler(range(6), 1, 0)
    loader = T.Loader(make_blank_samples(6), NOISE_PIPELINE, sampler=sampler)
    state = save_after_one_batch(loader)
    for set_epoch in (loader.set_epoch, sampler.set_epoch):
        for epoch, expected_count in ((0, 5), (1, 6)):
            loader.load_state_dict(state)
            set_epoch(epoch)
            assert len(list(loader)) == expected_count


def test_state_of_another_order_is_rejected():
    loader = T.Loader(make_blank_samples(8), NOISE_PIPELINE, batch_size=4)
    loader.load_state_dict(save_after_one_batch(T.Loader(make_blank_samples(8), NOISE_PIPELINE, batch_size=2)))
    with pytest.raises(ValueError, match="cannot resume after batch 1 of epoch 0"):
        iter(loader)
    stream = loader_helpers.ShardedStream(make_blank_samples(8))
    with pytest.raises(ValueError, match="a state from 2 workers cannot resume inside an epoch with 1"):
        T.Loader(stream, NOISE_PIPELINE).load_state_dict(
            save_after_one_batch(T.Loader(stream, NOISE_PIPELINE, num_workers=2, **FORK))
        )
    with pytest.raises(ValueError, match="a loader with 0 generators"):
        T.Loader(make_blank_samples(8), NOISE_PIPELINE, generator=torch.Generator()).load_state_dict(
            loader.state_dict()
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, r"state\['version'\] must be 1, got 2"),
        ({"epoch": "1"}, r"state\['epoch'\] must be an integer"),
        ({"batch_counts": [-1]}, "must be a list of non-negative integers"),
    ],
)
def test_invalid_state_is_rejected(changes, message):
    loader = T.Loader(make_blank_samples(2), NOISE_PIPELINE)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(loader.state_dict() | changes)
