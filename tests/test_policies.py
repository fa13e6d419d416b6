"""Automatic augmentation against torchvision and timm."""

import collections
import pickle
import random

import numpy as np
import PIL.Image
import pytest
import torch
from common import (
    assert_near,
    assert_same,
    make_noise,
    make_smooth_image,
    measure_differences,
    sample_steps,
    to_pil,
    to_unit_range,
)
from scipy import stats
from timm.data import auto_augment as timm_aa
from torchvision.transforms import AutoAugmentPolicy, InterpolationMode, v2

import torchaug_ext as T
from torchaug_ext import Op
from torchaug_ext.auto import Style, operations

TORCHVISION_POLICIES = {
    "auto": v2.AutoAugment(),
    "rand": v2.RandAugment(),
    "trivial": v2.TrivialAugmentWide(),
    "augmix": v2.AugMix(),
}
EXACT = ("Posterize", "Solarize", "Equalize", "Invert", "Identity", "TranslateX", "TranslateY")


class FixedOperation(T.Transform):
    """One operation at one magnitude."""

    def __init__(self, operation, strength, negated=False, style=Style(T.Filter.BILINEAR, None)):  # noqa: B008
        super().__init__()
        self.settings = operation, strength, negated, style

    def draw(self, draw):
        self.settings[0].apply(draw, *self.settings[1:])


@pytest.mark.usefixtures("kernel_backend")
@pytest.mark.parametrize(
    ("family", "name"),
    [(family, name) for family, reference in TORCHVISION_POLICIES.items() for name in reference._AUGMENTATION_SPACE],
)
def test_operations_match_torchvision(family, name):
    image, reference, bins = (
        make_smooth_image(),
        TORCHVISION_POLICIES[family],
        10 if family in ("auto", "augmix") else 31,
    )
    get_magnitudes, is_signed = reference._AUGMENTATION_SPACE[name]
    magnitudes = get_magnitudes(bins, 48, 64)
    for level in (0, 1, 7, bins - 1):
        for sign in (1, -1) if is_signed else (1,):
            magnitude = 0.0 if magnitudes is None else sign * float(magnitudes[level])
            source = image if name in EXACT else to_unit_range(image)
            expected = reference._apply_image_or_video_transform(
                source, name, magnitude, InterpolationMode.BILINEAR, {"others": None}
            )
            actual = FixedOperation(operations("torchvision", family)[name], level / (bins - 1), sign < 0)(image)
            assert_near(actual, expected, 0 if name in EXACT else None)


TIMM_NAMES = [name for name in timm_aa.NAME_TO_OP if name not in ("TranslateX", "TranslateY", "GaussianBlurRand")]


@pytest.mark.usefixtures("kernel_backend")
@pytest.mark.parametrize("name", TIMM_NAMES)
def test_operations_match_timm(name, monkeypatch):
    operation = operations("timm", monotonic=name.endswith("Increasing"))[
        name.removesuffix("Increasing").removesuffix("Rel")
    ]
    style = Style(T.Filter.BICUBIC, (124, 116, 104), T.Border.HARD)
    hparams = {"img_mean": style.fill, "interpolation": PIL.Image.BICUBIC}
    for magnitude in (0, 3.3, 9, 10):
        for negated in (False, True):
            monkeypatch.setattr(random, "random", lambda negated=negated: float(negated))
            expected = timm_aa.AugmentOp(name, 1, magnitude, hparams)(to_pil(make_smooth_image()))
            differences = measure_differences(
                FixedOperation(operation, magnitude / 10, negated, style)(make_smooth_image()), expected
            )
            # Pillow's blur rounds six times.
            assert differences.max() <= (0 if name.startswith(EXACT[:4]) else 2 if "Blur" in name else 1) + 1e-3


@pytest.mark.parametrize("policy", AutoAugmentPolicy)
def test_tables_equal_torchvisions(policy):
    actual_entries = [
        tuple((entry.operation.name, entry.p, entry.magnitude) for entry in row)
        for row in T.AutoAugment(policy).compiled.sub_policies
    ]
    assert actual_entries == v2.AutoAugment(policy)._policies


@pytest.mark.parametrize("name", ["v0", "v0r", "original", "originalr", "3a"])
def test_tables_equal_timms(name):
    for actual_entries, reference in zip(
        T.from_timm(name).compiled.sub_policies, timm_aa.auto_augment_policy(name), strict=True
    ):
        for entry, op in zip(actual_entries, reference, strict=True):
            assert (entry.operation.name, entry.p) == (op.name.removesuffix("Rel"), op.prob)
            assert entry.magnitude == (op.magnitude if op.level_fn else None)


