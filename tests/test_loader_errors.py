"""Loader with exceptions, missing samples and unreadable files."""

import io
import os

import loader_helpers
import PIL.Image
import pytest
import torch
from common import assert_same, encode_image, make_smooth_image
from loader_helpers import NOISE_PIPELINE, collect_outputs, get_labels, make_blank_samples, parametrize_modes
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from torchvision import datasets

import torchaug_ext as T

pytestmark = loader_helpers.WARNING_FILTERS


class FilteringDataset(list):
    def __getitems__(self, indices):
        return [self[index] for index in indices if index != 2]


class TruncatingDataset(list):
    def __getitems__(self, indices):
        return [self[index] for index in indices[:-1]]


@parametrize_modes
def test_samples_that_getitems_drops_do_not_end_the_epoch(options):
    options = {"batch_size": 3, "seed": 0, **options}
    expected = collect_outputs(T.Loader(make_blank_samples(9), NOISE_PIPELINE, **options))
    assert (
        collect_outputs(T.Loader(FilteringDataset(make_blank_samples(9)), NOISE_PIPELINE, **options))
        == expected[:2] + expected[3:]
    )
    assert get_labels(T.Loader(TruncatingDataset(make_blank_samples(9)), NOISE_PIPELINE, **options)) == [
        0,
        1,
        3,
        4,
        6,
        7,
    ]


class FailingDataset(list):
    def __getitem__(self, index):
        if isinstance(sample := super().__getitem__(index), type):
            raise sample
        return sample


def stop_at_negative_label(image, label):
    if label < 0:
        raise StopIteration
    return image, label


@parametrize_modes
@pytest.mark.parametrize(
    ("sample", "error", "message"),
    [
        (StopIteration, RuntimeError, r"the dataset raised StopIteration for one of the indices \[2, 3\]"),
        (None, TypeError, "sample 2 is None"),
        (ZeroDivisionError, ZeroDivisionError, None),
        ((torch.zeros(1, 1, 2), -1), RuntimeError, r"StopIteration was raised for the samples \[2, 3\]"),
    ],
)
def test_error_is_raised_at_its_batch_and_the_epoch_continues(options, sample, error, message):
    dataset = FailingDataset([*make_blank_samples(2), sample, *make_blank_samples(6)[3:]])
    iterator = iter(T.Loader(dataset, stop_at_negative_label, batch_size=2, skip_bad_files=True, **options))
    assert get_labels([next(iterator)]) == [0, 1]
    with pytest.raises(error, match=message):
        next(iterator)
    assert get_labels(iterator) == [4, 5]


@parametrize_modes
def test_error_of_an_iterable_dataset_is_raised_at_its_batch(options):
    options = options | {"num_workers": 1} if "num_workers" in options else options
    iterator = iter(
        T.Loader(
            loader_helpers.ShardedStream(FailingDataset([*make_blank_samples(2), KeyError])),
            NOISE_PIPELINE,
            batch_size=2,
            **options,
        )
    )
    assert get_labels([next(iterator)]) == [0, 1]
    with pytest.raises(KeyError):
        next(iterator)


def collate_without_none(samples):
    return default_collate([sample for sample in samples if sample is not None])


@parametrize_modes
def test_collate_fn_can_remove_none(options):
    options = {"batch_size": 3, "seed": 0, **options}
    expected = collect_outputs(T.Loader(make_blank_samples(6), NOISE_PIPELINE, **options))
    samples = [None if index == 1 else sample for index, sample in enumerate(make_blank_samples(6))]
    assert (
        collect_outputs(T.Loader(samples, NOISE_PIPELINE, collate_fn=collate_without_none, **options))
        == expected[:1] + expected[2:]
    )


def open_lazily(path):
    with open(path, "rb") as file:
        return PIL.Image.open(io.BytesIO(file.read()))


@pytest.fixture
def image_directory(tmp_path):
    """Eight files, of which 0, 1 and 5 are unreadable."""
    (tmp_path / "a").mkdir()
    for index in range(8):
        (tmp_path / "a" / f"{index}.jpg").write_bytes(
            encode_image(make_smooth_image(seed=index))[: {0: 0, 1: -300, 5: 20}.get(index)]
        )
    return tmp_path


@parametrize_modes
@pytest.mark.parametrize("open_file", [datasets.folder.default_loader, open_lazily, T.EncodedImage])
def test_bad_files_are_skipped_with_any_file_loader(image_directory, options, open_file):
    dataset = data.Subset(datasets.ImageFolder(image_directory, loader=open_file), range(8))
    os.remove(image_directory / "a" / "7.jpg")
    pipeline, options = T.presets.resnet_train(8), {"seed": 0, **options}
    loader = T.Loader(dataset, pipeline, batch_size=2, skip_bad_files=True, **options)
    assert_same(list(loader), list(T.Loader(dataset, pipeline, batch_sampler=[[2, 3], [4], [6]], **options)))
    assert sorted(skipped_file.index for skipped_file in loader.skipped) == [0, 1, 5, 7]
    if open_file is not open_lazily:
        assert sorted(os.path.basename(skipped_file.name) for skipped_file in loader.skipped) == [
            "0.jpg",
            "1.jpg",
            "5.jpg",
            "7.jpg",
        ]


@parametrize_modes
def test_file_error_has_its_fields_and_the_dataset_index(image_directory, options):
    dataset = data.Subset(datasets.ImageFolder(image_directory, loader=T.EncodedImage), [2, 3, 4, 1])
    with pytest.raises(T.ImageFileError) as raised:
        list(T.Loader(dataset, T.CenterCrop(8), batch_size=2, **options))
    assert (raised.value.name, raised.value.sample) == (str(image_directory / "a" / "1.jpg"), 3)


@parametrize_modes
def test_ranks_have_equal_batch_counts_if_all_files_of_a_batch_are_bad(image_directory, options):
    dataset = [(T.EncodedImage(image_directory / "a" / f"{index}.jpg"), index) for index in (0, 2, 1, 3, 4, 6, 5, 7)]
    for rank, readable_labels in enumerate([{4}, {2, 3, 6, 7}]):
        sampler = DistributedSampler(dataset, 2, rank, shuffle=False)
        loader = T.Loader(dataset, T.CenterCrop(8), sampler=sampler, batch_size=2, skip_bad_files=True, **options)
        batches = list(loader)
        assert (len(batches), set(get_labels(batches))) == (2, readable_labels)
    sampler = DistributedSampler(dataset[:1], 2, 0)
    with pytest.raises(RuntimeError, match=r"samples \[0\] are unreadable, and so are"):
        list(T.Loader(dataset[:1], T.CenterCrop(8), sampler=sampler, skip_bad_files=True, **options))


def test_plain_dataloader_from_the_loaders_attributes_replaces_a_bad_batch(image_directory):
    dataset = [(T.EncodedImage(image_directory / "a" / f"{index}.jpg"), index) for index in range(8)]
    loader = T.Loader(dataset, T.CenterCrop(8), batch_size=2, skip_bad_files=True)
    batches = DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=loader.collate_fn)
    replaced, *others = (get_labels([batch]) for batch in batches)
    assert others == [[2, 3], [4], [6, 7]] and set() < set(replaced) <= {2, 3, 4, 6, 7}
