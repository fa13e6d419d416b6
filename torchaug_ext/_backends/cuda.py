"""The native CUDA back end."""

import enum
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from torchaug_ext._ir.plan import OutputSpec, Plan
from torchaug_ext._native.status import call_operator

LIBRARY = Path(__file__).parent.parent / "_C_cuda.so"


class Kernel(enum.Flag):
    """A set of kernels. The members follow the order of Kernel in csrc/cuda/descriptors.h."""

    TABLES = enum.auto()
    HISTOGRAM = enum.auto()
    EQUALIZATION = enum.auto()
    TILE_TABLES = enum.auto()
    RESIZE_RGB = enum.auto()
    WARP_RGB = enum.auto()
    SHARPEN_RGB = enum.auto()
    COPY_RGB = enum.auto()
    COPY_GRAY = enum.auto()
    RESIZE_FLOAT = enum.auto()
    COPY_FLOAT = enum.auto()
    FLOW = enum.auto()
    GENERAL = enum.auto()


class Usage(NamedTuple):
    """The resources that one native call used."""

    launch_count: int
    kernels: Kernel
    upload_bytes: int
    scratch_bytes: int


@functools.cache
def get_operator() -> Callable[..., None]:
    """Return the native operator."""
    torch.ops.load_library(str(LIBRARY))
    return torch.ops.torchaug_ext_cuda.run.default


def reject_graph_capture() -> None:
    """Raise RuntimeError if the current stream is being captured into a CUDA graph."""
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "torchaug_ext cannot run during CUDA graph capture, since every replay would repeat the same random "
            "parameters; run the transforms outside the graph, and copy their result into its static input"
        )


def enqueue(
    plan: Plan, outputs: list[torch.Tensor], *, transfers_inputs: bool, usage: torch.Tensor | None = None
) -> None:
    """Enqueue `plan` on the current stream. With `transfers_inputs`, what it reads of its CPU inputs is uploaded."""
    numbers, length = plan.get_numbers(), len(plan.records)
    call_operator(get_operator(), numbers, length, plan.inputs, outputs, transfers_inputs, plan.range_report, usage)


def enqueue_with_usage(plan: Plan, outputs: list[torch.Tensor], *, transfers_inputs: bool) -> Usage:
    """`enqueue` the plan, and return the resources that it used."""
    usage = torch.empty(len(Usage._fields), dtype=torch.int64, device="cpu")
    enqueue(plan, outputs, transfers_inputs=transfers_inputs, usage=usage)
    launch_count, kernel_mask, upload_bytes, scratch_bytes = usage.tolist()
    return Usage(launch_count, Kernel(kernel_mask), upload_bytes, scratch_bytes)


def allocate(output: OutputSpec, device: torch.device) -> torch.Tensor:
    """Return an uninitialized tensor for `output`."""
    return output.arrange(torch.empty(output.dense_shape(), dtype=output.dtype, device=device))


def run(plan: Plan) -> list[torch.Tensor]:
    """Return the plan's outputs, without waiting for the GPU."""
    outputs = [allocate(output, plan.devices[0]) for output in plan.outputs]
    enqueue(plan, outputs, transfers_inputs=plan.inputs[0].is_cpu)
    return outputs
