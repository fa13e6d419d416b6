"""Traced programs against eager mode, the program cache, and transforms that hold state."""

import copy
import gc
import itertools
import pickle
import weakref

import numpy as np
import pytest
import strategies as some
import torch
from common import MEAN, STD, assert_same, encode_image, make_eager, make_noise, record_plans, to_pil
from hypothesis import given
from hypothesis import strategies as st
from torchvision import tv_tensors

import torchaug_ext as T
from torchaug_ext import values as v
from torchaug_ext._native import evaluator
from torchaug_ext._runtime.call import DEFAULT_SETTINGS, Call, Executor
from torchaug_ext._runtime.compiled import CompiledSegment
from torchaug_ext._runtime.symbolic import Signature
from torchaug_ext._sample.images import describe_column


def normalize_steps(plan):
    """Number the buffers by first use, since a program reserves those of branches that are not taken."""
    indices, steps = {}, []
    for op, buffer, parameters in plan.steps():
        index = indices.setdefault(buffer, len(indices))
        if op in (T.Op.FORK, T.Op.BLEND, T.Op.PASTE):
            steps.append((op, index, buffer + parameters[0], parameters[1:]))
        elif op is not T.Op.LOAD:  # eager mode loads each row of a stack as a separate tensor
            steps.append((op, index, None, parameters))
    return [(op, index, indices.get(source), parameters) for op, index, source, parameters in steps]


def assert_traced_equals_eager(pipeline, images, seed, **arguments):
    traced, eager = (T.Batched(each).plan(images, seed=seed, **arguments) for each in (pipeline, make_eager(pipeline)))
    assert (traced.is_eager, eager.is_eager) == (False, True)
    assert traced.outputs == eager.outputs
    assert normalize_steps(traced) == normalize_steps(eager)


@given(st.lists(some.sizes, min_size=3, max_size=6), some.pipelines, some.seeds)
def test_traced_plan_equals_eager_plan_for_random_pipelines(sizes, steps, seed):
    pipeline, images = T.Compose([T.Pad(0), *steps]), [make_noise(3, *size) for size in sizes]
    if T.Batched(pipeline).plan(images, seed=seed).is_eager:  # a branch changes the format
        pipeline = T.Compose([T.Pad(0), *(step for step in steps if not T.Batched(step).plan(images).is_eager)])
    assert_traced_equals_eager(pipeline, images, seed)


