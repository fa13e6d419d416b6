"""The buffer in which each thread's latest plan is written, so that a call allocates no tensor for its records."""

import ctypes
import struct
import threading
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

type Records = tuple[NDArray[np.float64], torch.Tensor]  # a plan's records, and a tensor that starts with them


class Workspace:
    """Float64 memory, in each of the forms that its users take."""

    __slots__ = ("address", "array", "length", "memory", "tensor")

    def __init__(self, length: int) -> None:
        self.length = length
        self.array = np.empty(length)
        self.memory = self.array.data  # exporting the array's buffer in every call would be slower
        self.address = ctypes.c_void_p(self.array.ctypes.data)
        self.tensor = torch.frombuffer(self.array, dtype=torch.float64)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.workspace = Workspace(4096)


thread_state = _ThreadState()


def write_records(numbers: Sequence[float]) -> Records:
    """Write `numbers` to the start of this thread's workspace. They are valid until its next use."""
    workspace, length = thread_state.workspace, len(numbers)
    if workspace.length < length:
        workspace = thread_state.workspace = Workspace(2 * length)
    struct.pack_into(f"{length}d", workspace.memory, 0, *numbers)
    return workspace.array[:length], workspace.tensor
