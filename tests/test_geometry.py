"""Crops, flips, padding and resizing against torchvision and Pillow."""

import numpy as np
import PIL.Image
import pytest
import torch
from common import (
    assert_near,
    assert_same,
    get_step_arguments,
    make_noise,
    measure_differences,
    to_pil,
    to_unit_range,
    use_torch_backend,
)
from strategies import LAYOUTS
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as F

import torchaug_ext as T

pytestmark = pytest.mark.usefixtures("kernel_backend")
dtypes = pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
SIZES = [(37, 53), (20, 31), (64, 100), (37, 9), (3, 200), (1, 1), (90, 53)]


to_interleaved = LAYOUTS["interleaved"]


@dtypes
@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("mode", [InterpolationMode.BILINEAR, InterpolationMode.BICUBIC])
def test_resize_matches_torchvision(mode, antialias, dtype):
    for channels in (1, 3, 5):
        image = make_noise(channels, 37, 53, dtype=dtype)
        for size in SIZES:
            expected = F.resize(to_unit_range(image), size, mode, antialias=antialias)
            resize = T.Resize(size, mode, antialias=antialias)
            for actual in (resize(image), resize(to_interleaved(image)), use_torch_backend(resize)(image)):
                assert_near(actual, expected)


@dtypes
@pytest.mark.parametrize("name", ["lanczos", "box", "hamming", "bilinear", "bicubic"])
def test_resize_matches_pillow_in_floats(name, dtype):
    image = make_noise(1, 37, 53, dtype=dtype)
    for height, width in [*SIZES, (74, 106), (24, 35)]:
        expected = to_pil(to_unit_range(image)).resize((width, height), PIL.Image.Resampling[name.upper()])
        assert_near(T.Resize((height, width), name)(image), expected)
        assert_near(use_torch_backend(T.Resize((height, width), name))(image), expected)


@dtypes
@pytest.mark.parametrize("mode", [InterpolationMode.NEAREST, InterpolationMode.NEAREST_EXACT])
def test_nearest_is_exact(mode, dtype):
    image = make_noise(dtype=dtype)
    for size in SIZES:
        for source in (image, to_interleaved(image)):
            assert_same(T.Resize(size, mode)(source), F.resize(image, size, mode))


def test_pil_images_resize_as_pillow_does():
    source_image = to_pil(make_noise(3, 36, 54))
    assert_near(T.Resize((12, 18), "nearest")(source_image), source_image.resize((18, 12), PIL.Image.NEAREST), 0)
    assert_near(T.Resize((12, 18), antialias=False)(source_image), source_image.resize((18, 12), PIL.Image.BILINEAR), 1)


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "box", "lanczos"])
def test_ramp_matches_pillow_when_downscaling_up_to_50_times(name):
    for length in (100, 257, 640, 1000):
        ramp = torch.linspace(0, 255, length).round().to(torch.uint8)[None, :, None].expand(3, -1, 40)
        for output_length in {max(round(length / factor), 1) for factor in (1.01, 1.5, 2, 3.3, 8, 15.9, 16.1, 31, 50)}:
            for image, size in ((ramp, (output_length, 40)), (ramp.transpose(1, 2), (40, output_length))):
                expected = to_pil(to_unit_range(image[:1])).resize(size[::-1], PIL.Image.Resampling[name.upper()])
                assert_near(T.Resize(size, name)(image.contiguous())[:1], expected, 0.9)


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "box", "lanczos", "hamming"])
def test_constant_images_stay_constant(name):
    for level in (0, 1, 77, 254, 255):
        for size in ((7, 13), (33, 150), (400, 401)):
            assert T.Resize(size, name)(torch.full((3, 211, 400), level, dtype=torch.uint8)).unique().tolist() == [
                level
            ]


@pytest.mark.parametrize(
    "arguments",
    [
        {"size": 20},
        {"size": [20]},
        {"size": 20, "max_size": 25},
        {"size": None, "max_size": 30},
        {"size": 20, "max_size": 90},
    ],
)
def test_resize_computes_torchvisions_sizes(arguments):
    for shape in [(3, 37, 53), (3, 53, 37), (3, 40, 40), (3, 19, 80)]:
        assert T.Resize(**arguments)(make_noise(*shape)).shape == v2.Resize(**arguments)(make_noise(*shape)).shape


def test_output_sides_are_at_least_one_pixel():
    assert T.Resize(8, max_size=16)(make_noise(3, 1, 333)).shape == (3, 1, 16)


@dtypes
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize("padding", [3, [2, 20], (1, 0, 35, 4), (-3, 2, 4, -5)])
def test_pad_is_exact(padding, mode, dtype):
    image = make_noise(dtype=dtype)
    expected = v2.Pad(padding, padding_mode=mode)(image)
    for source in (image, to_interleaved(image)):
        assert_same(T.Pad(padding, padding_mode=mode)(source), expected)
    assert_same(use_torch_backend(T.Pad(padding, padding_mode=mode))(image), expected)


