"""A `collate_fn` that applies a pipeline to a DataLoader's list of samples."""

from collections.abc import Callable, Sequence
from typing import Any, override

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from torchaug_ext import _backends
from torchaug_ext._compat import allocate_shared_bytes, skip_compilation
from torchaug_ext._ir.plan import OutputSpec, Plan
from torchaug_ext._runtime.call import DEFAULT_EXECUTOR, Executor
from torchaug_ext._runtime.keys import Seed
from torchaug_ext._sample.collation import collate_labels, to_inputs
from torchaug_ext.transforms.containers import Batched


def view_as_output(memory: Tensor, output: OutputSpec) -> Tensor:
    """Return `memory`, which has `output.byte_count()` bytes, as the output's tensor."""
    return output.arrange(memory.view(output.dtype).view(output.dense_shape()))


def _run_into_shared_memory(plan: Plan) -> list[Tensor]:
    return _backends.run(plan, lambda output: view_as_output(allocate_shared_bytes(output.byte_count()), output))


class Collate(Batched):
    """A `collate_fn` that transforms a DataLoader's samples as one batch. In a worker it writes into shared memory.

    Tuples and dicts keep their structure. Images of one size and labels are stacked, and detection targets stay a list
    of dicts. `seed` and the values of `Arg`s are as for `Batched`.

    Args:
        pipeline: A transform, or any callable that takes one sample.
        memory_format: The layout of the output images: `torch.channels_last`, `torch.contiguous_format` or None.

    Example:
        >>> samples = [(torch.rand(3, 20, 30), 4), (torch.rand(3, 9, 7), 2)]
        >>> loader = torch.utils.data.DataLoader(samples, 2, collate_fn=T.Collate(T.RandomResizedCrop(8)))
        >>> images, labels = next(iter(loader))
        >>> images.shape, labels
        (torch.Size([2, 3, 8, 8]), tensor([4, 2]))
    """

    def __init__(self, pipeline: Callable[..., Any], *, memory_format: torch.memory_format | None = None) -> None:
        super().__init__(pipeline, memory_format=memory_format)

    @skip_compilation
    @override
    def forward(self, samples: Sequence[Any], seed: Seed = None, **arguments: object) -> Any:  # type: ignore[override]
        """Transform a list of samples."""
        if not isinstance(samples, list | tuple) or not samples:
            raise TypeError(f"Collate: samples must be a list of at least one sample, got {samples!r:.80}")
        executor = Executor(_run_into_shared_memory) if get_worker_info() else DEFAULT_EXECUTOR
        return collate_labels(self.get_pipeline().run_batch(to_inputs(samples), seed, arguments, executor), samples)

    @override
    def plan(self, samples: Sequence[Any], seed: Seed = None, **arguments: object) -> Plan:  # type: ignore[override]
        """Return the plan that a call with the same samples and arguments would run."""
        return super().plan(*to_inputs(samples), seed=seed, **arguments)