def test_stages_hold_only_the_operations_that_they_use():
    counts = {
        name: [len(stage.operations) for stage in T.AutoAugment(name).compiled.stages]
        for name in ("v0", "imagenet", "cifar10", "svhn")
    }
    assert counts["v0"] == counts["imagenet"] == [8, 8]
    assert max(counts["cifar10"]) == 11
    assert counts["svhn"] == [6, 7]


@pytest.fixture
def sample_operations(monkeypatch):
    """Returns a function that gives each sample's list of (operation, strength, negated)."""

    def record(transform, count):
        operations = []

        # Encodes its arguments in a record, so that they pass through the traced program.
        def record_operation(operation, draw, strength, negated, style):
            operations.append(operation)
            draw.offset([len(operations) - 1, strength, negated])

        monkeypatch.setattr(T.auto.Augmentation, "apply", record_operation)
        return [
            [(operations[int(index)].name, strength, bool(sign)) for index, strength, sign in offsets]
            for offsets in (
                [step.parameters for step in steps if step.op is Op.OFFSET]
                for steps in sample_steps(transform, make_noise(3, 4, 4), count, seed=42)
            )
        ]

    return record


def matches_distribution(counts, probabilities):
    assert set(counts) == {key for key, probability in probabilities.items() if probability}
    expected = np.array([probabilities[key] for key in counts], dtype=float)
    return stats.chisquare(list(counts.values()), expected / expected.sum() * counts.total()).pvalue > 0.001


def test_trivial_augment_samples_operation_magnitude_and_sign_independently(sample_operations):
    counts = collections.Counter(
        (name, round(strength * 30), sign)
        for ((name, strength, sign),) in sample_operations(T.TrivialAugmentWide(), 20000)
    )
    assert matches_distribution(
        counts,
        {
            (name, level, sign): 0.5 if is_signed else not sign
            for name, (_, is_signed) in TORCHVISION_POLICIES["trivial"]._AUGMENTATION_SPACE.items()
            for level in range(31)
            for sign in (False, True)
        },
    )


def test_rand_augment_samples_each_stage_independently(sample_operations):
    samples, names = sample_operations(T.RandAugment(), 20000), TORCHVISION_POLICIES["rand"]._AUGMENTATION_SPACE
    assert {strength for sample in samples for _, strength, _ in sample} == {0.3}
    single_probabilities = {
        (name, sign): 0.5 if is_signed else not sign for name, (_, is_signed) in names.items() for sign in (False, True)
    }
    assert matches_distribution(
        collections.Counter((a[::2], b[::2]) for a, b in samples),
        {
            (a, b): single_probabilities[a] * single_probabilities[b]
            for a in single_probabilities
            for b in single_probabilities
        },
    )


@pytest.mark.parametrize("table", ["v0", "imagenet", "cifar10", "svhn"])
def test_auto_augment_follows_its_table(table, sample_operations):
    transform, probabilities = T.AutoAugment(table), collections.Counter()
    for a, b in transform.compiled.sub_policies:
        for first, first_p in (([a], a.p), ([], 1 - a.p)):
            for second, second_p in (([b], b.p), ([], 1 - b.p)):
                probabilities[tuple((entry.operation.name, entry.magnitude or 0) for entry in first + second)] += (
                    first_p * second_p
                )
    last_bin = transform.compiled.num_magnitude_bins - 1
    assert matches_distribution(
        collections.Counter(
            tuple((name, round(strength * last_bin)) for name, strength, _ in sample)
            for sample in sample_operations(transform, 40000)
        ),
        probabilities,
    )


def test_timms_rand_augment(sample_operations):
    samples = sample_operations(T.from_timm("rand-m9-mstd0.5-inc1"), 20000)
    assert matches_distribution(collections.Counter(map(len, samples)), {0: 1, 1: 2, 2: 1})
    names, strengths, _ = zip(*(entry for sample in samples for entry in sample), strict=True)
    assert matches_distribution(
        collections.Counter(names), {name.removesuffix("Rel"): 1 for name in timm_aa._RAND_TRANSFORMS}
    )
    assert stats.ks_2samp(strengths, np.random.default_rng(0).normal(0.9, 0.05, 20000).clip(0, 1)).pvalue > 0.001


