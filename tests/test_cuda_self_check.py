"""The first-use check of the CUDA kernels, and the fallback to the torch back end."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from common import assert_same, make_noise, use_torch_backend

import torchaug_ext as T
from torchaug_ext import _backends
from torchaug_ext._backends import cuda, cuda_self_check

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _clear_check_cache():
    cuda_self_check._check_once.cache_clear()
    yield
    cuda_self_check._check_once.cache_clear()


def corrupt_output(monkeypatch, output_index):
    def enqueue(plan, outputs, **options):
        original(plan, outputs, **options)
        output = outputs[output_index]
        output[-1, -1, -1] += 3 / 255 if output.is_floating_point() else 3

    original = cuda.enqueue
    monkeypatch.setattr(cuda, "enqueue", enqueue)


def test_the_check_passes_and_runs_every_kernel(cuda_backend, monkeypatch):
    usage = torch.zeros(len(cuda.Usage._fields), dtype=torch.int64)
    monkeypatch.setattr(cuda, "enqueue", functools.partial(cuda.enqueue, usage=usage))
    random_state = torch.get_rng_state()
    assert cuda_self_check.find_mismatch(cuda_backend.device) is None
    assert cuda.Kernel(int(usage[1])) == ~cuda.Kernel(0)
    assert_same(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("index", range(len(cuda_self_check._CASES)))
def test_one_wrong_pixel_fails_the_check(cuda_backend, monkeypatch, index):
    corrupt_output(monkeypatch, index)
    assert f"its {cuda_self_check._CASES[index].name} differs" in cuda_self_check.find_mismatch(cuda_backend.device)


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [
        (["its resize differs"], "its resize differs"),
        (RuntimeError("no kernel image is available\ntraceback"), r"failed to run \(no kernel image is available\)$"),
    ],
)
def test_a_failed_check_selects_the_torch_back_end_with_one_warning(monkeypatch, outcome, cause):
    monkeypatch.setattr(cuda_self_check, "load_library", lambda path: None)
    monkeypatch.setattr(cuda_self_check, "find_mismatch", mock.Mock(side_effect=outcome))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    with pytest.warns(UserWarning, match=cause) as warnings:
        assert [_backends.select_backend([GPU], {torch.uint8}, False) for _ in range(2)] == ["torch"] * 2
    assert len(warnings) == 1


@pytest.mark.parametrize(("contents", "cause"), [(None, "is not built"), (b"truncated", "failed to load")])
def test_an_unloadable_library_selects_the_torch_back_end_with_one_warning(monkeypatch, tmp_path, contents, cause):
    monkeypatch.setattr(cuda, "LIBRARY", tmp_path / "library.so")
    if contents:
        cuda.LIBRARY.write_bytes(contents)
    with pytest.warns(UserWarning, match=cause) as warnings:
        assert [_backends.select_backend([GPU], {torch.uint8}, False) for _ in range(2)] == ["torch"] * 2
    assert len(warnings) == 1


@pytest.mark.gpu
def test_wrong_kernels_never_produce_a_result(monkeypatch):
    corrupt_output(monkeypatch, 0)
    pipeline, image = T.presets.resnet_train(16), make_noise().cuda()
    with pytest.warns(UserWarning, match="planar resize differs"):
        actual = pipeline(image, seed=1)
    assert_same(actual, use_torch_backend(pipeline)(image, seed=1))


@pytest.mark.gpu
def test_the_check_passes_under_the_callers_modes():
    with torch.device("cuda"), torch.autocast("cuda"), torch.inference_mode():
        assert cuda_self_check.is_usable(torch.device("cuda"))
