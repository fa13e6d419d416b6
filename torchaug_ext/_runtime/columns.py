"""Converts a plan's outputs to what the caller receives."""

from collections.abc import Container, Sequence

import torch
from torch import Tensor

from torchaug_ext import _compat
from torchaug_ext._memory.transfer import move_tensor
from torchaug_ext._sample import adapters
from torchaug_ext._sample.custom_tensors import is_custom_class, wrap_result
from torchaug_ext._sample.images import ImageColumn
from torchaug_ext._sample.tree import Node, SampleColumn
from torchaug_ext._trace.images import ImageState


def _set_class(tensors: list[Tensor], output_class: type) -> list[Tensor]:
    if isinstance(tensors[0], _compat.TRACING_TENSOR_TYPES):  # a graph returns only plain tensors
        return tensors
    return [tensor.as_subclass(output_class) for tensor in tensors]


def convert_tensors(image: ImageState, outputs: list[Tensor]) -> list[Tensor]:
    """Return `outputs` with the dimensions and the class that the caller expects."""
    if len(image.frames) > 1:
        outputs = [tensor.unflatten(-4, image.frames) for tensor in outputs]
    elif image.is_flat and image.channels == 1:
        outputs = [tensor.squeeze(-3) for tensor in outputs]
    return outputs if image.output_class is Tensor else _set_class(outputs, image.output_class)


def convert_outputs(image: ImageState, source: ImageColumn, outputs: list[Tensor], is_stack: bool) -> SampleColumn:
    """Return the column that the caller receives for `outputs`: one stack, or one tensor for each sample."""
    if image.is_pil:
        originals = source.values if type(source.values) is list else [None] * len(source.values)
        pairs = zip(outputs[0] if is_stack else outputs, originals, strict=True)
        return [adapters.to_pil(tensor, image.mode, original) for tensor, original in pairs]
    outputs = convert_tensors(image, outputs)
    if image.output_class is not Tensor and is_custom_class(image.output_class):
        inputs: SampleColumn = [source.values] if is_stack else source.values
        outputs = [wrap_result(tensor, image.output_class, like) for tensor, like in zip(outputs, inputs, strict=True)]
    return outputs[0] if is_stack else outputs


def convert_unmodified(image: ImageState, source: ImageColumn) -> SampleColumn:
    """Return the column that the caller receives for an image whose pixels no operation modified."""
    if image.output_class is source.format.output_class:
        return source.values
    return _set_class(list(source.values), image.output_class)


def restore_empty_frames(result: Tensor, frames: tuple[int, ...]) -> Tensor:
    """Return an empty tensor with the leading dimensions `frames`, and otherwise the format of `result`."""
    return result.new_empty((*frames, *result.shape[-3:])).as_subclass(type(result))


def move_other_tensors(leaves: Sequence[Node], excluded: Container[Node], device: torch.device) -> None:
    """Move the tensors that are neither images nor targets, such as labels."""

    def move_value(value: object) -> object:
        return move_tensor(value, device) if isinstance(value, Tensor) else value

    for leaf in leaves:
        if leaf not in excluded:
            column = leaf.column
            if type(column) is list:
                leaf.column = list(map(move_value, column))
            elif isinstance(column, Tensor):
                leaf.column = move_tensor(column, device)
