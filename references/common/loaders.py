"""Creates the loaders, sharded over the processes."""

import argparse
from collections.abc import Iterable
from typing import Any

from torch.utils.data import DistributedSampler
from tqdm import tqdm

import torchaug_ext as T
from references.common.processes import is_main_process
from torchaug_ext.loading.sampling import get_rank_and_world_size


def _create_loader(dataset: Any, pipeline: T.Compose, options: argparse.Namespace, **batching: Any) -> T.Loader:
    worker_options = {"num_workers": options.workers, "persistent_workers": options.workers > 0}
    if options.threads:
        worker_options = {"num_threads": options.threads}
    return T.Loader(dataset, pipeline, device=options.device, seed=options.seed, **worker_options, **batching)


def create_training_loader(dataset: Any, pipeline: T.Compose, options: argparse.Namespace) -> T.Loader:
    """Return a shuffling loader that drops the last incomplete batch."""
    rank, world_size = get_rank_and_world_size()
    sampler: Any = DistributedSampler(dataset, world_size, rank, seed=options.seed)
    if len(sampler) < options.batch_size:
        raise SystemExit(f"a process has {len(sampler)} samples, too few for a batch of {options.batch_size}")
    batching = {"sampler": sampler, "batch_size": options.batch_size, "drop_last": True}
    return _create_loader(dataset, pipeline, options, cache=options.cache, **batching)


def create_evaluation_loader(
    dataset: Any, pipeline: T.Compose, options: argparse.Namespace, batch_size: int
) -> T.Loader:
    """Return a loader that assigns each sample to exactly one rank. A DistributedSampler would repeat some."""
    rank, world_size = get_rank_and_world_size()
    return _create_loader(
        dataset, pipeline, options, sampler=range(rank, len(dataset), world_size), batch_size=batch_size
    )


def add_progress_bar(loader: Iterable[Any], title: str, first_step: int = 0) -> Any:
    """Wrap `loader` in a progress bar, which only rank 0 displays."""
    return tqdm(loader, title, initial=first_step, leave=False, disable=not is_main_process())
