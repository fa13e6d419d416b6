"""The operators of the native CPU library."""

import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from torchaug_ext._ir.plan import Plan
from torchaug_ext._native.libraries import load_library
from torchaug_ext._native.status import call_operator

LIBRARY = Path(__file__).parent.parent / "_C.so"


@functools.cache
def list_isas() -> list[str]:
    """Return the instruction sets that the library can use on this CPU, best first."""
    if (cause := load_library(LIBRARY)) is None:
        if names := _query_instruction_sets():
            return names
        cause = "this CPU lacks SSE4.2"
    warnings.warn(
        f"torchaug_ext's native library is unavailable, so it runs on the much slower torch back end: {cause}",
        stacklevel=2,
    )
    return []


def _query_instruction_sets() -> list[str]:
    text = bytearray(256)
    torch.ops.torchaug_ext.describe(torch.frombuffer(text, dtype=torch.uint8))
    return text.rstrip(b"\0").decode().split()


@functools.cache
def get_isa() -> str:
    """Return the instruction set in use: the best, or the one that TORCHAUG_EXT_CPU names."""
    name = os.environ.get("TORCHAUG_EXT_CPU") or list_isas()[0]
    if name not in list_isas():
        raise ValueError(f"TORCHAUG_EXT_CPU must be one of {list_isas()} on this CPU, got {name!r}")
    return name


@functools.cache
def _get_operator() -> Callable[..., None]:
    list_isas()  # loads the library
    return torch.ops.torchaug_ext.run.default


def find_file_regions(plan: Plan) -> list[tuple[int, ...]]:
    """Return (input index, reduction, top, left, height, width) for each file region that the plan reads."""
    regions = torch.zeros(len(plan.inputs), 5, dtype=torch.int64, device="cpu")
    records = plan.get_numbers()
    call_operator(torch.ops.torchaug_ext.file_regions.default, records, len(plan.records), plan.inputs, regions)
    return [(index, *region) for index, region in enumerate(regions.tolist()) if region[-1]]


def run(plan: Plan, outputs: list[torch.Tensor], isa: str) -> None:
    """Fill `outputs` in one native call, with the kernels of instruction set `isa`."""
    call_operator(_get_operator(), plan.get_numbers(), len(plan.records), plan.inputs, outputs, isa)
