"""Infers the structure and the shapes of a call's results from its layout, for torch.compile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, override

import torch
from torch import Tensor
from torchvision import tv_tensors

from torchaug_ext._ir.expr import Expr, UntraceableError, Value, find_sources
from torchaug_ext._ir.geometry import GeometricOp
from torchaug_ext._ir.instructions import Opcode
from torchaug_ext._ir.program import compile_program
from torchaug_ext._native import evaluator
from torchaug_ext._runtime import columns
from torchaug_ext._runtime.call import DEFAULT_SETTINGS
from torchaug_ext._runtime.graph_layout import (
    COORDINATE_CLASSES,
    TENSOR_CLASSES,
    Layout,
    TensorTraits,
    build_value,
    list_leaf_layouts,
)
from torchaug_ext._runtime.pipeline import Pipeline, mixes_samples
from torchaug_ext._runtime.steps import CallableStep, PipelineStep, walk_steps
from torchaug_ext._runtime.symbolic import Signature, SymbolicSample
from torchaug_ext._sample import leaf_roles
from torchaug_ext._sample.collation import collate, create_column_tree
from torchaug_ext._sample.flow_tensors import Disparity, Flow, ValidMask
from torchaug_ext._sample.images import describe_column
from torchaug_ext._sample.tree import Constant, Node, SampleValue, get_items
from torchaug_ext._targets.base import Target
from torchaug_ext._targets.flows import Flows
from torchaug_ext._trace.draw import Draw
from torchaug_ext._trace.images import ImageState

_PLACEHOLDER_SIZE = leaf_roles.MAX_MATRIX_SIDE + 1


class GraphError(Exception):
    """A call cannot enter a graph. The message says why."""


class _TargetPlaceholder(Target):
    """Records how the steps change a target's dtype and class."""

    @override
    def follow(self, move: GeometricOp) -> None:
        pass


class _FlowPlaceholder(_TargetPlaceholder, Flows):
    pass


class _AttachTargets(PipelineStep):
    """Opens the sample, and attaches the placeholders of its targets."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets = targets

    @override
    def reads_images(self) -> bool:
        return True

    @override
    def draw(self, draw: Draw) -> None:
        draw.images[0].observers = tuple(self._targets)


@dataclass(frozen=True, eq=False)
class Output:
    """A tensor that the operator returns."""

    sources: Sequence[int]  # the input tensors that it results from
    stack_length: int | None  # set if it stacks a list of them
    image: ImageState  # the image that it is or that it follows
    target: Target | None = None
    class_count: int | None = None  # set if it holds mixed labels

    def has_canvas(self) -> bool:
        """Return whether the caller receives it with a `canvas_size`."""
        return self.target is not None and self.target.output_class in COORDINATE_CLASSES


class GraphCall(NamedTuple):
    """All that the operator needs to know about a call. `analyze_call` creates it."""

    input_layout: Layout  # of (inputs, seed, keywords)
    result_layout: Layout
    result_leaves: Sequence[Output | int]  # an integer is the index of an input leaf that passes through
    trace: SymbolicSample
    image_sources: Sequence[int]  # the first input tensor of each image
    is_random: bool

    def _infer_size(self, size: Value, tensors: Sequence[Tensor]) -> int:
        """Return a traced height or width for the input `tensors`. A copy of an input's size stays symbolic."""
        if type(size) is not Expr:
            return size
        expressions = [side for sides in self.trace.sizes for side in sides]
        sides = [side for index in self.image_sources for side in tensors[index].shape[-2:]]
        for expression, side in zip(expressions, sides, strict=True):
            if expression is size:
                return side
        program = evaluator.Evaluator(compile_program(expressions, (), [size]))
        if (results := program.compute_results(0, list(map(int, sides)))) is None or results[0] < 1:
            raise ValueError(f"the pipeline does not accept images of the heights and widths {sides}")
        return int(results[0])

    def infer_sizes(self, image: ImageState, tensors: Sequence[Tensor]) -> tuple[int, int]:
        """Return the height and the width of `image` for the input `tensors`."""
        return self._infer_size(image.height, tensors), self._infer_size(image.width, tensors)

    def create_template(self, output: Output, tensors: Sequence[Tensor]) -> Tensor:
        """Return an uninitialized tensor with the shape, the dtype and the strides of `output`."""
        source, image, target = tensors[output.sources[0]], output.image, output.target
        if output.class_count:
            dtype = source.dtype if source.is_floating_point() else torch.float32
            dtype = dtype if source.ndim == 2 else torch.get_default_dtype()
            return source.new_empty((source.shape[0], output.class_count), dtype=dtype)
        size = self.infer_sizes(image, tensors)
        stack_shape = (output.stack_length,) if output.stack_length else ()
        if target is None:
            is_stack = source.ndim > len(self.trace.signature.formats[image.source_index].leading_shape) + 2
            store = image.create_store(self.trace.tracer.settings.channels_last)
            spec = store.get_spec(*size, *stack_shape, *source.shape[:is_stack])
            tensor = spec.arrange(torch.empty(spec.dense_shape(), dtype=spec.dtype, device=image.device))
            return columns.convert_tensors(image, [tensor])[0]
        shape = source.shape if isinstance(target.original, COORDINATE_CLASSES) else (*source.shape[:-2], *size)
        device = self.trace.tracer.pending_device or source.device
        return torch.empty((*stack_shape, *shape), dtype=target.dtype, device=device)


