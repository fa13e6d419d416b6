"""A loader's `dataset`, `batch_sampler.sampler` and `collate_fn`.

accelerate builds a plain DataLoader from these alone, so together they run the pipeline: the sampler attaches a seed
to each index, the dataset passes the seeds on with the samples, and the collate function transforms them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, get_worker_info

from torchaug_ext._ir.hashing import derive_seed, split_key
from torchaug_ext._runtime.keys import derive_key
from torchaug_ext.loading.cache import ImageCache
from torchaug_ext.loading.fetching import Skipped, fetch_samples
from torchaug_ext.loading.sampling import (
    BatchRequest,
    EpochState,
    OccurrenceCounter,
    generate_requests,
    get_rank_and_world_size,
    hash_indices,
)
from torchaug_ext.loading.worker import BatchWorker, report_skipped

_CPU = torch.device("cpu")
_INDEX_CHUNK_LENGTH = 256


class _SampleList(list[Any]):
    """Fetched samples, with their request and their dataset."""

    def __init__(self, request: BatchRequest, dataset: object) -> None:
        super().__init__(request.samples or ())
        self.request, self.dataset = request, dataset


class PipelineCollate:
    """Transforms and collates samples on the CPU. It holds those of a loader's options that determine a batch."""

    pipeline: Callable[..., Any]
    seed: int
    skip_bad_files = False
    user_function: Callable[[Any], Any] | None = None
    image_cache: ImageCache | None = None
    next_epoch = 0  # of a plain DataLoader

    def __init__(self, *, is_batched: bool) -> None:
        self.is_batched = is_batched
        self.arguments: dict[str, Any] = {}
        self._workers: dict[torch.device | None, tuple[tuple[object, ...], BatchWorker]] = {}

    def get_worker(self, device: torch.device | None) -> BatchWorker:
        """Return the worker for the present options. It is the same object until one of them is replaced."""
        options = self.pipeline, self.user_function, self.skip_bad_files, self.image_cache
        previous_options, worker = self._workers.get(device, ((), None))
        if worker is None or any(new is not old for new, old in zip(options, previous_options, strict=True)):
            worker = BatchWorker(
                self.pipeline,
                device,
                collate_fn=self.user_function,
                is_batched=self.is_batched,
                skips_bad_files=self.skip_bad_files,
                cache=self.image_cache,
            )
            self._workers[device] = options, worker
        return worker

    def draw_request(self, indices: list[Any]) -> BatchRequest:
        """Return a request with seeds from torch's generator, for samples whose epoch is unknown."""
        key = derive_seed(self.seed, get_rank_and_world_size()[0], derive_key(None))
        return BatchRequest(indices, split_key(key, len(indices)).tolist(), self.arguments)

    def __call__(self, samples: Any) -> Any:
        if isinstance(samples, _SampleList) and len(samples) == len(samples.request.samples or ()):
            request, dataset = (
                samples.request._replace(samples=list(samples) or samples.request.samples),
                samples.dataset,
            )
        else:
            values = list(samples) if self.is_batched else [samples]
            request, dataset = self.draw_request(list(range(len(values))))._replace(samples=values), None
        worker = self.get_worker(_CPU)
        result = worker.finish(worker.start(dataset, request), None, [])
        report_skipped(result.skipped)
        if result.error:
            result.error.reraise()
        if not result.has_batch:
            raise RuntimeError(f"Loader: all files of a batch are unreadable: {result.skipped}")
        return result.batch


