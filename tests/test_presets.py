"""The presets."""

import pickle

import numpy as np
import pytest
import torch
from common import assert_near, assert_same, make_noise, make_smooth_image, sample_parameters, sample_steps, to_pil
from scipy import stats

import torchaug_ext as T
from torchaug_ext import Op
from torchaug_ext.presets import mxnet_augmenter

VIEWS = {"simclr_train": [224] * 2, "moco_train": [224] * 2, "dino_multicrop": [224] * 2 + [96] * 8}
CLASSIFICATION = [
    name
    for name in T.presets.__all__
    if not getattr(T.presets, name).__module__.endswith(("flow", "detection", "stereo", "yolo"))
]


@pytest.mark.parametrize("name", CLASSIFICATION)
def test_presets_are_fused_picklable_and_batch_like_single_calls(name):
    preset = pickle.loads(pickle.dumps(getattr(T.presets, name)()))
    images = [to_pil(make_smooth_image(60, 70)), to_pil(make_smooth_image(90, 50, seed=1))]
    assert isinstance(preset, T.Compose)
    assert "call" not in str(T.Batched(preset).plan(images))
    batches, singles = T.Batched(preset)(images, seed=[4, 5]), preset(images[1], seed=5)
    if name not in VIEWS:
        batches, singles = [batches], [singles]
    sides = VIEWS.get(name, [32 if name == "cifar_train" else 224])
    assert [(batch.shape, batch.dtype) for batch in batches] == [((2, 3, side, side), torch.float32) for side in sides]
    assert_same([batch[1] for batch in batches], singles)
    T.Batched(preset).plan(torch.rand(40, 3, 40, 40))  # every branch takes floats


@pytest.mark.parametrize(
    ("name", "policy_class"),
    [("ra", T.RandAugment), ("ta_wide", T.TrivialAugmentWide), ("augmix", T.AugMix), ("imagenet", T.AutoAugment)],
)
def test_classification_train_options_select_the_steps(name, policy_class):
    steps = T.presets.classification_train(auto_augment_policy=name, random_erase_prob=0.1).transforms
    assert [type(step) for step in steps[3:]] == [policy_class, T.ToDtype, T.Normalize, T.RandomErasing]
    assert steps[3].interpolation is T.InterpolationMode.BILINEAR


def test_deit_mixes_if_num_classes_is_set():
    images, labels = T.Batched(T.presets.deit_train(16, num_classes=10))([make_smooth_image()] * 3, [1, 2, 3])
    assert images.shape == (3, 3, 16, 16)
    torch.testing.assert_close(labels.sum(1), torch.ones(3))
    assert labels.min().item() == pytest.approx(0.01)


def test_dino_blurs_and_solarizes_its_views_at_the_papers_rates():
    steps = (
        T.Batched(T.presets.dino_multicrop(local_crops=1))
        .plan(make_smooth_image().expand(2000, -1, -1, -1), seed=0)
        .steps()
    )
    counts = np.zeros((4, len(Op)))
    for step in steps:
        counts[step.buffer % 4, step.op] += 1 / 2000
    np.testing.assert_allclose(
        counts[1:, [Op.CONVOLVE, Op.SOLARIZE, Op.HUE]], [[1, 0, 0.8], [0.1, 0.2, 0.8], [0.5, 0, 0.8]], atol=0.03
    )


def test_mxnet_keeps_its_stage_order():
    augment = mxnet_augmenter(
        (3, 16, 16),
        resize=40,
        max_rotate_angle=10,
        pad=2,
        random_resized_crop=True,
        min_random_area=0.2,
        brightness=0.4,
        pca_noise=0.1,
        mirror=True,
    )
    expected = [
        Op.RESIZE,
        Op.WARP,
        Op.PAD,
        Op.CROP,
        Op.RESIZE,
        Op.BRIGHTNESS,
        Op.OFFSET,
        Op.FLIP,
        Op.CONVERT,
        Op.NORMALIZE,
    ]
    assert [step.op for step in sample_steps(augment, make_noise())[0]] == expected


