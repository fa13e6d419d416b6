"""Loader releases its processes, threads and memory."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import interrupted_training
import loader_helpers
import psutil
import pytest
import torch
from common import encode_image, make_smooth_image
from loader_helpers import FORK, MODES, NOISE_PIPELINE, get_labels, make_blank_samples

import torchaug_ext as T

pytestmark = loader_helpers.WARNING_FILTERS
PERSISTENT = MODES["workers"] | {"persistent_workers": True}
TIMEOUT_SECONDS = 60


def list_resources():
    """Return the child processes, the threads and the loaders' shared files."""
    links = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(str(descriptor.readlink()))
    threads = [thread for thread in threading.enumerate() if thread.name != "QueueFeederThread"]
    shared_files = [link for link in links if link.startswith("/memfd:torchaug_ext")]
    return multiprocessing.active_children(), threads, shared_files


@pytest.fixture(autouse=True)
def _check_for_leaks():
    """Reference counting alone must release everything."""
    gc.collect()
    gc.disable()
    before = list_resources()
    try:
        yield
        assert list_resources() == before
    finally:
        gc.enable()


class BlockingDataset(list):
    """Blocks forever for indices from 2."""

    def __getitem__(self, index):
        while index >= 2:
            signal.pause()
        return super().__getitem__(index)


@pytest.mark.parametrize(
    "dataset", [make_blank_samples(400), loader_helpers.ShardedStream(make_blank_samples(400))], ids=["map", "iterable"]
)
@pytest.mark.parametrize("options", [*MODES.values(), PERSISTENT], ids=[*MODES, "persistent"])
def test_abandoned_iterators_release_everything(dataset, options):
    loader = T.Loader(dataset, NOISE_PIPELINE, batch_size=2, cache="1MB", **options)
    for _ in range(3):
        assert next(iter(loader))[1][0] == 0
        assert len(multiprocessing.active_children()) == 2 * (options is PERSISTENT)


@pytest.mark.parametrize("mode", MODES)
def test_iterator_that_raised_releases_everything(mode):
    with pytest.raises(TypeError, match="sample 0 is None"):
        list(T.Loader([None, *make_blank_samples(400)], NOISE_PIPELINE, cache="1MB", **MODES[mode]))


def test_abandoned_iterator_terminates_blocked_workers():
    iterator = iter(T.Loader(BlockingDataset(make_blank_samples(8)), NOISE_PIPELINE, **MODES["workers"]))
    assert get_labels([next(iterator)]) == [0]


def test_abandoned_threads_stop_inside_a_batch():
    fetched = []

    class SlowDataset(list):
        def __getitem__(self, index):
            fetched.append(index)
            threading.Event().wait(0.01 * (index > 0))
            return make_blank_samples(1)[0]

    iterator = iter(T.Loader(SlowDataset(), NOISE_PIPELINE, batch_sampler=[[0], [1] * 10**4], num_threads=2))
    next(iterator)
    del iterator
    assert len(fetched) < 10**3


@pytest.mark.parametrize("mode", ["threads", "workers"])
def test_timeout_raises_and_the_epoch_can_continue(mode):
    can_finish = multiprocessing.get_context("fork").RawValue("b", 0)

    def wait_for_flag(image, label):
        while not can_finish.value:
            threading.Event().wait(0.01)
        return image, label

    iterator = iter(T.Loader(make_blank_samples(4), wait_for_flag, timeout=1, **MODES[mode]))
    with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
        next(iterator)
    can_finish.value = 1
    assert get_labels(iterator) == [0, 1, 2, 3]
    for thread in threading.enumerate():
        if thread.name.startswith("torchaug_ext"):
            thread.join(TIMEOUT_SECONDS)


def test_dead_worker_raises_and_the_next_epoch_has_new_workers():
    should_kill = multiprocessing.get_context("fork").RawValue("b", 1)

    def kill_worker(image, label):
        if label == 6 and should_kill.value:
            should_kill.value = 0
            os.kill(os.getpid(), signal.SIGKILL)
        return image, label

    loader = T.Loader(make_blank_samples(8), kill_worker, **PERSISTENT)
    with pytest.raises(RuntimeError, match=r"DataLoader worker \(pid"):
        list(loader)
    assert get_labels(loader) == list(range(8))


