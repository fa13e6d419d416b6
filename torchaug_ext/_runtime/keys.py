"""Converts seeds to the keys of samples, and draws keys from torch's generator."""

import array
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import SupportsIndex, cast

import numpy as np
import torch

from torchaug_ext import _compat
from torchaug_ext._ir.hashing import MASK, POSITION_STRIDE, KeyArray, hash_array, hash_bits, split_key

type Seed = SupportsIndex | Sequence[SupportsIndex] | np.ndarray | torch.Tensor | None  # only a batch takes several

_generator_lock = threading.RLock()
_drawn_key = array.array("q", [0])  # reading a tensor through its buffer avoids two slow calls
with torch.inference_mode(False):
    _drawn_key_tensor = torch.frombuffer(_drawn_key, dtype=torch.int64)


def _replace_lock() -> None:
    global _generator_lock
    _generator_lock = threading.RLock()


os.register_at_fork(after_in_child=_replace_lock)  # the thread that held it is not in the child


class DrawnKey(int):
    """A number from torch's generator, passed in place of a seed. It is the key as it is."""


class DeferredSeed:
    """A seed that is computed only if a step draws."""

    def __init__(self, get_seed: Callable[[], int]) -> None:
        self._get_seed = get_seed

    def __index__(self) -> int:
        return self._get_seed()


def needs_validation(seed: object) -> bool:
    """Return whether `seed` is the caller's, which is an error if invalid even where no step draws."""
    return seed is not None and type(seed) is not DeferredSeed


def _validate_seed(seed: object) -> int:
    try:
        return operator.index(cast(SupportsIndex, seed)) & MASK
    except TypeError:
        raise TypeError(f"seed must be an integer, got {seed!r}") from None


def derive_key(seed: Seed) -> int:
    """Return the key of one sample. Without a seed, torch's default generator provides it."""
    if seed is not None:
        return seed if type(seed) is DrawnKey else hash_bits(_validate_seed(seed) + POSITION_STRIDE & MASK)
    if torch.compiler.is_exporting():
        raise RuntimeError(
            "torch.export would store one draw of a random pipeline as constants; pass seed= to accept that"
        )
    if _compat.is_func_transform_active():  # torch.func forbids writing to a captured tensor
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
    with _generator_lock:
        _drawn_key_tensor.random_()
        return _drawn_key[0]


def derive_batch_keys(seed: Seed, count: int) -> KeyArray:
    """Return the keys of `count` samples, from one seed, none, or one for each sample."""
    seeds = seed.tolist() if isinstance(seed, np.ndarray | torch.Tensor) else seed
    if seeds is None or not isinstance(seeds, Sequence):
        return split_key(derive_key(seeds), count)
    if len(seeds) != count:
        raise ValueError(f"got {len(seeds)} seeds for {count} samples; pass one seed, or one for each sample")
    try:
        values = array.array("Q", cast(list[int], list(seeds)))
    except (TypeError, OverflowError):  # a seed is invalid, or has to be reduced to 64 bits
        values = array.array("Q", map(_validate_seed, seeds))
    return hash_array(np.frombuffer(values, np.uint64) + POSITION_STRIDE)
