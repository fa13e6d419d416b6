"""Builds the native libraries. The metadata is in pyproject.toml."""

import logging
import os
import runpy
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel

# These messages describe normal builds: no GPU, or an nvcc of another minor version than torch's CUDA.
HARMLESS_MESSAGES = ("No CUDA runtime is found", "version bounds defined", "minor version mismatch")
logging.getLogger("torch.utils.cpp_extension").addFilter(
    lambda record: not any(text in record.getMessage() for text in HARMLESS_MESSAGES)
)
from torch.utils import cpp_extension  # noqa: E402  (it logs on import)

ROOT = Path(__file__).parent.resolve()
GENERATED_DIRECTORY = ROOT / "build" / "include"
TORCH_TARGET_VERSION = "0x020B000000000000"  # 2.11: the libraries run on it and on every later release
EXTRA_FLAGS = shlex.split(os.environ.get("TORCHAUG_EXT_FLAGS", ""))
CXX_FLAGS = [
    *("-std=c++20", "-O3", "-g0", "-fno-wrapv", "-fno-math-errno", "-fvisibility=hidden"),
    "-fomit-frame-pointer",  # Python's own flags can reserve that register, which the Huffman loop needs
    "-Werror=switch",
    # g++ 12 reports the deliberately undefined vectors in its own AVX-512 headers.
    *(
        "-Wno-uninitialized",
        "-Wno-maybe-uninitialized",
        "-Wno-unknown-warning-option",
        "-Wno-bitwise-conditional-parentheses",
    ),
    *EXTRA_FLAGS,
]
toolchain = runpy.run_path(str(ROOT / "csrc" / "toolchain.py"))
NVCC_FLAGS = [*toolchain["NVCC_FLAGS"], *(["--Werror=all-warnings"] if "-Werror" in EXTRA_FLAGS else [])]


def glob_sources(*patterns: str) -> list[str]:
    """Return the files under csrc/ that match, relative to the project."""
    return sorted(str(path.relative_to(ROOT)) for pattern in patterns for path in (ROOT / "csrc").glob(pattern))


def define_library(name: str, sources: list[str], *, cuda: bool = False, macros: Sequence[str] = ()) -> Extension:
    """Return the library `name`, made of `sources` and the sources that all libraries share."""
    create_extension = cpp_extension.CUDAExtension if cuda else cpp_extension.CppExtension
    return create_extension(
        f"torchaug_ext.{name}",
        glob_sources("plan/*.cpp") + sources,
        depends=glob_sources("**/*.h", "**/*.cuh"),
        include_dirs=[str(ROOT / "csrc"), str(GENERATED_DIRECTORY)],
        define_macros=[("TORCH_TARGET_VERSION", TORCH_TARGET_VERSION), *((macro, None) for macro in macros)],
        extra_compile_args={"cxx": list(CXX_FLAGS), "nvcc": list(NVCC_FLAGS)},
        extra_link_args=list(EXTRA_FLAGS),
        py_limited_api=True,  # keeps torch from linking libtorch_python
    )


def define_cuda_library(toolkit: Path) -> Extension:
    """Return the CUDA library, and configure torch to compile it with `toolkit`."""
    cpp_extension.CUDA_HOME = str(toolkit)
    if not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        os.environ["TORCH_CUDA_ARCH_LIST"] = toolchain["select_cuda_architectures"](toolkit)
    library = define_library("_C_cuda", glob_sources("cuda/*.cpp", "cuda/*.cu"), cuda=True)
    # A private, static runtime works beside whichever runtime torch loads.
    library.libraries.remove("cudart")
    library.libraries += ["cudart_static", "dl", "rt", "pthread"]
    library.extra_link_args.append("-Wl,--exclude-libs,ALL")
    return library


def define_libraries() -> list[Extension]:
    """Return the libraries that the environment requests and the installed tools can build."""
    libraries = [define_library("_C", glob_sources("cpu/*.cpp", "jpeg/*.cpp", "program/*.cpp"))]
    if toolchain["is_cuda_requested"](torch.version.cuda):
        try:
            toolkit = toolchain["find_cuda_toolkit"](torch.version.cuda)
        except LookupError as error:
            print(f"Not building the CUDA library: {error}.", file=sys.stderr)
        else:
            libraries.append(define_cuda_library(toolkit))
    if os.environ.get("TORCHAUG_EXT_CUDA_ON_HOST"):
        sources = [*glob_sources("cuda/*.cpp"), "tests/host_launch.cpp"]
        libraries.append(define_library("_C_cuda_on_host", sources, macros=["TORCHAUG_CUDA_ON_HOST"]))
    return libraries


class BuildLibraries(cpp_extension.BuildExtension.with_options(no_python_abi_suffix=True)):  # type: ignore[misc]
    """Builds each library from its own objects, and never reuses the result of a build with other settings."""

    def initialize_options(self) -> None:
        super().initialize_options()
        # An editable install would otherwise discard its objects, and the next in-place build would compile them again.
        self.build_temp = "build/objects"

    def run(self) -> None:
        runpy.run_path(str(ROOT / "csrc" / "plan" / "write_records.py"))["write_records"](GENERATED_DIRECTORY)
        if not self.inplace:
            # A wheel takes every file in build_lib, including libraries left by earlier builds.
            outputs = {Path(self.get_ext_fullpath(extension.name)) for extension in self.extensions}
            for path in set(Path(self.build_lib).glob("torchaug_ext/*.so")) - outputs:
                path.unlink()
        super().run()

    def build_extension(self, extension: Extension) -> None:
        shared_directory = self.build_temp
        self.build_temp = os.path.join(shared_directory, extension.name)
        extension.depends += map(str, [self.write_settings(extension), *GENERATED_DIRECTORY.glob("*.h")])
        super().build_extension(extension)
        self.build_temp = shared_directory

    def write_settings(self, extension: Extension) -> Path:
        """Write a file that changes only with the settings of `extension`, since setuptools compares timestamps."""
        settings: list[Any] = [extension.sources, extension.include_dirs, extension.define_macros, extension.libraries]
        settings += extension.extra_compile_args, os.environ.get("TORCH_CUDA_ARCH_LIST")
        path = Path(self.build_temp, "settings.txt")
        if not path.exists() or path.read_text() != repr(settings):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(repr(settings))
        return path


class BuildWheel(bdist_wheel):
    """Tags the wheel py3-none-PLATFORM, since the libraries use no Python API."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=define_libraries(),
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": BuildWheel},
)
