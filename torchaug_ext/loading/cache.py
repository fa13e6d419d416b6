"""Keeps decoded files in memory that all workers and threads of a loader share."""

import contextlib
import hashlib
import itertools
import numbers
import os
import re
import struct
import warnings
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchaug_ext import _compat
from torchaug_ext._sample.files import EncodedImage, ImageFileError, decode_files, load_files
from torchaug_ext._sample.tree import Node
from torchaug_ext.loading.shared_file import SharedFile

MAX_CACHE_BYTES = 1 << 44
_SIZE_PATTERN = re.compile(r"\s*(\d+(?:\.\d*)?)\s*(?:([KMGT])(I?))?B\s*", re.IGNORECASE)
_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

# The file holds a header, a hash table of entry offsets, and the entries, which are only ever appended.
_HEADER = struct.Struct("qq")  # the end of the entries; the number of consecutive images that did not fit
_ENTRY = struct.Struct("16sqiibc")  # the key; the bucket's next entry; height, width, orientation, dtype
_ALIGNMENT = 64  # the size of the header, and the distance from an entry to its pixels
_BYTES_PER_BUCKET = 1 << 14
_MAX_REJECTIONS = 16  # then the cache counts as full, and misses are no longer read twice
_DECODE_CHUNK_LENGTH = 8  # limits the memory of whole images outside the cache

type _Pixels = tuple[torch.Tensor, int]  # with the EXIF orientation that they reflect


def parse_cache_size(size: object) -> int:
    """Return the number of bytes that the `cache` argument stands for."""
    byte_count = -1
    if isinstance(size, str) and (match := _SIZE_PATTERN.fullmatch(size)):
        exponent = "KMGT".index(match[2].upper()) + 1 if match[2] else 0
        byte_count = int(Decimal(match[1]) * (1024 if match[3] else 1000) ** exponent)
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        byte_count = int(float(size)) if 0 <= float(size) <= MAX_CACHE_BYTES else -1
    elif not isinstance(size, str):
        raise TypeError(f"Loader: cache must be a number of bytes or a size such as '8GB', got {size!r}")
    if not 0 <= byte_count <= MAX_CACHE_BYTES:
        raise ValueError(f"Loader: cache must be a size from 0 to 16TiB, such as '8GB' or '512MiB', got {size!r}")
    return byte_count


