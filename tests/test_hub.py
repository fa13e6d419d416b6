"""torch.hub on a clean clone, in processes that have no installed package unless a test installs one."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import torchaug_ext as T
from torchaug_ext._native import cpu_library

ROOT = Path(__file__).parent.parent

# Workers run this file again, so all but `describe` is guarded: they get the package only by unpickling.
LOAD_SCRIPT = """
import concurrent.futures, json, multiprocessing, os, sys, warnings
import torch

def describe(pipeline):
    image = torch.arange(3 * 20 * 30).view(3, 20, 30).to(torch.uint8)
    return pipeline.plan(image).backend, pipeline(image, seed=1).tolist()

if __name__ == "__main__":
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        if "--from-clone" in sys.argv:
            sys.path.insert(0, sys.argv[1])
        if "--import-first" in sys.argv:
            import torchaug_ext
        pipeline = torch.hub.load(sys.argv[1], "resnet_train", 8, source="local", jitter=0.2)
        again = torch.hub.load(sys.argv[1], "cifar_train", source="local") if "--twice" in sys.argv else pipeline
        backend, pixels = describe(pipeline)
    assert all(warning.filename == __file__ for warning in caught), [warning.filename for warning in caught]
    import torchaug_ext
    assert type(pipeline) is type(again) is torchaug_ext.Compose and len(pixels[0]) == 8
    if "--worker" in sys.argv:
        for method in ("forkserver", "spawn"):
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
                assert pool.submit(describe, pipeline).result() == (backend, pixels)
    package_path = os.path.realpath(torchaug_ext.__path__[0])
    messages = [str(warning.message) for warning in caught]
    print(json.dumps({"backend": backend, "package_path": package_path, "warnings": messages}))
"""

LIST_SCRIPT = """
import json, sys, torch
torch.hub.set_dir(sys.argv[1])
cached = {"github": "owner/repo:main", "trust_repo": True, "skip_validation": True}
print(json.dumps({name: torch.hub.help(model=name, **cached) for name in torch.hub.list(**cached)}))
assert not [name for name in sys.modules if name.startswith("torchaug_ext")]
"""

# Replaces setup.py in the tests of the cache, which need many builds.
MOCK_SETUP = """
import os, pathlib, shutil, sys, time
if marker := os.environ.get("MOCK_BUILD_HANGS"):
    pathlib.Path("torchaug_ext/_C.so").write_text("partial")
    pathlib.Path(marker).touch()
    time.sleep(600)
if os.environ.get("MOCK_BUILD_FAILS"):
    sys.exit(1)
shutil.copy({library!r}, "torchaug_ext")
"""

MOCK_TOOLCHAIN = """
import os
def is_cuda_requested(torch_cuda_version):
    return True
def find_cuda_toolkit(torch_cuda_version):
    return os.environ["MOCK_TOOLKIT_EXISTS"]  # KeyError is the LookupError of a missing toolkit
