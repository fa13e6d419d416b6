"""Accepted argument types, and the errors for invalid arguments and inputs."""

import numpy as np
import pytest
import torch
from common import MEAN, STD, assert_near, assert_same, make_noise, sample_steps, to_pil, to_unit_range
from torchvision import tv_tensors

import torchaug_ext as T

TO_FLOAT = T.ToDtype(torch.float32, scale=True)


@pytest.mark.parametrize(
    "convert_value", [lambda value: value, np.array, torch.tensor, lambda value: np.array(value)[()]]
)
def test_numbers_may_be_numpy_or_torch(convert_value):
    def create_transform(convert_value):
        return T.Compose(
            [
                T.RandomResizedCrop(convert_value(16), convert_value([0.25, 1.0])),
                T.RandomCrop(convert_value([8, 9]), convert_value(2), fill=convert_value([1, 2, 3])),
                T.RandomHorizontalFlip(convert_value(0.5)),
                T.ColorJitter(convert_value(0.5), convert_value([0.5, 2])),
                T.RandomChoice(
                    [T.Pad(convert_value([1, 2])), T.PCALighting(convert_value(0.125))], convert_value([1, 3])
                ),
                TO_FLOAT,
                T.Normalize(convert_value([0.5, 0.25, 0.5]), convert_value(0.25)),
            ]
        )

    assert repr(create_transform(convert_value)) == repr(create_transform(lambda value: value))


def test_arg_takes_one_value_or_one_per_sample():
    jitter, images = (T.Batched(T.Compose([T.RandomApply([T.ColorJitter(T.Arg("gain"))], 1)])), make_noise(3, 3, 8, 8))
    gains = torch.tensor([0.25, 0.5, 1.0])
    assert_near(jitter(images, gain=T.PerSample(gains)), to_unit_range(images) * gains.view(3, 1, 1, 1))
    assert_near(jitter(images, gain=np.float32(0.5)), to_unit_range(images) * 0.5)


@pytest.mark.parametrize("middle_step", [T.Identity(), T.RandomApply([abs])])
def test_per_sample_values_follow_their_samples_into_branches(middle_step):
    pipeline = T.Compose([middle_step, T.RandomApply([T.RandomApply([T.ColorJitter(T.Arg("gain"))])], T.Arg("p"))])
    gains = np.linspace(0, 1, 30)
    batch = T.Batched(pipeline)([make_noise()] * 30, seed=range(30), gain=T.PerSample(gains), p=0.8)
    assert_same(
        batch, torch.stack([pipeline(make_noise(), seed=seed, gain=gain, p=0.8) for seed, gain in enumerate(gains)])
    )


@pytest.mark.parametrize(
    ("create_transform", "value", "constant_value"),
    [
        (T.Pad, 3, 3),
        (lambda value: T.RandomCrop(30, value), 2, 2),
        (lambda value: T.RandomAffine(0, value), 0.25, (0.25, 0.25)),
        (lambda value: T.RandomAffine(0, shear=value), 9, (9, 9)),
        (T.RandomRotation, 20, (20, 20)),
        (lambda value: T.RandomPerspective(value, 1), 0, 0),
        (lambda value: T.GaussianBlur(5, value), 1.5, 1.5),
        (lambda value: T.RandomSolarize(value, 1), 99, 99),
        (lambda value: T.RandomPosterize(value, 1), 3, 3),
        (lambda value: T.RandomAdjustSharpness(value, 1), 2, 2),
        (lambda value: T.GaussianNoise(sigma=value), 0.25, 0.25),
        (T.PCALighting, 2, 2),
        (T.AugMix, 7, 7),
    ],
)
def test_magnitudes_take_args(create_transform, value, constant_value):
    images = make_noise(4, 3, 37, 53)
    expected = T.Batched(create_transform(constant_value))(images, seed=1)
    assert_same(T.Batched(create_transform(T.Arg("x")))(images, seed=1, x=T.PerSample([value] * 4)), expected)
    assert_same(T.Batched(create_transform(T.Arg("x")))(images, seed=1, x=value), expected)


