"""Counts and sizes past their limits, extreme shapes, and idle memory, under resource limits on memory and CPU time."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from common import assert_same, make_noise
from torchvision.transforms.v2 import functional as F

import torchaug_ext as T

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

PRELUDE = """
import resource, pytest, torch, torchaug_ext as T
from torchvision import tv_tensors
def read_status(name):
    return int(next(line for line in open("/proc/self/status") if line.startswith(name)).split()[1]) << 10
torch.set_num_threads(1)
resource.setrlimit(resource.RLIMIT_AS, (read_status("VmSize") + (2 << 30),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
"""


def run_with_resource_limits(script):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=Path(__file__).parents[1])
    assert result.returncode == 0, result.stderr


def test_huge_counts_and_sizes_are_rejected():
    run_with_resource_limits("""
        N, image = 10**9, torch.zeros(3, 40, 60, dtype=torch.uint8)
        for name, build in {
            "num_ops": lambda: T.RandAugment(N),
            "num_magnitude_bins": lambda: T.TrivialAugmentWide(N),
            "mixture_width": lambda: T.AugMix(mixture_width=N),
            "chain_depth": lambda: T.AugMix(chain_depth=N),
            "num_ops must": lambda: T.from_timm(f"rand-n{N}"),
            "local_crops": lambda: T.presets.dino_multicrop(local_crops=N),
            "num_classes": lambda: T.MixUp(num_classes=N),
            "count": lambda: T.presets.retinanet_train(max_instances=N // 10),
            "trials": lambda: T.RandomIoUCrop(trials=N),
            "max_erase": lambda: T.flow.RandomErasing(max_erase=N),
            "kernel_size": lambda: T.GaussianBlur(N + 1),
            "radius": lambda: T.PillowBlur(N),
            "sigma": lambda: T.ElasticTransform(sigma=N),
            "min_size": lambda: T.RandomShortestSize(range(1, N)),
            "num_samples": lambda: T.UniformTemporalSubsample(N),
            "size": lambda: T.Resize((N, N)),
            "pixels": lambda: T.Pad(N // 10)(image),
            "pixels, got": lambda: T.RandomZoomOut(side_range=(N, N), p=1)(image),
            "2.28 pixels": lambda: T.Resize(N // 10)(image),
        }.items():
            with pytest.raises(ValueError, match=name):
                build()
    """)


def test_counts_at_their_limits_run():
    run_with_resource_limits("""
        images = torch.zeros(4, 3, 16, 16, dtype=torch.uint8)
        for transform in (
            T.RandAugment(256),
            T.AugMix(mixture_width=64, chain_depth=256),
            T.TrivialAugmentWide(2**16),
            T.GaussianBlur(4095),
            T.presets.dino_multicrop(16, 16, local_crops=256),
            T.RandomOrder([T.RandomInvert()] * 300),
        ):
            T.Batched(transform)(images)
        T.Batched(T.RandomChannelPermutation())(torch.zeros(4, 3000, 16, 16))
    """)


def test_extreme_shapes_take_linear_time_and_memory():
    run_with_resource_limits("""
        for size in ((1, 10**6), (10**6, 1)):
            image = torch.zeros(3, *size, dtype=torch.uint8)
            mask = tv_tensors.Mask(image[0])
            for transform in (
                T.Resize((8, 8)),
                T.Resize(size[::-1]),
                T.Resize((3, 3), "lanczos"),
                T.RandomResizedCrop(8),
                T.RandomRotation(30, "bicubic"),
                T.RandomPerspective(p=1),
                T.Pad(2, padding_mode="reflect"),
                T.GaussianBlur(9),
                T.RandAugment(6),
                T.RandomErasing(1),
            ):
                transform(image, mask, seed=1)
                transform(image / 255, seed=1)
            T.flow.Compose([T.Resize(size[::-1])])(image, image, torch.zeros(2, *size), None)
    """)


def test_a_transposing_resize_matches_torchvision():
    image = make_noise(3, 2, 4000, dtype=torch.float32)
    expected = F.resize(F.resize(image, [2, 3]), [3000, 3])
    torch.testing.assert_close(T.Batched(T.Resize((3000, 3)))([image] * 3)[2], expected, rtol=0, atol=1e-4)


def test_idle_memory_is_bounded_and_can_be_released():
    run_with_resource_limits("""
        image, largest = torch.zeros(1, 8, 8, dtype=torch.uint8), 64 << 20
        T.Resize((8, 9))(image)
        start = read_status("VmRSS")
        for step in (*range(14), *range(13, -1, -1)):
            for _ in range(2):
                T.Resize((int(8192 * 0.84**step), 8192), "nearest")(image)
            assert read_status("VmRSS") - start <= 3 * largest
        assert read_status("VmRSS") - start > largest
        T.empty_cache()
        assert read_status("VmRSS") - start < 16 << 20
    """)


def test_empty_cache_keeps_tensors_in_use():
    flip, image = T.RandomHorizontalFlip(1), make_noise(3, 300, 300)
    results = [flip(image) for _ in range(6)]
    T.empty_cache()
    for _ in range(6):
        flip(torch.zeros_like(image))
    assert_same(results, [image.flip(-1)] * 6)
