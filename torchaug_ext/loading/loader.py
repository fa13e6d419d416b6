"""A DataLoader that also runs a pipeline."""

import copy
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, override

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from torchaug_ext._runtime.call import bind_arguments
from torchaug_ext._runtime.keys import derive_key
from torchaug_ext.loading import random_state, sampling
from torchaug_ext.loading.cache import ImageCache, parse_cache_size
from torchaug_ext.loading.epochs import EpochCounter
from torchaug_ext.loading.fetching import Skipped
from torchaug_ext.loading.frameworks import DatasetProxy, PipelineCollate, SamplerProxy, unwrap_proxy
from torchaug_ext.loading.iteration import EpochIterator, PassSettings, RequestLog
from torchaug_ext.loading.persistence import PersistentWorkers
from torchaug_ext.loading.processes import ProcessOptions
from torchaug_ext.loading.progress import Progress, skip_consumed_requests
from torchaug_ext.loading.sampling import EpochState
from torchaug_ext.loading.streams import StreamSettings, share_shuffle_seed

MAX_THREAD_COUNT = 1024


def _validate_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"Loader: {name} must be an integer, got {value!r}") from None


class _Position:
    """A loader's position. It is mutated in place, since Lightning replays attribute assignments on its copy."""

    def __init__(self, epochs: EpochCounter) -> None:
        self.epochs = epochs
        self.progress: Progress | None = None  # of the latest pass until it ends, or of a loaded state
        self.resumes = False  # the next pass continues `progress`
        self.skipped: list[Skipped] = []

    def select_epoch(self, epoch: int) -> None:
        """Make `epoch` that of the next pass. Progress in another epoch is discarded."""
        self.epochs.epoch = epoch
        if self.progress and self.progress.epoch != epoch:
            self.progress, self.resumes = None, False

    def adopt_external_epoch(self) -> None:
        """Follow a call of `set_epoch` on a sampler or on the dataset."""
        if (epoch := self.epochs.poll_external_epoch()) is not None:
            self.select_epoch(epoch)

    def finish_pass(self, progress: Progress) -> None:
        """Record the end of the pass that `progress` belongs to."""
        if self.progress is progress:
            self.progress = None


