"""The detection of build tools, and the contents of the sdist and the wheel."""

import email
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import torchaug_ext as T
from csrc import toolchain

ROOT = Path(__file__).parent.parent
MOCK_NVCC = """#!/bin/sh
echo '#$ TOP={toolkit}/bin/..' >&2
echo '#$ gcc -D__CUDACC_VER_MAJOR__={major}' >&2
echo {architectures}
{ending}
"""
MOCK_MAJOR = 99  # no toolkit on this machine matches it


def create_toolkit(directory, major=MOCK_MAJOR, architectures="", ending=""):
    nvcc = directory / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(MOCK_NVCC.format(toolkit=directory, major=major, architectures=architectures, ending=ending))
    nvcc.chmod(0o755)
    return directory.resolve()


def test_toolkit_precedence_is_cuda_home_then_pypi_then_path(tmp_path, monkeypatch):
    explicit, pypi, system = (create_toolkit(tmp_path / name) for name in ("explicit", "nvidia/cu99", "system"))
    metadata = tmp_path / "nvidia_cuda_nvcc-99.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: nvidia-cuda-nvcc\nVersion: 99.0\n")
    (metadata / "RECORD").write_text("nvidia/cu99/bin/nvcc,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUDA_HOME", str(explicit))
    monkeypatch.setenv("PATH", str(system / "bin"))
    for expected in (explicit, pypi, system):
        assert toolchain.find_cuda_toolkit(f"{MOCK_MAJOR}.2") == expected
        shutil.rmtree(expected)


def test_rejected_toolkits_are_reported_with_reasons(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(create_toolkit(tmp_path / "old", major=12)))
    failing = create_toolkit(tmp_path / "failing", ending="echo unsupported GNU version >&2; exit 1")
    monkeypatch.setenv("PATH", str(failing / "bin"))
    with pytest.raises(LookupError, match=r"old/bin/nvcc is for CUDA 12.*failing/bin/nvcc failed: unsupported GNU"):
        toolchain.find_cuda_toolkit(f"{MOCK_MAJOR}.2")


@pytest.mark.parametrize(
    ("supported", "expected"),
    [
        ("sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 sm_121", "7.5;8.0;9.0;10.0;12.0+PTX"),
        ("sm_70 sm_75 sm_80 sm_90", "7.5;8.0;9.0+PTX"),
    ],
)
def test_architectures_are_limited_to_those_of_the_toolkit(supported, expected, tmp_path):
    assert toolchain.select_cuda_architectures(create_toolkit(tmp_path, architectures=supported)) == expected


def test_wheel_built_from_sdist_has_tag_metadata_and_library(tmp_path):
    source = tmp_path / "source"
    for name in ("csrc", "torchaug_ext"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "CHANGELOG.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    environment = os.environ | {"TORCHAUG_EXT_FLAGS": "-O0", "TORCHAUG_EXT_CUDA": "0", "TORCHAUG_EXT_CUDA_ON_HOST": ""}
    command = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check"]
    result = subprocess.run(command, cwd=source, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr

    (path,) = source.glob("dist/*.whl")
    assert path.name == f"torchaug_ext-{T.__version__}-py3-none-{sysconfig.get_platform().replace('-', '_')}.whl"
    with zipfile.ZipFile(path) as wheel:
        assert [name for name in wheel.namelist() if name.endswith(".so")] == ["torchaug_ext/_C.so"]
        assert "torchaug_ext/py.typed" in wheel.namelist()
        metadata = email.message_from_bytes(wheel.read(f"torchaug_ext-{T.__version__}.dist-info/METADATA"))
    assert (metadata["License-Expression"], metadata["License-File"]) == ("BSD-3-Clause", "LICENSE")
