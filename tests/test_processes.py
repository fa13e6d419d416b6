"""Threads, forks, DataLoader workers and memory."""

import concurrent.futures
import pickle
import subprocess
import sys
import textwrap
import threading
import time

import PIL.Image
import pytest
import torch
from common import assert_same, make_noise
from loader_helpers import START_METHODS
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors

import torchaug_ext as T
from torchaug_ext._memory import pool
from torchaug_ext._native import cpu_library


class SameImageDataset(Dataset):
    def __init__(self):
        self.transform = T.presets.resnet_train(16)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(make_noise())


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("context", START_METHODS)
def test_workers_and_epochs_are_independent_and_reproducible(context, persistent):
    def run_two_epochs(context):
        torch.manual_seed(1)
        loader = DataLoader(
            SameImageDataset(), num_workers=2, multiprocessing_context=context, persistent_workers=persistent
        )
        return torch.cat([*loader, *loader])

    samples = run_two_epochs(context)
    assert len(samples.unique(dim=0)) == 8
    assert_same(run_two_epochs("fork"), samples)


def test_default_sanitize_keypoints_can_be_pickled_for_workers():
    keypoints = tv_tensors.KeyPoints([[[2, 3]], [[50, 3]]], canvas_size=(8, 8))
    assert pickle.loads(pickle.dumps(T.SanitizeKeyPoints()))(keypoints).tolist() == [[[2, 3]]]


def run_script(source):
    prelude = """
        import os, torch, torchaug_ext as T
        def read_megabytes(field):
            with open("/proc/self/status") as status:
                return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024
    """
    script = textwrap.dedent(prelude) + textwrap.dedent(source)
    return subprocess.run(
        [sys.executable, "-c", script], check=True, timeout=120, stdout=subprocess.PIPE, text=True
    ).stdout


def test_forked_children_finish_after_the_parent_used_threads():
    output = run_script("""
        torch.set_num_threads(2)
        batched = T.Batched(T.presets.resnet_train())
        images = torch.randint(256, (16, 3, 300, 300), dtype=torch.uint8)
        expected = batched(images, seed=1).numpy()
        for _ in range(2):
            if not os.fork():
                os._exit(int((batched(images, seed=1).numpy() != expected).any()))
        print(os.wait()[1], os.wait()[1])
    """)
    assert output.split() == ["0", "0"]


def test_forked_child_finishes_after_the_parent_used_only_torchs_threads():
    output = run_script("""
        import signal
        torch.set_num_threads(2)
        images = torch.randint(256, (16, 3, 300, 300), dtype=torch.uint8)
        (images * 2).sum()
        if not os.fork():
            signal.alarm(60)
            batched, results = T.Batched(T.presets.resnet_train()), []
            for thread_count in (2, 1):
                torch.set_num_threads(thread_count)
                results.append(batched(images, seed=1).numpy())
            os._exit(int((results[0] != results[1]).any()))
        print(os.wait()[1])
    """)
    assert output.split() == ["0"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resizing_a_100_megapixel_file_holds_only_some_rows(tmp_path):
    PIL.Image.linear_gradient("L").resize((10000, 10000), PIL.Image.NEAREST).save(tmp_path / "large.jpg")
    output = run_script(f"""
        peak = read_megabytes("VmHWM")
        column = T.Resize(256)(T.EncodedImage({str(tmp_path / "large.jpg")!r}))[0, :, 0]
        print(read_megabytes("VmHWM") - peak, (column - torch.arange(256)).abs().max().item())
    """)
    megabytes, error = map(float, output.split())
    assert megabytes < 60  # its pixels take 286
    assert error <= 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_scratch_memory_is_independent_of_the_batch_size_and_is_released():
    output = run_script("""
        steps = [T.ColorJitter(0.4, 0.4), T.RandomRotation(9), T.GaussianBlur(3), T.Resize((8, 8))]
        batched = T.Batched(T.Compose(steps))
        image = torch.ones(3, 500, 500, dtype=torch.uint8)
        batched([image] * 4)
        baseline, peak = read_megabytes("VmRSS"), read_megabytes("VmHWM")
        batched([image] * 400)
        print(read_megabytes("VmHWM") - peak)
        large = torch.ones(1, 1, 1, dtype=torch.uint8).expand(3, 2160, 3840)
        batched([image, large, image])
        T.ToDtype(torch.float32)(large)
        batched([image] * 4)
        print(read_megabytes("VmRSS") - baseline)
    """)
    growth, retained = map(float, output.split())
    assert growth < 8
    assert retained < 16


def test_threads_may_share_a_pipeline():
    pipeline = T.Compose([T.presets.deit_train(128), T.ScaleJitter((99, 99), (1, 2))])
    expected = [pipeline(make_noise(), seed=seed) for seed in range(96)]
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert_same(list(threads.map(lambda seed: pipeline(make_noise(), seed=seed), range(96))), expected)


def test_the_thread_count_changes_no_pixel():
    batched, images, before = (T.Batched(T.presets.deit_train(96)), make_noise(24, 3, 99, 120), torch.get_num_threads())
    results = []
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        results.append(batched(images, seed=1))
    assert_same(results[0], results[1])


def test_the_gil_is_released(monkeypatch):
    ticks, done, tick_counts = [], threading.Event(), []
    operator = cpu_library._get_operator()

    def append_ticks():
        while not done.is_set():
            ticks.append(None)
            time.sleep(0.001)

    def run_and_count_ticks(*arguments):
        before = len(ticks)
        operator(*arguments)
        tick_counts.append(len(ticks) - before)

    monkeypatch.setattr(cpu_library, "_get_operator", lambda: run_and_count_ticks)
    thread = threading.Thread(target=append_ticks)
    thread.start()
    T.Batched(T.Compose([T.RandomRotation(9, "bicubic"), T.Resize(8)]))(make_noise(3, 600, 600).expand(40, -1, -1, -1))
    done.set()
    thread.join()
    assert tick_counts[0] > 3


def test_memory_is_reused_only_once_nothing_refers_to_it():
    resize = T.Resize((300, 300))
    pool._pools.clear()
    pool._tensor_caches.clear()
    resize(make_noise())
    first = resize(make_noise())
    address, kept, expected = first.data_ptr(), first[1].numpy(), first[1].clone()
    del first
    others = [resize(make_noise(seed=seed)) for seed in range(1, 4)]
    assert address not in [other.data_ptr() for other in others]
    assert_same(torch.from_numpy(kept), expected)
    del kept
    later = [resize(make_noise()) for _ in range(pool._MAX_CACHED_TENSORS + 1)]
    assert address in [other.data_ptr() for other in later]


def test_pool_evicts_idle_blocks_after_timeout(monkeypatch):
    for _ in range(3):
        T.Resize((300, 301))(make_noise())
    assert any(size_pool.blocks for size_pool in pool._pools.values())
    monkeypatch.setattr(pool, "_IDLE_TIMEOUT_SECONDS", 0)
    for _ in range(pool._SWEEP_INTERVAL):
        T.Resize(4)(make_noise())
    assert [output.shape for output in pool._tensor_caches] in ([], [(3, 4, 5)])
    assert not pool._pools


def test_batch_with_more_elements_than_int32_max():
    image = make_noise(3, 1024, 1024)
    batch = T.Batched(T.RandomHorizontalFlip(1))(image.expand(700, -1, -1, -1))
    assert batch.numel() > 2**31
    assert_same(batch[-1], image.flip(-1))
    assert_same(T.Batched(T.CenterCrop(4))(batch)[-1], image.flip(-1)[:, 510:514, 510:514])