def test_schedules_of_size_and_magnitude():
    crop = T.RandomResizedCrop(T.Arg("size"))
    assert crop(make_noise(), size=9).shape == (3, 9, 9)
    assert (
        crop(make_noise(), size=(4, 6)).shape == T.Resize(T.Arg("size"))(make_noise(), size=(4, 6)).shape == (3, 4, 6)
    )
    assert [image.shape[1:] for image in T.Batched(crop)([make_noise()] * 2, size=T.PerSample([(3, 4), (5, 6)]))] == [
        (3, 4),
        (5, 6),
    ]
    assert {T.CenterCrop(T.Choice([4, 6]))(make_noise()).shape[1:] for _ in range(30)} == {(4, 4), (6, 6)}
    assert sample_steps(T.RandAugment(magnitude=T.Arg("m")), make_noise(), 20, m=17) == sample_steps(
        T.RandAugment(magnitude=17), make_noise(), 20
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "must pass gain"),
        ({"gain": 1, "gian": 1}, "no Arg is named 'gian'"),
        ({"gain": T.PerSample([1, 2, 3])}, "gain has 3 values for 2 samples"),
        ({"gain": -1}, "gain must be .* at least 0, got -1"),
        ({"gain": T.PerSample([1, float("nan")])}, "gain must be .* got nan"),
        ({"gain": [1, 2]}, "PerSample"),
    ],
)
def test_invalid_call_arguments_are_rejected_even_in_a_branch_not_taken(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        T.Batched(T.RandomApply([T.ColorJitter(T.Arg("gain"))], 0))([make_noise(), make_noise()], **arguments)


@pytest.mark.parametrize(
    ("create_transform", "message"),
    [
        (lambda: T.RandomResizedCrop(0), r"RandomResizedCrop: size must be an integer in \[1, .*got 0"),
        (lambda: T.RandomResizedCrop(8, scale=(1, 0.5)), "scale must be a range .* low <= high"),
        (lambda: T.RandomResizedCrop(8, ratio=(0, 1)), "ratio must be .* above 0"),
        (lambda: T.Resize((1, 2, 3)), "size must have 1 or 2 values"),
        (lambda: T.Resize(2.5), "size must be an integer"),
        (lambda: T.Resize((20000, 20000)), r"2\^28"),
        (lambda: T.Resize(8, max_size=8), "max_size must be above"),
        (lambda: T.Resize(None), "needs size, max_size or both"),
        (lambda: T.Resize(8, "cubic"), "interpolation must be one of .*'bicubic'.*got 'cubic'"),
        (lambda: T.RandomRotation(9, "lanczos"), "interpolation must be one of"),
        (lambda: T.Pad(1, padding_mode="wrap"), "padding_mode must be one of .*'symmetric'"),
        (lambda: T.Pad((1, 2, 3)), "padding must have 1 or 2 or 4 values"),
        (lambda: T.RandomHorizontalFlip(1.5), r"p must be .* \[0, 1\], got 1.5"),
        (lambda: T.ColorJitter(-1), "brightness must be"),
        (lambda: T.ColorJitter(hue=0.6), r"hue must be .*\[-0.5, 0.5\]"),
        (lambda: T.ColorJitter(contrast=float("nan")), "contrast must be a finite number"),
        (lambda: T.ColorJitter(saturation="much"), "saturation must be"),
        (lambda: T.ColorJitter(T.Uniform(-1, 1)), "brightness must be .* at least 0"),
        (lambda: T.PCALighting(0.1, eigvec=np.eye(2)), "eigvec must be a 3x3 matrix"),
        (lambda: T.Normalize(MEAN, (1, 0, 1)), "std must not contain 0"),
        (lambda: T.Normalize(MEAN, (1, 1)), "same length"),
        (lambda: T.ToDtype("float32"), "dtype must be one of"),
        (lambda: T.Grayscale(2), r"must be one of \[1, 3\]"),
        (lambda: T.GaussianBlur(4), "kernel_size must be odd"),
        (lambda: T.RandomPosterize(9), "bits must be"),
        (lambda: T.RandomErasing(value="noise"), 'value must be .*"random"'),
        (lambda: T.Compose([3]), "transforms must be a list of callables"),
        (lambda: T.Compose([], backend="fast"), "backend must be one of"),
        (lambda: T.Compose([], device="gpu"), "device must be a device"),
        (lambda: T.RandomChoice([abs], [1, 2]), "a weight for each"),
        (lambda: T.LogUniform(0, 1), "LogUniform: low must be .* above 0"),
        (lambda: T.Uniform(2, 1), "Uniform: high must be"),
        (lambda: T.Choice([]), "not empty"),
        (lambda: setattr(T.RandomCrop(3), "size", -1), "RandomCrop: size must be"),
    ],
)
def test_invalid_arguments_are_rejected_at_construction(create_transform, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_transform()


OVERSIZED_IMAGE = torch.zeros(1, 1, 1, dtype=torch.uint8).expand(3, 2**14 + 1, 2**14)
BOXES = tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYXY", canvas_size=(37, 53))


@pytest.mark.parametrize(
    ("transform", "inputs", "message"),
    [
        (T.Resize(8), ["photo.jpg"], r"Resize: found no image .*\['str'\]"),
        (T.Resize(8), [torch.zeros(5)], "found no image"),
        (T.Resize(8), [], "needs a sample"),
        (T.Resize(8), [torch.zeros(3, 0, 4)], "from 1 to 2.28 pixels, got 0x4"),
        (T.Resize(8), [torch.zeros(0, 4, 4)], "empty"),
        (T.Resize(8), [torch.zeros(3, 4, 4, dtype=torch.complex64)], "dtype"),
        (T.Resize(8), [OVERSIZED_IMAGE], r"2\^28 pixels, got 16385x16384"),
        (T.Resize(2000), [make_noise(3, 1, 100)], r"2\^28 pixels, got 2000x200000"),
        (T.Pad(10000), [make_noise()], r"Pad: .*2\^28"),
        (T.Pad(-20), [make_noise()], "must leave at least one pixel"),
        (T.Pad(1, fill=(1, 2)), [make_noise()], "fill must have 1 value or one for each of 3 channels"),
        (T.Pad(1, fill=300), [make_noise()], r"fill must be in \[0, 255\]"),
        (T.RandomCrop(40), [make_noise()], "cannot crop 40x40 from an image of 37x53"),
        (
            T.RandomCrop(4),
            [tv_tensors.Image(make_noise()), tv_tensors.Image(make_noise(3, 9, 9))],
            "must have one size",
        ),
        (T.RandomHorizontalFlip(0), [make_noise(), make_noise(37, 53)], "second plain tensor .* tv_tensors"),
        (T.RandomHorizontalFlip(0), [to_pil(make_noise()), np.zeros((37, 53))], "second plain tensor"),
        (T.MixUp(num_classes=2), [make_noise(2, 3, 37, 53), torch.arange(2), BOXES], "cannot mix BoundingBoxes"),
        (
            T.ColorJitter(0.4),
            [make_noise(5, 53, 3)],
            r"ColorJitter: needs a CHW image of 1 or 3 channels, got shape \(5, 53, 3\)",
        ),
        (T.ColorJitter(0.4), [to_pil(make_noise()).convert("P")], r"mode P\); put RGB\(\)"),
        (T.ColorJitter(0.4), [torch.tensor([10.0, 100, 200]).view(3, 1, 1)], r"range \[0, 1\], got \[10, 200\]"),
        (
            T.Compose([T.ToDtype(torch.float32), T.PCALighting()]),
            [make_noise()],
            r"PCALighting: .*\[0, 255\].*scale=True",
        ),
        (
            T.Compose([TO_FLOAT, T.Normalize(MEAN, STD), T.Resize(9), T.ColorJitter(0.4)]),
            [make_noise()],
            "cannot follow a Normalize",
        ),
        (T.Normalize(MEAN, STD), [make_noise()], "Normalize: needs floats, got torch.uint8"),
        (T.Normalize(MEAN, STD), [torch.zeros(4, 5, 5)], "one for each of 4 channels"),
        (T.RandomSolarize(128, 1), [torch.zeros(3, 5, 5)], "threshold must be at most 1"),
        (T.ToPILImage("L"), [make_noise()], "mode L does not match"),
        (T.Batched(T.RandomCrop(20)), [[make_noise(), make_noise(3, 9, 9)]], r"9x9.*\(sample 1\)"),
        (T.Batched(T.RandomCrop(20)), [[make_noise(), make_noise(1, 9, 9)]], r"9x9.*\(sample 1\)"),
        (T.Batched(T.RandomCrop(20)), [[make_noise(), None]], r"found no image.*\(sample 1\)"),
        (T.Batched(T.ColorJitter(0.4)), [torch.tensor([0.0, 0, 9]).view(3, 1, 1, 1)], r"range .*\(sample 2\)"),
        (T.Batched(T.Resize(8)), [make_noise()], "NCHW tensor or a list"),
        (T.Batched(T.Resize(8)), [[]], "at least 1"),
        (T.Batched(T.Resize(8)), [[make_noise()], [1, 2]], r"same number of samples.*\[1, 2\]"),
    ],
)
def test_invalid_input_is_rejected(transform, inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        transform(*inputs)


def test_invalid_seeds_are_rejected():
    with pytest.raises(TypeError, match="seed must be an integer"):
        T.Resize(8)(make_noise(), seed=0.5)
    with pytest.raises(ValueError, match="3 seeds for 2 samples"):
        T.Batched(T.Resize(8))([make_noise()] * 2, seed=[1, 2, 3])


def test_color_may_follow_a_normalize_that_stays_in_range():
    round_trip_steps = [TO_FLOAT, T.Normalize([0.5], [0.5]), T.Normalize([-1], [2]), T.ColorJitter((0.5, 0.5))]
    assert_near(T.Compose(round_trip_steps)(make_noise()), to_unit_range(make_noise()) / 2)
    assert_near(
        T.Compose([T.Normalize([0], [255]), T.ColorJitter((0.5, 0.5))])(make_noise().float()),
        to_unit_range(make_noise()) / 2,
    )
