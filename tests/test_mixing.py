"""MixUp and CutMix."""

import pytest
import torch
from common import assert_near, assert_same, make_noise, to_unit_range, use_torch_backend
from scipy import stats
from torchvision.transforms import v2

import torchaug_ext as T

mixing_classes = pytest.mark.parametrize("mixing_class", [T.MixUp, T.CutMix])


def make_one_hot_batch(count, side=12):
    """Image i is 1 only in channel i, so the channel means of a mixed image are its mixing weights."""
    return torch.eye(count).view(count, count, 1, 1).expand(-1, -1, side, side + 5), torch.arange(count)


@pytest.mark.usefixtures("kernel_backend")
@mixing_classes
@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("count", [1, 3, 4])
def test_label_weights_equal_pixel_fractions(count, per_sample, mixing_class):
    mix = mixing_class(num_classes=count, per_sample=per_sample)
    for seed in range(5):
        images, labels = mix(*make_one_hot_batch(count), seed=seed)
        torch.testing.assert_close(images.mean(dim=(2, 3)), labels)
        torch.testing.assert_close(use_torch_backend(mix)(*make_one_hot_batch(count), seed=seed), (images, labels))
        assert per_sample or len(labels.diagonal().unique()) == 1


@pytest.mark.usefixtures("kernel_backend")
def test_mixup_blends_uint8_with_the_previous_image():
    images = make_noise(3, 3, 20, 21)
    mixed, labels = T.MixUp(num_classes=3)(images, torch.arange(3), seed=1)
    assert_near(mixed, torch.lerp(to_unit_range(images).roll(1, 0), to_unit_range(images), labels[0, 0]))


@pytest.mark.parametrize("alpha", [0.2, 1.0])
@mixing_classes
def test_weights_follow_torchvisions_distribution(mixing_class, alpha):
    labels = torch.arange(4000) % 2
    _, actual = mixing_class(alpha=alpha, num_classes=2, per_sample=True)(torch.zeros(4000, 1, 20, 30), labels)
    reference = getattr(v2, mixing_class.__name__)(alpha=alpha)
    expected = [
        params.get("lam", params.get("lam_adjusted"))
        for params in (reference.make_params([torch.zeros(1, 20, 30)]) for _ in range(2000))
    ]
    assert (
        stats.ks_2samp(
            actual.gather(1, labels[:, None])[:, 0].double().round(decimals=4),
            torch.tensor(expected).double().round(decimals=4),
            method="asymp",
        ).pvalue
        > 0.001
    )


@mixing_classes
def test_label_smoothing_and_soft_labels(mixing_class):
    images, labels = make_one_hot_batch(4)
    _, plain = mixing_class(num_classes=4)(images, labels, seed=1)
    _, smooth = mixing_class(label_smoothing=0.2)(images, torch.eye(4), seed=1)
    torch.testing.assert_close(smooth, plain * 0.8 + 0.05)


def test_labels_are_found_in_dicts_or_by_a_getter():
    images, labels = make_one_hot_batch(3)
    expected = T.MixUp(num_classes=3)(images, labels, seed=1)
    assert_same(tuple(T.MixUp(num_classes=3)({"image": images, "label": labels}, seed=1).values()), expected)
    assert_same(T.MixUp(num_classes=3, labels_getter=lambda batch: batch[0])(labels, images, seed=1)[::-1], expected)


def test_container_of_batch_transforms_selects_once_per_batch():
    mix = T.RandomChoice([T.MixUp(num_classes=4), T.CutMix(num_classes=4)])
    pipeline = T.Batched(T.Compose([T.RandomCrop(10), mix, T.RandomHorizontalFlip()]))
    was_cut = set()
    for seed in range(12):
        images, labels = pipeline(
            [make_one_hot_batch(4, 12 + index)[0][index] for index in range(4)], [0, 1, 2, 3], seed=seed
        )
        torch.testing.assert_close(images.mean(dim=(2, 3)), labels)
        (is_cut,) = {bool(((image == 0) | (image == 1)).all()) for image in images}
        was_cut.add(is_cut)
    assert was_cut == {False, True}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((make_noise(2, 3, 4, 4),), "found no labels"),
        ((make_noise(3, 4, 4), torch.arange(3)), "needs an NCHW batch"),
        ((make_noise(2, 3, 4, 4), torch.arange(3)), "batch of 3 images"),
        ((make_noise(2, 3, 4, 4), torch.tensor([0, 3])), r"labels must be in \[0, 2\]"),
        ((make_noise(2, 3, 4, 4), torch.eye(2)), "num_classes=3"),
    ],
)
def test_invalid_batches_are_rejected(inputs, message):
    with pytest.raises(ValueError, match=f"MixUp: .*{message}"):
        T.MixUp(num_classes=3)(*inputs)
