"""The distributions of the random parameters, and their seeding."""

import collections
import itertools

import numpy as np
import pytest
import torch
from common import assert_same, make_noise, sample_parameters, sample_steps
from scipy import stats
from torchvision.transforms import v2

import torchaug_ext as T
from torchaug_ext import Op

IMAGE = torch.zeros(3, 60, 90, dtype=torch.uint8)


def assert_same_distribution(actual, expected):
    for actual_values, expected_values in zip(np.transpose(actual), np.transpose(expected), strict=True):
        assert stats.ks_2samp(actual_values, expected_values, method="asymp").pvalue > 0.001


def assert_counts(values, probabilities):
    counts = collections.Counter(values)
    assert set(counts) == set(probabilities)
    expected = np.array(list(probabilities.values())) / sum(probabilities.values()) * counts.total()
    assert stats.chisquare([counts[key] for key in probabilities], expected).pvalue > 0.001


def sample_torchvision_parameters(transform, image, keys):
    return [[params[key] for key in keys] for params in (transform.make_params([image]) for _ in range(3000))]


@pytest.mark.parametrize("shape", [(60, 90), (10, 300), (300, 10)])
def test_resized_crops_follow_torchvision(shape):
    image = torch.zeros(3, *shape)
    expected = sample_torchvision_parameters(v2.RandomResizedCrop(8), image, ["top", "left", "height", "width"])
    assert_same_distribution(sample_parameters(T.RandomResizedCrop(8), image, Op.CROP), expected)


def test_erasing_follows_torchvision():
    expected = sample_torchvision_parameters(v2.RandomErasing(1), IMAGE, "ijhw")
    assert_same_distribution(sample_parameters(T.RandomErasing(1), IMAGE, Op.ERASE)[:, :4], expected)


def test_jitter_factors_follow_torchvision():
    settings = (0.4, 1.5, (2, 3), 0.2)
    expected = sample_torchvision_parameters(
        v2.ColorJitter(*settings), IMAGE, [f"{name}_factor" for name in ("brightness", "contrast", "saturation", "hue")]
    )
    actual = [
        sample_parameters(T.ColorJitter(*settings), IMAGE, op)
        for op in (Op.BRIGHTNESS, Op.CONTRAST, Op.SATURATION, Op.HUE)
    ]
    assert_same_distribution(np.hstack(actual), expected)
    assert np.abs(np.corrcoef(np.hstack(actual).T) - np.eye(4)).max() < 0.06


def test_affine_shifts_follow_torchvision():
    expected = [
        params["translate"] for params in (v2.RandomAffine(0, (0.1, 0.3)).make_params([IMAGE]) for _ in range(3000))
    ]
    assert_same_distribution(sample_parameters(T.RandomAffine(0, (0.1, 0.3)), IMAGE, Op.WARP)[:, [6, 9]], expected)


def sample_operation_orders(transform):
    return [tuple(step.op for step in steps) for steps in sample_steps(transform, IMAGE, 4000)]


def test_every_jitter_order_is_equally_likely():
    all_orders = itertools.permutations([Op.BRIGHTNESS, Op.CONTRAST, Op.SATURATION, Op.HUE])
    assert_counts(sample_operation_orders(T.ColorJitter(0.4, 0.4, 0.4, 0.1)), dict.fromkeys(all_orders, 1))


def test_containers_branch_for_each_sample():
    transforms, ops = (
        [T.RandomInvert(1), T.RandomEqualize(1), T.RandomHorizontalFlip(1)],
        (Op.INVERT, Op.EQUALIZE, Op.FLIP),
    )
    assert_counts(sample_operation_orders(T.RandomOrder(transforms)), dict.fromkeys(itertools.permutations(ops), 1))
    assert_counts(sample_operation_orders(T.RandomChoice(transforms, [1, 0, 3])), {ops[:1]: 1, ops[2:]: 3})
    assert_counts(sample_operation_orders(T.RandomApply(transforms, 0.3)), {ops: 3, (): 7})


def test_no_two_decisions_share_a_stream():
    flip = T.RandomHorizontalFlip()
    pipeline = T.Compose([flip, T.Compose([T.RandomInvert()]), T.RandomApply([T.RandomEqualize()]), flip])
    probabilities = collections.Counter()
    for coins in itertools.product([0, 1], repeat=5):
        is_applied = (coins[0], coins[1], coins[2] and coins[3], coins[4])
        probabilities[tuple(itertools.compress((Op.FLIP, Op.INVERT, Op.EQUALIZE, Op.FLIP), is_applied))] += 1
    assert_counts(sample_operation_orders(pipeline), probabilities)


