"""Puts a call into the graph of torch.compile, as one custom operator, if the shapes of its results are fixed."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torchaug_ext import _compat
from torchaug_ext._runtime import graph_layout
from torchaug_ext._runtime.call import Inputs
from torchaug_ext._runtime.graph_analysis import GraphCall, GraphError, Output, analyze_call
from torchaug_ext._runtime.graph_layout import Layout, TensorTraits
from torchaug_ext._runtime.keys import DrawnKey, Seed
from torchaug_ext._runtime.pipeline import Pipeline
from torchaug_ext._sample.tree import SampleValue

# By id, since a graph can hold only numbers. Its guards invalidate it when the transform is collected.
_live_transforms: "weakref.WeakValueDictionary[int, GraphTransform]" = weakref.WeakValueDictionary()
_calls: dict[int, tuple[int, GraphCall]] = {}  # each with the id of its transform
_call_ids = itertools.count()
_INT64_LIMIT = 2**63


class GraphTransform:
    """A transform that the operator can find and call."""

    _edit_token = ""  # changes with every edit

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        transform = super().__new__(cls)
        _live_transforms[id(transform)] = transform
        return transform

    def get_pipeline(self) -> Pipeline:
        """Return the pipeline of the present attributes."""
        raise NotImplementedError

    def walk_transforms(self) -> Iterable["GraphTransform"]:
        """Yield this transform, and those that it holds at any depth."""
        raise NotImplementedError

    def run_outside_graph(self, inputs: Inputs, seed: Seed, arguments: dict[str, object]) -> SampleValue:
        """Make a call that torch.compile does not trace."""
        raise NotImplementedError


@torch.compiler.assume_constant_result
def _register_call(
    transform_id: int,
    versions: tuple[str, ...],
    layout: Layout,
    traits: tuple[TensorTraits, ...],
    is_batch: bool,
    needs_grad: bool,
) -> tuple[int, Layout, tuple[int, ...]] | str:
    """Return the call's id, its result's layout and the source of each leaf, or why it cannot enter the graph.

    This runs at compile time. `versions` is an argument only so that an edit causes a recompilation.
    """
    transform = _live_transforms[transform_id]
    try:
        call = analyze_call(transform.get_pipeline(), layout, traits, is_batch, needs_grad)
    except GraphError as error:
        return f"{type(transform).__name__} cannot be a part of the graph: {error}"
    _calls[call_id := next(_call_ids)] = transform_id, call
    weakref.finalize(transform, _calls.pop, call_id)
    leaf_indices: list[int] = []  # among the input's leaves, or -1 for the next value of `_call_in_graph`
    for leaf in call.result_leaves:
        leaf_indices += [leaf] if isinstance(leaf, int) else [-1] * (3 if leaf.has_canvas() else 1)
    return call_id, call.result_layout, tuple(leaf_indices)


def _run_flat(
    call_id: int, tensors: Sequence[Tensor], integers: Sequence[int], floats: Sequence[float], key: int | None
) -> list[Tensor]:
    """Make the call on its flattened values, and return the tensors of its `Output`s."""
    transform_id, call = _calls[call_id]
    sources = {"tensor": iter(tensors), "integer": iter(integers), "float": iter(floats), "opaque": itertools.repeat(0)}
    leaves = (next(sources[layout[0]]) for layout in graph_layout.list_leaf_layouts(call.input_layout))
    inputs, seed, keywords = graph_layout.build_value(call.input_layout, leaves)
    result = _live_transforms[transform_id].run_outside_graph(inputs, seed if key is None else DrawnKey(key), keywords)
    results = graph_layout.list_values(result)
    if len(results) != len(call.result_leaves):
        raise RuntimeError(f"a compiled pipeline returned {len(results)} values, not {len(call.result_leaves)}")
    pairs = zip(results, call.result_leaves, strict=True)
    return [graph_layout.to_plain_tensor(value) for value, leaf in pairs if isinstance(leaf, Output)]


def _read_numbers(floats: Sequence[Tensor], key: Tensor | None) -> tuple[list[float], int | None]:
    return [each.item() for each in floats], None if key is None else int(key)


@torch.library.custom_op("torchaug_ext::call_transform", mutates_args=())
def _call_transform(
    call_id: int,
    tensors: list[Tensor],
    integers: list[int],
    floats: list[Tensor],
    key: Tensor | None,
    templates: list[Tensor],
) -> list[Tensor]:
    """Call the transform, and return its tensors in the layouts of `templates`."""
    results = _run_flat(call_id, tensors, integers, *_read_numbers(floats, key))
    outputs: list[Tensor] = []
    for output, template in zip(results, templates, strict=True):
        if (output.shape, output.dtype) != (template.shape, template.dtype):
            raise RuntimeError(
                f"a compiled pipeline returned {tuple(output.shape)} {output.dtype} in place of "
                f"{tuple(template.shape)} {template.dtype}; assign its attributes, so that edits are detected"
            )
        storage = output.untyped_storage()
        is_alias = any(storage is tensor.untyped_storage() for tensor in (*tensors, *outputs))
        has_layout = output.stride() == template.stride() and not output.storage_offset()
        outputs.append(output if has_layout and not is_alias else torch.empty_like(template).copy_(output))
    return outputs


@_call_transform.register_fake
def _infer_outputs(call_id: int, *arguments: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(template) for template in arguments[-1]]


@torch.library.custom_op("torchaug_ext::call_transform_backward", mutates_args=())
def _call_transform_backward(
    call_id: int,
    tensors: list[Tensor],
    integers: list[int],
    floats: list[Tensor],
    key: Tensor | None,
    gradients: list[Tensor],
) -> list[Tensor]:
    """Repeat the call on the torch back end, and return the gradient of each floating-point input."""
    numbers = _read_numbers(floats, key)

    def compute_product(differentiable: list[Tensor]) -> Tensor:
        remaining = iter(differentiable)
        inputs = [next(remaining) if tensor.is_floating_point() else tensor for tensor in tensors]
        pairs = zip(_run_flat(call_id, inputs, integers, *numbers), gradients, strict=True)
        return torch.stack([(output * gradient).sum() for output, gradient in pairs]).sum()

    input_gradients = torch.func.grad(compute_product)([tensor for tensor in tensors if tensor.is_floating_point()])
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in input_gradients]


@_call_transform_backward.register_fake
def _infer_gradients(call_id: int, tensors: list[Tensor], *_: object) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors if tensor.is_floating_point()]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.call_id, tensors, ctx.integers, floats, key, _ = inputs
    ctx.tensor_count = len(tensors)
    ctx.save_for_backward(key, *tensors, *floats)


def _run_backward(ctx: Any, gradients: list[Tensor]) -> tuple[object, ...]:
    key, *saved = ctx.saved_tensors
    tensors, floats = saved[: ctx.tensor_count], saved[ctx.tensor_count :]
    results = iter(_call_transform_backward(ctx.call_id, tensors, ctx.integers, floats, key, gradients))
    input_gradients = [next(results) if tensor.is_floating_point() else None for tensor in tensors]
    return None, input_gradients, None if ctx.integers else [], [None] * len(floats), None, [None] * len(gradients)


_call_transform.register_autograd(_run_backward, setup_context=_save_inputs)


@torch.compiler.allow_in_graph
def _call_in_graph(
    call_id: int, tensors: list[Tensor], integers: list[int], floats: list[Tensor], is_plain: bool, needs_grad: bool
) -> list[Tensor | int]:
    """Run on the tensors with which the compiler traces. Return the result's leaves that are no inputs."""
    _, call = _calls[call_id]
    outputs = [leaf for leaf in call.result_leaves if isinstance(leaf, Output)]
    if is_plain and (torch.compiler.is_exporting() or (needs_grad and not call.is_random)):
        return [*_run_flat(call_id, tensors, integers, (), None)]  # as torch's own operators
    key = None
    if call.is_random and call.input_layout[1][1] == ("constant", None):
        key = torch.empty((), dtype=torch.int64, device="cpu").random_()
    templates = [call.create_template(output, tensors) for output in outputs]
    leaves: list[Tensor | int] = []
    for output, tensor in zip(
        outputs, _call_transform(call_id, tensors, integers, floats, key, templates), strict=True
    ):
        leaves += tensor, *(call.infer_sizes(output.image, tensors) if output.has_canvas() else ())
    return leaves


