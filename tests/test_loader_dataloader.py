"""Loader against DataLoader, which is the oracle for its options, samplers and datasets."""

import collections
import copy
import itertools
import pickle

import hypothesis
import hypothesis.strategies as st
import loader_helpers
import numpy as np
import pytest
import torch
from common import assert_same, make_noise
from loader_helpers import (
    FORK,
    MODES,
    NOISE_PIPELINE,
    collect_outputs,
    get_labels,
    make_blank_samples,
    parametrize_modes,
)
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, default_collate
from torch.utils.data.datapipes.iter import IterableWrapper

import torchaug_ext as T

pytestmark = loader_helpers.WARNING_FILTERS
Point = collections.namedtuple("Point", "x y")

SAMPLE_FORMS = {
    "tuple": lambda image, index: (image, index),
    "bare": lambda image, index: image,
    "singleton": lambda image, index: (image,),
    "namedtuple": lambda image, index: Point(image, index / 2),
    "namedtuple label": lambda image, index: (image, Point(index, np.float32(index))),
    "tuple label": lambda image, index: (image, (index, (True, torch.full([2], index)))),
    "mixed label": lambda image, index: (image, index if index % 2 else index + 0.5),
    "dict": lambda image, index: {"image": image, "label": np.arange(3) + index, "name": str(index)},
    "nested dict": lambda image, index: {"inputs": {"image": image}, "meta": {"id": index, "more": {"name": "a"}}},
}


