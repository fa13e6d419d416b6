"""One sample's part of a plan, before its tensors are bound. Its parameters are numbers or expressions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from torchaug_ext._ir.expr import ROOT_SCOPE, Scope, Value
from torchaug_ext._ir.ops import Op
from torchaug_ext._ir.plan import OutputSpec

type Record = tuple[Value, int, Scope, Sequence[Value]]  # op, buffer, scope and parameters

# Operations that are too slow for a single consumer process, that discard pixels, or that read other buffers.
_NON_DEFERRABLE_OPS = frozenset(
    {Op.CROP, Op.RESIZE, Op.WARP, Op.REMAP, Op.FORK, Op.BLEND, Op.PASTE}
    | {Op.CONVOLVE, Op.SHARPNESS, Op.FILTER_2D, Op.MEDIAN, Op.EQUALIZE_TILES}
)


class RangeRequirement(NamedTuple):
    """The bounds within which a transform needs a source's values. Infinite ones stand for a wide integer's range."""

    transform_name: str
    low: float
    high: float
    is_sampled: bool  # a check on the host may read only some rows

    def intersect(self, other: "RangeRequirement") -> "RangeRequirement":
        """Return the requirement that implies both."""
        stricter = min(self, other, key=lambda requirement: requirement.high)
        return stricter._replace(is_sampled=self.is_sampled and other.is_sampled)


class Load[Source](NamedTuple):
    """Starts `buffer` from `source`, whose operations run on `device`."""

    buffer: int
    source: Source
    device: torch.device
    required_range: RangeRequirement | None = None  # if the source is to be checked on the GPU


class Conversion(NamedTuple):
    """An image just before its last conversion from uint8."""

    record_index: int
    channels: int
    height: Value
    width: Value


class Store(NamedTuple):
    """Writes `buffer` to an output."""

    buffer: int
    leading_shape: tuple[int, ...]  # the frames, if any, and the channels
    height: Value
    width: Value
    dtype: torch.dtype
    channels_last: bool = False
    conversion: Conversion | None = None
    op: Op = Op.STORE
    # If set, each fills one row of the output's first dimension, in place of `buffer`. Later rows are not written.
    row_buffers: Sequence[int] = ()

    def get_spec(self, height: int, width: int, *batch_shape: int) -> OutputSpec:
        """Return the output for a concrete size."""
        return OutputSpec((*batch_shape, *self.leading_shape, height, width), self.dtype, self.channels_last)


@dataclass(slots=True)
class Fragment[Source]:
    """The loads, the operations and the stores of one sample, in the order of execution."""

    loads: list[Load[Source]] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    dtypes: set[torch.dtype] = field(default_factory=set)  # all that its buffers pass through
    target_buffers: tuple[int, ...] = ()  # those that hold masks, flow or displacements
    buffer_count: int = 0
    backend: str = ""  # empty for the fastest
    needs_torch_ops: bool = False
    traced_record_count: int = 0  # those that a program wrote
    is_traced: bool = False  # programs wrote all operations on the images

    def add_buffer(self) -> int:
        """Return a new buffer, which a load or a fork must start."""
        self.buffer_count += 1
        return self.buffer_count - 1

    def add_load(self, source: Source, device: torch.device) -> int:
        """Return a new buffer that starts from `source`."""
        self.loads.append(Load(self.add_buffer(), source, device))
        return self.loads[-1].buffer

    def add_record(self, op: Op, buffer: int, *parameters: Value) -> None:
        """Append an unconditional operation."""
        self.records.append((op, buffer, ROOT_SCOPE, parameters))

    def add_store(self, store: Store) -> int:
        """Append `store` and return its index."""
        self.stores.append(store)
        return len(self.stores) - 1

    def can_split(self, store_index: int) -> bool:
        """Return whether the store's image can be handed to another process as uint8."""
        store = self.stores[store_index]
        return store.conversion is not None and not any(
            buffer == store.buffer and isinstance(op, Op) and op in _NON_DEFERRABLE_OPS
            for op, buffer, _, _ in self.records[store.conversion.record_index :]
        )


def split_at_dtype_conversion[Source](
    fragment: Fragment[Source], store_indices: Iterable[int]
) -> tuple[Fragment[Source], Fragment[Any]]:
    """Return a head that leaves the listed stores as uint8, and a tail that completes them.

    The sources of the tail's loads are indices of the head's stores.
    """
    head = replace(fragment, records=[], stores=fragment.stores.copy())
    tail: Fragment[Any] = replace(fragment, loads=[], records=[], stores=[])
    first_tail_record: dict[int, int] = {}
    for index in store_indices:
        store = fragment.stores[index]
        assert store.conversion is not None
        first_tail_record[store.buffer], channels, height, width = store.conversion
        leading_shape = (*store.leading_shape[:-1], channels)
        head.stores[index] = Store(store.buffer, leading_shape, height, width, torch.uint8, store.channels_last)
        tail.loads.append(Load(store.buffer, index, torch.device("cpu")))
        tail.stores.append(store)
    for index, record in enumerate(fragment.records):
        is_in_tail = index >= first_tail_record.get(record[1], len(fragment.records))
        (tail if is_in_tail else head).records.append(record)
    return head, tail