def test_worker_that_died_between_epochs_is_replaced():
    loader = T.Loader(make_blank_samples(4), NOISE_PIPELINE, **PERSISTENT)
    list(loader)
    worker = multiprocessing.active_children()[0]
    worker.terminate()  # torch's handler exits without an error
    worker.join(TIMEOUT_SECONDS)
    assert get_labels(loader) == [0, 1, 2, 3]


def test_ctrl_c_and_sigkill_leak_no_process_or_shared_memory(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encode_image(make_smooth_image()))
    command = [sys.executable, Path(interrupted_training.__file__), tmp_path / "a.jpg"]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0, env=environment
    ) as script:

        def read_integer():
            assert select.select([script.stdout], [], [], TIMEOUT_SECONDS)[0]
            return int(script.stdout.readline())

        for scenario in interrupted_training.SCENARIOS:
            trainer = psutil.Process(read_integer())
            descendants = trainer.children(recursive=True)
            mapped_paths = {
                memory_map.path for process in (trainer, *descendants) for memory_map in process.memory_maps()
            }
            # A terminal interrupts the whole group, and the OOM killer selects one process.
            (os.killpg if scenario.signal_number == signal.SIGINT else os.kill)(trainer.pid, scenario.signal_number)
            assert read_integer() == -scenario.signal_number
            wait_until_stopped(descendants)
            assert any("memfd:torchaug_ext" in path for path in mapped_paths)
            assert not [path for path in mapped_paths if path.startswith("/dev/shm/") and os.path.exists(path)]


def wait_until_stopped(processes):
    for _ in range(TIMEOUT_SECONDS * 20):
        if not (processes := list(filter(is_running, processes))):
            return
        time.sleep(0.05)
    for process in processes:
        process.kill()
    pytest.fail(f"still running: {processes}")


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def measure_megabytes():
    """Return the resident memory of this process and its workers, and the size of the shared files that it has open."""
    ctypes.CDLL(None).malloc_trim(0)  # how much freed memory glibc retains depends on earlier tests
    total = sum(
        psutil.Process(pid).memory_info().rss
        for pid in [None, *(child.pid for child in multiprocessing.active_children())]
    )
    shared_files = {}
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:" in str(descriptor.readlink()):
                shared_files[descriptor.stat().st_ino] = descriptor.stat().st_blocks * 512
    return (total + sum(shared_files.values())) / 2**20


@pytest.mark.parametrize("options", [MODES["threads"], PERSISTENT], ids=["threads", "workers"])
def test_memory_does_not_grow_over_200_epochs(options):
    samples = [(T.EncodedImage(encode_image(make_smooth_image(seed=index))), index) for index in range(12)]
    loader, sizes = (
        T.Loader(samples, T.presets.resnet_train(128), batch_size=2, shuffle=True, cache="1MB", **options),
        [],
    )
    for epoch in range(200):
        for _ in loader:
            if epoch % 3 == 1:
                break
        if epoch in (39, 199):
            sizes.append(measure_megabytes())
    assert sizes[1] - sizes[0] < 10


@pytest.mark.parametrize("workers", [0, 1])
def test_memory_does_not_grow_over_100000_samples(workers):
    dataset = loader_helpers.LargeFileDataset(
        100_000, encode_image(make_smooth_image(16, 16)), encode_image(torch.zeros(3, 2160, 3840, dtype=torch.uint8))
    )
    pipeline = T.Compose([T.ColorJitter(contrast=0.4), T.presets.resnet_train(8)])
    sizes = [measure_megabytes() for _ in T.Loader(dataset, pipeline, batch_size=500, num_workers=workers)]
    assert max(sizes[150:]) - sizes[40] < 20


def test_file_system_sharing_strategy_creates_no_files(monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", "file_system")
    iterator = iter(
        T.Loader(loader_helpers.make_noise_samples(8), T.presets.resnet_train(), batch_size=2, num_workers=2, **FORK)
    )
    next(iterator)
    pids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
    assert len(list(iterator)) == 3
    assert not [path for pid in pids for path in Path("/dev/shm").glob(f"torch_{pid}_*")]


def test_threads_use_no_shared_memory_and_keep_torchs_thread_count():
    before, thread_count = list_resources()[2], torch.get_num_threads()
    iterator = iter(
        T.Loader(make_blank_samples(8), NOISE_PIPELINE, num_threads=2, collate_fn=lambda _: torch.get_num_threads())
    )
    assert next(iterator) == 1
    assert (list_resources()[2], multiprocessing.active_children(), torch.get_num_threads()) == (
        before,
        [],
        thread_count,
    )
