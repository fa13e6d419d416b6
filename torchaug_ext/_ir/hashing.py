"""Counter-based randomness: a value is a hash of a sample's key and the position of the decision.

So a sample's parameters depend on no batch, thread, worker or device.
"""

import functools

import numpy as np
from numpy.typing import NDArray

type KeyArray = NDArray[np.uint64]

MASK = 2**64 - 1
# SplitMix64's increment and multipliers.
POSITION_STRIDE = 0x9E3779B97F4A7C15
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9
_SECOND_MULTIPLIER = 0x94D049BB133111EB
ATTEMPT_STRIDE = _FIRST_MULTIPLIER
# Positions in nested scopes are a polynomial in this odd number, so that different paths have different positions.
NESTING_MULTIPLIER = 0xD1342543DE82EF95
_ARRAY_ROUNDS = ((np.uint64(30), np.uint64(_FIRST_MULTIPLIER)), (np.uint64(27), np.uint64(_SECOND_MULTIPLIER)))


def hash_bits(bits: int) -> int:
    """Apply SplitMix64's finalizer without its last shift, which only affects the lowest bits."""
    bits = (bits ^ bits >> 30) * _FIRST_MULTIPLIER & MASK
    return (bits ^ bits >> 27) * _SECOND_MULTIPLIER & MASK


def hash_array(bits: KeyArray) -> KeyArray:
    """Apply `hash_bits` to each element, in place."""
    for shift, multiplier in _ARRAY_ROUNDS:
        bits ^= bits >> shift
        bits *= multiplier
    return bits


def derive_seed(*numbers: int) -> int:
    """Combine several integers into one 64-bit seed."""
    seed = 0
    for number in numbers:
        seed = hash_bits((seed ^ seed >> 31) * NESTING_MULTIPLIER + int(number) + POSITION_STRIDE & MASK)
    return seed


def derive_seeds(prefix: int, *columns: KeyArray) -> KeyArray:
    """Continue `derive_seed` from its result `prefix` with each row of `columns`."""
    seeds = np.full(len(columns[0]), prefix, np.uint64)
    for column in columns:
        seeds = hash_array((seeds ^ seeds >> 31) * NESTING_MULTIPLIER + column + POSITION_STRIDE)
    return seeds


@functools.lru_cache(maxsize=16)
def _get_key_offsets(count: int) -> KeyArray:
    return np.arange(1, count + 1, dtype=np.uint64) * np.uint64(NESTING_MULTIPLIER)


def split_key(key: int, count: int) -> KeyArray:
    """Derive the keys of `count` samples from one key."""
    return hash_array(_get_key_offsets(count) + np.uint64(key & MASK))


def combine_keys(keys: KeyArray) -> int:
    """Derive the key of the decisions that a whole batch shares."""
    return hash_bits(int((keys ^ split_key(0, len(keys))).sum()))