def _create_placeholders(layout: Layout, traits: Sequence[TensorTraits]) -> list[SampleValue]:
    """Return a distinct object for each leaf of `layout`. Tensors are on the meta device."""
    remaining, placeholders = iter(traits), list[SampleValue]()
    for tag, *fields in list_leaf_layouts(layout):
        if tag == "unsupported":
            raise GraphError(f"a graph takes only tensors, numbers, tuples, lists and dicts, got {fields[0]}")
        if tag == "tensor":
            dtype, _, sizes = next(remaining)
            tensor = torch.empty([size or _PLACEHOLDER_SIZE for size in sizes], dtype=dtype, device="meta")
            placeholders.append(tensor.as_subclass(TENSOR_CLASSES[fields[0]]))
        else:
            placeholders.append(object())
    return placeholders


def _split_mixing_step(pipeline: Pipeline) -> tuple[list[PipelineStep], int | None]:
    """Return the steps that draw for each sample, and the number of classes if a last step mixes the samples."""
    steps, class_count = list(pipeline.steps), None
    if steps and mixes_samples(steps[-1]) and (class_count := steps[-1].get_class_count()):
        steps.pop()
    for step in walk_steps(steps):
        if step.calls_external_code() or step.labels_sample() or step.mixes_samples():
            name = step.get_name() if isinstance(step, CallableStep) else type(step).__name__
            raise GraphError(f"the shapes that step {name} returns are unknown until it runs")
    return steps, class_count


def _create_target(role: type, node: Node, has_flow: bool) -> Target:
    value = node.column[0] if type(node.column) is list else node.column
    assert isinstance(value, Tensor)
    if role in (Flow, Disparity):
        return _FlowPlaceholder(node, value, None, None)
    # A validity mask beside a flow belongs to that flow, so no step changes its dtype.
    is_validity = role is ValidMask and has_flow
    target = _FlowPlaceholder(node, value, None, None) if is_validity else _TargetPlaceholder(node, value, (0, 0))
    target.dtype = torch.bool if role is ValidMask else target.dtype
    return target


def _trace_steps(steps: Sequence[PipelineStep], signature: Signature, has_lists: bool) -> SymbolicSample:
    """Return the trace of `steps`, whose results must be tensors of fixed sizes."""
    trace = SymbolicSample(signature)
    try:
        trace.trace(steps)
    except (UntraceableError, TypeError, ValueError) as error:
        raise GraphError(f"{type(trace.tracer.transform).__name__} cannot be traced: {error}") from None
    input_orders = {side.order for sides in trace.sizes for side in sides}
    for image in trace.tracer.images:
        if image.is_pil:
            raise GraphError("a graph cannot return a PIL image")
        for source in find_sources(image.height, image.width):
            if source.opcode is Opcode.UNIFORM:
                raise GraphError("the size of the result is random")
            if source.order not in input_orders:
                raise GraphError("the size of the result depends on an Arg")
            if has_lists:
                raise GraphError("the sizes of the results depend on those of a list, so they may not stack")
    return trace