@pytest.mark.parametrize(
    ("name", "weights"), [("weights", timm_aa._RAND_WEIGHTED_0), ("3aw", timm_aa._RAND_WEIGHTED_3A)]
)
def test_weighted_sets_sample_without_replacement(name, weights, sample_operations):
    samples = sample_operations(T.from_timm(f"rand-p1-t{name}"), 20000)
    assert all(first[0] != second[0] for first, second in samples)
    probabilities = {name.removesuffix("Rel").removesuffix("Increasing"): weight for name, weight in weights.items()}
    assert matches_distribution(collections.Counter(first[0] for first, _ in samples), probabilities)


def test_aug_mix_chain_distribution(sample_operations):
    entries = [entry for sample in sample_operations(T.AugMix(), 4000) for entry in sample]
    assert len(entries) / 4000 == pytest.approx(6, abs=0.1)
    assert matches_distribution(
        collections.Counter((name, round(strength * 9)) for name, strength, _ in entries),
        {(name, level): 1 for name in TORCHVISION_POLICIES["augmix"]._AUGMENTATION_SPACE for level in range(3)},
    )


@pytest.mark.parametrize("alpha", [0.2, 1, 4])
def test_aug_mix_input_weight_is_beta_distributed(alpha):
    mixed = T.Batched(T.AugMix(chain_depth=1, alpha=alpha, operations=["Invert"]))(torch.zeros(3000, 1, 1, 1), seed=0)
    assert stats.kstest(mixed.flatten().clamp(1e-7, 1 - 1e-7), stats.beta(alpha, alpha).cdf).statistic < 0.03


@pytest.mark.parametrize("convention", ["torchvision", "dali", "timm"])
@pytest.mark.parametrize("family", ["auto", "rand", "trivial"])
def test_strength_rises_with_the_magnitude(family, convention):
    image = make_smooth_image(40, 72)
    for operation in operations(convention, family, monotonic=True).values():
        if operation.mag_range and operation.name != "PosterizeOriginal":
            weak_difference, strong_difference = (
                measure_differences(FixedOperation(operation, strength)(image, seed=0), image).mean()
                for strength in (0, 1)
            )
            assert weak_difference < strong_difference, operation


@pytest.mark.parametrize("convention", ["torchvision", "dali", "timm"])
@pytest.mark.parametrize("table", ["cifar10", "svhn"])
def test_no_small_image_policy_blanks_its_image(table, convention):
    results = T.Batched(T.AutoAugment(table, convention=convention))(
        make_smooth_image(32, 32).expand(2000, -1, -1, -1), seed=0
    )
    assert results.float().std(dim=(1, 2, 3)).min() > 2


def test_dalis_magnitudes():
    table = operations("dali")
    assert [table["Posterize"].parameter(level / 10) for level in range(11)] == [1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 4]
    assert table["Color"].parameter(0) == 0.1
    assert table["Solarize"].parameter(0.5) == 128 / 255
    assert table["TranslateX"].parameter(0.9, True) == -225
    assert operations("dali", "trivial")["Color"].parameter(0, True) == 0.99


def test_translation_limits_exclusion_and_edge_fill():
    image = make_noise(3, 20, 40)
    for options, shifts in (({"max_translate_abs": (3, 7)}, (7, 3)), ({"max_translate_rel": 0.25}, (10, 5))):
        policy = T.RandAugment(1, 30, operations=["TranslateX", "TranslateY"], convention="dali", **options)
        actual_shifts = {
            (abs(step.arguments()["x1"]), abs(step.arguments()["y1"])) for (step,) in sample_steps(policy, image, 30)
        }
        assert actual_shifts == {(shifts[0], 0), (0, shifts[1])}
    policy = T.RandAugment(excluded=["shear_x", "ShearY", "rotate"])
    assert not any(step.op is Op.WARP for steps in sample_steps(policy, image, 300) for step in steps)
    policy.excluded = ["Rotate"]
    assert any(step.op is Op.WARP for steps in sample_steps(policy, image, 300) for step in steps)
    constant_images = torch.full((50, 3, 20, 30), 77, dtype=torch.uint8)
    assert_same(
        T.Batched(T.RandAugment(2, 30, fill="edge", operations=["Rotate", "TranslateX", "ShearY"]))(constant_images),
        constant_images,
    )


