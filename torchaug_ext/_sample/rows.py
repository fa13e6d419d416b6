"""Counts and selects the rows of a field that has one for each instance."""

from collections.abc import Sequence
from typing import overload

import numpy as np
import torch
from torch import Tensor

from torchaug_ext._memory.transfer import move_tensor
from torchaug_ext._sample.tree import SampleValue


def count_rows(value: SampleValue) -> int | None:
    """Return the length of a list, a tuple, or a tensor or an array that is no scalar. Otherwise return None."""
    if isinstance(value, (Tensor, np.ndarray)):
        shape = value.shape  # `len` of a TVTensor is several times as slow
        return shape[0] if shape else None
    return len(value) if isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0 else None


@overload
def select_rows(field: Tensor, indices: np.ndarray) -> Tensor: ...
@overload
def select_rows(field: np.ndarray, indices: np.ndarray) -> np.ndarray: ...
@overload
def select_rows[Row](field: Sequence[Row], indices: np.ndarray) -> list[Row]: ...
def select_rows(field: SampleValue, indices: np.ndarray) -> object:
    """Return the rows of `field` at the int64 `indices`."""
    if isinstance(field, Tensor):  # `field[indices]` takes several times as long
        return field.index_select(0, move_tensor(torch.from_numpy(indices), field.device))
    return field[indices] if hasattr(field, "ndim") else [field[index] for index in indices.tolist()]
