"""The processing of one batch: the part that a worker or a thread runs, and the part that the consumer runs."""

import dataclasses
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_convert

from torchaug_ext import _compat
from torchaug_ext._ir.hashing import derive_seed
from torchaug_ext._runtime.call import DEFAULT_EXECUTOR, Call, Executor
from torchaug_ext._runtime.pipeline import Pipeline, mixes_samples
from torchaug_ext._runtime.segments import EagerResults, run_segments
from torchaug_ext._runtime.steps import Placement, walk_steps
from torchaug_ext._sample.collation import collate_labels, to_columns, to_inputs
from torchaug_ext._sample.files import ImageFileError
from torchaug_ext._sample.tree import Node, rebuild_container
from torchaug_ext.loading.cache import ImageCache
from torchaug_ext.loading.errors import CapturedError, RemoteError
from torchaug_ext.loading.fetching import Skipped, describe_bad_file, fetch_samples
from torchaug_ext.loading.sampling import BatchRequest
from torchaug_ext.loading.serialization import BatchSerializer, SerializedBatch
from torchaug_ext.loading.slots import SlotAllocator, SlotFile
from torchaug_ext.transforms.containers import Batched
from torchaug_ext.transforms.conversion import PILToTensor

_CPU = torch.device("cpu")
_CHECKSUM_MASK = 2**63 - 1


class WorkerResult(NamedTuple):
    """The outcome of one request: a batch, an error, or neither if all its samples were skipped."""

    position: int
    stream: int
    sample_count: int
    checksum: int  # of the request's seeds
    skipped: list[Skipped]
    has_batch: bool = False
    batch: Any = None  # a `SerializedBatch` until the consumer opens it
    call: Call | None = None  # set while the consumer's steps remain
    error: CapturedError | RemoteError | None = None


def compute_checksum(request: BatchRequest) -> int:
    """Return a number that changes with the request's samples and its position."""
    return derive_seed(request.position, sum(request.seeds)) & _CHECKSUM_MASK


def report_skipped(skipped: Iterable[Skipped]) -> None:
    """Print a line for each file on stderr."""
    for each in skipped:
        print(f"torchaug_ext: skipped {each.name!r} (sample {each.index}): {each.reason}", file=sys.stderr)


class _SplitPipeline(NamedTuple):
    unsplit: Pipeline
    device: torch.device
    worker_part: Pipeline  # stays on the CPU
    consumer_part: Pipeline


def _split_pipeline(unsplit: Pipeline, device: torch.device | None, *, defers_mixing: bool) -> _SplitPipeline:
    named_devices = [step.device for step in unsplit.steps if isinstance(step, Placement) and step.device]
    device = device or (named_devices[-1] if named_devices else _CPU)
    steps = [dataclasses.replace(step, device=None) if isinstance(step, Placement) else step for step in unsplit.steps]
    boundary = next((index for index, step in enumerate(steps) if mixes_samples(step)), len(steps))
    if not defers_mixing or any(step.calls_external_code() for step in walk_steps(steps[boundary:])):
        boundary = len(steps)
    worker_steps = steps[:boundary] if device.type == "cpu" else [*steps[:boundary], PILToTensor()]
    return _SplitPipeline(
        unsplit, device, Pipeline(unsplit.name, worker_steps), Pipeline(unsplit.name, steps[boundary:])
    )


