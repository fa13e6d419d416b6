"""Converts an iterable dataset to batch requests."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterDataPipe, get_worker_info, graph_settings

from torchaug_ext._ir.hashing import derive_seed
from torchaug_ext.loading.errors import CapturedError, iterate_until_cancelled
from torchaug_ext.loading.sampling import SUBSTITUTE_COUNT, BatchRequest, EpochState


class StreamSettings(NamedTuple):
    """What each worker of an iterable dataset needs for one epoch."""

    epoch_state: EpochState
    dataset_epoch: int | None  # the argument of `set_epoch` for a worker's copy of the dataset
    batch_size: int
    drop_last: bool
    rank: int
    world_size: int
    needs_substitutes: bool
    shuffle_seed: int  # of a DataPipe, and equal on all ranks
    consumed_counts: tuple[int, ...] = ()  # by stream: the batches that precede the resumed position


def share_shuffle_seed(dataset: Any, seed: int, world_size: int) -> int:
    """Return rank 0's `seed` for a DataPipe, whose shards are disjoint only if all ranks shuffle alike."""
    seeds = [seed]
    if isinstance(dataset, IterDataPipe) and world_size > 1:
        torch.distributed.broadcast_object_list(seeds)
    return seeds[0]


class StreamReader(Iterator[BatchRequest]):
    """The requests of this worker's stream, with their samples. It is no generator, so it continues after an error."""

    def __init__(self, dataset: Any, settings: StreamSettings, *, is_in_worker: bool) -> None:
        worker = get_worker_info() if is_in_worker else None
        self._stream, stream_count = (worker.id, worker.num_workers) if worker else (0, 1)
        if worker and settings.dataset_epoch is not None and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(settings.dataset_epoch)
        if isinstance(dataset, IterDataPipe):
            shard = self._stream * settings.world_size + settings.rank
            graph_settings.apply_sharding(dataset, stream_count * settings.world_size, shard)
            graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(settings.shuffle_seed))
        self._dataset, self._settings = dataset, settings
        self._samples: Iterator[tuple[int, Any]] | None = None
        self._substitutes: BatchRequest | None = None
        self._positions = itertools.count()

    def _read_batch(self) -> list[tuple[int, Any]]:
        """Return the next batch's samples, each after its position."""
        if self._samples is None:
            self._samples = iter(())  # in case `iter` raises
            self._samples = enumerate(self._dataset)
            if self._settings.needs_substitutes:
                first: list[tuple[int, Any]] = []
                try:
                    first.extend(itertools.islice(self._samples, SUBSTITUTE_COUNT))
                finally:
                    self._samples = itertools.chain(first, self._samples)
                    self._substitutes = self._create_request(first)
        return list(iterate_until_cancelled(itertools.islice(self._samples, self._settings.batch_size)))

    def _create_request(self, batch: list[tuple[int, Any]]) -> BatchRequest:
        indices, epoch_state = [index for index, _ in batch], self._settings.epoch_state
        stream_keys = np.full(len(indices), derive_seed(self._settings.rank, self._stream), np.uint64)
        seeds = epoch_state.derive_sample_seeds(np.array(indices, np.uint64), stream_keys)
        samples = [sample for _, sample in batch]
        return BatchRequest(indices, seeds, epoch_state.arguments, samples=samples, substitutes=self._substitutes)

    def __next__(self) -> BatchRequest:
        settings, position = self._settings, next(self._positions)
        empty = BatchRequest([], [], {}, position, self._stream)
        if position < settings.consumed_counts[self._stream]:
            with contextlib.suppress(Exception):  # it was raised before the checkpoint
                self._read_batch()
            return empty._replace(is_consumed=True)
        try:
            batch = self._read_batch()
        except Exception as error:
            return empty._replace(error=CapturedError(error))
        if len(batch) < settings.batch_size:
            self._samples = iter(())
            if not batch or settings.drop_last:
                raise StopIteration
        return self._create_request(batch)._replace(position=position, stream=self._stream)
