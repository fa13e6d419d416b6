"""Color, tone, filters and conversions against torchvision and Pillow."""

import numpy as np
import PIL.Image
import PIL.ImageFilter
import pytest
import torch
from common import (
    MEAN,
    STD,
    assert_near,
    assert_same,
    get_step_arguments,
    make_noise,
    make_smooth_image,
    to_pil,
    to_unit_range,
    use_torch_backend,
)
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import torchaug_ext as T

pytestmark = pytest.mark.usefixtures("kernel_backend")
dtypes = pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float16, torch.bfloat16])
FACTORS = [0, 0.05, 0.6, 1.4, 2.98, 3.5, 20]


def assert_matches_reference(transform, reference, image, levels=None):
    for actual in (transform(image), use_torch_backend(transform)(image)):
        assert actual.dtype == image.dtype
        assert_near(actual, reference(to_unit_range(image)), levels)


@dtypes
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "amount"),
    [(name, factor) for name in ("brightness", "contrast", "saturation") for factor in FACTORS]
    + [("hue", turns) for turns in (-0.5, -0.31, -0.02, 0.1, 0.5)],
)
def test_each_jitter_matches_torchvision(name, amount, channels, dtype):
    adjust = getattr(F, f"adjust_{name}")
    assert_matches_reference(
        T.ColorJitter(**{name: (amount, amount)}),
        lambda x: adjust(x, amount),
        make_noise(channels, 37, 53, dtype=dtype),
    )


def test_hue_matches_torchvision_for_saturated_and_gray_colors():
    levels = torch.tensor([0, 1, 2, 64, 127, 128, 200, 254, 255], dtype=torch.uint8)
    cube = torch.cartesian_prod(levels, levels, levels).T.reshape(3, 27, 27)
    for turns in np.linspace(-0.5, 0.5, 14):
        assert_matches_reference(T.ColorJitter(hue=(turns, turns)), lambda x, turns=turns: F.adjust_hue(x, turns), cube)


@dtypes
@pytest.mark.parametrize("channels", [1, 3])
def test_gray_conversions(channels, dtype):
    image = make_noise(channels, 37, 53, dtype=dtype)
    assert_matches_reference(T.Grayscale(), v2.Grayscale(), image)
    assert_matches_reference(T.Grayscale(3), v2.Grayscale(3), image)
    assert_matches_reference(T.RandomGrayscale(1), v2.RandomGrayscale(1), image)
    assert_same(T.RGB()(image), v2.RGB()(image))


@dtypes
def test_lighting_adds_one_offset_to_all_pixels(dtype):
    image, lighting = make_noise(dtype=dtype), T.PCALighting(1.0)
    for seed in range(4):
        offset = torch.tensor(get_step_arguments(lighting, image, T.Op.OFFSET, seed)["amounts"]).view(3, 1, 1)
        assert_near(lighting(image, seed=seed), (to_unit_range(image) + offset).clamp(0, 1))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("shape", [(3, 48, 64), (1, 5, 7), (3, 131, 67)])
def test_table_operations_are_exact(shape, dtype):
    for image in (make_smooth_image(*shape[1:])[: shape[0]], make_noise(*shape)):
        image, max_value = (image, 255) if dtype is torch.uint8 else (image / 255, 1)
        cases = [("RandomInvert", ()), ("RandomEqualize", ())]
        cases += [("RandomPosterize", (bits,)) for bits in range(9)]
        cases += [("RandomSolarize", (fraction * max_value,)) for fraction in (0, 0.2, 0.5, 128 / 255, 1)]
        for name, arguments in cases:
            transform, expected = getattr(T, name)(*arguments, p=1), getattr(v2, name)(*arguments, p=1)(image)
            assert_same(transform(image), expected)
            assert_same(use_torch_backend(transform)(image), expected)


