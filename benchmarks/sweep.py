"""Time each case of cases.py through every interface and input type, and list the slowest."""

import argparse
import csv
import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import augrs
import numpy as np
import PIL.Image
import torch
from torch.utils._pytree import tree_leaves
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchaug_ext as T
from benchmarks.cases import CASES, Case
from benchmarks.images import load_images
from benchmarks.targets import make_instances
from benchmarks.timing import use_one_thread
from torchaug_ext._native import cpu_library
from torchaug_ext.loading.collate import to_inputs

_SIZES = {"32": ((32, 32), 28), "imagenet": ((500, 375), 224), "12mp": ((4000, 3000), 224)}  # input size, output side
_MAX_BYTES = 2 << 30
_DISTINCT_BYTES = 32 << 20  # of inputs, so that they do not stay in cache
_SECONDS_PER_CANDIDATE = 0.12  # excluding the first call


class Cell(NamedTuple):
    """One measurement. The defaults are the ImageNet case."""

    name: str
    interface: str = "call"
    size: str = "imagenet"
    form: str = "interleaved"
    dtype: str = "uint8"
    channels: int = 3
    batch: int = 8  # for the interfaces that take one
    isa: str = ""

    def is_possible(self) -> bool:
        case, is_float = CASES[self.name], self.dtype == "float32"
        element_count = (
            math.prod(_SIZES[self.size][0]) * self.channels * (1 if self.interface in ("call", "hub") else self.batch)
        )
        return (
            self.channels in case.channels
            and case.requires_floats in (None, is_float)
            and not (self.form == "pil" and (is_float or self.name == "GaussianNoise"))
            and (self.interface != "hub" or case.preset is not None)
            and element_count * (16 if case.target or "Zoom" in self.name else 5) * (4 if is_float else 1) < _MAX_BYTES
        )


def _get_axes() -> dict[str, list[Any]]:
    return {
        "interface": ["call", "Batched", "Collate", "Loader", "hub"],
        "size": list(_SIZES),
        "form": ["interleaved", "planar", "numpy", "pil"],
        "dtype": ["uint8", "float32"],
        "channels": [3, 1, 4],
        "batch": [8, 1, 256],
        "isa": [name for name in cpu_library.list_isas() if name != "baseline"] or cpu_library.list_isas(),
    }


def generate_cells(names: list[str], random_count: int) -> Iterator[Cell]:
    """Yield each case with one axis varied at a time, and then `random_count` seeded random cells."""
    axes, single_axis_cells = _get_axes(), []
    for name in names:
        case = CASES[name]
        base = Cell(name, dtype="float32" if case.requires_floats else "uint8", isa=axes["isa"][0])
        base = base._replace(channels=3 if 3 in case.channels else 1)
        for axis, values in axes.items():
            start = base._replace(interface="Batched") if axis == "batch" else base
            single_axis_cells += [cell for value in values if (cell := start._replace(**{axis: value})).is_possible()]
    yield from dict.fromkeys(single_axis_cells)
    choose = random.Random(0).choice
    while random_count:
        cell = Cell(choose(names), **{axis: choose(values) for axis, values in axes.items()})
        if cell.is_possible():
            random_count -= 1
            yield cell


class Inputs:
    """Creates and caches the samples of each cell."""

    def __init__(self, source_images: list[PIL.Image.Image]) -> None:
        self._source_images = source_images

    @functools.cache  # noqa: B019
    def _get_resized_images(self, size: str) -> list[PIL.Image.Image]:
        sides = _SIZES[size][0]
        count = min(max(_DISTINCT_BYTES // (3 * math.prod(sides)), 1), len(self._source_images))
        return [source_image.resize(sides) for source_image in self._source_images[:count]]

    @functools.lru_cache(maxsize=3)  # noqa: B019
    def get_images(self, size: str, form: str, dtype: str, channels: int) -> list[Any]:
        """Return the source images in the specified input format."""
        source_images = [
            source_image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])
            for source_image in self._get_resized_images(size)
        ]
        if form == "pil":
            return source_images
        arrays = [np.atleast_3d(np.array(source_image)) for source_image in source_images]
        arrays = [array / np.float32(255) for array in arrays] if dtype == "float32" else arrays
        if form == "numpy":
            return arrays
        tensors = [torch.from_numpy(array).permute(2, 0, 1) for array in arrays]
        return [tensor.contiguous() for tensor in tensors] if form == "planar" else tensors

    def get_samples(self, cell: Cell, *, for_torchvision: bool = False) -> list[tuple[Any, ...]]:
        """Return the samples. torchvision takes no arrays, and gets flow as a mask, whose vectors it leaves as is."""
        form = "interleaved" if for_torchvision and cell.form == "numpy" else cell.form
        images, size = self.get_images(cell.size, form, cell.dtype, cell.channels), _SIZES[cell.size][0][::-1]
        target_type = CASES[cell.name].target
        if target_type in ("flow", "stereo"):
            flow = torch.ones(2 if target_type == "flow" else 1, *size)
            wrap_image = tv_tensors.Image if for_torchvision and form != "pil" else lambda image: image
            return [
                (wrap_image(image), wrap_image(image), tv_tensors.Mask(flow) if for_torchvision else flow)
                for image in images
            ]
        target = (
            make_instances(size) if target_type == "boxes" else tv_tensors.Mask(torch.ones(size, dtype=torch.uint8))
        )
        return [(image, target) if target_type else (image,) for image in images]