def get_memory_limit() -> int:
    """Return the bytes of memory of this machine, or of its container if those are fewer."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMIT_PATHS:
        with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _compute_key(image: EncodedImage) -> bytes | None:
    """Return a key that changes with the decoded pixels, or None if the image is not to be cached."""
    if not image.exact:  # its pixels depend on the pipeline's scale
        return None
    source, is_oriented = image.source, image.apply_exif_orientation is None or bool(image.apply_exif_orientation)
    if isinstance(source, bytes):
        return hashlib.sha256(source).digest()[:15] + bytes([is_oriented])
    try:
        status = os.stat(source)
    except (OSError, ValueError):  # the pipeline reports it
        return None
    identity = f"{source}\0{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {is_oriented}"
    return hashlib.blake2b(identity.encode(errors="surrogatepass"), digest_size=16).digest()


def _get_entry_size(pixel_byte_count: int) -> int:
    return _ALIGNMENT + pixel_byte_count + -pixel_byte_count % _ALIGNMENT


class ImageCache:
    """An append-only map from files to their pixels, of at most `capacity` bytes.

    Nothing is evicted: each epoch reads every file once, so any fixed subset gives the best hit rate, and pixels
    stay valid without a lock. A changed file gets a new entry.
    """

    def __init__(self, capacity: int) -> None:
        if capacity > (limit := get_memory_limit()):
            message = f"Loader: cache={capacity} bytes exceeds the {limit} bytes of memory, so filling it would fail"
            warnings.warn(message, stacklevel=2)
        self.capacity = capacity
        self._bucket_count = (min(capacity, limit) // _BYTES_PER_BUCKET // 8 + 1) * 8
        table_end = _ALIGNMENT + 8 * self._bucket_count
        self._file = SharedFile()
        self._file.set_size(max(capacity, table_end))
        self._file.allocate(0, table_end)
        self._file.write(0, _HEADER.pack(table_end, 0))
        self._map_file()

    def _map_file(self) -> None:
        self._memory = self._file.map(0, 0)
        self._buckets = memoryview(self._memory)[_ALIGNMENT : _ALIGNMENT + 8 * self._bucket_count].cast("q")

    def __reduce__(self) -> tuple[Any, ...]:
        if not _compat.is_starting_process():  # a copy starts empty
            return ImageCache, (self.capacity,)
        return object.__new__, (ImageCache,), (self.capacity, self._bucket_count, self._file)

    def __setstate__(self, state: tuple[int, int, SharedFile]) -> None:
        self.capacity, self._bucket_count, self._file = state
        self._map_file()

    def _get_bucket(self, key: bytes) -> int:
        return int.from_bytes(key[:7]) % self._bucket_count

    def _is_full(self) -> bool:
        return _HEADER.unpack_from(self._memory)[1] >= _MAX_REJECTIONS

    def _look_up(self, key: bytes) -> _Pixels | None:
        offset = self._buckets[self._get_bucket(key)]
        while offset:
            entry_key, next_offset, height, width, orientation, dtype = _ENTRY.unpack_from(self._memory, offset)
            if entry_key == key:
                pixels: np.ndarray = np.ndarray((3, height, width), dtype, self._memory, offset + _ALIGNMENT)
                return torch.from_numpy(pixels), orientation
            offset = next_offset
        return None

    def _check_space(self, byte_count: int, *, reserves: bool) -> int | None:
        """Return the offset of a new entry of that size, or None if it does not fit."""
        with self._file.lock():
            end, rejection_count = _HEADER.unpack_from(self._memory)
            if end + byte_count > self.capacity:
                _HEADER.pack_into(self._memory, 0, end, rejection_count + 1)
                return None
            _HEADER.pack_into(self._memory, 0, end + byte_count * reserves, 0)
            return end

    def _insert(self, key: bytes, pixels: np.ndarray, orientation: int) -> None:
        if (offset := self._check_space(_get_entry_size(pixels.nbytes), reserves=True)) is None:
            return
        self._file.write(offset + _ALIGNMENT, pixels.reshape(-1).view(np.uint8).data)
        bucket, dtype = self._get_bucket(key), pixels.dtype.char.encode()
        with self._file.lock():
            self._file.write(offset, _ENTRY.pack(key, self._buckets[bucket], *pixels.shape[1:], orientation, dtype))
            self._buckets[bucket] = offset  # readers see only complete entries

    def _fill(self, images: dict[bytes, EncodedImage]) -> dict[bytes | None, _Pixels]:
        """Decode and insert those of `images` that fit. Return the pixels of those that were decoded."""
        files = dict(zip(images, load_files(list(images.values())), strict=True))
        selected = {
            key: file
            for key, file in files.items()
            if file.tensor.ndim > 1 or self._check_space(_get_entry_size(3 * file.height * file.width), reserves=False)
        }
        decoded: dict[bytes | None, _Pixels] = {}
        for (key, file), pixels in zip(selected.items(), decode_files(list(selected.values())), strict=True):
            if not self._look_up(key):  # another worker may have had the same file
                self._insert(key, pixels.numpy(), file.orientation)
            decoded[key] = self._look_up(key) or (pixels, file.orientation)
        return decoded

    def _resolve_images(self, images: Sequence[EncodedImage]) -> list[EncodedImage]:
        keys = list(map(_compute_key, images))
        hits = [self._look_up(key) if key else None for key in keys]
        misses = {key: image for image, key, hit in zip(images, keys, hits, strict=True) if key and not hit}
        decoded: dict[bytes | None, _Pixels] = {}
        for chunk in itertools.batched(misses.items(), _DECODE_CHUNK_LENGTH):
            if self._is_full():
                break
            try:
                decoded.update(self._fill(dict(chunk)))
            except ImageFileError:
                for key, image in chunk:
                    with contextlib.suppress(ImageFileError):  # the pipeline reports it, if it reads the damage
                        decoded.update(self._fill({key: image}))
        found = [hit or decoded.get(key) for key, hit in zip(keys, hits, strict=True)]
        return [image.with_pixels(*pixels) if pixels else image for image, pixels in zip(images, found, strict=True)]

    def supply_pixels(self, samples: list[Any]) -> list[Any]:
        """Return `samples` with the pixels of every file that is cached, or that there is space to cache."""
        batch_tree = Node(list(samples))
        trees = [batch_tree] if batch_tree.is_uniform() else [Node([sample]) for sample in samples]
        locations = [
            (leaf.column, row)
            for tree in trees
            for leaf in tree.get_leaves()
            if type(leaf.column) is list
            for row, value in enumerate(leaf.column)
            if type(value) is EncodedImage
        ]
        if not locations:
            warnings.warn("Loader: cache has no effect on samples without an EncodedImage", stacklevel=1)
            return samples
        images = self._resolve_images([column[row] for column, row in locations])
        for (column, row), image in zip(locations, images, strict=True):
            column[row] = image
        return [sample for tree in trees for sample in tree.get_rows()]
