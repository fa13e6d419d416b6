"""The status that a native operator writes, and its conversion to a Python exception."""

import ctypes
import threading
from collections.abc import Callable

import torch

from torchaug_ext._ir.ops import STATUS_TEXT_LENGTH, ErrorCode


class DecodeError(ValueError):
    """The native decoder rejected the file that is input `input_index` of a plan."""

    def __init__(self, input_index: int, reason: str, is_damage: bool) -> None:
        super().__init__(input_index, reason, is_damage)
        self.is_damage = is_damage  # otherwise the file is valid, but beyond the decoder's limits
        self.input_index = input_index
        self.reason = reason


class Status(ctypes.Structure):
    """The layout of Status in csrc/binding/status.h."""

    _fields_ = (
        ("code", ctypes.c_int64),
        ("input_index", ctypes.c_int64),
        ("values", ctypes.c_double * 3),
        ("text", ctypes.c_char * STATUS_TEXT_LENGTH),
    )

    def create_exception(self) -> Exception:
        """Return the exception for a status whose code is not `ErrorCode.OK`."""
        text = self.text.decode(errors="replace")
        values = [f"{value:.15g}" for value in self.values]
        match self.code:
            case ErrorCode.INVALID_PLAN:
                return ValueError(f"malformed plan: {text}")
            case ErrorCode.INTEGER_OUT_OF_RANGE:
                value, low, high = values
                return ValueError(f"malformed plan: {text} requires an integer in [{low}, {high}], got {value}")
            case ErrorCode.TOO_MANY_PIXELS:
                height, width, limit = values
                return ValueError(f"malformed plan: {text} allows at most {limit} pixels, got {height}x{width}")
            case ErrorCode.DECODE_FAILED | ErrorCode.DECODE_UNSUPPORTED:
                return DecodeError(self.input_index, text, self.code == ErrorCode.DECODE_FAILED)
            case ErrorCode.OUT_OF_MEMORY:
                return MemoryError("torchaug_ext could not allocate the scratch memory of a native call")
            case _:
                return ValueError(text)


class _StatusBuffer(threading.local):
    """One reusable status per thread, and a tensor that shares its memory."""

    def __init__(self) -> None:
        self.status = Status()
        self.tensor = torch.frombuffer(self.status, dtype=torch.uint8)


_buffer = _StatusBuffer()


def call_operator(operator: Callable[..., None], *arguments: object) -> None:
    """Call a native operator whose last argument is a status tensor, and raise the failure that it reports."""
    operator(*arguments, _buffer.tensor)
    if _buffer.status.code:
        raise _buffer.status.create_exception()
