"""Disparity and depth. A disparity is correct if it warps the right view onto the left one."""

import numpy as np
import pytest
import torch
from common import assert_same, make_noise, to_pil
from hypothesis import given
from hypothesis import strategies as st
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchaug_ext as T

SIZE = (48, 80)


def make_scene():
    """A slanted plane whose colors are its own coordinates, and 1. Returns both views and both disparities."""
    y, x = torch.meshgrid(torch.arange(SIZE[0]) + 0.5, torch.arange(SIZE[1]) + 0.5, indexing="ij")
    left_x = (x + 2 + 0.05 * y) / 0.95  # of the right view's pixels
    views = [tv_tensors.Image(torch.stack([source_x / 100, y / 100, torch.ones(SIZE)])) for source_x in (x, left_x)]
    return *views, T.Disparity(2 + 0.05 * (x + y)), T.Disparity(left_x - x)


def measure_errors(view, other_view, disparity, sign):
    """Return the errors in source pixels, wherever the disparity is known and both views show only the plane."""
    height, width = disparity.shape
    y, x = torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij")
    matched_x = x + sign * disparity
    grid = torch.stack([matched_x / width, y / height], -1).clamp(-9, 9) * 2 - 1
    warped = torch.nn.functional.grid_sample(other_view[None], grid[None], align_corners=False)[0]
    is_compared = (matched_x > 3) & (matched_x < width - 3) & (warped[2] > 0.9999) & (view[2] > 0.9999)
    return (warped - view)[:2, is_compared].abs().flatten() * 100


rectified_steps = st.sampled_from(
    [
        T.RandomHorizontalFlip(),
        T.RandomHorizontalFlip(1),
        T.RandomVerticalFlip(),
        T.RandomCrop((40, 60), 3, True),
        T.Resize((60, 130)),
        T.RandomResizedCrop((50, 70), (0.6, 1), antialias=False),
        T.flow.RandomResizeAndCrop((40, 64), antialias=False),
        T.RandomAffine(0, (0.1, 0.1), (0.9, 1.2), 8, "bilinear"),
        T.Asymmetric(T.RandomAffine(0, (0.02, 0), interpolation="bilinear"), 1),
        lambda *sample: sample,
    ]
)


@given(st.lists(rectified_steps, min_size=1, max_size=3), st.integers(0, 99))
def test_disparities_warp_the_views_onto_each_other(kernel_backend, steps, seed):
    left, right, left_disparity, right_disparity = T.Compose(steps)(*make_scene(), seed=seed)
    for errors in (measure_errors(left, right, left_disparity, -1), measure_errors(right, left, right_disparity, 1)):
        assert len(errors) > 500
        assert errors.max() < 1.5  # a resize repeats the edge that a crop left
        assert errors.median() < 0.01
        assert (errors > 0.05).float().mean() < 0.1


def test_the_check_detects_a_wrong_disparity():
    left, right, disparity, _ = make_scene()
    assert measure_errors(left, right, disparity, -1).max() < 0.001
    assert measure_errors(left, right, disparity * 1.1, -1).max() > 0.3


def test_a_flip_swaps_the_views_and_their_masks():
    left, right, *disparities = make_scene()
    masks = [T.ValidMask(make_noise(*SIZE, seed=seed) > 50) for seed in range(2)]
    expected = [right, left, disparities[1] * masks[1], disparities[0] * masks[0], masks[1], masks[0]]
    expected = [value.flip(-1) for value in expected]
    assert_same(list(T.RandomHorizontalFlip(1)(left, right, *disparities, *masks)), expected)
    views = T.Views([T.Identity(), T.RandomHorizontalFlip(1)])(left, right, *disparities, *masks)
    assert_same([flipped for _, flipped in views], expected)
    assert_same(views[0][0], left)


@pytest.mark.parametrize(
    ("step", "count", "message"),
    [
        (T.RandomHorizontalFlip(1), 3, "needs both views with a Disparity each"),
        (T.Asymmetric(T.RandomHorizontalFlip(1), 1), 4, "needs both views"),
        (T.RandomRotation((3, 3)), 4, "RandomRotation: would break the rectification"),
        (T.RandomRotation((180, 180)), 4, "would break the rectification"),
        (T.RandomPerspective(p=1), 3, "would break the rectification"),
        (T.RandomAffine(0, shear=(0, 0, 5, 5)), 3, "would break the rectification"),
        (T.Asymmetric(T.RandomCrop(20), 1), 3, "different vertical transforms"),
        (T.ElasticTransform(), 3, "would break the rectification"),
        (v2.Resize(20), 3, "leave the Disparity as it is"),
    ],
)
def test_geometry_that_breaks_rectification_is_rejected(step, count, message):
    with pytest.raises((ValueError, TypeError), match=message):
        T.Compose([step])(*make_scene()[:count], seed=1)


