"""The single native call for one tensor, against the same call through a plan."""

import pytest
import torch
from common import MEAN, STD, make_noise
from torch.utils._python_dispatch import TorchDispatchMode

import torchaug_ext as T
from torchaug_ext import _backends
from torchaug_ext._backends.image_call import ImageCall

WARMUP_CALL_COUNT = 4  # the third call of a signature causes the trace

VIEWS = {
    "planar": lambda image: image,
    "interleaved": lambda image: image.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "strided": lambda image: image[:, 3::2, 1::3],
    "expanded": lambda image: image[:1].expand(3, -1, -1),
    "clip": lambda image: torch.stack([image, image.flip(0)]),
}


@pytest.fixture
def native_results(monkeypatch):
    """The list of what ImageCall.run has returned."""
    results, run = [], ImageCall.run

    def record_result(*arguments):
        results.append(run(*arguments))
        return results[-1]

    monkeypatch.setattr(ImageCall, "run", record_result)
    return results


def warm_up(pipeline, image):
    for _ in range(WARMUP_CALL_COUNT):
        pipeline(image)
    return pipeline


@pytest.mark.parametrize("view", VIEWS)
def test_result_equals_that_of_the_plan(view, native_results):
    steps = [T.RandomResizedCrop((24, 20)), T.RandomHorizontalFlip(), T.ToDtype(torch.float32, scale=True)]
    pipeline = warm_up(T.Compose([*steps, T.Normalize(MEAN, STD)]), VIEWS[view](make_noise(3, 60, 90)))
    for seed in range(5):
        image = VIEWS[view](make_noise(3, 50 + 7 * seed, 120 - 9 * seed))
        result, expected = pipeline(image, seed=seed), _backends.run(pipeline.plan(image, seed=seed))[0]
        assert result is native_results[-1]
        torch.testing.assert_close(result, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("memory_format", [None, torch.channels_last])
def test_output_size_may_depend_on_the_input(view, memory_format, native_results):
    steps = [T.RandomApply([T.RandomResize(10, 30), T.RandomRotate90()])]
    pipeline = warm_up(T.Compose(steps, memory_format=memory_format), VIEWS[view](make_noise(3, 60, 90)))
    for seed in range(12):
        image = VIEWS[view](make_noise(3, 50 + 7 * seed, 120 - 9 * seed))
        result, outputs = pipeline(image, seed=seed), _backends.run(pipeline.plan(image, seed=seed))
        assert result is (native_results[-1] if outputs else image)
        torch.testing.assert_close(result, outputs[0] if outputs else image, rtol=0, atol=0, check_stride=True)


def test_failed_check_raises_the_error_of_eager_mode(native_results):
    pipeline = warm_up(T.Compose([T.RandomCrop(32)]), make_noise(3, 40, 40))
    with pytest.raises(ValueError, match="32"):
        pipeline(make_noise(3, 20, 40))
    assert native_results[-1] is None


def test_lazily_negated_input_keeps_its_sign():
    image = make_noise(3, 40, 40).float()
    pipeline = warm_up(T.Compose([T.CenterCrop(32)]), image)
    assert torch.equal(pipeline(torch._neg_view(image)), -image[:, 4:36, 4:36])


def test_dispatch_mode_intercepts_the_operator():
    class RecordNamespaces(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            namespaces.add(operator.namespace)
            return operator(*args, **(kwargs or {}))

    namespaces, image = set(), make_noise(3, 40, 40)
    pipeline = warm_up(T.Compose([T.CenterCrop(32)]), image)
    with RecordNamespaces():
        pipeline(image)
    assert "torchaug_ext" in namespaces