def test_photometric_distortion_has_contrast_first_or_last():
    contrast_first = (Op.BRIGHTNESS, Op.CONTRAST, Op.SATURATION, Op.HUE, Op.CHANNELS)
    contrast_last = (Op.BRIGHTNESS, Op.SATURATION, Op.HUE, Op.CONTRAST, Op.CHANNELS)
    assert_counts(sample_operation_orders(T.RandomPhotometricDistort(p=1)), {contrast_first: 1, contrast_last: 1})


def test_crop_offsets_cover_both_ends_independently():
    assert_same(T.RandomCrop(4)(make_noise(3, 4, 4)), make_noise(3, 4, 4))
    offsets = sample_parameters(T.RandomCrop(4), make_noise(3, 5, 5), Op.CROP)[:, :2]
    assert_counts(map(tuple, offsets), dict.fromkeys(itertools.product([0, 1], repeat=2), 1))


def test_interpolation_is_sampled_from_a_list():
    filters = sample_parameters(T.Resize(9, ["box", "bicubic", 1]), IMAGE, Op.RESIZE)[:, 2]
    assert_counts(filters, dict.fromkeys([T.Filter.BOX, T.Filter.BICUBIC, T.Filter.LANCZOS], 1))


def test_lighting_has_the_covariance_of_its_basis():
    offsets = sample_parameters(T.PCALighting(0.1), IMAGE, Op.OFFSET, 20000)
    assert offsets.std(0) * 255 == pytest.approx([3.17, 3.22, 3.25], rel=0.02)
    basis = np.array([[0, 1, 0], [1, 0, 0], [0, 0, -1]])
    offsets = sample_parameters(T.PCALighting(2, torch.tensor([3, 2, 1]), basis), IMAGE, Op.OFFSET, 20000)
    np.testing.assert_allclose(np.cov(offsets.T), np.diag([16, 36, 4]), atol=0.8)


@pytest.mark.parametrize(
    ("distribution", "reference"),
    [
        (T.Uniform(0.5, 2), stats.uniform(0.5, 1.5)),
        (T.LogUniform(0.5, 2), stats.loguniform(0.5, 2)),
        (T.Normal(5, 0.7), stats.norm(5, 0.7)),
    ],
)
def test_distributions(distribution, reference):
    assert (
        stats.kstest(sample_parameters(T.ColorJitter(distribution), IMAGE, Op.BRIGHTNESS)[:, 0], reference.cdf).pvalue
        > 0.001
    )


def test_discrete_and_clipped_distributions():
    assert_counts(
        sample_parameters(T.RandomPosterize(T.Uniform(2, 4), 1), IMAGE, Op.POSTERIZE)[:, 0], {2: 1, 3: 1, 4: 1}
    )
    assert_counts(
        sample_parameters(T.RandomPosterize(T.Choice([1, 7], [1, 3]), 1), IMAGE, Op.POSTERIZE)[:, 0], {1: 1, 7: 3}
    )
    hues = sample_parameters(T.ColorJitter(hue=T.Normal(0, 1)), IMAGE, Op.HUE)
    assert (hues.min(), hues.max()) == (-0.5, 0.5)


def test_seed_is_reproducible_and_does_not_advance_torchs_generator():
    train, state = T.presets.resnet_train(16), torch.get_rng_state()
    assert_same(train(make_noise(), seed=7), train(make_noise(), seed=np.int64(7)))
    assert not torch.equal(train(make_noise(), seed=7), train(make_noise(), seed=8))
    assert_same(torch.get_rng_state(), state)


def test_unseeded_calls_use_torchs_generator():
    train = T.presets.resnet_train(16)
    torch.manual_seed(3)
    first, second = train(make_noise()), train(make_noise())
    torch.manual_seed(3)
    assert_same(train(make_noise()), first)
    assert not torch.equal(first, second)


def test_nesting_and_deterministic_steps_do_not_change_the_parameters():
    crop, flip, jitter = T.RandomResizedCrop(9), T.RandomHorizontalFlip(), T.ColorJitter(0.5)
    nested = T.Compose([T.RGB(), T.Compose([crop, T.Lambda(lambda x: x), T.Compose([flip])]), T.Identity(), jitter])
    for seed in range(4):
        assert_same(nested(make_noise(), seed=seed), T.Compose([crop, flip, jitter])(make_noise(), seed=seed))


def test_one_seed_gives_independent_parameters_to_each_sample():
    batched, images = T.Batched(T.presets.resnet_train(16)), make_noise().expand(8, -1, -1, -1)
    results = batched(images, seed=1)
    assert len(results.unique(dim=0)) == 8
    assert_same(batched(images[:3], seed=1), results[:3])


def test_frames_of_one_sample_share_their_parameters():
    clip = T.presets.resnet_train(16)(make_noise().expand(2, 4, -1, -1, -1), seed=5)
    assert_same(clip, T.presets.resnet_train(16)(make_noise(), seed=5).expand(2, 4, -1, -1, -1))
