"""Process setup and collectives, for one process or for several under torchrun."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from torchaug_ext.loading.sampling import get_rank_and_world_size


@contextlib.contextmanager
def initialize_process(options: argparse.Namespace, generate_dataset: Callable[[Path, int], None]) -> Iterator[None]:
    """Join the process group, if any, and resolve `options.device` and `options.data_path`."""
    with contextlib.ExitStack() as exit_stack:
        options.device = torch.device(options.device)
        if options.device.type == "cuda":
            options.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", options.device.index or 0)))
            torch.cuda.set_device(options.device)
        if "RANK" in os.environ:
            distributed.init_process_group("nccl" if options.device.type == "cuda" else "gloo")
            exit_stack.callback(distributed.destroy_process_group)
        if options.data_path is None:  # each process generates an identical copy
            options.data_path = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
            generate_dataset(options.data_path, options.generated_samples)
        torch.manual_seed(options.seed)
        yield


def is_main_process() -> bool:
    """Return whether this is rank 0, which prints and saves."""
    return get_rank_and_world_size()[0] == 0


def gather_items(items: list[Any]) -> list[Any]:
    """Return the concatenated `items` of all ranks, on every rank."""
    if not distributed.is_initialized():
        return items
    items_by_rank: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(items_by_rank, items)
    return [item for rank_items in items_by_rank for item in rank_items]
