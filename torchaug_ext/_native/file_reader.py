"""Reads a batch of files and their JPEG headers, with one native call for each and so without the GIL."""

import array
import errno
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from torchaug_ext._native import cpu_library

EMPTY_FILE = "the file is empty"
_REASONS = {
    errno.ENODATA: EMPTY_FILE,
    errno.ESPIPE: "it is not a regular file",
    errno.EFBIG: "a file must be smaller than 2 GiB",
}


def _read_file_in_python(path: str) -> torch.Tensor | str:
    try:
        contents = bytearray(Path(path).read_bytes())
    except OSError as error:
        return error.strerror or str(error)
    except ValueError as error:
        return str(error)
    return torch.frombuffer(contents, dtype=torch.uint8) if contents else EMPTY_FILE


def _encode_paths(paths: Sequence[str]) -> bytearray | None:
    """Return the null-terminated paths, or None if one is not a valid path."""
    try:
        encoded = bytearray(os.fsencode("\0".join(paths) + "\0"))
    except UnicodeEncodeError:
        return None
    return encoded if encoded.count(0) == len(paths) else None


def read_files(paths: Sequence[str]) -> list[torch.Tensor | str]:
    """Return the bytes of each file, or the reason why it cannot be read."""
    if not cpu_library.list_isas() or (encoded := _encode_paths(paths)) is None:
        return list(map(_read_file_in_python, paths))
    codes = array.array("q", [0]) * len(paths)
    contents = torch.ops.torchaug_ext.read_files.default(
        torch.frombuffer(encoded, dtype=torch.uint8), torch.frombuffer(codes, dtype=torch.int64)
    )
    if len(contents) == len(paths):
        return list(contents)
    remaining = iter(contents)
    return [_REASONS.get(code) or os.strerror(code) if code else next(remaining) for code in codes]


def read_jpeg_headers(files: list[torch.Tensor]) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """Return the files' stored heights and widths, and their orientations, or 0 where Pillow must read that.

    The size is 0 if the native decoder does not support the file.
    """
    headers = array.array("q", [0, 0, 0]) * len(files)
    if cpu_library.list_isas():
        torch.ops.torchaug_ext.read_jpeg_headers.default(files, torch.frombuffer(headers, dtype=torch.int64))
    return headers[::3], headers[1::3], headers[2::3]


def decode_regular_jpeg(contents: torch.Tensor) -> torch.Tensor | None:
    """Return the (3, H, W) pixels of a JPEG file in one native call, or None if it is rotated or needs Pillow."""
    if not cpu_library.list_isas():
        return None
    pixels: torch.Tensor = torch.ops.torchaug_ext.decode_regular_jpeg.default(contents, cpu_library.get_isa())
    return pixels if pixels.ndim > 1 else None