def normalize_batch(value):
    """Return `value` with plain tuples as lists, which `default_collate` gives for them."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return {key: normalize_batch(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = list(map(normalize_batch, value))
        return (type(value), items) if hasattr(value, "_fields") else items
    return value


def collate_reversed(samples):
    return default_collate(samples[::-1])


class BatchFetchingDataset(list):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@st.composite
def loader_arguments(draw):
    """A function from a list of samples to the arguments of a new loader."""
    dataset_class = draw(st.sampled_from([list, list, BatchFetchingDataset, loader_helpers.ShardedStream]))
    order = draw(st.sampled_from(["sequential", "shuffle", "weighted", "subset", "distributed", "list", "batches"]))
    batch_size, seed = draw(st.sampled_from([1, 2, 3, 7, None])), draw(st.integers(0, 9))
    options = {"batch_size": batch_size, "drop_last": batch_size is not None and draw(st.booleans())}
    if batch_size and draw(st.booleans()):
        options["collate_fn"] = collate_reversed
    if worker_count := draw(st.sampled_from([0, 0, 0, 1, 2])):
        options |= {"num_workers": worker_count, "persistent_workers": draw(st.booleans()), **FORK}
        options["prefetch_factor"] = draw(st.integers(1, 3))
    indices = draw(st.lists(st.integers(0, 99), min_size=1, max_size=9))

    def create_arguments(samples):
        dataset, generator = dataset_class(samples), torch.Generator().manual_seed(seed)
        valid = [index % len(samples) for index in indices]
        orders = {
            "shuffle": {"shuffle": True, "generator": generator},
            "weighted": {"sampler": data.WeightedRandomSampler(range(1, len(samples) + 1), 8, generator=generator)},
            "subset": {"sampler": data.SubsetRandomSampler(valid, generator)},
            "distributed": {"sampler": DistributedSampler(samples, 3, seed % 3, seed=seed)},
            "list": {"sampler": valid},
            "batches": {"batch_sampler": [valid, valid[:1]], "batch_size": 1, "drop_last": False},
        }
        return {
            "dataset": dataset,
            **options,
            **({} if dataset_class is loader_helpers.ShardedStream else orders.get(order, {})),
        }

    return create_arguments


@hypothesis.given(loader_arguments(), st.sampled_from(list(SAMPLE_FORMS)), st.integers(1, 9), st.integers(0, 2))
def test_batches_equal_those_of_dataloader(create_arguments, form, length, thread_count):
    images = [make_noise(3, 2, 3, seed=index) for index in range(length)]
    reference = DataLoader(**create_arguments([SAMPLE_FORMS[form](x.flip(-1), i) for i, x in enumerate(images)]))
    arguments = create_arguments([SAMPLE_FORMS[form](image, index) for index, image in enumerate(images)])
    thread_count = 0 if "num_workers" in arguments else thread_count
    loader = T.Loader(pipeline=T.RandomHorizontalFlip(1), num_threads=thread_count, **arguments)
    assert len(loader) == len(reference)
    for epoch in (3, 1):
        for sampler in (loader.sampler, reference.sampler):
            if isinstance(sampler, DistributedSampler):
                sampler.set_epoch(epoch)
        assert normalize_batch(list(loader)) == normalize_batch(list(reference))


def test_attributes_are_those_of_a_dataloader():
    dataset = data.Subset(make_blank_samples(5), [4, 2, 0])
    loader = T.Loader(dataset, NOISE_PIPELINE, batch_size=2, shuffle=True, cache=10**6, seed=1)
    assert isinstance(loader, DataLoader) and type(loader.batch_sampler) is data.BatchSampler
    assert type(loader.sampler) is RandomSampler and loader.batch_sampler.sampler == loader.sampler
    assert isinstance(loader.dataset, data.Subset) and loader.dataset == dataset
    assert (loader.dataset.indices, len(loader.dataset), loader.dataset[1][1]) == ([4, 2, 0], 3, 2)
    assert sorted(itertools.chain(*loader.batch_sampler)) == [0, 1, 2]
    assert get_labels(DataLoader(loader.dataset, batch_size=3)) == [4, 2, 0]
    assert len(iter(loader)) == 2
    copies = copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))
    assert [collect_outputs(loader_copy) for loader_copy in copies] == [collect_outputs(loader)] * 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_threads": -1}, ValueError, r"num_threads must be in \[0, 1024\], got -1"),
        ({"num_threads": 10**9}, ValueError, "num_threads must be in"),
        ({"num_threads": 1.5}, TypeError, "num_threads must be an integer, got 1.5"),
        ({"num_threads": 1, "num_workers": 1}, ValueError, "num_threads or num_workers, not both"),
        ({"num_threads": 1, "prefetch_factor": 0}, ValueError, "prefetch_factor must be at least 1"),
        ({"timeout": 1}, ValueError, "timeout=1 requires num_workers or num_threads"),
        ({"seed": "1"}, TypeError, "seed must be an integer"),
        ({"collate_fn": 1}, TypeError, "collate_fn must be callable"),
        ({"cache": "8 elephants"}, ValueError, "cache must be a size"),
        ({"cache": -1}, ValueError, "cache must be a size"),
        ({"cache": float("nan")}, ValueError, "cache must be a size"),
        ({"cache": "17TiB"}, ValueError, "cache must be a size from 0 to 16TiB"),
        ({"cache": True}, TypeError, "cache must be a number of bytes"),
    ],
)
def test_invalid_options_are_rejected_at_construction(options, error, message):
    with pytest.raises(error, match=message):
        T.Loader(make_blank_samples(2), NOISE_PIPELINE, **options)


@pytest.mark.parametrize("options", [*MODES.values(), MODES["workers"] | {"persistent_workers": True}])
def test_datapipe_is_shuffled_and_sharded(options):
    loader = T.Loader(
        IterableWrapper(make_blank_samples(12)).shuffle().sharding_filter(), NOISE_PIPELINE, batch_size=2, **options
    )
    first, second = get_labels(loader), get_labels(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(12))


@parametrize_modes
def test_batches_after_one_under_inference_mode_are_the_same(options):
    samples, pipeline = loader_helpers.make_noise_samples(24), T.presets.resnet_train(80)
    iterator = iter(T.Loader(samples, pipeline, batch_size=2, seed=0, **options))
    with torch.inference_mode():
        batches = [next(iterator)]
    batches += iterator
    assert_same(batches, list(T.Loader(samples, pipeline, batch_size=2, seed=0)))
    assert not any(tensor.is_inference() for batch in batches[1:] for tensor in batch)


def test_workers_get_the_seeds_that_dataloader_gives_them():
    options = {"num_workers": 2, "collate_fn": lambda _: data.get_worker_info().seed, **FORK}
    actual = T.Loader(make_blank_samples(2), NOISE_PIPELINE, generator=torch.Generator().manual_seed(1), **options)
    expected = DataLoader(make_blank_samples(2), generator=torch.Generator().manual_seed(1), **options)
    assert [list(actual), list(actual)] == [list(expected), list(expected)]


@parametrize_modes
def test_pin_memory_pins_tensors_and_custom_batches(options, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: "pinned")
    assert list(T.Loader(make_blank_samples(1), NOISE_PIPELINE, pin_memory=True, **options)) == [("pinned", "pinned")]
    assert list(
        T.Loader(
            make_blank_samples(1), NOISE_PIPELINE, pin_memory=True, collate_fn=loader_helpers.CustomBatch, **options
        )
    ) == ["custom"]


@parametrize_modes
def test_without_batch_size_each_item_is_one_call_of_the_pipeline(options):
    items = [(make_noise(4, 3, 8, 8, dtype=torch.float32, seed=seed), torch.arange(4)) for seed in range(4)]
    pipeline = T.Compose([T.Batched(T.RandomResizedCrop(4)), T.MixUp(num_classes=4)])
    loader = T.Loader(items, pipeline, batch_size=None, **options)
    expected = [list(pipeline(*item, seed=loader.seed_of(index, 0))) for index, item in enumerate(items)]
    assert_same(list(loader), expected)


def test_targets_and_lists_stay_lists():
    image, collate = make_noise(3, 4, 4), T.Collate(T.CenterCrop(2))
    assert collate([(image, {"id": 1}), (image, {"id": 2})])[1] == [{"id": 1}, {"id": 2}]
    assert collate([(image, [1, 2]), (image, [3, 4])])[1] == [[1, 2], [3, 4]]
    assert collate([(image, (1, 2)), (image, (3,))])[1] == [(1, 2), (3,)]
