"""Rotation, affine and perspective transforms against torchvision and Pillow."""

import numpy as np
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
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

import torchaug_ext as T

pytestmark = pytest.mark.usefixtures("kernel_backend")
modes = pytest.mark.parametrize("mode", [InterpolationMode.NEAREST, InterpolationMode.BILINEAR])
dtypes = pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])


def assert_matches_reference(transform, image, expected, mode):
    for actual in (transform(image, seed=1), use_torch_backend(transform)(image, seed=1)):
        if mode is InterpolationMode.NEAREST:  # ties can round in either direction
            assert (measure_differences(actual, expected) > 0.5).float().mean() < 0.005
        else:
            assert_near(actual, expected, 1 if not isinstance(expected, torch.Tensor) else None)


@modes
@dtypes
@pytest.mark.parametrize("fill", [None, 0, 0.2])
@pytest.mark.parametrize(("expand", "center"), [(False, None), (True, None), (False, (5, 30)), (True, (5, 30))])
def test_rotation(expand, center, fill, dtype, mode):
    image = make_noise(3, 37, 53, dtype=dtype)
    scaled_fill = fill and fill * (255 if dtype is torch.uint8 else 1)
    for angle in (-131.0, 17.3, 44.0):
        expected = F.rotate(to_unit_range(image), angle, mode, expand, center, fill)
        assert_matches_reference(
            T.RandomRotation((angle, angle), mode, expand, center, scaled_fill), image, expected, mode
        )


@modes
@pytest.mark.parametrize("turns", range(4))
def test_quarter_turns_are_exact(turns, mode):
    image = make_noise(5, 36, 53)
    assert_same(T.RandomRotation((90 * turns,) * 2, mode, expand=True)(image), image.rot90(turns, (1, 2)))


@modes
@dtypes
@pytest.mark.parametrize("center", [None, (0, 0)])
@pytest.mark.parametrize("channels", [1, 2, 4, 7])
def test_affine(channels, center, dtype, mode):
    image = make_noise(channels, 37, 53, dtype=dtype)
    affine = T.RandomAffine((23, 23), None, (1.3, 1.3), (11, 11, -7, -7), mode, center=center)
    assert_matches_reference(
        affine, image, F.affine(to_unit_range(image), 23, [0, 0], 1.3, [11, -7], mode, 0, center), mode
    )


def test_affine_shifts_by_integer_offsets():
    image, affine = make_noise(), T.RandomAffine(0, (0.4, 0.4))
    warp = get_step_arguments(affine, image, T.Op.WARP, 2)
    assert warp["x1"] != 0 != warp["y1"]
    assert_same(affine(image, seed=2), F.affine(image, 0, [-warp["x1"], -warp["y1"]], 1, [0, 0]))


@pytest.mark.parametrize("mode", [InterpolationMode.NEAREST, InterpolationMode.BILINEAR, InterpolationMode.BICUBIC])
def test_pil_images_warp_as_pillow_does(mode):
    source_image = to_pil(make_noise())
    expected = F.rotate(source_image, 31.0, mode, fill=[10, 20, 30])
    assert_matches_reference(T.RandomRotation((31, 31), mode, fill=(10, 20, 30)), source_image, expected, mode)


@modes
@dtypes
def test_perspective(dtype, mode):
    image, perspective = make_noise(3, 37, 53, dtype=dtype), T.RandomPerspective(0.7, 1, mode)
    matrix = np.array(list(get_step_arguments(perspective, image, T.Op.WARP, 1).values())[4:13]).reshape(3, 3)
    corners = np.array([[0, 0, 1], [52, 0, 1], [52, 36, 1], [0, 36, 1]])
    warped_corners = corners @ np.linalg.inv(matrix).T
    warped_corners = warped_corners[:, :2] / warped_corners[:, 2:]
    np.testing.assert_allclose(warped_corners, warped_corners.round(), atol=1e-6)
    assert (np.abs(warped_corners - corners[:, :2]) <= [18.1, 12.1]).all()
    expected = F.perspective(
        to_unit_range(image), corners[:, :2].tolist(), warped_corners.round().tolist(), mode, fill=0
    )
    assert_matches_reference(perspective, image, expected, mode)
