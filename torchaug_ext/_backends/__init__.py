"""Selects the back end of a plan, and runs it."""

import contextlib
from collections.abc import Iterator, Sequence, Set

import torch

from torchaug_ext._backends import cuda, range_checks
from torchaug_ext._backends.implementations import Backend, CpuBackend, CudaBackend, ReferenceBackend
from torchaug_ext._ir.plan import Allocator, Plan
from torchaug_ext._memory import deferred_checks, pool

backends_by_name: dict[str, Backend] = {"cpu": CpuBackend(), "cuda": CudaBackend(), "torch": ReferenceBackend()}


def select_backend(devices: Sequence[torch.device], dtypes: Set[torch.dtype], needs_torch_ops: bool) -> str:
    """Return the name of the fastest back end for images that end on `devices` and pass through `dtypes`."""
    return next(
        name for name, backend in backends_by_name.items() if backend.supports(devices, dtypes, needs_torch_ops)
    )


@contextlib.contextmanager
def override_backend(name: str, backend: Backend) -> Iterator[None]:
    """Within the context, run the plans of all threads that name the back end `name` on `backend`."""
    previous, backends_by_name[name] = backends_by_name[name], backend
    try:
        yield
    finally:
        backends_by_name[name] = previous


def run(plan: Plan, allocate: Allocator = pool.allocate) -> list[torch.Tensor]:
    """Return the plan's outputs. `allocate` provides the memory of those that the CPU kernels write."""
    backend = backends_by_name[plan.backend]
    if plan.backend == "cpu":
        return backend.execute(plan, allocate)
    gpus = plan.devices[:1] if plan.backend == "cuda" else [each for each in set(plan.devices) if each.type == "cuda"]
    if not gpus:
        return backend.execute(plan, allocate)
    cuda.reject_graph_capture()
    deferred_checks.run_completed_checks()
    if not plan.range_checks:
        return backend.execute(plan, allocate)
    plan = range_checks.allocate_report(plan)
    outputs = backend.execute(plan, allocate)
    for gpu in gpus:
        range_checks.defer_validation(plan, gpu)
    return outputs
