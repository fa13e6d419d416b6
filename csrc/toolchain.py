"""Detection of the optional build tools, shared by setup.py and hubconf.py."""

import contextlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

RELEASE_ARCHITECTURES = ("7.5", "8.0", "9.0", "10.0", "12.0")
# Without implicit contraction, every kernel rounds alike; see multiply_add in csrc/pixel/lanes.h.
NVCC_FLAGS = (
    "-std=c++20",
    "-O3",
    "--fmad=false",
    "-lineinfo",
    "--expt-relaxed-constexpr",
    "-Xcompiler=-fvisibility=hidden",
)


def _run_probe(command: list[str]) -> subprocess.CompletedProcess[str]:
    """Run `command` in a temporary directory. A program that cannot start counts as a failed one."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            return subprocess.run(command, input="", cwd=directory, capture_output=True, text=True)
        except OSError as error:
            return subprocess.CompletedProcess(command, 1, "", str(error))


def _list_nvcc_candidates() -> Iterator[Path]:
    """Yield the possible paths of nvcc, most preferred first."""
    if cuda_home := os.environ.get("CUDA_HOME"):
        yield Path(cuda_home, "bin", "nvcc")
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        files = importlib.metadata.files("nvidia-cuda-nvcc") or []
        yield from (Path(file.locate()) for file in files if file.name == "nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    yield Path("/usr/local/cuda/bin/nvcc")


def _inspect_nvcc(nvcc: Path, torch_cuda_version: str) -> Path:
    """Return the toolkit directory of `nvcc`. Raise LookupError if it cannot build for `torch_cuda_version`."""
    host_compiler = ["-ccbin", os.environ["CC"]] if os.environ.get("CC") else []  # as torch passes it
    result = _run_probe([str(nvcc), "--verbose", *host_compiler, "-E", "-x", "cu", os.devnull, "-o", os.devnull])
    # nvcc may be a wrapper script, so its path does not identify the toolkit.
    top = re.search(r"^#\$ TOP=(.*)", result.stderr, re.MULTILINE)
    major = re.search(r"__CUDACC_VER_MAJOR__=(\d+)", result.stderr)
    if result.returncode or not top or not major:
        diagnostics = [line for line in result.stderr.splitlines() if line and not line.startswith("#")]
        raise LookupError(f"{nvcc} failed: {' '.join(diagnostics)}")
    if major[1] != torch_cuda_version.partition(".")[0]:
        raise LookupError(f"{nvcc} is for CUDA {major[1]}")
    # A distribution's package can keep its TOP directory apart from bin/nvcc.
    toolkit = Path(top[1]).resolve()
    return toolkit if (toolkit / "bin" / "nvcc").exists() else nvcc.parents[1]


def is_cuda_requested(torch_cuda_version: str | None) -> bool:
    """Return whether to build the CUDA library: torch is a CUDA build, and TORCHAUG_EXT_CUDA is not 0."""
    return bool(torch_cuda_version) and os.environ.get("TORCHAUG_EXT_CUDA") != "0"


def find_cuda_toolkit(torch_cuda_version: str) -> Path:
    """Return the directory of the first working toolkit with the major version of `torch_cuda_version`.

    Raises:
        LookupError: There is none. The message gives the reason for each nvcc that was rejected.
    """
    rejections = []
    for nvcc in _list_nvcc_candidates():
        if nvcc.exists():
            try:
                return _inspect_nvcc(nvcc.absolute(), torch_cuda_version)
            except LookupError as error:
                rejections.append(str(error))
    raise LookupError("; ".join([f"no usable nvcc for torch's CUDA {torch_cuda_version} was found", *rejections]))


def select_cuda_architectures(toolkit: Path) -> str:
    """Return a TORCH_CUDA_ARCH_LIST of the release architectures that `toolkit` supports, with PTX for the last."""
    supported = _run_probe([str(toolkit / "bin" / "nvcc"), "--list-gpu-code"]).stdout.split()
    return ";".join(name for name in RELEASE_ARCHITECTURES if f"sm_{name.replace('.', '')}" in supported) + "+PTX"
