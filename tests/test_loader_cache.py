"""Loader's `cache`."""

import errno
import os

import loader_helpers
import numpy as np
import pytest
import torch
from common import assert_same, create_exif, encode_image, make_smooth_image
from loader_helpers import MODES

import torchaug_ext as T
from torchaug_ext._sample import files
from torchaug_ext.loading import cache, shared_file

pytestmark = loader_helpers.WARNING_FILTERS
PIPELINE = T.presets.resnet_train(16)


def write_files(directory, count):
    paths = [directory / f"{index}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        path.write_bytes(encode_image(make_smooth_image(seed=index)))
    return [(T.EncodedImage(path), index) for index, path in enumerate(paths)]


@pytest.fixture
def count_reads(tmp_path, monkeypatch):
    """A function that returns the number of files that this process and its forks have read since its last call."""
    log, read_files = tmp_path / "reads", files._read_files

    def read_and_log(images, *arguments):
        with log.open("a") as file:
            file.write("." * len(images))
        return read_files(images, *arguments)

    def count_reads():
        count = len(log.read_text())
        log.write_text("")
        return count

    log.touch()
    monkeypatch.setattr(files, "_read_files", read_and_log)
    return count_reads


@pytest.mark.parametrize("mode", MODES)
def test_later_epochs_read_only_changed_files(tmp_path, count_reads, mode):
    samples, options = write_files(tmp_path, 12), {"batch_size": 3, "shuffle": True, "seed": 0}
    loader, reference = (
        T.Loader(samples, PIPELINE, cache="1MB", **options, **MODES[mode]),
        T.Loader(samples, PIPELINE, **options),
    )
    for expected_count in (12, 0, 1, 0):
        if expected_count == 1:  # the same size and modification time, as `cp -p` could leave them
            status, contents = (tmp_path / "3.jpg").stat(), encode_image(make_smooth_image() // 4)
            (tmp_path / "3.jpg").write_bytes(contents.ljust(status.st_size, b"\0"))
            os.utime(tmp_path / "3.jpg", ns=(status.st_atime_ns, status.st_mtime_ns))
        expected = list(reference)
        count_reads()
        assert_same(list(loader), expected)
        assert count_reads() == expected_count


@pytest.mark.parametrize("context", ["forkserver", "spawn"])
def test_workers_of_other_start_methods_fill_the_same_cache(tmp_path, count_reads, context):
    samples, options = write_files(tmp_path, 4), {"batch_size": 2, "seed": 0}
    loader = T.Loader(samples, PIPELINE, cache=10**6, num_workers=1, multiprocessing_context=context, **options)
    expected = list(loader)
    loader.num_workers, loader.epoch = 0, 0
    assert_same(list(loader), expected)
    assert count_reads() == 0


@pytest.mark.parametrize("mode", MODES)
def test_hit_rate_is_the_fraction_that_fits(tmp_path, count_reads, mode):
    samples, capacity = write_files(tmp_path, 100), 40 * 3 * 48 * 64
    options = {"batch_size": 10, "shuffle": True, "seed": 0}
    loader, reference = (
        T.Loader(samples, PIPELINE, cache=capacity, **options, **MODES[mode]),
        T.Loader(samples, PIPELINE, **options),
    )
    for epoch in range(3):
        expected = list(reference)
        count_reads()
        assert_same(list(loader), expected)
        assert not epoch or count_reads() == 61  # the entries' headers displace one image
    assert os.fstat(loader.collate_fn.image_cache._file._descriptor).st_blocks * 512 <= capacity


def test_every_file_type_gives_the_uncached_pixels():
    rotated, uint16_image = (
        encode_image(make_smooth_image(), exif=create_exif(6)),
        make_smooth_image()[:1].to(torch.int32).mul(257).to(torch.uint16),
    )
    images = [
        T.EncodedImage(rotated),
        T.EncodedImage(rotated, apply_exif_orientation=False),
        T.EncodedImage(encode_image(make_smooth_image(), "PNG")),
        T.EncodedImage(encode_image(make_smooth_image()[:1], progressive=True)),
        T.EncodedImage(encode_image(uint16_image, "PNG")),
        T.EncodedImage(encode_image(make_smooth_image(400, 400)), exact=False),
    ]
    pipeline = T.Compose([T.Resize(8), T.ToDtype(torch.float32, scale=True)])
    for samples in (images, [{"views": [image] * (1 + index % 2)} for index, image in enumerate(images)]):
        loader = T.Loader(samples, pipeline, batch_size=6, cache="10MB", collate_fn=list)
        expected = list(T.Loader(samples, pipeline, batch_size=6, collate_fn=list))
        assert_same([list(loader), list(loader)], [expected, expected])


def test_editing_a_batch_does_not_change_the_cache(tmp_path):
    samples = write_files(tmp_path, 1)
    loader = T.Loader(samples, T.Compose([lambda image, label: (image.add_(1), label)]), cache="1MB")
    for _ in range(3):
        ((images, _),) = loader
        assert_same(images[0], samples[0][0].decode() + 1)
        images.zero_()


def test_bad_files_are_reported_as_without_a_cache(tmp_path):
    samples = write_files(tmp_path, 4)
    (tmp_path / "1.jpg").write_bytes(encode_image(make_smooth_image())[:-300])
    (tmp_path / "2.jpg").unlink()
    loader = T.Loader(samples, PIPELINE, batch_size=4, cache="1MB", skip_bad_files=True)
    for _ in range(2):
        assert loader_helpers.get_labels(loader) == [0, 3]
        assert sorted(skipped_file.index for skipped_file in loader.skipped) == [1, 2]


@pytest.mark.parametrize(
    ("size", "expected"), [("8GB", 8 * 10**9), ("1.5 kib", 1536), ("12B", 12), (8e9, 8 * 10**9), (np.int64(5), 5)]
)
def test_sizes_are_parsed(size, expected):
    assert cache.parse_cache_size(size) == expected


def test_samples_without_files_warn():
    with pytest.warns(UserWarning, match="cache has no effect on samples without an EncodedImage"):
        list(T.Loader([make_smooth_image()], PIPELINE, cache="1MB"))


def test_capacity_above_the_memory_limit_warns(monkeypatch):
    monkeypatch.setattr(cache, "get_memory_limit", lambda: 10**6)
    with pytest.warns(UserWarning, match="cache=2000000 bytes exceeds the 1000000 bytes of memory"):
        T.Loader([], PIPELINE, cache="2MB")


@pytest.mark.parametrize(
    ("system_call", "options"), [("pwrite", {"cache": "1MB"}), ("posix_fallocate", MODES["workers"])]
)
def test_exhausted_shared_memory_raises_an_error_with_the_remedy(tmp_path, monkeypatch, system_call, options):
    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shared_file, "create_memfd", lambda: None)  # so the file is in /dev/shm
    loader = T.Loader(write_files(tmp_path, 2), PIPELINE, **options)
    assert loader_helpers.get_labels(loader) == [0, 1]
    loader = T.Loader(write_files(tmp_path, 2), PIPELINE, **options)
    monkeypatch.setattr(os, system_call, raise_no_space)
    with pytest.raises(MemoryError, match=r"shared memory \(No space left on device\). Enlarge /dev/shm"):
        list(loader)