PIPELINES = {
    **{
        name: getattr(T.presets, name)(16)
        for name in ("resnet_train", "imagenet_eval", "deit_train", "simclr_train", "moco_train", "dino_multicrop")
    },
    **{
        name: T.presets.classification_train(16, auto_augment_policy=name) for name in ("ra", "ta_wide", "augmix", "v0")
    },
    **{config: T.from_timm(config) for config in ("rand-m9-n3-tweights", "augmix-m5-w2", "3a")},
    "cifar": T.presets.cifar_train(),
    "mxnet": T.presets.mxnet_augmenter((3, 16, 16), max_rotate_angle=20, inter_method=10, rand_crop=True),
    "order": T.RandomOrder([T.RandomCrop(30), T.Pad(T.Uniform(-2, 2)), T.RandomInvert(), T.RandomZoomOut(), T.RGB()]),
    "choice": T.RandomChoice([T.Resize(9), T.CenterCrop(45), T.RandomRotation(180, expand=True)], [1, 2, 3]),
    "blur": T.PillowBlur((0, 8)),
    "photometric": T.Compose([T.RandomPhotometricDistort(), T.RandomPerspective(), T.GaussianNoise()]),
    "tabulated": T.TrivialAugmentWide(
        operations=[T.auto.operations()["Posterize"].replace(mag_to_param=lambda bits: int(bits) // 2)]
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_traced_plan_equals_eager_plan(name):
    images = [make_noise(3, 36 + index % 13, 60 - index % 23) for index in range(150)]  # more than two blocks of lanes
    assert_traced_equals_eager(PIPELINES[name], images, 5)


def test_traced_plan_equals_eager_plan_with_arguments():
    pipeline = T.Compose([T.RandomResizedCrop(T.Arg("size")), T.RandAugment(magnitude=T.Arg("magnitude"))])
    for size in (8, (5, 9), T.PerSample([4, 5, 6]), T.PerSample([(4, 5), (6, 7), (8, 9)])):
        assert_traced_equals_eager(pipeline, make_noise(3, 3, 20, 30), 1, size=size, magnitude=T.PerSample([0, 9, 30]))


SOURCES = {
    "tensor": make_noise,
    "float": lambda: make_noise(dtype=torch.float32),
    "flat": lambda: make_noise(37, 53),
    "frames": lambda: make_noise(2, 2, 3, 37, 53),
    "Image": lambda: tv_tensors.Image(make_noise()),
    "PIL": lambda: to_pil(make_noise()),
    "array": lambda: np.array(to_pil(make_noise())),
    "file": lambda: T.EncodedImage(encode_image(make_noise())),
    "dict": lambda: {"image": make_noise(), "label": torch.tensor(3)},
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    "steps",
    [
        [T.RandomResizedCrop(8)],
        [T.RandomHorizontalFlip()],
        [T.RandomCrop(20), T.RandomApply([T.ColorJitter(0.5)]), T.RandomResize(5, 20)],
    ],
    ids=["fixed size", "flip", "crop"],
)
def test_cached_single_call_equals_eager_call(source, steps):
    pipeline, sample = T.Compose(steps), SOURCES[source]()
    with record_plans() as plans:
        results = [pipeline(sample, seed=seed) for seed in range(12)]
    assert not plans[-1].is_eager
    for seed, actual in enumerate(results):
        expected = make_eager(pipeline)(sample, seed=seed)
        assert (type(actual), actual is sample) == (type(expected), expected is sample)
        assert_same(*(np.array(each) if source == "PIL" else each for each in (actual, expected)))


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "P"])
@pytest.mark.parametrize(
    "transform",
    [
        T.RandomHorizontalFlip(),
        T.RandomVerticalFlip(1),
        T.RandomCrop((20, 31)),
        T.Pad((1, 2, 3, 4), 99.5),
        T.Pad(2, padding_mode="reflect"),
        T.RandomZoomOut(7),
        T.Compose([T.RandomCrop(20), T.RandomHorizontalFlip()]),
    ],
)
def test_cached_call_on_a_pil_image_equals_eager_call(mode, transform):
    image = to_pil(make_noise(4, 37, 53)).convert(mode)
    image.info["dpi"] = 72, 72
    for seed in range(10):
        actual, expected = transform(image, seed=seed), make_eager(transform)(image, seed=seed)
        assert actual == expected  # the mode, the size, the info, the palette and the pixels


@pytest.mark.parametrize("is_stacked", [False, True])
def test_cached_batch_call_equals_single_calls(is_stacked):
    pipeline, labels = T.presets.resnet_train(8), torch.arange(4)
    images = make_noise(4, 3, 20, 30) if is_stacked else [make_noise(3, 20 + index, 30) for index in range(4)]
    batched = T.Batched(pipeline)
    expected = torch.stack([make_eager(pipeline)(image, seed=seed) for seed, image in enumerate(images)])
    for _ in range(3):
        actual, same_labels = batched(images, labels, seed=range(4))
        assert_same(actual, expected)
        assert same_labels is labels
    for images in (make_noise(1, 3, 20, 30), make_noise(70, 3, 20, 30)):
        assert_same(batched(images, seed=7), T.Batched(make_eager(pipeline))(images, seed=7))


@pytest.mark.parametrize("steps", [[T.RandomHorizontalFlip()], [T.Resize(11), T.Pad(2)], [T.RandomResize(5, 20)]])
def test_cached_batch_call_follows_the_input_size(steps):
    batched = T.Batched(T.Compose(steps))
    for seed, sizes in enumerate([[(20, 30)] * 3] * 2 + [[(31, 12)] * 3, [(9, 9)], [(20, 30), (31, 12)]]):
        images = [make_noise(3, *size) for size in sizes]
        assert_same(batched(images, seed=seed), T.Batched(make_eager(T.Compose(steps)))(images, seed=seed))


def warm_up(pipeline, *inputs):
    for _ in range(4):
        pipeline(*inputs)
    return pipeline


def test_cached_program_raises_the_errors_of_eager_mode():
    crop = warm_up(T.RandomCrop(20), make_noise())
    with pytest.raises(ValueError, match="RandomCrop: cannot crop 20x20 from an image of 9x30"):
        crop(make_noise(3, 9, 30))
    batched = warm_up(T.Batched(crop), [make_noise()] * 3)
    with pytest.raises(ValueError, match=r"image of 9x30.*\(sample 70\)"):
        batched([make_noise()] * 70 + [make_noise(3, 9, 30)])
    jitter = warm_up(T.ColorJitter(0.4), make_noise(dtype=torch.float32))
    with pytest.raises(ValueError, match=r"range \[0, 1\], got \[0, 255\]"):
        jitter(make_noise().float())


def test_error_in_a_branch_is_raised_only_if_a_sample_takes_it():
    images = [make_noise(4, 9, 9)] * 8
    for step in (T.ColorJitter(0.4), T.RandomCrop(20)):
        assert_same(T.Batched(T.RandomApply([step], 0))(images), torch.stack(images))
        with pytest.raises((TypeError, ValueError), match=type(step).__name__):
            T.Batched(T.RandomApply([step], 1))(images)
    unscaled = make_noise(8, 3, 9, 9).float()
    assert_same(T.Batched(T.RandomApply([T.ColorJitter(0.4)], 0))(unscaled), unscaled)


@pytest.mark.parametrize("is_batched", [False, True])
def test_edits_invalidate_a_cached_program(is_batched):
    pad = T.Pad(1, fill={"others": 5})
    inner = T.Compose([pad])
    pipeline, image = T.Compose([T.RandomApply([inner], 1)]), make_noise(3, 3, 4, 4)
    pipeline = T.Batched(pipeline) if is_batched else pipeline
    for edit, corner, width in (
        (lambda: None, 5, 6),
        (lambda: setattr(pad, "padding", 2), 5, 8),
        (lambda: pad.fill.update(others=9), 9, 8),
        (lambda: inner.transforms.append(T.RandomInvert(1)), 246, 8),
        (lambda: inner.transforms.__setitem__(0, T.Pad(3)), 255, 10),
    ):
        edit()
        for _ in range(4):
            result = pipeline(image)
            assert (result[0, 0, 0, 0].item(), result.shape[-1]) == (corner, width)


def test_default_dtype_is_part_of_the_signature():
    to_tensor = warm_up(T.ToTensor(), to_pil(make_noise()))
    torch.set_default_dtype(torch.float16)
    try:
        assert to_tensor(to_pil(make_noise())).dtype is torch.float16
    finally:
        torch.set_default_dtype(torch.float32)


class GrowingPad(T.Transform):
    def __init__(self):
        super().__init__()
        self.calls = []

    def draw(self, draw):
        self.calls.append(None)
        draw.pad(len(self.calls), 0, 0, 0)


def test_stateful_transform_draws_once_in_every_call():
    pipeline = T.Compose([T.RandomHorizontalFlip(), GrowingPad()])
    assert [pipeline(make_noise(3, 4, 4)).shape[-1] for _ in range(5)] == [5, 6, 7, 8, 9]
    batched = T.Batched(pipeline)
    assert [batched(make_noise(8, 3, 4, 4)).shape[-1] for _ in range(3)] == [10, 11, 12]


def test_subclasses_and_custom_operations_are_not_cached():
    state = {"amount": 0}

    class Crop(T.RandomResizedCrop):
        def propose_box(self, draw, area):
            return state["amount"], state["amount"]

    shift = T.augmentation(lambda draw, _: draw.shift(state["amount"], 0), fused=True)
    crop, policy = Crop(8), T.RandAugment(1, operations=[shift])
    for state["amount"] in range(1, 6):
        assert [*crop.plan(make_noise()).steps()][1].arguments()["height"] == state["amount"]
        assert [*policy.plan(make_noise()).steps()][1].arguments()["right"] == state["amount"]


def test_cacheable_transform_is_traced_once():
    draws = []

    class Brighten(T.Transform):
        cacheable = True

        def draw(self, draw):
            draws.append(None)
            draw.adjust(T.Op.BRIGHTNESS, draw.uniform(1, 2))

    class Subclass(Brighten):
        pass

    for transform_class, draw_count in ((Brighten, 1), (Subclass, 5)):
        draws.clear()
        batched = T.Batched(transform_class())
        for _ in range(5):
            T.CenterCrop(3).size = 4  # an edit of an unrelated transform
            batched(make_noise(4, 3, 5, 5))
        assert len(draws) == draw_count


class PythonControlFlow(T.Transform):
    def draw(self, draw):
        if draw.coin():
            draw.pad(int(draw.uniform(0, 4)), 0, 0, 0)


def test_untraceable_transform_runs_eagerly():
    batched = T.Batched(PythonControlFlow())
    assert "drawn eagerly" in str(batched.plan([make_noise()] * 6))
    assert "eagerly" not in str(T.Batched(T.RandomCrop(4)).plan([make_noise()] * 6))
    for seed, actual in enumerate(batched([make_noise()] * 6, seed=range(6))):
        assert_same(actual, PythonControlFlow()(make_noise(), seed=seed))


def test_segments_around_a_callable_are_traced():
    plan = T.Batched(T.Compose([T.RandomCrop(9), torch.clone, T.ColorJitter(0.4)])).plan([make_noise()] * 4)
    assert (plan.earlier[0].is_eager, plan.earlier[1], plan.is_eager) == (False, "call clone", False)


def test_branch_in_a_branch_reads_outer_values():
    class Nested(T.Transform):
        def draw(self, draw):
            amount = draw.integer(1, 3)
            for index, branch in draw.branches(amount - 1):
                if chosen := branch.where(branch.coin()):
                    chosen.pad(chosen.select(amount, draw), index, 0, 0, fill=v.rounded(chosen.uniform(0, 255)))
            draw.crop(0, 0, *(side - 1 for side in draw.size))

    assert_traced_equals_eager(Nested(), [make_noise()] * 40, 3)


class TopHalf(T.Transform):
    def draw(self, draw):
        height, width = draw.size
        draw.crop(0, 0, height // 2, width)


@pytest.mark.parametrize(
    "pipeline",
    [
        T.presets.imagenet_eval(8),
        T.Compose([T.Pad(1), torch.clone, T.Lambda(abs), TopHalf(), T.FiveCrop(4)]),
        T.Compose([T.ConvertImageDtype(), T.Normalize(MEAN, STD), T.Views([T.Identity()])]),
    ],
)
def test_deterministic_pipeline_leaves_the_generator_untouched(pipeline):
    state, mask = torch.get_rng_state(), tv_tensors.Mask(make_noise(37, 53))
    warm_up(pipeline, make_noise())
    warm_up(T.Batched(pipeline), make_noise(4, 3, 20, 30))
    warm_up(T.Compose([T.Batched(pipeline)]), make_noise(4, 3, 20, 30))
    warm_up(T.presets.imagenet_eval(8), make_noise(), mask)
    assert_same(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "pipeline", [T.RandomCrop(8), T.Resize(T.Uniform(5, 9)), T.Resize(8, ["box", "bicubic"]), PythonControlFlow()]
)
def test_random_pipeline_consumes_one_number_in_every_call(pipeline):
    warm_up(pipeline, make_noise())
    warm_up(T.Batched(pipeline), make_noise(4, 3, 20, 30))
    actual = torch.get_rng_state()
    torch.manual_seed(0)
    torch.empty(8, dtype=torch.int64).random_()
    assert_same(actual, torch.get_rng_state())


def test_cache_stays_out_of_pickles_and_keeps_no_input():
    pipeline, image = T.presets.resnet_train(8), make_noise()
    before, reference = pickle.dumps(pipeline), weakref.ref(image)
    gc.disable()
    try:
        warm_up(pipeline, image)
        del image
        assert reference() is None
    finally:
        gc.enable()
    assert pickle.dumps(pipeline) == before


def test_plan_keeps_its_records_after_later_calls():
    pipeline = T.presets.resnet_train(8)
    plan = pipeline.plan(make_noise(), seed=1)
    text = str(plan)
    warm_up(pipeline, make_noise())
    assert str(plan) == str(pickle.loads(pickle.dumps(plan))) == text


@pytest.mark.parametrize(("p", "checked_samples"), [(1, range(5)), (0.5, range(5)), (0, ())])
def test_floats_on_a_gpu_get_a_range_check_for_every_sample(p, checked_samples):
    """The column claims to be on a GPU, and the plan is not run."""
    column = describe_column(make_noise(5, 3, 9, 9).float())
    column = column._replace(format=column.format._replace(device=torch.device("cuda", 0)))
    steps = T.Compose([T.RandomApply([T.ColorJitter(0.4)], p)], backend="torch").flattened()
    program = CompiledSegment(steps, Signature((column.format,), True, 0, DEFAULT_SETTINGS, (), ()))
    plans = []
    executor = Executor(lambda plan: plans.append(plan.detach_records()) or [None])
    program.run(Call(5, 1, {}, False), [column], [], executor)
    (plan,) = plans
    assert list(plan.range_checks) == [("ColorJitter", sample) for sample in checked_samples]
    checks = [(before, step) for before, step in itertools.pairwise(plan.steps()) if step.op is T.Op.CHECK_RANGE]
    assert [(before.op, before.parameters[1], step.parameters) for before, step in checks] == [
        (T.Op.LOAD, sample, [sample, -0.5, 2]) for sample in checked_samples
    ]


def test_labels_move_with_the_images_in_every_call():
    batched = T.Batched(T.Compose([T.RandomCrop(4)], device="meta"))
    for _ in range(3):
        images, labels = batched(make_noise(4, 3, 9, 9), torch.arange(4))
        assert (images.is_meta, labels.is_meta, labels.shape) == (True, True, (4,))


def test_without_the_evaluator_batches_are_drawn_eagerly(monkeypatch):
    pipeline = T.Compose([T.presets.resnet_train(8), T.CutMix(num_classes=4, per_sample=True)])
    inputs = make_noise(4, 3, 20, 30), torch.arange(4)
    expected = T.Batched(copy.deepcopy(pipeline))(*inputs, seed=1)
    monkeypatch.setattr(evaluator, "is_available", lambda: False)
    assert T.Batched(pipeline).plan(*inputs).earlier[0].is_eager
    assert_same(T.Batched(pipeline)(*inputs, seed=1), expected)


def test_arrays_become_tensors_in_a_branch_that_starts_with_identity():
    results = T.Batched(T.RandomApply([T.Identity(), T.Pad(1)]))([SOURCES["array"]()] * 8, seed=0)
    assert {tuple(result.shape) for result in results} == {(3, 37, 53), (3, 39, 55)}
