"""The native evaluator against Python's arithmetic, and on malformed programs."""

import operator

import numpy as np
import pytest
from common import make_noise
from hypothesis import example, given
from hypothesis import strategies as st

import torchaug_ext as T
from torchaug_ext import values as v
from torchaug_ext._ir.expr import Expr, UntraceableError, infer_domain
from torchaug_ext._ir.instructions import HEADER_FIELDS, MAX_INTEGER, Status
from torchaug_ext._ir.program import compile_program
from torchaug_ext._native.evaluator import Evaluator, load_function

INTEGERS = st.integers(-9, 9) | st.integers(-(2**40), 2**40)
FLOATS = st.floats(-1e6, 1e6) | st.sampled_from([-2.5, -0.5, 0.0, 0.5, 1.5, 2.5, 1e18])
NUMBERS = st.booleans() | INTEGERS | FLOATS
UNARY = [operator.neg, abs, v.sqrt, v.exp, v.log, v.sin, v.cos, v.tan, v.rounded, v.truncated, v.floor]
BINARY = [
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne, v.minimum, v.maximum),
]


def assert_matches_python(function, *numbers):
    """The evaluator returns exactly Python's result. It fails where Python raises, and may fail on huge integers."""
    inputs = [Expr(None, (), type(number)) for number in numbers]
    evaluator = Evaluator(compile_program(inputs, (), [function(*inputs)]))
    single, batch = (evaluator.compute_results(keys, numbers) for keys in (0, np.zeros(70, np.uint64)))
    try:
        expected = function(*numbers)
    except (ArithmeticError, ValueError, IndexError):
        assert single is batch is None
        return
    if single is None:
        assert batch is None
        assert isinstance(expected, complex) or abs(expected) >= MAX_INTEGER
    else:
        assert single == [expected]
        assert batch[0].tolist() == [expected] * 70


@pytest.mark.parametrize("function", UNARY)
@given(NUMBERS)
@example(2.5)
@example(-0.5)
def test_unary_functions_match_python(function, number):
    assert_matches_python(function, number)


@pytest.mark.parametrize("function", BINARY)
@given(NUMBERS, NUMBERS)
@example(-7, 2)
@example(7.5, -2)
@example(1.0, 0.1)
@example(3, 0)
@example(2**40 + 1, 2**40 - 1)
def test_binary_operators_match_python(function, a, b):
    assert_matches_python(function, a, b)


@pytest.mark.parametrize("function", [operator.and_, operator.or_, operator.xor])
@given(st.booleans() | INTEGERS, st.booleans() | INTEGERS)
def test_bitwise_operators_match_python(function, a, b):
    assert_matches_python(function, a, b)


@given(INTEGERS | FLOATS, st.integers(-2, 3) | st.floats(-3, 3))
def test_powers_match_python(base, exponent):
    assert_matches_python(lambda value: value**exponent, base)
    assert_matches_python(lambda value: 2**value, exponent)


@given(st.integers(0, 4), NUMBERS, NUMBERS)
def test_selection_matches_python(index, a, b):
    assert_matches_python(lambda index: v.pick(index, (3, 1.5, -2)), index)
    assert_matches_python(v.where, index, a, b)
    assert_matches_python(lambda index, a, b: v.pick(index % 3, (a, 7, b)), index, a, b)


@pytest.mark.parametrize("ufunc", [np.add, np.subtract, np.floor_divide, np.maximum, np.less])
def test_numpy_ufuncs_are_traced(ufunc):
    assert_matches_python(lambda value: ufunc(np.float64(7), np.sqrt(value)), 4.0)


@pytest.mark.parametrize("convert", [bool, int, float, range, np.asarray])
def test_converting_a_symbolic_value_names_the_remedy(convert):
    with pytest.raises(UntraceableError, match=r"draw\.where"):
        convert(Expr(None, (), int))


def test_domain_is_inferred_through_arithmetic():
    index = Expr(None, (), int)
    assert infer_domain(v.where(index > 0, v.pick(index, (1, 5)) * 2 + 1, index % 2)) == [0, 1, 3, 11]
    with pytest.raises(UntraceableError):
        infer_domain(index + 1)


@pytest.fixture(scope="module")
def program():
    """A program with every instruction type."""
    pipeline = T.Compose([T.presets.deit_train(8), T.RandomRotation(9, expand=True), T.GaussianNoise(clip=False)])
    pipeline.plan(make_noise())
    (segment,) = pipeline.get_pipeline().segments[0]._programs.values()
    return segment.unsplit.evaluator.program


def evaluate_guarded(words, sample_count, buffer_length, is_broadcast=False):
    buffer = np.full(buffer_length + 16, 37.0)
    status = load_function()(
        words.tobytes(), len(words), sample_count, is_broadcast, buffer[8:].ctypes.data, buffer_length
    )
    assert (buffer[:8] == 37).all()
    assert (buffer[-8:] == 37).all()
    assert min(Status) <= status <= buffer_length
    return status


def get_sample_length(program):
    return program.max_plan_length + 1 + program.input_count + program.result_count


@pytest.mark.parametrize(("sample_count", "is_broadcast"), [(1, False), (70, False), (70, True)])
def test_corrupted_programs_stay_inside_their_buffers(program, sample_count, is_broadcast):
    generator, statuses = np.random.default_rng(0), set()
    replacements = [0, 1, 2, 5, 29, 31, 200, 5000, -1, 2**15, 2**24, 2**40, 2**63 - 1, -(2**63), 0x7FF8 << 48]
    for _ in range(3000):
        words = np.frombuffer(program.code, np.int64).copy()
        limit = len(HEADER_FIELDS) if generator.random() < 0.05 else len(words)
        words[generator.integers(limit, size=3)] = generator.choice(replacements, 3)
        statuses.add(
            min(evaluate_guarded(words, sample_count, sample_count * get_sample_length(program), is_broadcast), 0)
        )
    assert statuses >= {0, Status.CHECK_FAILED, Status.MALFORMED_PROGRAM}


def test_truncated_programs_and_short_buffers_are_rejected(program):
    words, length = np.frombuffer(program.code, np.int64), get_sample_length(program)
    assert evaluate_guarded(words, 2, 2 * length) > 0
    for word_count in (0, 3, len(HEADER_FIELDS), len(words) // 2, len(words) - 1):
        assert evaluate_guarded(words[:word_count], 1, length) == Status.MALFORMED_PROGRAM
    for sample_count, buffer_length in ((2, 2 * length - 1), (0, length), (-1, length), (2**62, length)):
        assert evaluate_guarded(words, sample_count, buffer_length) == Status.BUFFER_TOO_SMALL


def test_malformed_program_raises_value_error(program):
    with pytest.raises(ValueError, match="MALFORMED_PROGRAM"):
        Evaluator(program._replace(code=program.code[:-8])).write_plan(0, [9] * program.input_count)
