"""uint16 images on the native CPU kernels."""

import io

import numpy as np
import PIL.Image
import pytest
import strategies
import torch
from common import assert_same, compose_unfused, use_torch_backend
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2

import torchaug_ext as T

pytestmark = pytest.mark.usefixtures("cpu_isa")


def create_levels(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).integers(0, 65536, shape, np.uint16))


def measure_error(actual, expected):
    assert actual.shape == expected.shape
    return (actual.double() - expected.double()).abs().max().item()


@st.composite
def images(draw):
    levels = create_levels(draw(st.sampled_from([1, 3])), *draw(strategies.sizes), seed=draw(strategies.seeds))
    layout = strategies.LAYOUTS[draw(st.sampled_from(list(strategies.LAYOUTS)))]
    return layout(levels.view(torch.int16)).view(torch.uint16)


def test_16_bit_file_runs_on_the_native_back_end():
    PIL.Image.fromarray(create_levels(40, 60).numpy()).save(file := io.BytesIO(), "PNG")
    image, pipeline = T.EncodedImage(file.getvalue()), T.presets.resnet_train(16)
    assert pipeline.plan(image).backend == "cpu"
    torch.testing.assert_close(pipeline(image, seed=1), use_torch_backend(pipeline)(image, seed=1), atol=2e-4, rtol=0)


EXACT_TONE_STEPS = st.sampled_from(
    [
        T.RandomInvert(1),
        T.RandomEqualize(1),
        T.RandomPosterize(T.Uniform(0, 8), 1),
        T.RandomSolarize(T.Uniform(0, 1), 1),
    ]
)


@given(images(), strategies.index_maps | EXACT_TONE_STEPS, strategies.seeds)
def test_exact_operations_equal_the_torch_back_end(image, step, seed):
    assert_same(step(image, seed=seed), use_torch_backend(step)(image, seed=seed))


@given(images(), strategies.single_steps, strategies.seeds)
def test_any_step_is_near_the_torch_back_end(image, step, seed):
    actual = step(image, seed=seed)
    assert actual.dtype is torch.uint16
    # The tolerance of float32 images: a tenth of a level of 255.
    assert measure_error(actual, use_torch_backend(step)(image, seed=seed)) <= 0.1 * 257


@pytest.mark.parametrize(
    "create_step",
    [
        lambda library: library.Resize((17, 29)),
        lambda library: library.GaussianBlur(5, 1.0),
        lambda library: library.ColorJitter(contrast=(1.4, 1.4)),
        lambda library: library.ColorJitter(saturation=(1.4, 1.4)),
        lambda library: library.RandomAutocontrast(1),
        lambda library: library.RandomAdjustSharpness(2, 1),
    ],
)
def test_results_are_within_one_16_bit_level_of_torchvision(create_step):
    image = (create_levels(3, 37, 53).int() // 2 + 9000).to(torch.uint16)
    assert measure_error(create_step(T)(image), create_step(v2)(image.double() / 65535) * 65535) <= 1


@given(images(), st.lists(strategies.single_steps | strategies.compound, min_size=2, max_size=5), strategies.seeds)
def test_fusion_changes_no_level(image, steps, seed):
    unfused = compose_unfused(steps)
    assert_same(T.Compose(steps)(image, seed=seed), unfused(image.contiguous(), seed=seed))


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_conversions_equal_the_torch_back_end(dtype, scale, memory_format):
    batch = create_levels(4, 3, 90, 70)
    for step in (T.ToDtype(dtype, scale), T.ToDtype(torch.uint16, scale)):
        expected = T.Batched(use_torch_backend(step))(batch)
        batch = T.Batched(step, memory_format=memory_format)(batch)
        assert_same(batch, expected)


def test_mixup_is_near_the_torch_back_end():
    batch, labels = create_levels(4, 3, 20, 30), torch.arange(4)
    for mixing in (T.MixUp(num_classes=4), T.CutMix(num_classes=4)):
        actual, expected = (
            T.Batched(transform)(batch, labels, seed=0)[0] for transform in (mixing, use_torch_backend(mixing))
        )
        assert measure_error(actual, expected) <= 1
