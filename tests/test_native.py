"""The native operator, called directly."""

import contextlib
import functools

import numpy as np
import pytest
import strategies as some
import torch
from common import encode_image, make_noise, make_smooth_image
from hypothesis import given
from hypothesis import strategies as st
from test_stress import samples

import torchaug_ext as T
from torchaug_ext import Op
from torchaug_ext._native import cpu_library
from torchaug_ext._native.status import DecodeError, call_operator

LOAD, STORE = [Op.LOAD, 0, 2, 0, -1], [Op.STORE, 0, 2, 0, -1]


def run(records, inputs, outputs):
    numbers = torch.tensor(records, dtype=torch.float64)
    call_operator(cpu_library._get_operator(), numbers, len(records), inputs, outputs, cpu_library.get_isa())


@pytest.mark.parametrize(
    "records",
    [
        [Op.LOAD, 0],
        [99, 0, 0],
        STORE,
        [Op.LOAD, 0, 2, 1, -1],
        [Op.LOAD, 0, 2, 0, 0],
        [Op.LOAD, 2**40, 2, 0, -1],
        [*LOAD, Op.CROP, 0, 4, 5, 0, 8, 8],
        [*LOAD, Op.CROP, 0, 4, 0, 0, 4, 4, *STORE],
        [*LOAD, Op.CROP, 0, 9, 0, 0, 8, 8],
        [*LOAD, Op.RESIZE, 0, 4, 2**15, 2**15, 2, 1],
        [*LOAD, Op.BRIGHTNESS, 0, 1, float("nan")],
        [*LOAD, Op.CHANNELS, 0, 1, 3],
        [*LOAD, Op.NORMALIZE, 0, 6, 0, 0, 0, 1, 1, 1],
        [*LOAD, Op.BLEND, 0, 2, 1, 0.5],
        [*LOAD, Op.ERASE_WITH_MEAN, 0, 4, 5, 5, 8, 8],
        [*LOAD, Op.STORE_VALIDITY, 0, 2, 0, -1],
        [*LOAD, Op.FLOW, 0, 14, 0, 8, 8, 0, 1000, 0, 0, 8, 8, 0, 0, 8, 8, 1],
        [Op.DECODE, 0, 5, 0, 8, 8, 9, 1],
        [Op.DECODE, 0, 5, 0, 8, 8, 1, 3],
        [Op.DECODE, 0, 5, 0, 20, 20, 1, 1, Op.CROP, 0, 4, 0, 0, 9, 9, Op.RESIZE, 0, 4, 8, 8, 2, 1, *STORE],
    ],
)
def test_malformed_plans_are_refused(records):
    with pytest.raises(ValueError, match="malformed plan"):
        run(records, [make_noise(3, 8, 8)], [make_noise(3, 8, 8)])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ([Op.CROP, 0, 4, 380, 0, 8, 8], "crop requires an integer in [0, 8], got 380"),
        ([Op.POSTERIZE, 0, 1, 2.5], "posterize requires an integer in [0, 8], got 2.5"),
        ([Op.RESIZE, 0, 4, 2**15, 2**14, 2, 1], "resize allows at most 268435456 pixels, got 32768x16384"),
        (
            [Op.NORMALIZE, 0, 6, 0, 0, 0, 1, 1, 1],
            "normalize needs floats, got 1x3x8x8 uint8 and 6 parameters: 0 0 0 1 1 1",
        ),
    ],
)
def test_plan_errors_report_operation_and_values(step, message):
    with pytest.raises(ValueError) as raised:
        run([*LOAD, *step], [make_noise(3, 8, 8)], [])
    assert str(raised.value) == f"malformed plan: {message}"


def test_invalid_argument_raises_value_error_and_next_call_succeeds():
    image, output = make_noise(3, 8, 8), torch.zeros(3, 8, 8, dtype=torch.uint8)
    with pytest.raises(ValueError, match="images must be uint8, float32"):
        run([*LOAD, *STORE], [image.double()], [output])
    run([*LOAD, *STORE], [image], [output])
    assert torch.equal(output, image)


def test_decode_error_reports_input_index():
    contents = bytearray(encode_image(make_smooth_image(40, 50)))
    files = [torch.frombuffer(data, dtype=torch.uint8) for data in (contents, contents[:-40])]
    with pytest.raises(DecodeError) as raised:
        run([Op.DECODE, 0, 5, 1, 40, 50, 1, 1, *STORE], files, [make_noise(3, 40, 50)])
    assert (raised.value.input_index, raised.value.reason) == (1, "the file is truncated")


def test_status_tensor_of_wrong_size_is_rejected():
    with pytest.raises(RuntimeError, match="status must be a contiguous uint8 CPU tensor"):
        cpu_library._get_operator()(
            torch.zeros(0, dtype=torch.float64), 0, [], [], cpu_library.get_isa(), torch.zeros(8, dtype=torch.uint8)
        )


@pytest.mark.parametrize(("contents", "cause"), [(None, "is not built"), (b"x" * 999, "invalid ELF header")])
def test_unloadable_library_warns_once_with_cause(contents, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_library, "LIBRARY", tmp_path / "_C.so")
    monkeypatch.setattr(cpu_library, "list_isas", functools.cache(cpu_library.list_isas.__wrapped__))
    if contents:
        cpu_library.LIBRARY.write_bytes(contents)
    with pytest.warns(UserWarning, match=cause) as caught:
        outputs = [T.RandomHorizontalFlip(1)(make_noise()) for _ in range(2)]
    assert len(caught) == 1
    assert torch.equal(outputs[1], make_noise().flip(-1))


@pytest.mark.usefixtures("cpu_isa")
@given(samples(), some.pipelines, st.data())
def test_damaged_plans_never_reach_outside_their_tensors(sample, steps, data):
    plan = T.Compose([T.Pad(1), *steps]).plan(sample, seed=0)
    values = st.sampled_from([0, 1, -1, 2, 3, 7, 0.5, 100, -1e30, 1e30, np.nan, np.inf])
    records = list(plan.records)
    for _ in range(data.draw(st.integers(1, 3))):
        records[data.draw(st.integers(0, len(records) - 1))] = data.draw(values)
    guarded = [torch.full((3, *output.shape), 7, dtype=output.dtype) for output in plan.outputs]
    before = [tensor.clone() for tensor in plan.inputs]
    with contextlib.suppress(ValueError):
        run(records, plan.inputs, [tensor[1] for tensor in guarded])
    assert all((tensor[::2] == 7).all() for tensor in guarded)
    torch.testing.assert_close(plan.inputs, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("kernel_backend")
@given(some.images((torch.float32,)), some.pipelines, some.seeds)
def test_nan_pixels_crash_nothing(image, steps, seed):
    pipeline = T.Compose(steps)
    spoiled = image.clone()
    spoiled[..., ::2, ::3] = torch.nan
    assert pipeline(spoiled, seed=seed).shape == pipeline(image, seed=seed).shape


def test_the_environment_can_force_a_target(monkeypatch):
    monkeypatch.setenv("TORCHAUG_EXT_CPU", cpu_library.list_isas()[-1])
    assert cpu_library.get_isa.__wrapped__() == cpu_library.list_isas()[-1]
    monkeypatch.setenv("TORCHAUG_EXT_CPU", "mmx")
    with pytest.raises(ValueError, match=r"TORCHAUG_EXT_CPU must be one of .*got 'mmx'"):
        cpu_library.get_isa.__wrapped__()