def test_mxnet_samples_a_uniform_ratio_and_swaps_the_sides():
    augment = mxnet_augmenter(
        random_resized_crop=True, min_random_area=0.1, max_random_area=0.1, min_aspect_ratio=2, max_aspect_ratio=5
    )
    *_, height, width = sample_parameters(augment, torch.zeros(3, 2000, 2000, dtype=torch.uint8), Op.CROP).T
    assert (width > height).mean() == pytest.approx(0.5, abs=0.03)
    assert stats.kstest(np.maximum(width / height, height / width), stats.uniform(2, 3).cdf).pvalue > 0.001


def test_mxnet_plain_crop_and_output_stage():
    image = make_noise(3, 21, 30)
    result = mxnet_augmenter((3, 8, 9), mean_r=10, mean_b=30, std=(1, 2, 4), scale=0.5)(image)
    expected = (image[:, 6:14, 10:19] - torch.tensor([10.0, 0, 30]).view(3, 1, 1)) * torch.tensor(
        [0.5, 0.25, 0.125]
    ).view(3, 1, 1)
    torch.testing.assert_close(result, expected)
    assert sample_parameters(mxnet_augmenter((3, 42, 9)), image, Op.RESIZE, 1)[0, :2].tolist() == [42, 60]
    sides = sample_parameters(
        mxnet_augmenter((1, 8, 8), min_crop_size=10, max_crop_size=12, rand_crop=True), image, Op.CROP
    )[:, 2]
    assert set(sides) == {10, 11, 12}


def test_mxnet_affine_matrix():
    image = make_noise(3, 20, 20)
    assert_near(mxnet_augmenter((3, 20, 20), rotate=90, scale=1 / 255)(image), image.rot90(1, (1, 2)))
    augment = mxnet_augmenter(
        (3, 8, 8),
        rotate_list="30",
        min_random_scale=1.5,
        max_random_scale=1.5,
        min_aspect_ratio=2,
        max_aspect_ratio=2,
        max_shear_ratio=0.3,
    )
    for warp in sample_parameters(augment, image, Op.WARP, 5):
        inverse = warp[4:13].reshape(3, 3)
        rotation = np.array([[np.sqrt(3), 1], [-1, np.sqrt(3)]]) / 2
        shear = np.linalg.inv(inverse[:2, :2]) @ np.linalg.inv(np.diag([1, 2]) @ rotation)
        np.testing.assert_allclose(shear.flatten()[[0, 2, 3]], [1, 0, 1], atol=1e-9)
        assert 0 < abs(shear[0, 1]) <= 0.3
        np.testing.assert_allclose(inverse @ [15, 15, 1], [10, 10, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random_resized_crop": True, "rand_crop": True}, "conflicts with .'rand_crop'"),
        ({"random_resized_crop": True, "max_random_scale": 2}, "conflicts with .'max_random_scale'"),
        ({"random_h": 36}, "'random_h'.* not supported"),
        ({"batch_size": 4}, "'batch_size'"),
        ({"inter_method": 9}, "inter_method"),
        ({"min_crop_size": 9}, "max_crop_size"),
        ({"max_aspect_ratio": 4 / 3}, "min_aspect_ratio"),
    ],
)
def test_mxnet_rejects_invalid_options_at_construction(options, message):
    with pytest.raises(ValueError, match=f"mxnet_augmenter: .*{message}"):
        mxnet_augmenter(**options)


@pytest.mark.parametrize("side", [21, 50])
def test_mxnets_resized_crop_falls_back_to_the_center(side):
    image = make_noise(3, 40, 60)
    resized_image = image if side < 40 else T.Resize((50, 75))(image)
    top, left = ((length - side) // 2 for length in resized_image.shape[1:])
    expected = resized_image[:, top : top + side, left : left + side].float()
    augment = T.presets.mxnet_augmenter((3, side, side), random_resized_crop=True)
    torch.testing.assert_close([augment(image), *T.Batched(augment)([image] * 3)], [expected] * 4, rtol=0, atol=0)
