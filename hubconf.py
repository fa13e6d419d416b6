"""Offers every preset to torch.hub, which lists each public callable here. So all else is private or a module.

torch.hub builds nothing, and has this checkout first on sys.path only while it loads. So the presets
never come from here directly, but from the installed package or from a build in torch's extension cache.
"""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import os
import pathlib
import platform
import re
import runpy
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
import types
import typing
import warnings

import filelock
import torch

_PACKAGE = "torchaug_ext"
_CHECKOUT = pathlib.Path(__file__).parent.resolve()
_SOURCES = ("setup.py", "pyproject.toml", "README.md", "LICENSE", "csrc/**/*", f"{_PACKAGE}/**/*")
_BUILD_SETTINGS = ("TORCHAUG_EXT_FLAGS", "TORCHAUG_EXT_CUDA", "TORCH_CUDA_ARCH_LIST", "CUDA_HOME")


def _read_version(package: pathlib.Path) -> str | None:
    found = re.search(r'^__version__ = "(.*)"', (package / "__init__.py").read_text(), re.MULTILINE)
    return found[1] if found else None


def _is_checkout(entry: str) -> bool:
    return pathlib.Path(entry).resolve() == _CHECKOUT


@contextlib.contextmanager
def _hide_checkout() -> typing.Iterator[None]:
    entries = sys.path[:]
    sys.path[:] = [entry for entry in entries if not _is_checkout(entry)]
    try:
        yield
    finally:
        sys.path[:] = entries


def _find_installed() -> pathlib.Path | None:
    """Return the built package that `import` would find without this checkout on sys.path."""
    with _hide_checkout():
        spec = importlib.util.find_spec(_PACKAGE)
    package = pathlib.Path(spec.origin).parent if spec and spec.origin else None
    return package if package and (package / "_C.so").exists() else None


def _hash_key(*key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:16]


def _iterate_cache_roots() -> typing.Iterator[pathlib.Path]:
    """Yield torch's extension cache, then a private temporary directory for when that cache is read-only."""
    # torch.utils.cpp_extension has this path too, but importing it logs a warning on machines without a GPU.
    caches = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    yield pathlib.Path(os.environ.get("TORCH_EXTENSIONS_DIR") or caches / "torch_extensions", _PACKAGE).resolve()
    fallback = pathlib.Path(tempfile.gettempdir(), f"{_PACKAGE}-{os.getuid()}")
    fallback.mkdir(mode=0o700, exist_ok=True)
    status = fallback.lstat()
    # Code is imported from it, so no other user may be able to write there.
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
    yield fallback.resolve() if is_private else pathlib.Path(tempfile.mkdtemp(prefix=f"{_PACKAGE}-"))


def _create_cache_directory(root: pathlib.Path, name: str) -> pathlib.Path | None:
    """Return the directory `name` in `root`, or None if it cannot be created or written."""
    try:
        (root / name).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root / name).close()
    except OSError:
        return None
    return root / name


