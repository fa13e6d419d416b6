"""Memory that a loader shares with its workers."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from multiprocessing import reduction
from typing import Any

from torchaug_ext import _compat

_MFD_CLOEXEC = 1


def create_memfd() -> int | None:
    """Return a new memfd, or None if the system has none. Portable builds of Python lack `os.memfd_create`."""
    function = getattr(ctypes.CDLL(None), "memfd_create", None)
    descriptor = function(b"torchaug_ext", _MFD_CLOEXEC) if function else -1
    return descriptor if descriptor >= 0 else None


def _create_descriptor() -> int:
    if (descriptor := create_memfd()) is not None:
        return descriptor
    with tempfile.TemporaryFile(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as file:
        return os.dup(file.fileno())


def _attach_file(duplicate: Any) -> "SharedFile":
    return SharedFile(duplicate.detach())


@contextlib.contextmanager
def _explain_exhaustion(byte_count: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.ENOMEM):
            raise
        raise MemoryError(
            f"Loader: cannot allocate {byte_count} more bytes of shared memory ({error.strerror}). Enlarge /dev/shm "
            "(--shm-size in Docker) or the memory limit, or reduce cache, num_workers or prefetch_factor"
        ) from None


class SharedFile:
    """A sparse file in memory. It has no name, so the kernel frees it with its last user, even a killed one.

    A memfd does not count against the size of /dev/shm. Pages are allocated by system calls and never by a page
    fault, so exhaustion is an exception and not SIGBUS. Only the start of a process can pickle it.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self._descriptor = _create_descriptor() if descriptor is None else descriptor
        self._thread_lock = threading.Lock()
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        if not _compat.is_starting_process():
            raise TypeError("a SharedFile can be pickled only as an argument of a new process")
        return _attach_file, (reduction.DupFd(self._descriptor),)

    def set_size(self, byte_count: int) -> None:
        """Set the file's size without allocating its pages."""
        os.ftruncate(self._descriptor, byte_count)

    def allocate(self, offset: int, byte_count: int) -> None:
        """Allocate the pages of a range, and extend the file to include it."""
        with _explain_exhaustion(byte_count):
            os.posix_fallocate(self._descriptor, offset, byte_count)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        """Write the bytes `data`, and allocate their pages."""
        remaining = memoryview(data)
        with _explain_exhaustion(len(remaining)):
            while remaining:
                written = os.pwrite(self._descriptor, remaining, offset)
                remaining, offset = remaining[written:], offset + written

    def read(self, offset: int, byte_count: int) -> bytes:
        """Return a copy of a range."""
        return os.pread(self._descriptor, byte_count, offset)

    def map(self, offset: int, byte_count: int) -> mmap.mmap:
        """Map a range, of which only allocated pages may be accessed."""
        with _explain_exhaustion(byte_count):
            return mmap.mmap(self._descriptor, byte_count, offset=offset)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude all other threads and processes. The kernel releases the lock of a process that dies."""
        with self._thread_lock:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
