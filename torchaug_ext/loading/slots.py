"""The reusable shared memory in which workers send batches. Fresh shared memory costs more than the kernels do."""

import mmap
import pickle
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchaug_ext.loading.shared_file import SharedFile

# The file's first range holds a message to the workers, and each later one is a slot. The ranges are sparse.
_MAX_SLOT_BYTES = 1 << 36
_MIN_SLOT_BYTES = 1 << 20
ALIGNMENT = 64  # a slot's first byte is set while the consumer needs its contents
_LENGTH_BYTES = 8


class Slot(NamedTuple):
    """Identifies the memory of one batch."""

    number: int
    capacity: int


class SlotFile:
    """A pool's shared file, and this process's mappings of it."""

    def __init__(self) -> None:
        self._file = SharedFile()
        self._mappings: dict[int, NDArray[np.uint8]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mappings": {}}

    def write_message(self, message: object) -> None:
        """Replace the value that `read_message` returns in every process."""
        data = pickle.dumps(message)
        with self._file.lock():
            self._file.write(0, len(data).to_bytes(_LENGTH_BYTES) + data)

    def read_message(self) -> Any:
        """Return the latest message."""
        with self._file.lock():
            data = self._file.read(_LENGTH_BYTES, int.from_bytes(self._file.read(0, _LENGTH_BYTES)))
        return pickle.loads(data)

    def allocate_slot(self, number: int, byte_count: int) -> Slot:
        """Grow a slot to at least `byte_count` bytes. Its contents and earlier mappings stay valid."""
        if byte_count > _MAX_SLOT_BYTES:
            raise MemoryError(f"Loader: a worker's batch may have at most {_MAX_SLOT_BYTES} bytes, got {byte_count}")
        capacity = max(byte_count + byte_count // 8, _MIN_SLOT_BYTES)
        capacity = min(capacity + -capacity % mmap.PAGESIZE, _MAX_SLOT_BYTES)
        self._file.allocate((number + 1) * _MAX_SLOT_BYTES, capacity)
        return Slot(number, capacity)

    def get_bytes(self, slot: Slot) -> NDArray[np.uint8]:
        """Return the slot's memory."""
        mapping = self._mappings.get(slot.number)
        if mapping is None or len(mapping) < slot.capacity:
            memory = self._file.map((slot.number + 1) * _MAX_SLOT_BYTES, slot.capacity)
            mapping = self._mappings[slot.number] = np.frombuffer(memory, np.uint8)
        return mapping

    def release_slot(self, slot: Slot) -> None:
        """Let the slot's worker overwrite it."""
        self.get_bytes(slot)[0] = 0


class SlotAllocator:
    """One worker's slots."""

    def __init__(self, file: SlotFile, worker_id: int, worker_count: int) -> None:
        self._file, self._worker_id, self._worker_count = file, worker_id, worker_count
        self._slots: list[Slot] = []
        self._current: int | None = None
        self._end = ALIGNMENT

    def release_all(self) -> None:
        """Reclaim the slots of an abandoned epoch."""
        for slot in self._slots:
            self._file.release_slot(slot)

    def begin_batch(self) -> None:
        """Discard the allocations since the last `finish_batch`."""
        self._current, self._end = None, ALIGNMENT

    def allocate(self, byte_count: int) -> tuple[int, NDArray[np.uint8]]:
        """Return the offset and the memory of `byte_count` more bytes of the current batch."""
        slots, start = self._slots, self._end
        self._end += byte_count + -byte_count % ALIGNMENT
        if self._current is None:
            free = (index for index, slot in enumerate(slots) if not self._file.get_bytes(slot)[0])
            self._current = next(free, len(slots))
        if self._current == len(slots) or slots[self._current].capacity < self._end:
            number = self._current * self._worker_count + self._worker_id
            slots[self._current : self._current + 1] = [self._file.allocate_slot(number, self._end)]
        return start, self._file.get_bytes(slots[self._current])[start : start + byte_count]

    def finish_batch(self) -> Slot | None:
        """Reserve the current batch's slot until the consumer releases it. Return None if it needed none."""
        slot = None if self._current is None else self._slots[self._current]
        if slot:
            self._file.get_bytes(slot)[0] = 1
        self.begin_batch()
        return slot