def _compile(sources: dict[pathlib.Path, bytes], package: pathlib.Path) -> None:
    """Run setup.py on a copy, since the checkout may be read-only. `package` is created atomically."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if not shutil.which(compiler):
        raise RuntimeError(f"the C++ compiler {compiler} was not found")
    print(f"Compiling {_PACKAGE} into {package.parent}. This happens once, and takes a few minutes.", file=sys.stderr)
    for interrupted in package.parent.glob("building-*"):  # the caller holds the lock, so none is in use
        shutil.rmtree(interrupted, ignore_errors=True)
    log = package.with_name("build.log")
    with tempfile.TemporaryDirectory(prefix="building-", dir=package.parent) as copy, log.open("w") as output:
        for path, content in sources.items():
            (copy / path).parent.mkdir(parents=True, exist_ok=True)
            (copy / path).write_bytes(content)
        command = [sys.executable, "setup.py", "build_ext", "--inplace"]
        if subprocess.run(command, cwd=copy, stdout=output, stderr=output).returncode:
            raise RuntimeError(f"the build failed (see {log})")
        pathlib.Path(copy, _PACKAGE).rename(package)


def _detect_features() -> frozenset[str]:
    """Return the optional features that setup.py would build with the tools installed now."""
    toolchain = runpy.run_path(str(_CHECKOUT / "csrc" / "toolchain.py"))
    features = set()
    if toolchain["is_cuda_requested"](torch.version.cuda):
        with contextlib.suppress(LookupError):
            toolchain["find_cuda_toolkit"](torch.version.cuda)
            features.add("cuda")
    return frozenset(features)


def _find_build(directory: pathlib.Path, required_features: frozenset[str]) -> pathlib.Path | None:
    """Return the package in `directory` that has the most features, among those with all `required_features`."""
    packages = {frozenset(path.parent.name.split("-")): path for path in directory.glob(f"cpu*/{_PACKAGE}")}
    candidates = [features for features in packages if features >= required_features]
    return packages[max(candidates, key=len)] if candidates else None


def _find_or_create_build() -> pathlib.Path:
    """Return a build of these sources and settings that has every feature that the installed tools allow.

    A build is stored as ROOT/KEY/cpu[-cuda]. Of several processes, one compiles and the others wait.
    """
    paths = sorted(path for pattern in _SOURCES for path in _CHECKOUT.glob(pattern) if path.is_file())
    sources = {path.relative_to(_CHECKOUT): path.read_bytes() for path in paths if path.suffix not in (".so", ".pyc")}
    # The libraries use torch's stable ABI and no Python API, so the key includes neither version.
    key = _hash_key(sources, platform.machine(), torch.version.cuda, *map(os.environ.get, _BUILD_SETTINGS))
    features, degraded = _detect_features(), None
    for root in _iterate_cache_roots():
        if package := _find_build(root / key, features):
            return package
        degraded = degraded or _find_build(root / key, frozenset())
        if directory := _create_cache_directory(root / key, "-".join(["cpu", *sorted(features)])):
            break
    else:
        raise RuntimeError("no cache directory is writable")
    package = directory / _PACKAGE
    try:
        with filelock.FileLock(directory / "lock"):
            if not package.exists():
                _compile(sources, package)
    except (RuntimeError, OSError) as error:
        if not degraded:
            raise
        _warn(f"{_PACKAGE} could not be rebuilt, because {error}. Using the earlier build {degraded}.")
        return degraded
    return package


def _create_isolated_link(package: pathlib.Path) -> pathlib.Path:
    """Return a link to `package` that is alone in a directory, which can lead sys.path without hiding other modules."""
    for root in _iterate_cache_roots():
        if directory := _create_cache_directory(root, _hash_key(package)):
            with contextlib.suppress(FileExistsError):
                (directory / _PACKAGE).symlink_to(package)
            return directory / _PACKAGE
    raise OSError(f"cannot import {package}: no cache directory is writable")


def _import_persistently(package: pathlib.Path) -> types.ModuleType:
    """Import `package` through an entry that stays on sys.path, which spawned workers inherit."""
    sys.path.insert(0, str(package.parent))
    importlib.invalidate_caches()
    return importlib.import_module(_PACKAGE)


def _import_installed(package: pathlib.Path) -> types.ModuleType:
    if sum(map(_is_checkout, sys.path)) > 1:  # besides torch.hub's entry: Python was started in the checkout
        return _import_persistently(_create_isolated_link(package))
    with _hide_checkout():
        return importlib.import_module(_PACKAGE)


def _import_package() -> types.ModuleType:
    """Return the first available: an imported copy, this version installed, a build, any installed, or unbuilt."""
    version = _read_version(_CHECKOUT / _PACKAGE)
    if in_use := sys.modules.get(_PACKAGE):
        if in_use.__version__ != version:
            _warn(f"{_PACKAGE} {in_use.__version__} is already imported, so it stands in for {version}.")
        return in_use
    installed = _find_installed()
    if installed and _read_version(installed) == version:
        return _import_installed(installed)
    try:
        return _import_persistently(_find_or_create_build())
    except (RuntimeError, OSError) as error:
        reason = f"{_PACKAGE} {version} is not compiled, because {error}."
    if installed:
        _warn(f"{reason} The installed {_read_version(installed)} stands in for it.")
        return _import_installed(installed)
    _warn(f"{reason} It runs on the much slower torch back end.")
    package = _import_persistently(_create_isolated_link(_CHECKOUT / _PACKAGE))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        package._native.cpu_library.list_isas()  # or the first call would warn again
    return package


def _warn(message: str) -> None:
    """Attribute the warning to the caller of torch.hub.load."""
    # warnings does not match a prefix that is a whole file name, so the suffixes are removed.
    skipped_prefixes = tuple(os.path.splitext(path)[0] for path in (__file__, torch.hub.__file__))
    warnings.warn(message, skip_file_prefixes=skipped_prefixes)


def _read_presets() -> dict[str, typing.Any]:
    """Return this checkout's presets, for their names and docstrings. `sys.modules` is restored afterwards."""

    def pop_modules() -> dict[str, types.ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == _PACKAGE}

    in_use = pop_modules()
    try:
        presets = importlib.import_module(f"{_PACKAGE}.presets")
        return {name: getattr(presets, name) for name in presets.__all__}
    finally:
        pop_modules()
        sys.modules.update(in_use)


def _create_entry_point(name: str, documented: typing.Any) -> typing.Any:
    @functools.wraps(documented)
    def load(*args: typing.Any, **kwargs: typing.Any) -> typing.Any:
        return getattr(_import_package().presets, name)(*args, **kwargs)

    return load


globals().update({name: _create_entry_point(name, preset) for name, preset in _read_presets().items()})