class _Analysis:
    """Replaces the images and targets in a tree of placeholders by `Output`s."""

    def __init__(self, input_layout: Layout, traits: Sequence[TensorTraits], is_batch: bool) -> None:
        self._input_layout, self._traits, self._is_batch = input_layout, traits, is_batch
        placeholders = self._placeholders = _create_placeholders(input_layout, traits)  # keeps their ids unique
        self._leaf_indices = {id(each): index for index, each in enumerate(placeholders)}
        tensors = [each for each in placeholders if isinstance(each, Tensor)]
        self._tensor_indices = {id(each): index for index, each in enumerate(tensors)}
        inputs = build_value(input_layout[1][0], iter(placeholders))
        self._tree = Node([inputs if len(inputs) > 1 else inputs[0]])
        self._columns: list[Node] = []  # the batch's arguments, which are the only lists that `collate` stacks
        if is_batch:
            self._tree, self._columns = create_column_tree(inputs)
            for node in self._columns:
                if type(node.column) is not list and not getattr(node.column, "ndim", 0):
                    node.column = Constant(node.column, 1)
        self._input_tree = self._tree.copy()

    def _get_sources(self, node: Node) -> list[int]:
        values = node.column if type(node.column) is list else [node.column]
        return [self._tensor_indices[id(value)] for value in values]

    def _create_column(self, node: Node, image: ImageState, target: Target | None, is_stacked: bool) -> SampleValue:
        sources = self._get_sources(node)
        if type(node.column) is not list:
            return Output(sources, None, image, target)
        if is_stacked:
            return Output(sources, len(sources), image, target)
        return [Output([source], None, image, target) for source in sources]

    def _is_stacked(self, target: Target, has_boxes: bool) -> bool:
        """Return whether `collate_samples` stacks the results of a list of targets."""
        value = target.original
        if target.node not in self._columns or type(target.node.column) is not list:
            return False
        if has_boxes and value.ndim > 2 and isinstance(value, (tv_tensors.Mask, tv_tensors.KeyPoints)):
            return False
        if isinstance(value, COORDINATE_CLASSES):
            if value.ndim > 2:
                raise GraphError("a list of keypoints without boxes is stacked only if their counts are equal")
            return False
        if len({(each.shape[:-2], each.dtype) for each in target.node.column}) > 1:
            raise GraphError("the targets of a list differ in dtype or in their leading dimensions")
        return True

    def _trace(self, pipeline: Pipeline, steps: Sequence[PipelineStep], images: Sequence[Node]) -> SymbolicSample:
        formats = []
        for node in images:
            devices = {self._traits[source][1] for source in self._get_sources(node)}
            if (column := describe_column(node.column)) is None or len(devices) > 1:
                raise GraphError("the images of a list differ in dtype, channels or device")
            formats.append(column.format._replace(device=devices.pop()))
        lengths = tuple({arg.name: 1 for arg in pipeline.args}.items())
        signature = Signature(tuple(formats), self._is_batch, 0, DEFAULT_SETTINGS, lengths, ())
        return _trace_steps(steps, signature, self._is_batch and any(type(node.column) is list for node in images))

    def _describe_result(self, value: SampleValue, trace: SymbolicSample, leaves: list[Output | int]) -> Layout:
        """Return the layout of `value`, whose leaves are `Output`s and placeholders, and append them to `leaves`."""
        if type(value) in (tuple, list, dict):
            children = tuple(self._describe_result(item, trace, leaves) for item in get_items(value))
            return ("dict", children, tuple(value)) if type(value) is dict else (type(value).__name__, children)
        if isinstance(value, Output):
            leaves.append(value)
            return self._describe_output(value)
        if id(value) not in self._leaf_indices or (isinstance(value, Tensor) and trace.tracer.pending_device):
            raise GraphError("the call would stack or move tensors that are neither images nor targets")
        leaves.append(self._leaf_indices[id(value)])
        return ("opaque",)

    def _describe_output(self, output: Output) -> Layout:
        tensor_layouts = [layout for layout in list_leaf_layouts(self._input_layout) if layout[0] == "tensor"]
        _, source_class_index, attributes = tensor_layouts[output.sources[0]]
        output_class = (output.target or output.image).output_class
        if not source_class_index or output_class is Tensor:  # plain tensors stay plain, also after ToImage
            return ("opaque",)
        return "tensor", TENSOR_CLASSES.index(output_class), attributes

    def run(self, pipeline: Pipeline, needs_grad: bool) -> GraphCall:
        steps, class_count = _split_mixing_step(pipeline)
        tree = self._tree
        if not tree.is_uniform():
            raise GraphError("the samples of the batch differ in structure")
        roles = leaf_roles.find_roles(tree)
        if not roles.images or roles.unmovable:
            raise GraphError(roles.unmovable[0] if roles.unmovable else "the sample has no image")
        target_roles = {role for role, _ in roles.targets}
        has_flow = bool(target_roles & {Flow, Disparity})
        targets = [_create_target(role, node, has_flow) for role, node in roles.targets]
        trace = self._trace(pipeline, [_AttachTargets(targets), *steps], roles.images)
        is_random = pipeline.is_random or trace.is_random
        has_views = any(node.children is not None for node in trace.nodes)
        if targets and (has_views or needs_grad):
            raise GraphError("a sample with boxes, keypoints, masks or flow can have neither views nor gradients")
        is_cacheable = all(segment.is_cacheable for segment in pipeline.segments)
        if needs_grad and (is_random or pipeline.args) and not is_cacheable:
            raise GraphError("the backward pass repeats the call, so its transforms must be cacheable")
        image_sources = [self._get_sources(node)[0] for node in roles.images]
        first_image = trace.tracer.images[0]
        for target in targets:
            is_stacked = self._is_stacked(target, tv_tensors.BoundingBoxes in target_roles)
            target.node.column = self._create_column(target.node, first_image, target, is_stacked)
        for image in trace.tracer.images:
            node = roles.images[image.source_index]
            image.node.column = self._create_column(node, image, None, node in self._columns)
        for node, result in zip(roles.images, trace.nodes, strict=True):
            node.column, node.template, node.children = result.column, result.template, result.children
        result = collate(tree, self._input_tree) if self._is_batch else tree.get_value()
        if class_count:
            result = self._mix_labels(result, first_image, class_count)
        leaves: list[Output | int] = []
        result_layout = self._describe_result(result, trace, leaves)
        return GraphCall(self._input_layout, result_layout, leaves, trace, image_sources, is_random)

    def _mix_labels(self, result: SampleValue, image: ImageState, class_count: int) -> SampleValue:
        is_pair = type(result) in (tuple, list) and len(result) == 2 and isinstance(result[0], Output)
        if not is_pair or type(result[1]) is not Tensor or result[1].ndim not in (1, 2):
            raise GraphError("a step that mixes samples must receive only images and a tensor of labels")
        return type(result)((result[0], Output([self._tensor_indices[id(result[1])]], None, image, None, class_count)))


def analyze_call(
    pipeline: Pipeline, input_layout: Layout, traits: Sequence[TensorTraits], is_batch: bool, needs_grad: bool
) -> GraphCall:
    """Return the description of a call, or raise GraphError. `traits` has an entry for each tensor of the layout."""
    if not evaluator.is_available():
        raise GraphError("the native library is not available")
    try:
        return _Analysis(input_layout, traits, is_batch).run(pipeline, needs_grad)
    except (IndexError, TypeError, ValueError) as error:  # the call raises it again outside the graph
        raise GraphError(f"the inputs are invalid: {error}") from None
