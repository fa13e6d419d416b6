"""Images whose value range or layout is not the one that a step assumes."""

import numpy as np
import pytest
import torch
from common import MEAN, STD, assert_same, make_noise, make_smooth_image
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchaug_ext as T

UNIT_IMAGE = make_smooth_image(40, 60) / 255
NORMALIZE = T.Normalize(MEAN, STD)
TONE_STEPS = [T.ColorJitter(0.4), T.RandomInvert(1), T.RandomSolarize(0.5, 1), T.RandomPosterize(4, 1), T.ToPILImage()]


def assert_rejected(transform, image, message):
    """Checks eager mode, cached programs and batches."""
    for _ in range(4):
        transform(UNIT_IMAGE)
    for call in (lambda: transform(image), lambda: T.Batched(transform)([image] * 4), lambda: transform(image, None)):
        for _ in range(3):
            with pytest.raises(ValueError, match=message):
                call()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("transform", TONE_STEPS, ids=repr)
def test_floats_of_another_range_are_rejected(transform, dtype):
    for image in (UNIT_IMAGE * 2 - 1, UNIT_IMAGE * 255):
        assert_rejected(transform, image.to(dtype), r"must be in the range \[0, 1\], got \[")


@pytest.mark.parametrize("size", [(40, 60), (500, 700), (1, 100_000)])
def test_unit_statistics_reject_levels(size):
    image = make_noise(3, *size).float()
    image[0, 0, ::7] = torch.nan
    assert_rejected(NORMALIZE, image, r"Normalize: floats must be in the range \[0, 1\], got \[0, 255\]")


@pytest.mark.parametrize("name", ["imagenet_eval", "resnet_train", "detection_train", "segmentation_train"])
def test_presets_reject_levels(name):
    assert_rejected(getattr(T.presets, name)(), UNIT_IMAGE * 255, r"must be in the range \[0, 1\]")


def test_a_known_range_is_checked_against_the_statistics():
    levels = T.Normalize([255 * value for value in MEAN], [255 * value for value in STD])
    with pytest.raises(ValueError, match=r"are for the range \[0, 1\], but the floats span \[0, 255\]"):
        T.Compose([T.ToDtype(torch.float32), NORMALIZE])(make_noise())
    with pytest.raises(ValueError, match="is in levels, but the floats are in the range"):
        T.Compose([T.ToDtype(torch.float32, scale=True), levels])(make_noise())
    torch.testing.assert_close(levels(UNIT_IMAGE * 255), NORMALIZE(UNIT_IMAGE))
    torch.testing.assert_close(
        T.Compose([T.ToDtype(torch.float32), levels])(make_smooth_image(40, 60)), NORMALIZE(UNIT_IMAGE)
    )


def test_overshoot_and_inverse_normalization_are_valid():
    overshooting = v2.Resize(333, v2.InterpolationMode.BICUBIC)((make_noise(3, 40, 60) > 127).float())
    assert overshooting.min() < -0.25
    for transform in (*TONE_STEPS, NORMALIZE):
        transform(overshooting)
    inverse = T.Normalize([-mean / std for mean, std in zip(MEAN, STD, strict=True)], [1 / std for std in STD])
    torch.testing.assert_close(T.RandomInvert(1)(inverse(NORMALIZE(UNIT_IMAGE))), 1 - UNIT_IMAGE)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_int32_and_int64_with_uint8_values_are_rejected(dtype):
    for transform in (T.ToDtype(torch.float32, scale=True), T.RandomInvert(1)):
        assert_rejected(transform, make_noise().to(dtype), "must span their dtype's range, got only")
    scaled = T.ToDtype(dtype, scale=True)(make_noise())
    assert_same(T.ToDtype(torch.uint8, scale=True)(scaled), make_noise())
    assert_same(
        T.Compose([T.RandomVerticalFlip(1), T.ToDtype(torch.uint8)])(make_noise().to(dtype)), make_noise().flip(-2)
    )


@pytest.mark.parametrize(
    ("image", "layout"),
    [
        (np.zeros((3, 40, 60), np.uint8), "CHW"),
        (np.zeros((5, 1, 40, 60), np.float32), "CHW"),
        (torch.zeros(40, 60, 3), "HWC"),
        (tv_tensors.Image(torch.zeros(8, 8, 4)), "HWC"),
        (tv_tensors.Video(torch.zeros(5, 40, 60, 3)), "THWC"),
    ],
)
def test_unexpected_layout_is_named_in_the_error(image, layout):
    for transform in (T.RandomHorizontalFlip(), T.RandomCrop(32), T.presets.imagenet_eval()):
        assert_rejected(transform, image, f"looks like {layout};")


def test_many_channels_and_conversions_of_any_layout_are_valid():
    assert T.Resize((5, 3))(make_noise(13, 40, 60)).shape == (13, 5, 3)
    assert T.RandomHorizontalFlip()(np.zeros((40, 60, 13))).shape == (13, 40, 60)
    video = make_noise(5, 40, 60, 3)
    pipeline = T.Compose([T.ToDtype(torch.float32, scale=True), lambda frames: frames.movedim(-1, -3), T.CenterCrop(8)])
    assert pipeline(video).shape == (5, 3, 8, 8)


@pytest.mark.parametrize("shape", [(0, 3, 40, 60), (2, 0, 1, 40, 60)])
@pytest.mark.parametrize(
    "build",
    [
        lambda library: library.Resize(20),
        lambda library: library.Pad(2),
        lambda library: library.Grayscale(),
        lambda library: library.FiveCrop(8),
    ],
)
def test_an_empty_batch_gives_torchvisions_shape(build, shape):
    for batch in (torch.zeros(shape), tv_tensors.Image(torch.zeros(shape, dtype=torch.uint8))):
        expected = build(v2)(batch)
        for result in (build(T)(batch), T.Batched(build(T))(batch)):
            assert type(result) is type(expected)
            assert_same(result, expected)


@pytest.mark.parametrize("fill", [torch.nan, -torch.inf])
@pytest.mark.parametrize(
    "build",
    [
        lambda library, fill: library.Pad(2, fill),
        lambda library, fill: library.RandomCrop((44, 64), 2, fill=fill),
        lambda library, fill: library.RandomRotation((90, 90), fill=[fill, 0, 1]),
    ],
)
def test_floats_take_a_non_finite_fill(build, fill):
    transform = T.from_config(T.to_config(build(T, fill)))
    for result in (*[transform(UNIT_IMAGE) for _ in range(4)], *T.Batched(transform)([UNIT_IMAGE] * 3)):
        torch.testing.assert_close(result, build(v2, fill)(UNIT_IMAGE), equal_nan=True)
    for dtype in (torch.uint8, torch.int16):
        with pytest.raises(ValueError, match="fill must be"):
            transform(make_noise(3, 40, 60).to(dtype))