"""


class HubEnvironment:
    def __init__(self, directory, temporary_directory):
        self.directory, self.cache, self.site = directory, directory / "extensions", directory / "site"
        self.clone = directory / "owner_repo_main"  # where torch.hub keeps owner/repo:main, so nothing is fetched
        for name in ("csrc", "torchaug_ext"):
            shutil.copytree(ROOT / name, self.clone / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        for name in ("hubconf.py", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, self.clone)
        (directory / "load.py").write_text(LOAD_SCRIPT)
        self.temporary_directory = temporary_directory

    def use_mock_build(self):
        (self.clone / "setup.py").write_text(MOCK_SETUP.format(library=str(cpu_library.LIBRARY.resolve())))

    def make_cache_unwritable(self):
        # Permissions do not stop root, but a path below a regular file does.
        (self.directory / "file").touch()
        self.cache = self.directory / "file" / "extensions"

    def install(self, version):
        package = shutil.copytree(ROOT / "torchaug_ext", self.site / "torchaug_ext")
        source = package / "__init__.py"
        source.write_text(source.read_text().replace(T.__version__, version))
        return str(package)

    def start(self, *arguments, **variables):
        # -S skips the .pth file of an editable install.
        search_paths = [entry for entry in sys.path if not Path(entry, "torchaug_ext").exists()]
        environment = os.environ | variables
        environment["PYTHONPATH"] = os.pathsep.join([str(self.site), *search_paths])
        environment |= {"TORCH_EXTENSIONS_DIR": str(self.cache), "TORCHAUG_EXT_FLAGS": "-O0", "TORCHAUG_EXT_CUDA": "0"}
        environment["TMPDIR"] = str(self.temporary_directory)
        command, pipe = [sys.executable, "-S", *map(str, arguments)], subprocess.PIPE
        return subprocess.Popen(
            command, cwd=self.directory, env=environment, stdout=pipe, stderr=pipe, text=True, process_group=0
        )

    def load(self, *options, **variables):
        return self.start("load.py", self.clone, *options, **variables)


def wait_for_result(process):
    output, errors = process.communicate(timeout=900)
    assert process.returncode == 0, errors
    return json.loads(output), errors


@pytest.fixture
def hub(tmp_path):
    # forkserver creates a socket in TMPDIR, and tmp_path can exceed the length limit of a socket's path.
    with tempfile.TemporaryDirectory() as temporary_directory:
        yield HubEnvironment(tmp_path.resolve(), Path(temporary_directory).resolve())


def test_listing_returns_the_presets_with_their_docstrings_and_builds_nothing(hub):
    listed, _ = wait_for_result(hub.start("-c", LIST_SCRIPT, hub.directory))
    assert listed == {name: getattr(T.presets, name).__doc__ for name in T.presets.__all__}
    assert all(listed.values())
    assert not hub.cache.exists()


@pytest.mark.parametrize("options", [[], ["--from-clone"]])
def test_the_same_version_installed_is_used(hub, options):
    installed = hub.install(T.__version__)
    result, errors = wait_for_result(hub.load("--worker", "--twice", *options))
    assert result == {"backend": "cpu", "package_path": installed, "warnings": []}
    assert not errors


def test_concurrent_ranks_compile_once(hub):
    hub.install("0.0.1")
    ranks = [hub.load("--worker"), hub.load()]
    (first, first_errors), (second, second_errors) = map(wait_for_result, ranks)
    assert first == second
    assert (first["backend"], first["warnings"]) == ("cpu", [])
    assert Path(first["package_path"]).is_relative_to(hub.cache)
    (notice,) = (first_errors + second_errors).splitlines()
    assert notice.startswith("Compiling torchaug_ext")
    assert not list(hub.clone.rglob("*.so"))

    shutil.rmtree(hub.site)
    assert wait_for_result(hub.load(CXX="no-such-compiler")) == (first, "")
    with (hub.clone / "csrc" / "cpu" / "run.h").open("a") as source:
        source.write("// An edit needs another build.\n")
    assert wait_for_result(hub.load(CXX="no-such-compiler"))[0]["backend"] == "torch"


def test_missing_compiler_warns_once_and_selects_the_torch_back_end(hub):
    result, _ = wait_for_result(hub.load("--worker", "--twice", CXX="no-such-compiler"))
    (warning,) = result["warnings"]
    assert result["backend"] == "torch"
    assert "no-such-compiler was not found" in warning


def test_a_failed_build_does_not_shadow_another_installed_version(hub):
    installed = hub.install("0.0.1")
    result, _ = wait_for_result(hub.load(CXX="false"))
    (warning,) = result["warnings"]
    assert (result["backend"], result["package_path"]) == ("cpu", installed)
    assert "build.log" in warning
    assert "installed 0.0.1 stands in" in warning


def test_imported_version_is_kept(hub):
    installed = hub.install("0.0.1")
    result, _ = wait_for_result(hub.load("--import-first"))
    (warning,) = result["warnings"]
    assert result["package_path"] == installed
    assert "0.0.1 is already imported" in warning


def test_degraded_build_is_replaced_once_missing_toolkit_is_installed(hub):
    hub.use_mock_build()
    (hub.clone / "csrc" / "toolchain.py").write_text(MOCK_TOOLCHAIN)
    degraded, _ = wait_for_result(hub.load())
    assert Path(degraded["package_path"]).parent.name == "cpu"

    flags = {"MOCK_TOOLKIT_EXISTS": "1"}
    after_failure, _ = wait_for_result(hub.load(**flags, MOCK_BUILD_FAILS="1"))
    (warning,) = after_failure["warnings"]
    assert after_failure["package_path"] == degraded["package_path"]
    assert "could not be rebuilt" in warning
    complete, _ = wait_for_result(hub.load(**flags))
    assert (Path(complete["package_path"]).parent.name, complete["warnings"]) == ("cpu-cuda", [])


def test_unwritable_cache_falls_back_to_private_temporary_directory(hub):
    hub.use_mock_build()
    hub.make_cache_unwritable()
    unbuilt, _ = wait_for_result(hub.load(CXX="no-such-compiler"))
    assert unbuilt["backend"] == "torch"
    built, _ = wait_for_result(hub.load())
    assert (built["backend"], built["warnings"]) == ("cpu", [])
    fallback = hub.temporary_directory / f"torchaug_ext-{os.getuid()}"
    assert Path(built["package_path"]).is_relative_to(fallback)
    assert wait_for_result(hub.load()) == (built, "")

    fallback.chmod(0o777)
    assert not Path(wait_for_result(hub.load())[0]["package_path"]).is_relative_to(fallback)


def test_killed_build_is_discarded_and_repeated(hub):
    hub.use_mock_build()
    marker = hub.directory / "build_started"
    with hub.load(MOCK_BUILD_HANGS=str(marker)) as process:
        while not marker.exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)
    assert list(hub.cache.rglob("building-*"))
    result, _ = wait_for_result(hub.load())
    assert (result["backend"], result["warnings"]) == ("cpu", [])
    assert not list(hub.cache.rglob("building-*"))
