"""The position within an epoch, and its form in a checkpoint."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Self

from torchaug_ext.loading import random_state
from torchaug_ext.loading.random_state import RandomState
from torchaug_ext.loading.sampling import BatchRequest, prefetch_items
from torchaug_ext.loading.worker import WorkerResult, compute_checksum

STATE_VERSION = 1


@dataclasses.dataclass
class Progress:
    """The batches of one epoch that the caller has received. Its fields load with `weights_only=True`."""

    seed: int
    epoch: int
    sampler_epoch: int
    rank: int
    random_state: RandomState  # before the sampler started
    batch_counts: list[int]  # by stream: the length of the prefix of consumed batches
    unordered_positions: list[int] = dataclasses.field(default_factory=list)  # consumed beyond the prefix
    sample_count: int = 0
    checksum: int = 0  # of the consumed batches
    is_started: bool = False

    def contains(self, position: int, stream: int) -> bool:
        """Return whether that batch has been consumed."""
        return position < self.batch_counts[stream] or position in self.unordered_positions

    def get_batch_count(self) -> int:
        """Return the number of consumed batches."""
        return sum(self.batch_counts) + len(self.unordered_positions)

    def record(self, result: WorkerResult) -> None:
        """Count the batch of `result` as consumed. Only a map-style dataset's may be out of order."""
        self.sample_count += result.sample_count
        self.checksum ^= result.checksum
        self.unordered_positions.append(result.position)
        while self.batch_counts[result.stream] in self.unordered_positions:
            self.unordered_positions.remove(self.batch_counts[result.stream])
            self.batch_counts[result.stream] += 1

    def to_state_dict(self) -> dict[str, Any]:
        """Return a copy as plain data."""
        return {"version": STATE_VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """Validate and copy the result of `to_state_dict`."""
        if not isinstance(state, Mapping):
            raise TypeError(f"Loader.load_state_dict: state must be a dict, got {type(state).__name__}")
        if state.get("version") != STATE_VERSION:
            raise ValueError(
                f"Loader.load_state_dict: state['version'] must be {STATE_VERSION}, got {state.get('version')!r}; "
                "pass the result of Loader.state_dict() of this or an earlier release"
            )
        values = {}
        for field in dataclasses.fields(cls):
            if field.name not in state:
                raise ValueError(f"Loader.load_state_dict: state has no {field.name!r}")
            value = values[field.name] = copy.deepcopy(state[field.name])
            is_list = field.type == list[int]
            integers = value if is_list else [value] if field.type is int else []
            are_integers = isinstance(integers, list) and all(isinstance(each, int) for each in integers)
            if not are_integers or (is_list and min(integers, default=0) < 0):
                expected = "a list of non-negative integers" if is_list else "an integer"
                raise ValueError(f"Loader.load_state_dict: state[{field.name!r}] must be {expected}, got {value!r}")
        return cls(**values)


def skip_consumed_requests(
    requests: Iterator[BatchRequest], progress: Progress, *, is_same_rank: bool
) -> Iterator[BatchRequest]:
    """Replay the sampler up to `progress` without loading a sample, and return the remaining requests."""
    end = max([progress.batch_counts[0], *(position + 1 for position in progress.unordered_positions)])
    checksum, remaining = 0, []
    with random_state.preserve_global_generators():
        random_state.restore_global_generators(progress.random_state, is_same_rank=is_same_rank)
        for request in itertools.islice(requests, end):
            if progress.contains(request.position, 0):
                checksum ^= compute_checksum(request)
            else:
                remaining.append(request)
        requests = prefetch_items(requests, 1)
    if is_same_rank and checksum != progress.checksum:
        raise ValueError(
            f"Loader: cannot resume after batch {end} of epoch {progress.epoch}, since the earlier batches had other "
            "indices. Use the same dataset, batch_size, sampler and number of ranks, and a sampler whose order "
            "follows from its epoch or its generator; or call set_epoch to start the next epoch"
        )
    progress.checksum = checksum  # a checkpoint may hold only rank 0's state
    return itertools.chain(remaining, requests)