@dtypes
def test_autocontrast(dtype):
    for image in (make_smooth_image(), make_smooth_image(5, 7), make_noise() // 40 + 200, make_noise(1, 9, 70) // 3):
        assert_matches_reference(
            T.RandomAutocontrast(1), F.autocontrast, image if dtype is torch.uint8 else (image / 255).to(dtype)
        )


@pytest.mark.parametrize("channels", [1, 3])
def test_constant_gray_is_unchanged(channels):
    gray = torch.full((channels, 20, 20), 128, dtype=torch.uint8)
    for transform in (
        T.RandomAutocontrast(1),
        T.RandomEqualize(1),
        T.ColorJitter(hue=(0.1, 0.1)),
        T.ColorJitter(hue=(-0.1, -0.1)),
    ):
        assert_same(transform(gray), gray)


@dtypes
@pytest.mark.parametrize("factor", [0, 0.3, 1.9, 7])
def test_sharpness(factor, dtype):
    for shape in [(3, 37, 53), (1, 2, 9), (3, 3, 3), (3, 70, 16)]:
        assert_matches_reference(
            T.RandomAdjustSharpness(factor, 1), lambda x: F.adjust_sharpness(x, factor), make_noise(*shape, dtype=dtype)
        )


@dtypes
@pytest.mark.parametrize(("kernel", "sigma"), [(9, 0.1), (9, 0.8), (9, 2), ((3, 23), 5), (1, 1), (41, 9)])
def test_gaussian_blur(kernel, sigma, dtype):
    assert_matches_reference(
        T.GaussianBlur(kernel, sigma), v2.GaussianBlur(kernel, sigma), make_noise(4, 37, 53, dtype=dtype)
    )


@pytest.mark.parametrize("radius", [0, 0.1, 0.7, 1.3, 2])
def test_pillow_blur(radius):
    source_image = to_pil(make_smooth_image())
    # Pillow rounds after each of its six passes.
    assert_near(T.PillowBlur(radius)(source_image), source_image.filter(PIL.ImageFilter.GaussianBlur(radius)), 2)


def test_noise_is_standard_normal_and_independent():
    from scipy import stats

    frames = T.GaussianNoise(0, 1, clip=False)(torch.zeros(2, 3, 200, 200), seed=1)
    assert stats.kstest(frames.flatten(), "norm").pvalue > 0.01
    pairs = [
        (frames[0], frames[1]),
        (frames[:, 0], frames[:, 1]),
        (frames[..., 1:], frames[..., :-1]),
        (frames[..., 1:, :], frames[..., :-1, :]),
    ]
    for first, second in pairs:
        assert abs(np.corrcoef(first.flatten(), second.flatten())[0, 1]) < 0.015


def test_uint8_noise_is_in_fractions_of_the_range():
    noisy = T.GaussianNoise(0.1, 0.05)(torch.full((3, 200, 200), 100, dtype=torch.uint8)).float()
    assert (noisy.mean().item(), noisy.std().item()) == pytest.approx((125.5, 12.75), abs=0.15)


@pytest.mark.parametrize("value", [0, 0.5, (0.1, 0.2, 0.3)])
def test_erasing(value):
    image, erase = make_noise(dtype=torch.float32), T.RandomErasing(1, value=value)
    top, left, height, width, _ = get_step_arguments(erase, image, T.Op.ERASE, 3).values()
    assert_same(erase(image, seed=3), F.erase(image, top, left, height, width, torch.tensor(value).view(-1, 1, 1)))


def test_erasing_with_noise_changes_only_its_rectangle():
    image, erase = torch.full((3, 300, 300), 9.0), T.RandomErasing(1, scale=(0.2, 0.3), value="random")
    top, left, height, width, *_ = get_step_arguments(erase, image, T.Op.NOISE, 3).values()
    erased = erase(image, seed=3)
    patch = erased[:, top : top + height, left : left + width]
    assert (erased != 9).sum() == patch.numel()
    assert (patch.mean().item(), patch.std().item()) == pytest.approx((0, 1), abs=0.02)


def test_channel_permutation():
    image, shuffle = make_noise(5, 9, 20), T.RandomChannelPermutation()
    order = [int(index) for index in get_step_arguments(shuffle, image, T.Op.CHANNELS, 1)["indices"]]
    assert sorted(order) == list(range(5)) != order
    assert_same(shuffle(image, seed=1), image[order])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 3, 37, 53), (2, 3, 2, 3), (3, 3, 160, 224)])
def test_normalized_output_in_every_dtype_and_layout(shape, dtype, layout):
    images = make_noise(*shape)
    actual = T.Batched(T.Compose([T.ToDtype(dtype, scale=True), T.Normalize(MEAN, STD)]), memory_format=layout)(images)
    assert actual.is_contiguous(memory_format=layout)
    torch.testing.assert_close(actual, F.normalize(images / 255, MEAN, STD).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_converts_as_torch_does(dtype):
    all_values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, 256, 256)
    torch.testing.assert_close(T.ToDtype(torch.float32)(all_values), all_values.float(), rtol=0, atol=0, equal_nan=True)
    floats = torch.cat(
        [
            all_values.float(),
            all_values.float() * (1 + 2**-11),
            all_values.float() * (1 + 2**-8),
            all_values.float() * 1.0003,
        ]
    )
    torch.testing.assert_close(T.ToDtype(dtype)(floats), floats.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_scaling_to_floats_is_exact_and_round_trips():
    levels = torch.arange(256, dtype=torch.uint8).view(1, 16, 16)
    floats = T.ToDtype(torch.float32, scale=True)(levels)
    assert_same(floats, F.to_dtype(levels, torch.float32, scale=True))
    assert_same(T.ConvertImageDtype(torch.uint8)(floats), levels)
    assert_same(T.ToDtype(torch.float32)(levels), levels.float())


def test_sixteen_bit_gray_is_neither_clipped_nor_negative():
    array = np.array([[1000, 40000]], dtype=np.uint16)
    for image in (array, PIL.Image.fromarray(array), torch.from_numpy(array)[None]):
        assert T.ToDtype(torch.float32, scale=True)(image).flatten().tolist() == pytest.approx(
            [0.0153, 0.6104], abs=1e-4
        )
    assert T.ToTensor()(PIL.Image.fromarray(array)).flatten().tolist() == pytest.approx([0.0153, 0.6104], abs=1e-4)
    assert np.array(T.RGB()(PIL.Image.fromarray(array)))[0, :, 0].tolist() == [4, 156]
