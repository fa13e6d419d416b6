"""Keeps persistent workers for as long as they match the loader."""

import hashlib
import pickle
import types
from typing import Any, override

from torchaug_ext.loading.processes import ProcessOptions, WorkerPool
from torchaug_ext.loading.worker import BatchWorker


class _Fingerprinter(pickle.Pickler):
    """Hashes an object's state. Functions and classes count by identity, so lambdas are accepted."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        super().__init__(types.SimpleNamespace(write=self.hash.update), pickle.HIGHEST_PROTOCOL)

    @override
    def persistent_id(self, value: object) -> int | None:
        return id(value) if isinstance(value, type | types.FunctionType | types.ModuleType) else None


def _compute_fingerprint(batch_worker: BatchWorker) -> bytes | None:
    """Return a hash that changes with edits of external callables, which the pipeline does not detect."""
    fingerprinter = _Fingerprinter()
    try:
        fingerprinter.dump(batch_worker.pipeline)
    except Exception:  # forked workers can inherit what does not pickle
        return None
    return fingerprinter.hash.digest()


class PersistentWorkers:
    """Holds a pool between passes."""

    def __init__(self) -> None:
        self._pool: WorkerPool | None = None
        self._key: tuple[object, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return PersistentWorkers, ()

    def get_pool(self, dataset: object, batch_worker: BatchWorker, options: ProcessOptions) -> WorkerPool:
        """Return the previous pool, or a new one if a worker has stopped or the pipeline or an option has changed."""
        key = batch_worker, batch_worker.get_split_pipeline().unsplit, _compute_fingerprint(batch_worker), options
        if self._pool is None or not self._pool.is_running() or key != self._key:
            self._pool = None  # the previous workers stop first
            self._pool, self._key = WorkerPool(dataset, batch_worker, options), key
        return self._pool
