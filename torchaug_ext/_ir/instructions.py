"""The instruction set and the encoding of programs, which Python and the native evaluator share.

A program is an array of 64-bit words:

    header        the counts in `HEADER_FIELDS`
    constants     float64
    tables        float64, for `Opcode.LOOKUP`
    instructions  `INSTRUCTION_FIELDS` for each
    results       the registers that are returned for each sample
    records       for each record of the plan: its scope, its length, and the register of each of its numbers

Registers hold float64. They are numbered in this order: the constants, the inputs, the sample's index, and the
temporaries, which instructions write. A scope is a set of samples; scope 0 has all of them. An instruction runs for the
samples of its scope. If there are none, evaluation continues at instruction `skip_to`.

The build writes C++ declarations from this file, so it imports only the standard library.
"""

from enum import IntEnum, auto

HEADER_FIELDS = (
    "constant_count",
    "table_length",
    "instruction_count",
    "result_count",
    "record_word_count",
    "input_count",
    "temporary_count",
    "scope_count",
    "max_plan_length",  # for one sample
)
INSTRUCTION_FIELDS = ("opcode", "scope", "skip_to", "destination", "a", "b", "c")
MAX_REGISTERS = 1 << 15
MAX_INTEGER = 2**51  # integers below this magnitude are exact in float64 arithmetic


class Opcode(IntEnum):
    """An operation on the registers `a`, `b` and `c`, with Python's semantics.

    Where Python would raise an exception or exceed `MAX_INTEGER`, the evaluation ends with `Status.CHECK_FAILED`.
    """

    ADD = 0
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    MODULO = auto()
    POWER = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    BIT_AND = auto()
    BIT_OR = auto()
    BIT_XOR = auto()
    ABSOLUTE = auto()
    ROUND = auto()  # ties go to even
    FLOOR = auto()
    TRUNCATE = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    SELECT = auto()  # b if a else c
    LOOKUP = auto()  # entry a of the table that starts at offset `b` and has length `c`
    UNIFORM = auto()  # a float in [0, 1) from the hash of the sample's key plus the literal `a`
    SCOPE = auto()  # defines scope number `b` as the samples for which a is not 0
    MERGE = auto()  # a for the samples of scope number `c`, and b for the others
    CHECK = auto()  # fails if a is not 0


class Status(IntEnum):
    """The evaluator returns the plan's length, or one of these."""

    CHECK_FAILED = -1
    MALFORMED_PROGRAM = -2
    BUFFER_TOO_SMALL = -3
    OUT_OF_MEMORY = -4