def _measure_microseconds(call: Callable[[int], Any], samples_per_call: int) -> float:
    """Return the time per sample: the best of three equal rounds, or of fewer if a call is slow."""

    def time_round(call_count: int) -> float:
        torch.default_generator.manual_seed(0)
        start = time.perf_counter()
        for index in range(call_count):
            call(index)
        return (time.perf_counter() - start) / call_count

    first_time = time_round(1)
    if first_time > 10 * _SECONDS_PER_CANDIDATE:
        best_time = first_time
    elif first_time > 3 * _SECONDS_PER_CANDIDATE:
        best_time = min(time_round(1), time_round(1))  # page faults slow down the first two calls of every library
    else:
        estimated_time = time_round(2 if first_time < _SECONDS_PER_CANDIDATE / 4 else 1)
        call_count = max(int(_SECONDS_PER_CANDIDATE / 3 / estimated_time), 1)
        best_time = min(time_round(call_count) for _ in range(3 if first_time < _SECONDS_PER_CANDIDATE else 1))
    return best_time * 1e6 / samples_per_call


def _time_calls(function: Callable[..., Any], samples: list[tuple[Any, ...]]) -> float:
    return _measure_microseconds(lambda index: function(*samples[index % len(samples)]), 1)


@functools.cache
def _get_hub_entry_point(name: str) -> Callable[..., Any]:
    return functools.partial(torch.hub.load, str(Path(__file__).parents[1]), name, source="local")


def _build_pipeline(cell: Cell, case: Case) -> Any:
    side = _SIZES[cell.size][1]
    if case.preset is None:
        return case.steps(T, side)
    return case.preset(
        _get_hub_entry_point(cell.name) if cell.interface == "hub" else getattr(T.presets, cell.name), side
    )


def _time_package(cell: Cell, pipeline: Any, samples: list[tuple[Any, ...]]) -> float:
    if cell.interface in ("call", "hub"):
        return _time_calls(pipeline, samples)
    items = [sample if len(sample) > 1 else sample[0] for sample in samples]
    batches = [
        [items[(start + row) % len(items)] for row in range(cell.batch)] for start in range(0, len(items), cell.batch)
    ]
    if cell.interface == "Batched":
        return _time_calls(T.Batched(pipeline), list(map(to_inputs, batches))) / cell.batch
    if cell.interface == "Collate":
        return _time_calls(T.Collate(pipeline), list(zip(batches))) / cell.batch
    batch_iterator = iter(
        T.Loader(items, pipeline, batch_size=cell.batch, sampler=(index % len(items) for index in range(2**62)))
    )
    return _measure_microseconds(lambda _: next(batch_iterator), cell.batch)


def _time_copy(result: Any) -> float:
    sizes = (
        leaf.width * leaf.height * (4 if len(leaf.getbands()) > 1 else 1)
        if isinstance(leaf, PIL.Image.Image)
        else getattr(leaf, "nbytes", 0)
        for leaf in tree_leaves(result)
    )
    return _time_copy_by_size(max(sum(sizes) >> 10, 1))