class Loader(DataLoader[Any]):
    """A DataLoader that applies a pipeline to each batch.

    Batches have the form that `Collate` gives. A sample's random parameters depend only on the seed, the epoch and its
    index, and an index that repeats within an epoch gets new ones. Each pass takes the next epoch.

    Args:
        dataset: A map-style or iterable dataset. An `EncodedImage` is decoded only where the pipeline reads it.
        pipeline: A transform, or any callable that takes one sample.
        device: The device of the batches. On a GPU, the transfer and the kernels run ahead on a side stream.
        seed: The integer seed of the random parameters, and of the shuffle or a sampler without a generator. None
            takes one from torch's default generator.
        num_threads: The number of threads, in [0, 1024], that load in this process instead of `num_workers` workers.
            They call the dataset concurrently. `prefetch_factor`, `timeout` and `in_order` apply to them.
        cache: The memory for decoded files, in bytes or as a string such as "8GB" or "512MiB".
        skip_bad_files: Whether to omit unreadable files, and list them in `skipped` and on stderr.
        **options: DataLoader's arguments, such as `batch_size`, `shuffle` and `num_workers`. A `collate_fn` receives
            the list of transformed samples.

    Example:
        >>> samples = [(torch.rand(3, 20, 30), label) for label in range(4)]
        >>> for images, labels in T.Loader(samples, T.RandomResizedCrop(8), batch_size=2, seed=0):
        ...     print(images.shape, labels)
        torch.Size([2, 3, 8, 8]) tensor([0, 1])
        torch.Size([2, 3, 8, 8]) tensor([2, 3])
    """

    def __init__(
        self,
        dataset: Any,
        pipeline: Callable[..., Any],
        *,
        device: torch.device | str | int | None = None,
        seed: int | None = None,
        num_threads: int = 0,
        cache: int | str | None = None,
        skip_bad_files: bool = False,
        **options: Any,
    ) -> None:
        # Lightning and Fabric call this again with a loader's attributes, so the proxies come back as arguments.
        dataset, collate_fn = unwrap_proxy(dataset), options.pop("collate_fn", None)
        is_batched = options.get("batch_sampler") is not None or options.get("batch_size", 1) is not None
        collate = self._collate = PipelineCollate(is_batched=is_batched)
        if isinstance(collate_fn, PipelineCollate) and collate_fn.pipeline is pipeline:
            collate.arguments, collate.image_cache = collate_fn.arguments, collate_fn.image_cache
        self.pipeline, self.device, self.seed = pipeline, device, derive_key(None) if seed is None else seed
        self.num_threads, self.cache, self.skip_bad_files = num_threads, cache, skip_bad_files
        thread_prefetch_factor = options.pop("prefetch_factor", None) if num_threads else None
        super().__init__(dataset, **options)
        self.collate_fn = collate_fn
        if thread_prefetch_factor is not None:
            self.prefetch_factor = thread_prefetch_factor
        self._validate_options()

        self._persistent_pool = PersistentWorkers()
        is_iterable = isinstance(dataset, IterableDataset)
        batches, sampler = self._get_batches_and_sampler()
        self._position = _Position(EpochCounter([dataset] if is_iterable else [sampler, batches, self.batch_sampler]))
        # DataLoader forbids assigning these two.
        if not is_iterable:
            vars(self)["dataset"] = DatasetProxy(dataset, collate, is_persistent=self.persistent_workers)
        if not is_iterable and self.batch_size is not None:
            sampler_proxy: Any = SamplerProxy(self.sampler, dataset, collate)
            vars(self)["batch_sampler"] = BatchSampler(sampler_proxy, self.batch_size, self.drop_last)

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "pipeline":
            if not callable(value):
                raise TypeError(f"Loader: pipeline must be callable, got {value!r}")
            self._collate.pipeline = value
        elif name == "seed":
            value = self._collate.seed = _validate_integer(name, value)
        elif name == "skip_bad_files":
            value = self._collate.skip_bad_files = bool(value)
        elif name == "device" and value is not None:
            value = torch.device(value)
        elif name == "num_threads" and not 0 <= _validate_integer(name, value) <= MAX_THREAD_COUNT:
            raise ValueError(f"Loader: num_threads must be in [0, {MAX_THREAD_COUNT}], got {value}")
        elif name == "cache":
            capacity, image_cache = 0 if value is None else parse_cache_size(value), self._collate.image_cache
            if capacity != (image_cache.capacity if image_cache else 0):
                self._collate.image_cache = ImageCache(capacity) if capacity else None
        elif name == "collate_fn":
            if value is not None and not callable(value):
                raise TypeError(f"Loader: collate_fn must be callable, got {value!r}")
            self._collate.user_function = value.user_function if isinstance(value, PipelineCollate) else value
            value = self._collate
        super().__setattr__(name, value)

    def _validate_options(self) -> None:
        if self.num_threads and self.num_workers:
            raise ValueError(
                f"Loader: pass num_threads or num_workers, not both; got {self.num_threads} and {self.num_workers}"
            )
        if self.prefetch_factor is not None and _validate_integer("prefetch_factor", self.prefetch_factor) < 1:
            raise ValueError(f"Loader: prefetch_factor must be at least 1, got {self.prefetch_factor}")
        if self.timeout and not (self.num_threads or self.num_workers):
            raise ValueError(f"Loader: timeout={self.timeout} requires num_workers or num_threads")

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        self._position.adopt_external_epoch()
        return self._position.epochs.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        epoch = self._collate.next_epoch = _validate_integer("epoch", epoch)
        self._position.epochs.set_epoch(epoch, epoch)
        self._position.select_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass, here and in a sampler or an iterable dataset that has `set_epoch`.

        Args:
            epoch: The index of the epoch, an integer.
        """
        self.epoch = epoch

    @property
    def skipped(self) -> list[Skipped]:
        """The files that the latest pass has skipped."""
        return self._position.skipped

    @property
    def _arguments(self) -> dict[str, Any]:
        return dict(self._collate.arguments)

    @_arguments.setter
    def _arguments(self, values: dict[str, Any]) -> None:
        self._collate.arguments.update(values)

    def set_arguments(self, **values: object) -> None:
        """Set the values of the pipeline's `Arg`s, from the next pass on.

        Args:
            **values: The values, by the names of the `Arg`s. Others keep their earlier values.
        """
        self._arguments = values  # an assignment, which Lightning replays on its copy of the loader

    def seed_of(self, index: object, epoch: int, repeat: int = 0) -> int:
        """Return the seed with which the pipeline alone reproduces a sample of a map-style dataset.

        Args:
            index: The sample's index in the dataset.
            epoch: The index of the epoch.
            repeat: The number of earlier occurrences of `index` in that epoch, at least 0.
        """
        keys = sampling.hash_indices([index])
        return EpochState(self.seed, epoch, {}).derive_sample_seeds(keys, np.array([repeat], np.uint64))[0]

    def state_dict(self) -> dict[str, Any]:
        """Return the seed and the position after the latest batch. After an epoch's last, that is the next epoch."""
        position = self._position
        position.adopt_external_epoch()
        progress = position.progress
        if progress is None or self._is_complete(progress):
            progress = self._create_progress(position.epochs.epoch)
        return progress.to_state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass yield the batches that followed a saved position.

        Args:
            state: A result of `state_dict`.
        """
        progress, position = Progress.from_state_dict(state), self._position
        if not progress.get_batch_count():
            progress.batch_counts = [0] * self._get_stream_count()
        if len(progress.batch_counts) != self._get_stream_count():
            raise ValueError(
                f"Loader.load_state_dict: an iterable dataset's order depends on num_workers, so a state from "
                f"{len(progress.batch_counts)} workers cannot resume inside an epoch with {self._get_stream_count()}"
            )
        self._restore_generators(progress)
        self.seed, self._collate.next_epoch = progress.seed, progress.epoch
        position.epochs.set_epoch(progress.epoch, progress.sampler_epoch)
        position.progress, position.resumes = (progress, True) if progress.is_started else (None, False)

    def _is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def _get_stream_count(self) -> int:
        return max(self.num_workers, 1) if self._is_iterable() else 1

    def _get_batches_and_sampler(self) -> tuple[Any, Any]:
        """Return the iterable of lists of indices, and the sampler that it reads if that is known."""
        if self.batch_sampler is None:
            return BatchSampler(self.sampler, 1, drop_last=False), self.sampler
        batches, sampler = self.batch_sampler, getattr(self.batch_sampler, "sampler", None)
        if type(sampler) is SamplerProxy:
            batches = copy.copy(batches)
            batches.sampler = sampler = unwrap_proxy(sampler)  # type: ignore[attr-defined]
        return batches, batches if sampler is None else sampler

    def _get_generators(self) -> list[torch.Generator]:
        owners = self, *self._get_batches_and_sampler()
        generators = (getattr(owner, "generator", None) for owner in owners)
        return list({id(each): each for each in generators if isinstance(each, torch.Generator)}.values())

    def _restore_generators(self, progress: Progress) -> None:
        is_same_rank = progress.rank == sampling.get_rank_and_world_size()[0]
        random_state.restore_generators(progress.random_state, self._get_generators(), is_same_rank=is_same_rank)

    def _create_progress(self, epoch: int) -> Progress:
        epochs, rank = self._position.epochs, sampling.get_rank_and_world_size()[0]
        # A caller who sets the sampler's epoch before each pass has not yet done so for the next one.
        is_pinned = epochs.is_external and epochs.component_epoch not in (None, epochs.epoch - 1)
        sampler_epoch = epochs.component_epoch if is_pinned and epochs.component_epoch is not None else epoch
        state = random_state.capture_state(self._get_generators())
        return Progress(self.seed, epoch, sampler_epoch, rank, state, [0] * self._get_stream_count())

    def _is_complete(self, progress: Progress) -> bool:
        """Return whether the last batch has been consumed. Trainers do not wait for StopIteration."""
        if (length := sampling.get_length(self)) is None or progress.get_batch_count() < length:
            return False
        # Each worker of an iterable dataset may add a partial batch.
        return not self._is_iterable() or self.drop_last or progress.sample_count >= len(self.dataset)  # type: ignore[arg-type]

    def _create_worker_generator(self, epoch: int, order_seed: int) -> torch.Generator:
        """Return the generator of the workers' seeds, and advance the caller's as DataLoader would."""
        if self.generator is None:
            return sampling.create_generator(order_seed ^ 1)
        generator = self.generator.clone_state()
        if not self.persistent_workers or epoch == 0:
            torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=self.generator)
        return generator

    def _start_requests(self, epoch_state: EpochState, progress: Progress) -> RequestLog | StreamSettings:
        dataset, (rank, world_size) = unwrap_proxy(self.dataset), sampling.get_rank_and_world_size()
        batches, sampler = self._get_batches_and_sampler()
        is_distributed = world_size > 1 or (sampling.is_sharded(sampler) and sampler.num_replicas > 1)
        needs_substitutes = self.skip_bad_files and is_distributed
        if self._is_iterable():
            return StreamSettings(
                epoch_state,
                self._position.epochs.component_epoch,
                self.batch_size or 1,
                self.drop_last,
                rank,
                world_size,
                needs_substitutes,
                share_shuffle_seed(dataset, sampling.derive_order_seed(epoch_state, 0), world_size),
            )
        requests = sampling.generate_requests(
            batches, sampler, dataset, epoch_state, (rank, world_size), needs_substitutes=needs_substitutes
        )
        if not progress.is_started:
            return RequestLog(sampling.prefetch_items(requests, 1))
        return RequestLog(skip_consumed_requests(requests, progress, is_same_rank=progress.rank == rank))

    def _start_pass(self) -> tuple[EpochIterator, Progress]:
        self._validate_options()
        position, dataset = self._position, unwrap_proxy(self.dataset)
        batch_worker = self._collate.get_worker(self.device)  # type: ignore[arg-type]
        arguments = self._arguments
        bind_arguments("Loader", batch_worker.get_split_pipeline().unsplit.args, arguments, self.batch_size or 1)
        position.adopt_external_epoch()
        epoch = position.epochs.start_pass()
        progress = position.progress if position.resumes and position.progress else self._create_progress(epoch)
        if position.resumes:
            self._restore_generators(progress)
        position.progress, position.resumes, position.skipped = None, False, []
        epoch_state = EpochState(self.seed, epoch, arguments)
        rank = sampling.get_rank_and_world_size()[0]
        worker_generator = self._create_worker_generator(epoch, sampling.derive_order_seed(epoch_state, rank))
        requests = self._start_requests(epoch_state, progress)
        position.progress, progress.is_started, progress.rank = progress, True, rank

        options = ProcessOptions(*(getattr(self, name) for name in ProcessOptions._fields))
        get_pool = functools.partial(self._persistent_pool.get_pool, dataset, batch_worker, options)
        pins = self.pin_memory and batch_worker.get_device().type == "cpu" and torch.accelerator.is_available()
        settings = PassSettings(
            dataset,
            batch_worker,
            requests,
            options,
            self.num_threads,
            pins,
            worker_generator,
            get_pool if self.persistent_workers and self.num_workers else None,
        )
        mark_finished = functools.partial(position.finish_pass, progress)
        return EpochIterator(settings, progress, position.skipped, mark_finished), progress

    def _pop_received_epoch(self) -> int | None:
        sampler = getattr(self.batch_sampler, "sampler", None)
        return sampler.pop_received_epoch() if type(sampler) is SamplerProxy else None

    @override
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._pop_received_epoch()
        return _LoaderIterator(self)


class _LoaderIterator(Iterator[Any]):
    """A pass that restarts if its epoch is changed before the first batch, as Lightning does when it resumes."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._batches, self._progress = loader._start_pass()
        self._is_started = False

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader, position = self._loader, self._loader._position
        if not self._is_started and position.progress is self._progress:
            epochs = position.epochs.poll_external_epoch(), loader._pop_received_epoch()
            epoch = next((each for each in epochs if each is not None), self._progress.epoch)
            position.select_epoch(epoch)
            if epoch == self._progress.epoch:
                position.epochs.epoch += 1
            else:
                self._batches, self._progress = loader._start_pass()
        self._is_started = True
        return next(self._batches)
