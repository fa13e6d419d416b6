"""Compiles the CUDA kernels for every release architecture, and checks ptxas's resource report. It needs no GPU."""

import os
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from torchaug_ext._backends.cuda import Kernel

ROOT = Path(__file__).parent.parent
MAX_REGISTERS = 64
SHARED_MEMORY_KERNELS = Kernel.HISTOGRAM | Kernel.EQUALIZATION | Kernel.TILE_TABLES
REPORT_PATTERN = re.compile(
    r"entry function '\w+KernelE(\d+)E.*?(\d+) bytes stack frame.*?Used (\d+) registers, used (\d+) barriers", re.DOTALL
)

toolchain = runpy.run_path(str(ROOT / "csrc" / "toolchain.py"))


def find_violations(nvcc, architecture):
    architecture_name = f"sm_{architecture.replace('.', '')}"
    command = [nvcc, *toolchain["NVCC_FLAGS"], f"-arch={architecture_name}", "-Icsrc", "-Ibuild/include", "-Xptxas=-v"]
    command += ["-cubin", "-o", os.devnull, "csrc/cuda/launch.cu"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    resources = {Kernel(1 << int(index)): list(map(int, counts)) for index, *counts in REPORT_PATTERN.findall(report)}
    print(
        architecture_name, "registers:", ", ".join(f"{kernel.name} {counts[1]}" for kernel, counts in resources.items())
    )

    violations = [f"{kernel.name} is not in the report" for kernel in Kernel if kernel not in resources]
    for kernel, (local_bytes, register_count, barrier_count) in resources.items():
        if local_bytes:
            violations.append(f"{kernel.name} uses {local_bytes} bytes of local memory")
        if register_count > MAX_REGISTERS and kernel not in Kernel.GENERAL | Kernel.RESIZE_FLOAT | Kernel.FLOW:
            violations.append(f"{kernel.name} uses {register_count} registers, expected at most {MAX_REGISTERS}")
        if barrier_count and kernel not in SHARED_MEMORY_KERNELS:
            violations.append(f"{kernel.name} uses a barrier")
    return [f"{architecture_name}: {violation}" for violation in violations]


def main():
    nvcc = toolchain["find_cuda_toolkit"](torch.version.cuda) / "bin" / "nvcc"
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        results = executor.map(lambda name: find_violations(nvcc, name), toolchain["RELEASE_ARCHITECTURES"])
    sys.exit("\n".join(violation for violations in results for violation in violations) or None)


if __name__ == "__main__":
    main()
