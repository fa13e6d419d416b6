"""Saves and restores the random generators that a sampler may use."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

type RandomState = dict[str, Any]  # loads with `weights_only=True`


def capture_state(generators: Sequence[torch.Generator]) -> RandomState:
    """Return the states of `generators`, and of the global generators of torch, NumPy and Python."""
    name, key, *numpy_rest = np.random.get_state()
    version, words, gauss_next = random.getstate()
    return {
        "generators": [generator.get_state().numpy().tobytes().hex() for generator in generators],
        "initial_seeds": [generator.initial_seed() for generator in (*generators, torch.default_generator)],
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
        "numpy": [name, np.asarray(key, np.uint32).tobytes().hex(), *numpy_rest],
        "python": [version, np.array(words, np.uint32).tobytes().hex(), gauss_next],
    }


def _parse_bytes(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)


def _parse_words(text: str) -> list[int]:
    return np.frombuffer(bytes.fromhex(text), np.uint32).tolist()


def restore_generators(state: RandomState, generators: Sequence[torch.Generator], *, is_same_rank: bool) -> None:
    """Restore `generators`. Another rank's state applies only to those that were seeded as on that rank."""
    if len(generators) != len(state["generators"]):
        raise ValueError(
            f"Loader.load_state_dict: the state is of a loader with {len(state['generators'])} generators in its "
            f"generator and sampler arguments, and this one has {len(generators)}"
        )
    for generator, text, initial_seed in zip(generators, state["generators"], state["initial_seeds"], strict=False):
        if is_same_rank or generator.initial_seed() == initial_seed:
            generator.set_state(_parse_bytes(text))


def restore_global_generators(state: RandomState, *, is_same_rank: bool = True) -> None:
    """Restore the global generators of torch, NumPy and Python, under the same condition."""
    if not is_same_rank and torch.initial_seed() != state["initial_seeds"][-1]:
        return
    torch.set_rng_state(_parse_bytes(state["torch"]))
    name, key, position, has_gauss, gauss = state["numpy"]
    np.random.set_state((name, np.array(_parse_words(key), np.uint32), position, has_gauss, gauss))
    version, words, gauss_next = state["python"]
    random.setstate((version, tuple(_parse_words(words)), gauss_next))


@contextlib.contextmanager
def preserve_global_generators() -> Iterator[None]:
    """Restore the global generators on exit."""
    state = capture_state([])
    try:
        yield
    finally:
        restore_global_generators(state)
