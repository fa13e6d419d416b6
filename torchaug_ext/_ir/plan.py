"""Plans: the concrete operations of a call, as one flat array of records that any back end can run."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from enum import IntEnum
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchaug_ext._ir.ops import HEADER_LENGTH, Border, DType, Filter, Op, PadMode

TORCH_DTYPES: dict[DType, torch.dtype] = {code: getattr(torch, code.name.lower()) for code in DType}
DTYPE_CODES = {dtype: code for code, dtype in TORCH_DTYPES.items()}

_OPS = list(Op)
_ENUM_FIELDS: dict[str, type[IntEnum]] = {
    "filter": Filter,
    "mode": PadMode,
    "border": Border,
    "dtype": DType,
}


def get_max_value(dtype: torch.dtype) -> int:
    """The top of the dtype's range for images."""
    return 1 if dtype.is_floating_point or dtype is torch.bool else torch.iinfo(dtype).max


class OutputSpec(NamedTuple):
    """A tensor that a plan fills."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool

    def dense_shape(self) -> tuple[int, ...]:
        """The shape in the order of memory."""
        return (*self.shape[:-3], *self.shape[-2:], self.shape[-3]) if self.channels_last else self.shape

    def byte_count(self) -> int:
        """How much memory it takes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def arrange(self, dense: torch.Tensor) -> torch.Tensor:
        """A tensor of `dense_shape` as one of `shape`."""
        return dense.movedim(-1, -3) if self.channels_last else dense


type Allocator = Callable[[OutputSpec], torch.Tensor]


class RangeCheck(NamedTuple):
    """What the error names if an input on a GPU fails its `Op.CHECK_RANGE`."""

    transform_name: str
    sample: int | None


class Step(NamedTuple):
    """One record of a plan."""

    op: Op
    buffer: int
    parameters: list[float]

    def arguments(self) -> dict[str, Any]:
        """The parameters by name, with integers as ints and codes as their enums."""
        numbers = [int(value) if value.is_integer() else value for value in self.parameters]
        named: dict[str, Any] = {}
        for index, field in enumerate(self.op.fields):
            if field.startswith("*"):
                named[field[1:]] = self.parameters[index:]
            else:
                named[field] = _ENUM_FIELDS[field](int(numbers[index])) if field in _ENUM_FIELDS else numbers[index]
        return named

    def __str__(self) -> str:
        shown = (f"{name}={_show(value)}" for name, value in self.arguments().items())
        return f"{self.op.name.lower()}({', '.join(shown)})"


def _show(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_show, value))}]"
    if isinstance(value, IntEnum):
        return value.name.lower()
    return f"{value:.6g}" if isinstance(value, float) else str(value)


class Plan(NamedTuple):
    """Concrete records, with their tensors and the name of their back end."""

    records: NDArray[np.float64]
    inputs: list[torch.Tensor]
    devices: list[torch.device]  # where the operations on each input run
    outputs: list[OutputSpec]
    backend: str
    # If set, `records` is the start of this tensor, which the thread's next evaluation overwrites.
    workspace: torch.Tensor | None = None
    moves: bool = False  # some input is not on its device yet
    files: Mapping[int, tuple[Any, int | None]] = MappingProxyType({})  # by input: a LoadedImageFile and its sample
    range_checks: Sequence[RangeCheck] = ()  # by slot
    range_report: torch.Tensor | None = None  # float32 in pinned memory, by slot
    is_eager: bool = False  # the parameters were computed in Python, not by a traced program
    target_buffers: Container[int] = ()  # those that hold masks or flow
    earlier: Sequence["Plan | str"] = ()  # the plans and the calls of external code that came before

    def get_numbers(self) -> torch.Tensor:
        """Return a float64 tensor whose first `len(records)` elements are the records."""
        return torch.from_numpy(self.records) if self.workspace is None else self.workspace

    def detach_records(self) -> "Plan":
        """Return a plan that owns its records, and so can be kept or pickled."""
        return self._replace(records=self.records.copy(), workspace=None, files=dict(self.files))

    def steps(self) -> Iterator[Step]:
        """Yield the records in the order of execution."""
        numbers, start = self.records.tolist(), 0
        while start < len(numbers):
            op, buffer, count = map(int, numbers[start : start + HEADER_LENGTH])
            start += HEADER_LENGTH + count
            yield Step(_OPS[op], buffer, numbers[start - count : start])

    def __str__(self) -> str:
        lines = [str(part) for part in self.earlier]
        if len(self.records) or not lines:
            lines.append(f"run on {self.backend}" + (", drawn eagerly" if self.is_eager else ""))
        shown = None
        for step in sorted(self.steps(), key=lambda step: step.buffer):
            if step.buffer != shown:
                shown = step.buffer
                lines.append(f"  image {shown}")
            lines.append(f"    {self._describe(step)}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return str(self)

    def _describe(self, step: Step) -> str:
        if step.op not in (Op.LOAD, Op.STORE, Op.STORE_VALIDITY):
            return str(step)
        index, row = map(int, step.parameters)
        tensor = self.inputs[index] if step.op is Op.LOAD else self.outputs[index]
        shape = "x".join(map(str, tensor.shape[row >= 0 :]))
        return f"{step.op.name.lower()} {shape} {str(tensor.dtype).removeprefix('torch.')}"