@pytest.mark.parametrize("mode", ["reflect", "symmetric"])
def test_padding_may_exceed_the_image(mode):
    image = make_noise(3, 2, 3)
    assert_same(T.Pad(9, padding_mode=mode)(image), torch.from_numpy(np.pad(image, ((0, 0), (9, 9), (9, 9)), mode)))


@pytest.mark.parametrize("fill", [7, (1, 2, 3), [9], {"others": 5}, {torch.Tensor: (4, 5, 6), "others": 1}])
def test_fills(fill):
    assert_same(T.Pad(2, fill)(make_noise()), v2.Pad(2, fill)(make_noise()))


@dtypes
def test_flips_and_center_crops_are_exact(dtype):
    for shape in [(3, 37, 53), (1, 4, 7), (4, 36, 130)]:
        for image in (make_noise(*shape, dtype=dtype), to_interleaved(make_noise(*shape, dtype=dtype))):
            assert_same(T.RandomHorizontalFlip(1)(image), image.flip(-1))
            assert_same(T.RandomVerticalFlip(1)(image), image.flip(-2))
            for size in [1, 20, (21, 22), (40, 10), (61, 64), (2, 100)]:
                assert_same(T.CenterCrop(size)(image), F.center_crop(image, size))


def test_random_crop_is_taken_from_the_padded_image():
    image, crop = make_noise(), T.RandomCrop((50, 30), padding=2, pad_if_needed=True, fill=9)
    for seed in range(5):
        box = get_step_arguments(crop, image, T.Op.CROP, seed)
        assert_same(crop(image, seed=seed), F.crop(F.pad(image, [2, 11], fill=9), **box))


def test_resized_crops_of_photographs(photographs):
    crop = T.RandomResizedCrop(224)
    for seed, source_image in enumerate(photographs):
        box = get_step_arguments(crop, source_image, T.Op.CROP, seed)
        assert_near(crop(source_image, seed=seed), F.resized_crop(to_unit_range(source_image), **box, size=[224, 224]))


def test_the_evaluation_preset_gives_torchvisions_pixels(photographs):
    reference = v2.Compose([v2.Resize(256), v2.CenterCrop(224)])
    for source_image in photographs:
        actual = T.presets.imagenet_eval(mean=[0], std=[1])(source_image)
        assert measure_differences(actual, reference(to_unit_range(source_image))).max() < 0.75


@pytest.mark.parametrize("value", [InterpolationMode.BICUBIC, "bicubic", 3, PIL.Image.BICUBIC, np.int64(3)])
def test_interpolation_accepts_an_enum_a_name_or_a_code(value):
    assert T.Resize(5, value).interpolation is InterpolationMode.BICUBIC


@pytest.mark.parametrize("backend", [None, "torch"])
def test_an_image_one_pixel_wide_is_interpolated(backend):
    column = torch.tensor([[[0.0], [1.0]]])
    assert T.Compose([T.Resize((4, 1))], backend=backend)(column).flatten().tolist() == [0, 0.25, 0.75, 1]


@pytest.mark.parametrize("mode", [InterpolationMode.NEAREST, InterpolationMode.NEAREST_EXACT])
def test_both_back_ends_break_the_ties_of_a_nearest_resize_as_torchvision_does(mode):
    for input_width in (2, 6, 14):
        image = torch.arange(input_width, dtype=torch.uint8).view(1, 1, -1)
        for width in (41, 47, 55, 82, 94, 97):
            resize, expected = T.Resize((1, width), mode), F.resize(image, [1, width], mode)
            assert_same(resize(image), expected)
            assert_same(use_torch_backend(resize)(image), expected)


@dtypes
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [130, 161, 256])
def test_images_of_many_bands_are_copied_exactly(dtype, layout, width):
    """Such stages run in the output's memory, whose rows have no padding."""
    images = [LAYOUTS[layout](make_noise(3, 97, width + 3, dtype=dtype, seed=seed)) for seed in range(2)]
    for build_steps in (
        lambda library: [library.CenterCrop((97, width)), library.RandomInvert(1)],
        lambda library: [library.RandomHorizontalFlip(1), library.RandomSolarize(0, 1)],
        lambda library: [library.RandomVerticalFlip(1), library.Pad((1, 40, 6, 3), 1)],
        lambda library: [library.Pad((9, 0, 2, 5), padding_mode="reflect"), library.RandomHorizontalFlip(1)],
    ):
        expected = torch.stack([v2.Compose(build_steps(v2))(image) for image in images])
        assert_same(T.Batched(T.Compose(build_steps(T)))(images), expected)
