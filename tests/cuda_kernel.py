"""A back end that runs plans of CPU tensors through the CUDA descriptors and kernels."""

import torch
from common import get_storage_view

from torchaug_ext._backends import cuda, decoding, override_backend
from torchaug_ext._backends.implementations import CpuBackend
from torchaug_ext._ir.ops import Op
from torchaug_ext._native import cpu_library

CUDA_TARGETS = ["cuda_on_host", "cuda"]


def _clear_unwritten_rows(plan, outputs):
    """Zero the rows after an output's last store, which are the padding of instance masks."""
    last_rows = {int(step.parameters[0]): int(step.parameters[1]) for step in plan.steps() if step.op is Op.STORE}
    for index, last_row in last_rows.items():
        if last_row >= 0:
            outputs[index][last_row + 1 :] = 0
    return outputs


class CudaKernel:
    def supports(self, devices, dtypes, needs_torch_ops):
        return torch.uint16 not in dtypes and CpuBackend().supports(devices, dtypes, needs_torch_ops)

    def __init__(self, target, monkeypatch):
        self.device = torch.device("cuda" if target == "cuda" else "cpu")
        self.usages = []
        if target == "cuda_on_host":
            torch.ops.load_library(str(cpu_library.LIBRARY.with_name("_C_cuda_on_host.so")))
            monkeypatch.setattr(cuda, "get_operator", lambda: torch.ops.torchaug_ext_cuda_on_host.run.default)

    def execute(self, plan, allocate):
        """Run `plan` with device inputs of the caller's strides and with host inputs, and assert equal outputs."""
        plan = decoding.decode_read_regions(plan, allocate)
        results = []
        for transfers in (False, True):
            inputs = plan.inputs if transfers else [self._copy_to_device(tensor) for tensor in plan.inputs]
            outputs = [cuda.allocate(output, self.device) for output in plan.outputs]
            self.usages.append(
                cuda.enqueue_with_usage(plan._replace(inputs=inputs), outputs, transfers_inputs=transfers)
            )
            results.append(_clear_unwritten_rows(plan, [output.cpu() for output in outputs]))
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
        return results[0]

    def in_use(self):
        return override_backend("cpu", self)

    def _copy_to_device(self, tensor):
        memory = get_storage_view(tensor)
        # A GPU loads whole aligned words, and compute-sanitizer knows an allocation's size to the byte.
        padding = -len(memory) % 4 if self.device.type == "cuda" else 0
        copy = torch.empty(len(memory) + padding, dtype=tensor.dtype, device=self.device)[: len(memory)].copy_(memory)
        return copy.as_strided(tensor.shape, tensor.stride())
