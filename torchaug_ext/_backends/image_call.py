"""One native call that evaluates a program for one image and runs its plan.

A kernel evicts the interpreter and torch's dispatcher from the CPU's caches. This call avoids most of both.
"""

import ctypes
import functools
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from torchaug_ext._ir.fragment import Store
from torchaug_ext._ir.plan import DTYPE_CODES, OutputSpec
from torchaug_ext._ir.program import Program
from torchaug_ext._memory import pool
from torchaug_ext._native import cpu_library

_MAX_RANK = 4


@functools.cache
def _load_function() -> Callable[[bytes, bytes], int]:
    return ctypes.CDLL(str(cpu_library.LIBRARY)).torchaug_run_image


class ImageCall:
    """A program that maps a CPU tensor of `dtype` to the output of `store`, which has the same frames."""

    __slots__ = ("_bound_call", "_code", "_function", "_is_float", "_pack_arguments")

    def __init__(self, program: Program, dtype: torch.dtype, store: Store, isa: str) -> None:
        self._function, self._is_float = _load_function(), dtype.is_floating_point
        self._code = ctypes.create_string_buffer(program.code)
        rank = len(store.leading_shape) + 2
        # The layouts are those of csrc/cpu/image_call.cpp.
        self._bound_call = struct.pack(
            "P8q16s",
            ctypes.addressof(self._code),
            len(program.code) // 8,
            program.max_plan_length,
            program.max_plan_length + 1 + program.input_count + program.result_count,
            *(rank, DTYPE_CODES[dtype], DTYPE_CODES[store.dtype], store.leading_shape[-1], store.channels_last),
            isa.encode(),
        )
        self._pack_arguments = struct.Struct(f"QPP{2 + 2 * rank}q{16 * (_MAX_RANK - rank)}x").pack

    def run(self, key: int, image: Tensor, shape: tuple[int, ...], spec: OutputSpec) -> Tensor | None:
        """Return the result for `image`, which has `shape`, or None if the call must go through a plan."""
        if self._is_float and image.is_neg():
            return None
        output = pool.allocate(spec)
        arguments = self._pack_arguments(
            key, image.data_ptr(), output.data_ptr(), *spec.shape[-2:], *shape, *image.stride()
        )
        return output if self._function(self._bound_call, arguments) else None