def test_timms_fill_is_in_levels_for_floats_too():
    shifted = T.from_timm("rand-m10-p1-n9")
    shifted.operations = ["TranslateX"]
    assert shifted(torch.zeros(3, 9, 9), seed=0).max().item() == pytest.approx(128 / 255, abs=0.05)


CALLS = []


@T.augmentation(mag_range=(0, 50), randomly_negate=True, mag_to_param=int)
def add_offset(image, amount):
    CALLS.append(amount)
    return (image.int() + amount).clamp(0, 255).to(torch.uint8)


@T.augmentation(mag_range=(0, 50), randomly_negate=True, mag_to_param=lambda amount: int(amount) / 255, fused=True)
def add_offset_fused(draw, amount):
    draw.offset([amount])


def create_custom_policy(operation):
    return T.AutoAugment(
        T.Policy("custom", 6, [[("Rotate", 0.5, 2), (operation, 1, 3), ("Equalize", 0.5)], [("Invert", 1, None)], []])
    )


def test_custom_operations_fuse_or_run_only_where_chosen():
    images = [make_smooth_image()] * 60
    CALLS.clear()
    batch = T.Batched(pickle.loads(pickle.dumps(create_custom_policy(add_offset))))(images, seed=1)
    assert set(CALLS) == {-30, 30}
    assert (
        len(CALLS)
        == sum(
            any(step.op is Op.OFFSET for step in steps)
            for steps in sample_steps(create_custom_policy(add_offset_fused), make_smooth_image(), 60, seed=1)
        )
        < 30
    )
    assert_same(T.Batched(create_custom_policy(add_offset_fused))(images, seed=1), batch)
    assert "call" not in str(T.Batched(create_custom_policy(add_offset_fused)).plan(images))


def test_custom_operations_in_aug_mix_and_as_variants():
    results = [
        T.AugMix(operations=[operation, "Rotate"])(make_smooth_image(), seed=3)
        for operation in (add_offset, add_offset_fused)
    ]
    assert_same(*results)
    variant = pickle.loads(pickle.dumps(add_offset.replace(mag_range=[1, 2, 3, 4, 5, 6], randomly_negate=False)))
    assert_same(T.RandAugment(1, 4, 6, operations=[variant])(make_smooth_image()), make_smooth_image() + 5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: T.RandAugment(magnitude=31), r"RandAugment: magnitude .*\[0, 30\], got 31"),
        (lambda: T.RandAugment(magnitude=T.Arg("m"))(make_noise(), m=31), "at most 30, got 31"),
        (lambda: T.RandAugment(excluded=["Blur"]), r"excluded must name some of .*'Rotate'.*\['Blur'\]"),
        (lambda: T.RandAugment(max_translate_abs=3, max_translate_rel=0.1), "not both"),
        (lambda: T.RandAugment(convention="tf"), "convention must be one of"),
        (lambda: T.RandAugment(operations=[add_offset.replace(mag_range=[1, 2, 3])]), "3 values for 31 bins"),
        (lambda: T.AutoAugment("coco"), "policy must be"),
        (lambda: T.AugMix(11), "severity must be"),
        (lambda: T.Policy("p", 5, []), "at least one operation"),
        (lambda: T.Policy("p", 5, [[("Rotate", 1.5, 1)]]), "sub-policy 0.*probability"),
        (lambda: T.Policy("p", 5, [[], [("Rotate", 1, 5)]]), r"sub-policy 1.*magnitude .*\[0, 4\]"),
        (lambda: T.Policy("p", 5, [[("Rotate", 1, None)]]), "magnitude must be"),
        (lambda: T.Policy("p", 5, [[("Twirl", 1, 1)]]), "one of .*got 'Twirl'"),
        (lambda: T.augmentation(add_offset), "replace"),
        (lambda: T.from_timm("rand-m9-inc"), "'inc' in 'rand-m9-inc'"),
        (lambda: T.from_timm("rand-tall"), "'tall'"),
        (lambda: T.from_timm("rand-m15"), "magnitude must be"),
        (lambda: T.from_timm("v1"), "must start with"),
    ],
)
def test_invalid_policies_are_rejected(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_the_default_v0_policy_gives_no_constant_image():
    results = T.Batched(T.AutoAugment("v0"))(make_noise(3, 32, 32).expand(2000, -1, -1, -1), seed=0)
    assert results.float().std(dim=(1, 2, 3)).min() > 2
