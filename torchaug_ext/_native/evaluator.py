"""Runs programs with the native evaluator. ctypes calls it in a fraction of the time that an operator would take."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from torchaug_ext._ir.hashing import KeyArray
from torchaug_ext._ir.instructions import Status
from torchaug_ext._ir.program import Program
from torchaug_ext._native import cpu_library
from torchaug_ext._native.workspace import Records, Workspace, thread_state

type Column = float | NDArray[np.float64]  # one value for all samples, or one for each


def is_available() -> bool:
    """Return whether the library that holds the evaluator is loaded."""
    return bool(cpu_library.list_isas())


@functools.cache
def load_function() -> Callable[..., int]:
    """Return `torchaug_evaluate`. It holds the GIL, since reacquiring that could take longer than the call."""
    function = ctypes.PyDLL(str(cpu_library.LIBRARY)).torchaug_evaluate
    function.argtypes = ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_bool, ctypes.c_void_p, ctypes.c_int64
    function.restype = ctypes.c_int64
    return function


class Evaluator:
    """Evaluates one program. What it returns is valid until the next evaluation on the same thread."""

    __slots__ = ("_function", "_pack_sample", "_sample_length", "_word_count", "program")

    def __init__(self, program: Program) -> None:
        self.program = program
        self._function = load_function()
        self._word_count = len(program.code) // 8
        self._sample_length = program.max_plan_length + 1 + program.input_count + program.result_count
        self._pack_sample = struct.Struct(f"Q{program.input_count}d").pack_into

    def write_plan(self, keys: int | KeyArray, inputs: Sequence[Column], split_count: int = 0) -> Records | None:
        """Return the records and a tensor that starts with them, or None if a check fails for some sample.

        With `split_count`, that many samples share `inputs`, and their keys are `split_key(keys, split_count)`.
        """
        program, workspace = self.program, thread_state.workspace
        count = (split_count or 1) if isinstance(keys, int) else len(keys)
        if workspace.length < count * self._sample_length:
            workspace = thread_state.workspace = Workspace(count * self._sample_length)
        start = count * program.max_plan_length
        if isinstance(keys, int):
            self._pack_sample(workspace.memory, 8 * start, keys, *inputs)
        else:
            columns = workspace.array[start : start + count * (1 + len(inputs))].reshape(-1, count)
            columns[0] = keys.view(np.float64)
            for index, column in enumerate(inputs, 1):
                columns[index] = column
        length = self._function(program.code, self._word_count, count, split_count, workspace.address, workspace.length)
        if length >= 0:
            return workspace.array[:length], workspace.tensor
        if length == Status.CHECK_FAILED:
            return None
        if length == Status.OUT_OF_MEMORY:
            raise MemoryError("torchaug_ext could not allocate the evaluator's registers")
        raise ValueError(f"the evaluator rejected a program of {self._word_count} words: {Status(length).name}")

    def compute_results(self, keys: int | KeyArray, inputs: Sequence[Column]) -> Sequence[Column] | None:
        """Evaluate the program and return its results, or None if a check fails for some sample."""
        return None if self.write_plan(keys, inputs) is None else self.read_results(keys)

    def read_results(self, keys: int | KeyArray) -> Sequence[Column]:
        """Return the last evaluation's results: a number for each, or a column if `keys` is an array."""
        count = 1 if isinstance(keys, int) else len(keys)
        end = count * self._sample_length
        results = thread_state.workspace.array[end - count * self.program.result_count : end]
        return results.tolist() if isinstance(keys, int) else list(results.reshape(-1, count).copy())