def call_from_compiler(
    transform: GraphTransform, is_batch: bool, inputs: Inputs, seed: Seed, arguments: dict[str, object]
) -> SampleValue:
    """Make a call that Dynamo is tracing. One that cannot enter the graph runs between two graphs."""
    leaves: list[SampleValue] = []
    input_layout = graph_layout.describe_value(inputs, leaves)
    seed_layout = graph_layout.describe_value(seed, leaves, is_parameter=True)
    layout = "tuple", (input_layout, seed_layout, graph_layout.describe_value(arguments, leaves, is_parameter=True))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    traits = graph_layout.describe_tensors(tensors, inputs, is_batch)
    is_plain = not arguments and all(type(tensor) is Tensor for tensor in tensors)
    tensors = [graph_layout.to_plain_tensor(tensor) for tensor in tensors]
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    versions = tuple([each._edit_token for each in transform.walk_transforms()])
    registration = _register_call(id(transform), versions, layout, traits, is_batch, needs_grad)
    if torch.compiler.is_exporting() and not is_plain:
        registration = "torch.export takes neither TVTensors nor the values of Args"
    if isinstance(registration, str):
        _compat.break_graph(registration)
        return transform.run_outside_graph(inputs, seed, arguments)
    call_id, result_layout, leaf_indices = registration
    integers, floats = [], []
    for leaf, leaf_layout in zip(leaves, graph_layout.list_leaf_layouts(layout), strict=True):
        if leaf_layout[0] == "integer":  # only a seed can exceed int64, and it is taken modulo 2^64
            is_int64 = -_INT64_LIMIT <= leaf < _INT64_LIMIT
            integers.append(leaf if is_int64 else (leaf + _INT64_LIMIT) % (2 * _INT64_LIMIT) - _INT64_LIMIT)
        elif leaf_layout[0] == "float":  # in this form, Dynamo does not specialize on its value
            floats.append(torch.ones((), dtype=torch.float64, device="cpu") * leaf)
    outputs = iter(_call_in_graph(call_id, tensors, integers, floats, is_plain, needs_grad))
    result_leaves = [next(outputs) if index < 0 else leaves[index] for index in leaf_indices]
    return graph_layout.build_value(result_layout, iter(result_leaves))