@functools.cache
def _time_copy_by_size(kilobytes: int) -> float:
    """Return the microseconds of a copy into mapped memory, from sources that do not stay in cache."""
    sources = torch.ones(
        min(max((_DISTINCT_BYTES >> 10) // kilobytes, 1), 64), kilobytes << 10, dtype=torch.uint8
    ).unbind()
    return _time_calls(torch.zeros_like(sources[0]).copy_, list(zip(sources)))


class Result(NamedTuple):
    """A cell's times, in microseconds per sample."""

    cell: Cell
    package_time: float
    torchvision: float
    fastest: float
    copy: float

    def meets_floor(self) -> bool:
        return (
            self.torchvision <= 100
            or self.torchvision >= 1.5 * self.package_time
            or self.package_time <= 1.5 * self.copy
        )


def measure_cells(cells: list[Cell], inputs: Inputs) -> Iterator[Result]:
    """Yield each cell's result. Cells with the same inputs run consecutively, and reuse their peers' times."""
    peers: dict[Any, tuple[float, float, float]] = {}
    for cell in sorted(cells, key=lambda cell: (cell[2:6], cell.name)):
        case, samples, side = CASES[cell.name], inputs.get_samples(cell), _SIZES[cell.size][1]
        pipeline, key = _build_pipeline(cell, case), (cell.name, *cell[2:6])
        if key not in peers:
            torchvision_time = fastest = _time_calls(
                case.steps(v2, side), inputs.get_samples(cell, for_torchvision=True)
            )
            if case.fast_peer and (cell.dtype, cell.channels) == ("uint8", 3) and cell.form in ("interleaved", "numpy"):
                peer, arrays = augrs.Compose([case.fast_peer(side)]), inputs.get_images(cell.size, "numpy", "uint8", 3)
                fastest = min(
                    torchvision_time, _time_calls(lambda image, peer=peer: peer(image=image), list(zip(arrays)))
                )
            peers[key] = torchvision_time, fastest, _time_copy(pipeline(*samples[0], seed=0))
        with mock.patch.object(cpu_library, "get_isa", lambda isa=cell.isa: isa):
            yield Result(cell, _time_package(cell, pipeline, samples), *peers[key])


def print_report(results: list[Result], max_row_count: int) -> None:
    """Print the means by axis, and the cells that miss the floor."""

    def format_mean_speedup(selected_results: list[Result], peer: str = "torchvision") -> str:
        speedups = (getattr(result, peer) / result.package_time for result in selected_results)
        return f"{statistics.geometric_mean(speedups):.1f}x"

    misses = sorted(
        (result for result in results if not result.meets_floor()),
        key=lambda result: result.fastest / result.package_time,
    )
    over_torchvision, over_fastest = format_mean_speedup(results), format_mean_speedup(results, "fastest")
    print(f"{len(results)} cells: {over_torchvision} torchvision, {over_fastest} the fastest peer.")
    print(f"{len(misses)} miss the floor.\n")
    print("| Axis | Geometric mean over torchvision (cells that miss the floor) |\n|---|---|")
    for axis, values in _get_axes().items():
        groups = {value: [result for result in results if getattr(result.cell, axis) == value] for value in values}
        entries = (
            f"{value} {format_mean_speedup(group)} ({sum(not result.meets_floor() for result in group)})"
            for value, group in groups.items()
            if group
        )
        print(f"| {axis} | {', '.join(entries)} |")
    print("\n| Cell | This package | torchvision | Fastest peer | Copy |\n|---|---|---|---|---|")
    for cell, *times in misses[:max_row_count]:
        print(f"| {' '.join(map(str, cell))} | {' | '.join(f'{time:.0f}' for time in times)} |")


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="transforms and presets; all by default")
    parser.add_argument("--data", type=Path, help="a directory of photographs; synthetic images by default")
    parser.add_argument("--random", type=int, default=200, help="the number of random cells to add")
    parser.add_argument("--where", nargs="*", default=[], help="keep only the cells with all of these values")
    parser.add_argument("--worst", type=int, default=30, help="the number of cells to list")
    parser.add_argument("--csv", type=Path, help="the output file for all cells")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"unknown names: {sorted(unknown)}")
    use_one_thread()
    cells = [
        cell
        for cell in generate_cells(options.names or list(CASES), options.random)
        if set(options.where) <= set(map(str, cell))
    ]
    results = list(measure_cells(cells, Inputs(load_images(options.data, 64))))
    print_report(results, options.worst)
    if options.csv:
        with options.csv.open("w", newline="") as file:
            csv.writer(file).writerows(
                [Cell._fields + Result._fields[1:], *((*cell, *times) for cell, *times in results)]
            )


if __name__ == "__main__":
    main()
