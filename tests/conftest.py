import multiprocessing
import os
from pathlib import Path

import hypothesis
import PIL.Image
import pytest
import torch
from cuda_kernel import CUDA_TARGETS, CudaKernel
from emulated_cpu import EmulatedCpu

from torchaug_ext._backends import cuda, override_backend
from torchaug_ext._backends.implementations import CpuBackend
from torchaug_ext._native import cpu_library

hypothesis.settings.register_profile(
    "default",
    max_examples=int(os.environ.get("TORCHAUG_EXT_EXAMPLES", 150)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("default")
# Otherwise every worker that forkserver starts spends seconds on these imports.
multiprocessing.set_forkserver_preload(["torch", "torchvision"])


def pytest_addoption(parser):
    parser.addoption(
        "--libraries", type=Path, default=cpu_library.LIBRARY.parent, help="the directory of the builds to test"
    )
    parser.addoption("--targets", help="the comma-separated targets of the kernel tests")
    parser.addoption("--emulated", help="run the baseline target's plans with this command; see emulated_cpu.cpp")
    parser.addoption("--stress", type=float, default=0, help="the stress test's seconds per target")
    parser.addoption("--no-skips", action="store_true", help="fail the tests that would skip")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU and the CUDA library")
    config.addinivalue_line("markers", "data: needs the directory of real images")
    cpu_library.LIBRARY = config.getoption("--libraries") / cpu_library.LIBRARY.name
    if not cpu_library.LIBRARY.exists():
        raise pytest.UsageError("the native library is not built; run `make test`")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and cuda.LIBRARY.exists()):
        pytest.skip("needs a GPU and the CUDA library")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", report.longrepr[-1]
    return report


def pytest_generate_tests(metafunc):
    targets_by_fixture = {
        "kernel_backend": [*cpu_library.list_isas(), *CUDA_TARGETS],
        "cpu_isa": cpu_library.list_isas(),
        "cuda_backend": CUDA_TARGETS,
    }
    requested_targets = metafunc.config.getoption("--targets")
    for fixture, targets in targets_by_fixture.items():
        if fixture in metafunc.fixturenames:
            selected_targets = [
                name for name in targets if not requested_targets or name in requested_targets.split(",")
            ]
            params = [pytest.param(name, marks=[pytest.mark.gpu] * (name == "cuda")) for name in selected_targets]
            metafunc.parametrize(fixture, params, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # `--targets` may leave a test without any target; it is removed instead of skipped.
    items[:] = [item for item in items if "[NOTSET" not in item.name]
    for item in items:
        if "data_directory" in item.fixturenames:
            item.add_marker("data")


@pytest.fixture(scope="session")
def emulated_cpu(request):
    if not (command := request.config.getoption("--emulated")):
        yield None
        return
    with (emulated := EmulatedCpu(command)).process:
        yield emulated


@pytest.fixture
def kernel_backend(request, monkeypatch, emulated_cpu):
    """Runs the plans of the `cpu` back end on each instruction set of this CPU, and on the CUDA kernel."""
    if request.param in CUDA_TARGETS:
        backend = CudaKernel(request.param, monkeypatch)
    else:
        backend = emulated_cpu if request.param == "baseline" and emulated_cpu else CpuBackend(request.param)
    with override_backend("cpu", backend):
        yield backend


@pytest.fixture
def cpu_isa(request):
    """Runs the test on each instruction set of this CPU."""
    with override_backend("cpu", CpuBackend(request.param)):
        yield request.param


@pytest.fixture
def cuda_backend(request, monkeypatch):
    """The CUDA kernel, on the host and on a GPU."""
    return CudaKernel(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data_directory():
    if "TORCHAUG_EXT_TEST_DATA" not in os.environ:
        pytest.skip("TORCHAUG_EXT_TEST_DATA does not name a directory of real images")
    return Path(os.environ["TORCHAUG_EXT_TEST_DATA"])


@pytest.fixture(scope="session")
def photographs(data_directory):
    images = []
    for path in sorted((data_directory / "imagenet").iterdir())[::8]:
        with PIL.Image.open(path) as image:
            images.append(image.convert("RGB"))
    return images
