"""Random pipelines on random sizes and strides."""

import pytest
import strategies
import torch
from common import assert_same, compose_unfused, make_noise, measure_differences, use_torch_backend
from hypothesis import given, reject
from hypothesis import strategies as st

import torchaug_ext as T

pytestmark = pytest.mark.usefixtures("kernel_backend")


def run_or_reject(run):
    """Chains of sharp filters can push floats so far that a color step correctly rejects them."""
    try:
        return run()
    except ValueError as error:
        if "must be in the range" not in str(error):
            raise
        reject()


def check_steps_agree(image, steps, seed):
    for step in steps:
        native_result = run_or_reject(lambda image=image, step=step: step(image, seed=seed))
        tolerance = {torch.uint8: 1.001, torch.float32: 0.1}.get(image.dtype, 2.1)
        assert measure_differences(native_result, use_torch_backend(step)(image, seed=seed)).max() <= tolerance, (
            step.plan(image, seed=seed)
        )
        image = native_result.clamp(0, 1) if native_result.is_floating_point() else native_result


@given(
    strategies.images((torch.uint8, torch.float32, torch.float16, torch.bfloat16)),
    st.lists(strategies.single_steps, min_size=1, max_size=4),
    strategies.seeds,
)
def test_back_ends_agree_step_by_step(image, steps, seed):
    check_steps_agree(image, steps, seed)


@given(
    strategies.images(channels=(2, 4, 5)), st.lists(strategies.any_channels, min_size=1, max_size=4), strategies.seeds
)
def test_back_ends_agree_on_any_channels(image, steps, seed):
    check_steps_agree(image, steps, seed)


@given(
    strategies.images((torch.uint8,)),
    st.lists(
        strategies.index_maps | strategies.resizes | strategies.single_steps | strategies.compound,
        min_size=2,
        max_size=7,
    ),
    strategies.seeds,
)
def test_fusion_changes_no_byte(image, steps, seed):
    assert_same(T.Compose(steps)(image, seed=seed), compose_unfused(steps)(image.contiguous(), seed=seed))


@given(
    strategies.images((torch.float32,)),
    st.lists(
        strategies.index_maps
        | strategies.resizes
        | strategies.blurs
        | strategies.patches
        | strategies.warps(strategies.warp_filters),
        min_size=2,
        max_size=6,
    ),
    strategies.seeds,
)
def test_fusion_keeps_floats(image, steps, seed):
    steps = [*steps, T.Normalize([0.5], [0.25]), T.RandomHorizontalFlip(), T.Pad((1, 0, 20, 19), 3), T.RandomErasing()]
    expected = run_or_reject(lambda: compose_unfused(steps)(image.contiguous(), seed=seed))
    torch.testing.assert_close(T.Compose(steps)(image, seed=seed), expected, atol=2e-5, rtol=0)


@given(
    st.lists(strategies.sizes, min_size=1, max_size=6), st.sampled_from([1, 3]), strategies.pipelines, strategies.seeds
)
def test_a_batch_equals_single_calls(shapes, channels, steps, seed):
    images = [make_noise(channels, *shape, seed=index) for index, shape in enumerate(shapes)]
    pipeline, seeds = T.Compose(steps), range(seed, seed + len(images))
    for image, sample_seed, actual in zip(images, seeds, T.Batched(pipeline)(images, seed=seeds), strict=True):
        assert_same(actual, pipeline(image, seed=sample_seed))


@given(strategies.images(frames=((3,),)), strategies.pipelines, strategies.seeds)
def test_input_is_never_changed_and_layouts_agree(images, steps, seed):
    before, pipeline = images.clone(), T.Compose(steps)
    planar = T.Batched(pipeline)(images, seed=seed)
    interleaved = T.Batched(pipeline, memory_format=torch.channels_last)(images, seed=seed)
    assert_same(images, before)
    assert_same(list(interleaved), list(planar))
