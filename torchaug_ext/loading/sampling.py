"""Converts the output of samplers to batch requests, which hold each sample's seed."""

import array
import collections
import contextlib
import copy
import hashlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from torchaug_ext._ir.hashing import MASK, KeyArray, derive_seed, derive_seeds
from torchaug_ext.loading import random_state
from torchaug_ext.loading.errors import CapturedError

SUBSTITUTE_COUNT = 64
_MAX_DENSE_COUNTS = 1 << 27  # a larger dataset's repeats are counted in a dict

type RepeatCounter = Callable[[KeyArray], KeyArray]  # from a batch's index keys to their earlier occurrences


class EpochState(NamedTuple):
    """The values that all batches of one epoch share."""

    seed: int
    epoch: int
    arguments: dict[str, Any]

    def derive_sample_seeds(self, index_keys: KeyArray, repeats: KeyArray) -> list[int]:
        """Return the seeds of the samples whose indices have occurred `repeats` times before in this epoch."""
        return derive_seeds(derive_seed(self.seed, self.epoch), index_keys, repeats).tolist()


class BatchRequest(NamedTuple):
    """The description of one batch."""

    indices: list[Any]  # for an iterable dataset, positions in the stream
    seeds: list[int]
    arguments: dict[str, Any]
    position: int = 0  # the number of earlier batches of its stream
    stream: int = 0  # each worker of an iterable dataset has its own
    samples: list[Any] | None = None  # set once they are fetched
    substitutes: "BatchRequest | None" = None  # the samples to use if all of its own are skipped
    error: CapturedError | None = None  # raised by an iterable dataset
    is_consumed: bool = False  # it precedes the position from which an iterable dataset resumes

    def select_rows(self, rows: Sequence[int]) -> "BatchRequest":
        """Return a request for the samples at `rows` of this one."""
        return self._replace(
            indices=[self.indices[row] for row in rows],
            seeds=[self.seeds[row] for row in rows],
            samples=None if self.samples is None else [self.samples[row] for row in rows],
        )


def get_rank_and_world_size() -> tuple[int, int]:
    """Return those of the default process group, or (0, 1) without one."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return (torch.distributed.get_rank(), torch.distributed.get_world_size()) if is_distributed else (0, 1)


def get_length(sized: Any) -> int | None:
    """Return `len(sized)`, or None if it has no length."""
    try:
        return len(sized)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _hash_index(index: Any) -> int:
    try:
        return operator.index(index) & MASK
    except TypeError:  # Python's own hash differs between processes
        return int.from_bytes(hashlib.blake2b(repr(index).encode(), digest_size=8).digest(), "little")


def hash_indices(indices: list[Any]) -> KeyArray:
    """Return a 64-bit key for each index. An integer is its own key."""
    try:
        return np.frombuffer(array.array("q", indices), np.uint64)
    except (TypeError, OverflowError):
        return np.array(list(map(_hash_index, indices)), np.uint64)


class OccurrenceCounter:
    """Counts how often each index key has occurred."""

    def __init__(self, dataset_length: int | None) -> None:
        # An array takes a twentieth of a dict's memory.
        self._dense = np.zeros(min(dataset_length or 0, _MAX_DENSE_COUNTS), np.uint32)
        self._sparse: collections.Counter[int] = collections.Counter()

    def __call__(self, keys: KeyArray) -> KeyArray:
        """Count `keys`, and return the number of earlier occurrences of each."""
        order = keys.argsort(kind="stable")
        counts = np.empty_like(keys)
        counts[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
        is_dense = keys < len(self._dense)
        counts[is_dense] += self._dense[keys[is_dense]]
        np.add.at(self._dense, keys[is_dense], np.uint32(1))
        if sparse_keys := keys[~is_dense].tolist():
            counts[~is_dense] += np.array([self._sparse[key] for key in sparse_keys], np.uint64)
            self._sparse.update(sparse_keys)
        return counts


class _ShardedCounter:
    """Counts the occurrences of a sharded sampler's indices over all ranks, without communication.

    A copy of the sampler with one replica yields the order that the ranks divide in turns. If this rank's indices
    turn out not to follow that order, only their occurrences on this rank are counted.
    """

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self._rank, self._replica_count = sampler.rank, sampler.num_replicas
        self._count_local, self._count_global = (OccurrenceCounter(get_length(dataset)) for _ in range(2))
        self._global_order: Iterator[Any] | None = None
        with contextlib.suppress(Exception), random_state.preserve_global_generators():
            shared = [dataset, *(getattr(sampler, name, None) for name in ("data_source", "dataset"))]
            shared = [each for each in shared if getattr(each, "__wrapped__", each) is dataset]
            unsharded = copy.deepcopy(sampler, {id(each): each for each in shared})
            unsharded.rank, unsharded.num_replicas = 0, 1
            for name, value in list(vars(unsharded).items()):
                if name.startswith("num_") and name.endswith("samples") and type(value) is int:
                    setattr(unsharded, name, value * self._replica_count)
            self._global_order = prefetch_items(iter(unsharded), 1)

    def __call__(self, keys: KeyArray) -> KeyArray:
        local_counts, shard = self._count_local(keys), slice(self._rank, None, self._replica_count)
        if self._global_order is not None:
            with contextlib.suppress(Exception):
                global_keys = hash_indices(list(itertools.islice(self._global_order, len(keys) * self._replica_count)))
                if np.array_equal(global_keys[shard], keys):
                    return self._count_global(global_keys)[shard]
            self._global_order = None
        return local_counts


def is_sharded(sampler: object) -> bool:
    """Return whether `sampler` yields one rank's part of an order, as `DistributedSampler` does."""
    rank, replica_count = getattr(sampler, "rank", None), getattr(sampler, "num_replicas", None)
    return isinstance(rank, int) and isinstance(replica_count, int) and 0 <= rank < replica_count