class BatchWorker:
    """Runs a pipeline in two parts. The consumer's starts at the first batch step, unless external code follows.

    Args:
        pipeline: The loader's.
        device: The device of the batches. By default, the last one that the pipeline names, or the CPU.
        collate_fn: Receives the list of transformed samples, or without `is_batched` one of them.
        is_batched: Whether the loader has a batch size or a batch sampler.
        skips_bad_files: Whether unreadable files are skipped.
        cache: Supplies decoded files.
    """

    def __init__(
        self,
        pipeline: Callable[..., Any],
        device: torch.device | None = None,
        *,
        collate_fn: Callable[[Any], Any] | None = None,
        is_batched: bool = True,
        skips_bad_files: bool = False,
        cache: ImageCache | None = None,
    ) -> None:
        self.pipeline, self.collate_fn, self.cache = pipeline, collate_fn, cache
        self.is_batched, self.skips_bad_files = is_batched, skips_bad_files
        self._batched = Batched(pipeline)
        self._requested_device = device
        self._split: _SplitPipeline | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_split": None}

    def _collates_natively(self) -> bool:
        return self.is_batched and self.collate_fn is None

    def get_split_pipeline(self) -> _SplitPipeline:
        """Return the parts of the pipeline with its present attributes."""
        unsplit = self._batched.get_pipeline()
        if self._split is None or self._split.unsplit is not unsplit:
            self._split = _split_pipeline(unsplit, self._requested_device, defers_mixing=self._collates_natively())
        return self._split

    def get_device(self) -> torch.device:
        """Return the device of the batches."""
        return self.get_split_pipeline().device

    def start(self, dataset: object, request: BatchRequest, allocator: SlotAllocator | None = None) -> WorkerResult:
        """Fetch a batch and run the worker's part. With `allocator`, the result is for another process."""
        checksum = compute_checksum(request)
        result = WorkerResult(request.position, request.stream, len(request.indices), checksum, [])
        if request.is_consumed:
            return result
        try:
            if request.error:
                request.error.reraise()
            try:
                output = self._load(dataset, request, result.skipped, allocator)
                output = output or self._load_substitutes(dataset, request, allocator)
            except StopIteration as error:  # it would end the epoch silently
                raise RuntimeError(f"Loader: StopIteration was raised for the samples {request.indices}") from error
        except Exception as error:
            return result._replace(error=RemoteError() if allocator else CapturedError(error))
        return result._replace(has_batch=True, call=output[0], batch=output[1]) if output else result

    def _load(
        self, dataset: object, request: BatchRequest, skipped: list[Skipped], allocator: SlotAllocator | None
    ) -> tuple[Call | None, Any] | None:
        """Return the call that the consumer continues and the batch, or None if all samples were skipped."""
        skip_list = skipped if self.skips_bad_files else None
        request = fetch_samples(dataset, request, skip_list, is_batched=self.is_batched)
        if self.cache and request.samples:
            request = request._replace(samples=self.cache.supply_pixels(request.samples))
        while request.samples or not skipped:
            try:
                return self._transform(request, allocator)
            except Exception as error:
                rows = [row for row, sample in enumerate(request.samples or ()) if sample is not None]
                if isinstance(error, ImageFileError) and error.sample is not None:
                    if skip_list is None:
                        raise error.with_sample(request.indices[rows[error.sample]]) from None
                    bad_files = {rows[error.sample]: describe_bad_file(error, request.indices[rows[error.sample]])}
                elif skip_list is None or not describe_bad_file(error, None):
                    raise
                else:
                    bad_files = {row: self._find_bad_file(request.select_rows([row])) for row in rows}
                    if not any(bad_files.values()):
                        raise
            skipped += filter(None, bad_files.values())
            request = request.select_rows([row for row in range(len(request.indices)) if not bad_files.get(row)])
        return None

    def _find_bad_file(self, request: BatchRequest) -> Skipped | None:
        """Transform a single sample, for an error that does not name its sample."""
        try:
            self._transform_samples(request)
        except Exception as error:
            return describe_bad_file(error, request.indices[0])
        return None

    def _load_substitutes(
        self, dataset: object, request: BatchRequest, allocator: SlotAllocator | None
    ) -> tuple[Call | None, Any] | None:
        """Fill a batch with other samples, so that all ranks have the same number of batches."""
        if (substitutes := request.substitutes) is None:
            return None
        total, size = len(substitutes.indices), len(request.indices)
        substitutes = substitutes._replace(seeds=[derive_seed(request.seeds[0], row) for row in range(total)])
        rows = [(request.position * size + offset) % total for offset in range(total)]
        for start in range(0, total, size):
            if output := self._load(dataset, substitutes.select_rows(rows[start : start + size]), [], allocator):
                return output
        raise RuntimeError(
            f"Loader: the files of the samples {request.indices} are unreadable, and so are those of the epoch's "
            f"first {total} samples, which would replace them"
        )

    def _transform(self, request: BatchRequest, allocator: SlotAllocator | None) -> tuple[Call | None, Any]:
        device = self.get_device()
        serializer = BatchSerializer(allocator) if allocator or device.type != "cpu" else None
        call = None
        if self._collates_natively():
            executor = DEFAULT_EXECUTOR
            if serializer:
                executor = Executor(serializer.run_now, serializer.run_later, defers_unsplit_plan=device.type == "cuda")
            call, batch = self._transform_batch(request, executor)
        else:
            samples = self._transform_samples(request)
            batch = (self.collate_fn or default_convert)(samples if self.is_batched else samples[0])
        return call, serializer.serialize(batch) if serializer else batch

    def _transform_batch(self, request: BatchRequest, executor: Executor) -> tuple[Call, Any]:
        if not (samples := request.samples):
            raise ValueError(f"Loader: batch {request.position} has no samples; a collate_fn could accept that")
        for index, sample in zip(request.indices, samples, strict=True):
            if sample is None:
                raise TypeError(f"Loader: sample {index} is None; pass a collate_fn that removes such samples")
        split, inputs = self.get_split_pipeline(), to_inputs(samples)
        tree, count = to_columns(inputs)
        call = split.unsplit.start_call(count, request.seeds, request.arguments, len(inputs) > 1)
        batch = split.worker_part.continue_batch(call, inputs if call.unpacks else inputs[0], tree, executor)
        return call, collate_labels(batch, samples)

    def _transform_samples(self, request: BatchRequest) -> list[Any]:
        """Return the transformed samples as a list. None stays None."""
        results = list(request.samples or ())
        if not (rows := [row for row, sample in enumerate(results) if sample is not None]):
            return results
        request, split = request.select_rows(rows), self.get_split_pipeline()
        samples = request.samples or []
        if self.is_batched and any(map(mixes_samples, split.worker_part.steps)):
            batch = self._transform_batch(request, DEFAULT_EXECUTOR)[1]
            transformed = to_columns(batch if isinstance(batch, tuple) else (batch,))[0].get_rows()
        elif all(isinstance(sample, tuple | list) and len(sample) == 1 for sample in samples):
            images = self._transform_samples(request._replace(samples=[sample[0] for sample in samples]))
            transformed = [rebuild_container(samples[0], [image]) for image in images]
        else:
            unpacks = isinstance(samples[0], tuple | list)
            # Without batching, the sample may be a batch that the dataset has made.
            count, seeds = (len(samples), request.seeds) if self.is_batched else (None, request.seeds[0])
            call = split.unsplit.start_call(count, seeds, request.arguments, unpacks)
            output = run_segments(split.worker_part.segments, call, Node(samples), DEFAULT_EXECUTOR)
            trees = output.trees if isinstance(output, EagerResults) else [output]
            transformed = [sample for tree in trees for sample in tree.get_rows()]
        for row, sample in zip(rows, transformed, strict=True):
            results[row] = sample
        return results

    def finish(
        self, result: WorkerResult, slot_file: SlotFile | None, moved_tensors: list[torch.Tensor], *, pins: bool = False
    ) -> WorkerResult:
        """Run the consumer's part. The tensors that are created on the device are appended to `moved_tensors`."""
        if not result.has_batch:
            return result
        split, batch = self.get_split_pipeline(), result.batch
        try:
            if isinstance(batch, SerializedBatch):
                batch = batch.open(slot_file, split.device, moved_tensors)
            if result.call and split.consumer_part.steps:
                batch = split.consumer_part.continue_batch(result.call, batch, None, DEFAULT_EXECUTOR)
            return result._replace(batch=_compat.pin_memory(batch) if pins else batch, call=None)
        except Exception as error:
            return result._replace(has_batch=False, batch=None, call=None, error=CapturedError(error))
