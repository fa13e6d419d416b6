"""The interface of a back end, and its three implementations."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from torchaug_ext._backends import cuda, cuda_self_check, decoding
from torchaug_ext._backends.reference import operations
from torchaug_ext._ir.plan import Allocator, Plan
from torchaug_ext._memory import pool
from torchaug_ext._memory.transfer import move_tensor
from torchaug_ext._native import cpu_library
from torchaug_ext._native.status import DecodeError

_CUDA_DTYPES = frozenset({torch.uint8, torch.float32, torch.float16, torch.bfloat16})
_CPU_DTYPES = _CUDA_DTYPES | {torch.uint16}
_CPU = torch.device("cpu")


class Backend(Protocol):
    """Computes the outputs of plans."""

    def supports(self, devices: Sequence[torch.device], dtypes: Set[torch.dtype], needs_torch_ops: bool) -> bool:
        """Return whether it runs such plans. `needs_torch_ops` is set for autograd and for torch's tracers."""

    def execute(self, plan: Plan, allocate: Allocator) -> list[Tensor]:
        """Return the plan's outputs. `plan.records` is valid only during the call."""


def _move_inputs(plan: Plan) -> Plan:
    return plan._replace(inputs=list(map(move_tensor, plan.inputs, plan.devices))) if plan.moves else plan


@dataclass(frozen=True, slots=True)
class CpuBackend:
    """The native kernels for the instruction set `isa`, or by default for the best one."""

    isa: str | None = None

    def supports(self, devices: Sequence[torch.device], dtypes: Set[torch.dtype], needs_torch_ops: bool) -> bool:
        is_on_cpu = devices.count(_CPU) == len(devices)
        return is_on_cpu and dtypes <= _CPU_DTYPES and not needs_torch_ops and bool(cpu_library.list_isas())

    def execute(self, plan: Plan, allocate: Allocator) -> list[Tensor]:
        plan, isa = _move_inputs(plan) if plan.moves else plan, self.isa or cpu_library.get_isa()
        outputs = list(map(allocate, plan.outputs))
        try:
            cpu_library.run(plan, outputs, isa)
            return outputs
        except DecodeError:
            if not plan.files:
                raise
        cpu_library.run(decoding.decode_read_regions(plan, pool.allocate), outputs, isa)
        return outputs


class CudaBackend:
    """The native kernel for one GPU."""

    def supports(self, devices: Sequence[torch.device], dtypes: Set[torch.dtype], needs_torch_ops: bool) -> bool:
        is_on_one_gpu = bool(devices) and devices[0].type == "cuda" and devices.count(devices[0]) == len(devices)
        return (
            is_on_one_gpu and dtypes <= _CUDA_DTYPES and not needs_torch_ops and cuda_self_check.is_usable(devices[0])
        )

    def execute(self, plan: Plan, allocate: Allocator) -> list[Tensor]:
        # If all inputs are on the host, the operator uploads them itself, and only the regions that it reads.
        if plan.moves and all(tensor.is_cpu for tensor in plan.inputs):
            return cuda.run(decoding.decode_read_regions(plan, allocate))
        return cuda.run(_move_inputs(decoding.decode_complete_files(plan)))


class ReferenceBackend:
    """torch's own operators, one record at a time."""

    def supports(self, devices: Sequence[torch.device], dtypes: Set[torch.dtype], needs_torch_ops: bool) -> bool:
        return True

    def execute(self, plan: Plan, allocate: Allocator) -> list[Tensor]:
        return operations.run(_move_inputs(decoding.decode_complete_files(plan)))