def _never_repeats(sampler: object) -> bool:
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) <= len(sampler.data_source)
    return type(sampler) in (SequentialSampler, range)


def _create_repeat_counter(batches: Any, sampler: Any, dataset: Any, rank: int, world_size: int) -> RepeatCounter:
    """Return the function that numbers the occurrences of the indices of `batches` in one epoch."""
    keeps_order = type(batches) is BatchSampler  # another class may reorder or repeat the sampler's indices
    if keeps_order and type(sampler) is DistributedSampler:  # it repeats indices only as padding
        global_positions = itertools.count(sampler.rank, sampler.num_replicas)
        length = len(sampler.dataset)  # type: ignore[arg-type]
        return lambda keys: np.fromiter(global_positions, np.uint64, len(keys)) // np.uint64(length)
    if is_sharded(sampler):
        return _ShardedCounter(sampler, dataset) if sampler.num_replicas > 1 else OccurrenceCounter(get_length(dataset))
    count: RepeatCounter = np.zeros_like
    if not (keeps_order and _never_repeats(sampler)):
        count = OccurrenceCounter(get_length(dataset))
    # Other ranks may have the same indices, so each rank has its own numbers.
    return lambda keys: count(keys) * np.uint64(world_size) + np.uint64(rank)


def create_generator(seed: int) -> torch.Generator:
    """Return a generator on the default device, on which torch's samplers allocate."""
    return torch.Generator(torch.get_default_device()).manual_seed(seed)


def _iterate_seeded(batches: Iterable[Any], sampler: Any, seed: int) -> Iterator[Any]:
    """Yield `batches`. If `sampler.generator` is None, it is a seeded generator only while `batches` runs."""
    if getattr(sampler, "generator", True) is not None:
        yield from batches
        return
    generator, iterator = create_generator(seed), None
    while True:
        sampler.generator = generator
        try:
            iterator = iter(batches) if iterator is None else iterator
            batch = next(iterator)
        except StopIteration:
            return
        finally:
            sampler.generator = None
        yield batch


def derive_order_seed(epoch_state: EpochState, rank: int) -> int:
    """Return the seed of a sampler that has no generator."""
    return derive_seed(epoch_state.seed, epoch_state.epoch, rank) >> 1


def generate_requests(
    batches: Iterable[Iterable[Any]],
    sampler: object,
    dataset: object,
    epoch_state: EpochState,
    rank_and_world_size: tuple[int, int],
    *,
    needs_substitutes: bool,
) -> Iterator[BatchRequest]:
    """Yield a request for each list of indices of `batches`, which come from `sampler`."""
    count_repeats = _create_repeat_counter(batches, sampler, dataset, *rank_and_world_size)
    order_seed = derive_order_seed(epoch_state, rank_and_world_size[0])
    index_lists: Iterator[list[Any]] = map(list, _iterate_seeded(batches, sampler, order_seed))
    substitutes = None
    if needs_substitutes:
        index_lists, lookahead = itertools.tee(index_lists)
        first_indices = list(itertools.islice(itertools.chain.from_iterable(lookahead), SUBSTITUTE_COUNT))
        substitutes = BatchRequest(first_indices, [], epoch_state.arguments)
        del lookahead  # it would retain every later batch
    last_position = (get_length(batches) or 0) - 1
    for position in itertools.count():
        if (indices := next(index_lists, None)) is None:
            return
        if position == last_position:
            # Samplers consume random numbers after their last index, and a checkpoint must include that.
            index_lists = prefetch_items(index_lists, 1)
        keys = hash_indices(indices)
        seeds = epoch_state.derive_sample_seeds(keys, count_repeats(keys))
        yield BatchRequest(indices, seeds, epoch_state.arguments, position, substitutes=substitutes)


def prefetch_items[Item](iterator: Iterator[Item], count: int) -> Iterator[Item]:
    """Advance `iterator` by `count` items now, and return an iterator over all its items."""
    return itertools.chain(list(itertools.islice(iterator, count)), iterator)
