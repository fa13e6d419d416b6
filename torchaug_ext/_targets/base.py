"""The interface of all targets."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchaug_ext._ir.fragment import Fragment
from torchaug_ext._ir.geometry import GeometryObserver, Size
from torchaug_ext._sample.custom_tensors import unwrap_tensor
from torchaug_ext._sample.tree import Node


class Target(GeometryObserver):
    """A value of a single sample that moves with its first image. Steps replace its state, so copies are shallow."""

    def __init__(self, node: Node, tensor: Tensor, size: Size | None = None) -> None:
        self.node = node
        self.original = tensor
        self.output_class = type(tensor)  # what the caller gets
        self._source = unwrap_tensor(tensor)
        self.dtype = self._source.dtype
        self.device = self._source.device
        self.size: Size = size or (self._source.shape[-2], self._source.shape[-1])
        self.rows: int | None = None  # that the instances are padded to

    def fork(self) -> Self:
        """A copy that goes on from here by itself."""
        return copy.copy(self)

    def get_nodes(self) -> list[Node]:
        """Return the nodes that receive its results."""
        return [self.node]

    def set_nodes(self, nodes: Sequence[Node]) -> None:
        """Replace the nodes that `get_nodes` returns."""
        (self.node,) = nodes

    def instances(self) -> int | None:
        """The length of the first dimension, if that may count instances."""
        return None

    def keep(self, indices: np.ndarray) -> None:
        """Drop all other instances."""
        raise NotImplementedError

    def pad_instances(self, count: int) -> None:
        """Add rows of -1, and become a plain tensor."""
        self.rows, self.output_class = count, Tensor

    def record(self, fragment: Fragment[Any]) -> None:
        """Append the loads, operations and stores of its pixels to `fragment`."""

    def _add_load(self, fragment: Fragment[Any], tensor: Tensor) -> int:
        fragment.dtypes.add(tensor.dtype)
        fragment.needs_torch_ops |= tensor.requires_grad and torch.is_grad_enabled()
        buffer = fragment.add_load(tensor, self.device)
        fragment.target_buffers += (buffer,)
        return buffer

    def has_records(self) -> bool:
        """Whether `record` would append any."""
        return False

    def can_finish_without_pixels(self) -> bool:
        """Whether `finish` reads no pixel, so that it may come before the plan has run."""
        return True

    def finish(self, outputs: Sequence[Tensor]) -> None:
        """Put the result into the sample. `outputs` has a tensor for each store of the fragment."""
        raise NotImplementedError
