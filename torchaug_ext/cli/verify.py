"""Decodes every image file of a dataset, and reports the unreadable, damaged, rotated and slow ones."""

import argparse
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import PIL.Image
import torch
from tqdm import tqdm

from torchaug_ext._native.status import DecodeError
from torchaug_ext._sample import files

_HEADINGS = {
    "unreadable": "Unreadable",
    "damaged": "Damaged, but recovered by Pillow",
    "rotated": "With an EXIF orientation",
    "slow": "Decoded by Pillow, which is slower",
}
# Bounds the number of pending tasks, since a dataset can have millions of files.
_FILES_PER_BATCH = 4096


class Finding(NamedTuple):
    """One remark about a file. `category` is a key of `_HEADINGS`."""

    category: str
    path: str
    reason: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Define the command's options."""
    parser.add_argument("directory", type=Path, help="searched recursively for the file extensions that Pillow opens")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--threads", type=int, help="the number of decoding threads (default: one for each core)")


def find_image_files(directory: Path) -> list[str]:
    """Return the sorted paths below `directory` that have an image extension. Links are followed, as by ImageFolder."""

    def raise_error(error: OSError) -> None:
        raise error

    # Pillow also registers formats that it can identify but not decode.
    stub_formats = {"BUFR", "GRIB", "HDF5", "MPEG"}
    formats = PIL.Image.registered_extensions()
    extensions = {suffix for suffix, name in formats.items() if name in {*PIL.Image.OPEN, "MPO"} - stub_formats}
    paths, visited = [], set()
    for parent, subdirectories, names in os.walk(directory, onerror=raise_error, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        paths += [os.path.join(parent, name) for name in names if os.path.splitext(name)[1].lower() in extensions]
    return sorted(paths)


def _inspect_file(path: str) -> Iterator[Finding]:
    file = files.EncodedImage(path).open()
    if file.tensor.ndim > 1:
        yield Finding("slow", path, "it is not a regular baseline JPEG file")
    else:
        region, pixels = (1, 0, 0, file.height, file.width), torch.empty(3, file.height, file.width, dtype=torch.uint8)
        try:
            files.decode_natively([file], [region], [pixels])
        except DecodeError as rejection:
            files.recover_with_pillow(file, rejection)
            if rejection.is_damage:
                yield Finding("damaged", path, rejection.reason)
            yield Finding("slow", path, rejection.reason)
    if file.orientation != 1:
        yield Finding("rotated", path, f"orientation {file.orientation}")


def verify_file(path: str) -> list[Finding]:
    """Decode a whole file, and return the findings about it."""
    try:
        return list(_inspect_file(path))
    except files.ImageFileError as error:
        return [Finding("unreadable", path, error.reason)]


def _format_report(file_count: int, findings: dict[str, list[Finding]]) -> str:
    lines = []
    for category, entries in findings.items():
        if entries:
            lines += [f"{_HEADINGS[category]}:", *(f"  {entry.path}: {entry.reason}" for entry in entries)]
    counts = ", ".join(f"{len(entries)} {category}" for category, entries in findings.items())
    report = "\n".join([*lines, f"{file_count} files: {counts}"])
    return report.encode(errors="backslashreplace").decode()  # a path need not be valid Unicode


def run_command(options: argparse.Namespace) -> bool:
    """Print the report, and return whether every file is readable."""
    if options.threads is not None and options.threads < 1:
        raise ValueError(f"--threads must be at least 1, got {options.threads}")
    if not (paths := find_image_files(options.directory)):
        raise ValueError(f"found no image files in {options.directory}")
    findings: dict[str, list[Finding]] = {category: [] for category in _HEADINGS}
    with ThreadPoolExecutor(options.threads or len(os.sched_getaffinity(0))) as executor:
        results = (result for batch in batched(paths, _FILES_PER_BATCH) for result in executor.map(verify_file, batch))
        for file_findings in tqdm(results, total=len(paths), unit="file"):
            for finding in file_findings:
                findings[finding.category].append(finding)
    if options.json:
        lists = {
            category: [{"path": entry.path, "reason": entry.reason} for entry in entries]
            for category, entries in findings.items()
        }
        print(json.dumps({"file_count": len(paths), **lists}, indent=2))
    else:
        print(_format_report(len(paths), findings))
    return not findings["unreadable"]