def test_large_disparities_are_valid_and_markers_are_not():
    disparity = torch.full((1, *SIZE), 1500.0)
    disparity[..., :10] = torch.inf
    result = T.Compose([T.Resize((48, 40)), T.flow.MakeValidFlowMask()])({"disparity": T.Disparity(disparity)})
    assert result["disparity"][0, 0].tolist() == [0] * 5 + [750] * 35
    assert result["valid"][0].tolist() == [False] * 5 + [True] * 35


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint16])
def test_depth_keeps_its_values(dtype):
    depth = T.Depth((make_noise(*SIZE).int() * 200 + 1).to(dtype))
    pipeline = T.Compose(
        [T.Resize(70), T.RandomRotation(30, "bilinear", fill=9), T.Pad(2, {tv_tensors.Mask: 255, "others": 7})]
    )
    _, result = pipeline(make_noise(3, *SIZE), depth, seed=1)
    _, expected = T.Compose([*pipeline.transforms[:1], T.RandomRotation(30, "bilinear"), T.Pad(2)])(
        make_noise(3, *SIZE), tv_tensors.Mask(depth), seed=1
    )
    assert type(result) is T.Depth
    assert_same(result.as_subclass(torch.Tensor), expected.as_subclass(torch.Tensor))
    assert T.Batched(pipeline)([make_noise(3, *SIZE)] * 2, [depth] * 2)[1].shape == (2, *result.shape)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("sparse", [False, True])
def test_preset_preserves_correspondences_except_for_its_row_offset(sparse, seed):
    preset = T.presets.stereo_train((32, 60), sparse=sparse, erase_prob=0, hflip_prob=0.5, vflip_prob=0.5)
    preset.transforms = [step for step in preset.transforms if not isinstance(step, T.ColorJitter | T.Normalize)]
    left, right, *disparities = (value.as_subclass(torch.Tensor) for value in make_scene())
    (left, right), disparities, masks = preset((left, right), disparities, (None, None), seed=seed)
    errors = measure_errors(left, right, disparities[0].where(masks[0], 1e9), -1).view(2, -1)
    assert errors.shape[1] > 500
    assert errors[0].median() < 0.2
    assert errors[1].median() < (0.01 if sparse else 2.7)


def test_the_row_offset_moves_only_the_right_view():
    left, right, disparity, _ = make_scene()
    offsets = set()
    for seed in range(40):
        results = T.stereo.RandomRowOffset(2)(left, right, disparity, seed=seed)
        assert_same((results[0], results[2]), (left[:, 2:-2], disparity[2:-2]))
        offsets.add(round((results[1] - results[0])[1, 0, 0].item() * 100))
    assert offsets == {-2, -1, 0, 1, 2}


def test_preset_accepts_every_sample_structure():
    preset = T.from_config(T.to_config(T.presets.stereo_train((32, 60))))
    left, right, disparity = make_noise(3, *SIZE), make_noise(3, *SIZE, seed=1), np.full((1, *SIZE), 5, np.float32)
    disparity[:, :20] = 600
    expected = preset(left, right, disparity, None, seed=3)
    assert [(type(value), value.shape[:-2]) for value in expected] == [
        (torch.Tensor, shape) for shape in ((3,), (3,), (1,), ())
    ]
    assert expected[3].any() and expected[2].max() < 10
    assert_same(preset(left.permute(1, 2, 0).numpy(), to_pil(right), disparity, seed=3), expected)
    images, disparities, masks = preset((to_pil(left), to_pil(right)), (disparity, None), (None, None), seed=3)
    assert_same((*images, disparities[0], masks[0]), expected)
    assert preset(left, right, None, None)[2:] == (None, None)
    batch = T.Batched(preset)([left] * 2, [right] * 2, [disparity] * 2, [None] * 2, seed=[2, 3])
    assert_same(tuple(column[1] for column in batch), expected)
    (loaded,) = T.Loader([(left, right, disparity)] * 2, preset, batch_size=2)
    assert [column.shape for column in loaded] == [column.shape for column in batch]
