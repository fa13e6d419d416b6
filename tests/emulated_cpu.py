"""A back end that runs CPU plans in emulated_cpu.cpp, under an emulator."""

import shlex
import struct
import subprocess

import numpy as np
import torch
from common import get_storage_view

from torchaug_ext._backends import cuda
from torchaug_ext._backends.implementations import CpuBackend
from torchaug_ext._ir.plan import DTYPE_CODES


def _get_storage_bytes(tensor):
    return get_storage_view(tensor.detach()).view(torch.uint8).numpy()


class EmulatedCpu:
    supports = CpuBackend().supports

    def __init__(self, command):
        self.process = subprocess.Popen(shlex.split(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def execute(self, plan, allocate):
        outputs = [cuda.allocate(output, "cpu") for output in plan.outputs]
        lists = [np.array([len(plan.records), len(plan.inputs), len(outputs)]), plan.records]
        for tensor in plan.inputs + outputs:
            dimensions = np.stack([tensor.shape, np.multiply(tensor.stride(), tensor.element_size())], 1)
            lists += np.array([DTYPE_CODES[tensor.dtype], *dimensions.flat]), _get_storage_bytes(tensor)
        for items in lists:
            self.process.stdin.write(struct.pack("q", len(items)) + items.tobytes())
        self.process.stdin.flush()
        for output in map(_get_storage_bytes, outputs):
            assert self.process.stdout.readinto(output) == len(output), "the emulated kernels crashed"
        return outputs
