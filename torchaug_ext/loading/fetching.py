"""Fetches the samples of a request from a map-style dataset, and recognizes the errors of unreadable files."""

import os
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchaug_ext._ir.hashing import derive_seed
from torchaug_ext._sample.files import ImageFileError
from torchaug_ext.loading.errors import iterate_until_cancelled
from torchaug_ext.loading.sampling import BatchRequest

_DECODER_PACKAGES = ("PIL.", "torchvision.io.")


class Skipped(NamedTuple):
    """A file that a loader skipped: its sample's index, its path, and the cause."""

    index: Any
    name: str
    reason: str


def describe_bad_file(error: Exception, index: object) -> Skipped | None:
    """Return the file that `error` reports as unreadable, or None if it has another cause."""
    if isinstance(error, ImageFileError):
        return Skipped(index, error.name, error.reason)
    if isinstance(error, FileNotFoundError | IsADirectoryError | PermissionError) and error.filename is not None:
        return Skipped(index, str(error.filename), str(error.strerror))
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    decoder_frames = [frame for frame in frames if frame.f_globals.get("__name__", "").startswith(_DECODER_PACKAGES)]
    # The same packages also resize and convert, and those errors are the caller's.
    if isinstance(error, MemoryError) or not any(
        frame.f_code.co_name in ("open", "load", "decode_image", "decode_jpeg", "decode_png", "read_file")
        for frame in decoder_frames
    ):
        return None
    values = (frame.f_locals.get(name) for frame in reversed(frames) for name in ("path", "filename"))
    path = next((value for value in values if value and isinstance(value, str | os.PathLike)), "<unknown file>")
    return Skipped(index, os.fspath(path), str(error))


def _fetch_batch(dataset: Any, indices: list[Any], is_batched: bool) -> list[Any]:
    try:
        if is_batched and (fetch_batch := getattr(dataset, "__getitems__", None)):
            samples = fetch_batch(list(indices))
        else:
            samples = [dataset[index] for index in iterate_until_cancelled(indices)]
    except StopIteration as error:
        raise RuntimeError(f"Loader: the dataset raised StopIteration for one of the indices {indices}") from error
    if isinstance(samples, Mapping):
        raise TypeError(f"Loader: __getitems__ must return a list of samples, got {type(samples).__name__}")
    return list(samples)


def _fetch_separately(
    dataset: object, request: BatchRequest, skipped: list[Skipped] | None, is_batched: bool
) -> BatchRequest:
    """Fetch each index by itself, so that errors and samples can be attributed to it."""
    indices, seeds, samples = [], [], []
    for index, seed in zip(request.indices, request.seeds, strict=True):
        try:
            fetched = _fetch_batch(dataset, [index], is_batched)
        except Exception as error:
            if skipped is not None and (bad_file := describe_bad_file(error, index)):
                skipped.append(bad_file)
                continue
            if isinstance(error, ImageFileError):
                raise error.with_sample(index) from None
            raise
        samples += fetched
        indices += [index] * len(fetched)
        seeds += [derive_seed(seed, copy) if copy else seed for copy in range(len(fetched))]
    return request._replace(indices=indices, seeds=seeds, samples=samples)


def fetch_samples(
    dataset: object, request: BatchRequest, skipped: list[Skipped] | None, *, is_batched: bool = True
) -> BatchRequest:
    """Return `request` with its samples. Unreadable files are appended to `skipped`, or raise if that is None."""
    if request.samples is not None:
        return request
    try:
        samples = _fetch_batch(dataset, request.indices, is_batched)
    except Exception as error:
        if not isinstance(error, ImageFileError) and (skipped is None or not describe_bad_file(error, None)):
            raise
        samples = None
    if samples is None:
        return _fetch_separately(dataset, request, skipped, is_batched)
    if len(samples) == len(request.indices):
        return request._replace(samples=samples)
    attributed = _fetch_separately(dataset, request, skipped, is_batched)
    if len(attributed.indices) == len(samples):
        return attributed._replace(samples=samples)
    # The result of `__getitems__` depends on the whole batch, so its seeds do too.
    seeds = [derive_seed(*request.seeds[:1], row) for row in range(len(samples))]
    return request._replace(indices=[tuple(request.indices)] * len(samples), seeds=seeds, samples=samples)