class _Proxy:
    """Behaves as `__wrapped__`, also for `isinstance`."""

    __wrapped__: Any

    def __init__(self, wrapped: object, **attributes: object) -> None:
        vars(self).update(__wrapped__=wrapped, **attributes)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return object.__new__, (type(self),), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return unwrap_proxy(other) is self.__wrapped__ or self.__wrapped__ == unwrap_proxy(other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def _forward_epoch(self, epoch: int) -> None:
        if hasattr(self.__wrapped__, "set_epoch"):
            self.__wrapped__.set_epoch(epoch)


def unwrap_proxy(value: Any) -> Any:
    """Return the user's dataset or sampler for its proxy, and any other value itself."""
    return value.__wrapped__ if issubclass(type(value), _Proxy) else value


class _EpochContext(NamedTuple):
    arguments: dict[str, Any]
    substitutes: BatchRequest | None


class _SeededIndex(int):
    seed: int
    context: _EpochContext


class SamplerProxy(_Proxy):
    """Yields a sampler's indices. Those that are integers carry their seeds."""

    _dataset: Any
    _collate: PipelineCollate

    def __init__(self, sampler: object, dataset: object, collate: PipelineCollate) -> None:
        super().__init__(sampler, _dataset=dataset, _collate=collate, _received_epoch=None)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the seeds, and that of the sampler."""
        vars(self)["_received_epoch"] = self._collate.next_epoch = epoch
        self._forward_epoch(epoch)

    def pop_received_epoch(self) -> int | None:
        """Return the argument of the latest `set_epoch` since the last call."""
        epoch, vars(self)["_received_epoch"] = self._received_epoch, None
        return epoch

    def __iter__(self) -> Iterator[Any]:
        collate, sampler = self._collate, self.__wrapped__
        epoch_state = EpochState(collate.seed, collate.next_epoch, dict(collate.arguments))
        collate.next_epoch += 1
        chunks = BatchSampler(sampler, _INDEX_CHUNK_LENGTH, drop_last=False)
        # Every rank runs through the whole order, of which the framework then selects its part.
        requests = generate_requests(
            chunks, sampler, self._dataset, epoch_state, (0, 1), needs_substitutes=collate.skip_bad_files
        )
        return itertools.chain.from_iterable(map(_attach_seeds, requests))


def _attach_seeds(request: BatchRequest) -> Iterator[Any]:
    context = _EpochContext(request.arguments, request.substitutes)
    for index, seed in zip(request.indices, request.seeds, strict=True):
        if isinstance(index, int | np.integer):
            index = _SeededIndex(index)
            index.seed, index.context = seed, context
        yield index


class DatasetProxy(_Proxy):
    """A map-style dataset whose `__getitems__` keeps each sample's seed for `PipelineCollate`."""

    _collate: PipelineCollate

    def __init__(self, dataset: object, collate: PipelineCollate, *, is_persistent: bool) -> None:
        super().__init__(dataset, _collate=collate, _is_persistent=is_persistent, _received_epoch=None)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the seeds, and that of the dataset."""
        vars(self).update(_received_epoch=epoch, _count_repeats=OccurrenceCounter(None))
        self._collate.next_epoch = epoch
        self._forward_epoch(epoch)

    def __getitem__(self, index: object) -> Any:
        return self.__wrapped__[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__wrapped__)

    def __add__(self, other: object) -> Any:
        return self.__wrapped__ + unwrap_proxy(other)

    def _create_request(self, indices: list[Any]) -> BatchRequest:
        collate, plain_indices = self._collate, [int(each) if type(each) is _SeededIndex else each for each in indices]
        if indices and all(type(index) is _SeededIndex for index in indices):
            arguments, substitutes = indices[0].context
            seeds = [index.seed for index in indices]
            return BatchRequest(plain_indices, seeds, arguments, seeds[0], substitutes=substitutes)
        if self._received_epoch is None or (self._is_persistent and get_worker_info()):
            return collate.draw_request(plain_indices)
        keys, epoch_state = hash_indices(indices), EpochState(collate.seed, self._received_epoch, collate.arguments)
        seeds = epoch_state.derive_sample_seeds(keys, self._count_repeats(keys))
        return BatchRequest(plain_indices, seeds, collate.arguments)

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        request = self._create_request(list(indices))
        skipped: list[Skipped] = []
        fetched = fetch_samples(self.__wrapped__, request, skipped if self._collate.skip_bad_files else None)
        if skipped and not fetched.samples:  # the collate function fetches again, and then finds substitutes
            return _SampleList(request, self.__wrapped__)
        report_skipped(skipped)
        return _SampleList(fetched, self.__wrapped__)
