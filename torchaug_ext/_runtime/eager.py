"""Eager mode: the tracer on one concrete sample, with its targets and its calls of external code."""

import itertools
from collections.abc import Callable, Iterable, Sequence, Set

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from torchaug_ext._ir.expr import Scope, UntraceableError
from torchaug_ext._ir.fragment import Fragment, Load, RangeRequirement
from torchaug_ext._ir.geometry import GeometryObserver
from torchaug_ext._runtime import columns, stereo_views
from torchaug_ext._runtime.assembly import EagerSource, run_fragments, run_split_fragments
from torchaug_ext._runtime.call import DEFAULT_EXECUTOR, Call, Executor, ExternalFunction, select_sample_arguments
from torchaug_ext._runtime.seeding import seed_torch
from torchaug_ext._sample import leaf_roles
from torchaug_ext._sample.custom_tensors import is_custom_class
from torchaug_ext._sample.files import EncodedImage
from torchaug_ext._sample.images import ImageColumn, SourceType, describe_column
from torchaug_ext._sample.tree import Node, SampleColumn, SampleValue
from torchaug_ext._targets import entry
from torchaug_ext._targets.base import Target
from torchaug_ext._targets.coordinates import Boxes
from torchaug_ext._targets.disparities import Disparities
from torchaug_ext._targets.flows import Flows, SecondFrame
from torchaug_ext._targets.guards import UnmovableField, create_custom_tensor_guards
from torchaug_ext._trace import value_ranges
from torchaug_ext._trace.draw import Draw
from torchaug_ext._trace.images import ImageState
from torchaug_ext._trace.tracer import Tracer


def _get_targets(images: Sequence[ImageState]) -> list[Target]:
    return [observer for image in images for observer in image.observers if isinstance(observer, Target)]


def get_targets(draw: Draw) -> list[Target]:
    """Return the boxes, keypoints, masks and flows that follow the selected images."""
    if draw.tracer.is_symbolic and draw.tracer.has_targets:
        raise UntraceableError("the transform reads the sample's targets")
    return _get_targets(draw.images)


class EagerSample:
    """The `SampleHost` of a concrete sample.

    It is closed while `tree` holds real values, and open while its images record operations.
    """

    targets: Sequence[Target] = ()
    _finished_targets: Sequence[Target] = ()
    persistent_observers: tuple[GeometryObserver, ...] = ()  # of the first image, across calls of external code
    custom_classes: Set[type] = frozenset()  # users' subclasses of TVTensor among the values

    def __init__(self, call: Call, value: SampleValue, index: int | None) -> None:
        self.tree = Node([value])
        self.tracer = Tracer(
            call.settings, call.arguments and select_sample_arguments(call.arguments, index or 0), index
        )
        self.parent_call = call
        self._key: int | None = None
        self._sources: list[ImageColumn] = []
        self._required_ranges: dict[int, RangeRequirement] = {}  # by source, if it is checked on the GPU
        self._stored_images: list[ImageState] = []

    def get_key(self) -> int:
        if self._key is None:
            keys = self.parent_call.get_keys()
            self._key = keys if isinstance(keys, int) else int(keys[self.tracer.sample_index])
        return self._key

    def is_positional(self) -> bool:
        """Return whether the sample is read as (img1, img2, flow, valid)."""
        return self.tracer.settings.is_flow and leaf_roles.is_flow_tuple(self.tree.get_value())

    def get_nodes_in_use(self) -> set[Node]:
        """Return the nodes whose values the plan's results will replace."""
        target_nodes = {node for target in self.targets for node in target.get_nodes()}
        return target_nodes | {image.node for image in self.tracer.images}

    def open(self) -> None:
        tracer, tree = self.tracer, self.tree
        self.custom_classes = frozenset()
        value = None if tree.children is not None else tree.column[0]
        if leaf_roles.is_bare_image(value) and not is_custom_class(type(value)):
            self._add_images((tree,))
        else:
            roles = self._find_roles(tree, is_positional=self.is_positional())
            if not roles.images and not roles.targets and not roles.custom_classes:
                found = sorted({type(leaf.column[0]).__name__ for leaf in tree.get_leaves()})
                tracer.fail(f"found no image (a CHW tensor, a PIL image or an HWC array) among {found}", TypeError)
            tracer.has_pixels = bool(roles.images)
            if not roles.images:
                size = entry.infer_canvas_size(roles.targets)
                self._add_images([Node([torch.zeros((), device="cpu").expand(3, *size)])])
                tracer.images[0].max_value = 1
            self._add_leaves(roles)
        if self.persistent_observers:
            tracer.images[0].observers += self.persistent_observers

    def open_subtree(self, node: Node) -> leaf_roles.LeafRoles:
        """Add the images and targets of a node that was inserted just after `open`, and return their roles."""
        roles = self._find_roles(node, has_images=True)
        self._add_leaves(roles)
        return roles

    def _find_roles(self, node: Node, *, is_positional: bool = False, has_images: bool = False) -> leaf_roles.LeafRoles:
        try:
            return (
                leaf_roles.find_by_position(node)
                if is_positional
                else leaf_roles.find_roles(node, has_images=has_images)
            )
        except TypeError as error:
            self.tracer.fail(str(error), TypeError)

    def _add_leaves(self, roles: leaf_roles.LeafRoles) -> None:
        tracer = self.tracer
        self._add_images(roles.images)
        self._add_targets(roles.targets, roles.others)
        if roles.mask_keys:
            for image in tracer.images:
                image.mask_key = roles.mask_keys.get(image.node)
        guards: list[GeometryObserver] = [UnmovableField(message) for message in roles.unmovable]
        if roles.custom_classes:
            self.custom_classes, tracer.has_irregular_inputs = roles.custom_classes, True
            guards += create_custom_tensor_guards(roles.custom_classes)
        tracer.images[0].observers += tuple(guards)

    def _add_source(self, values: SampleColumn) -> ImageColumn:
        column = describe_column(values)
        if column and column.format.source_type is SourceType.FILE:
            column = column.load_files([self.tracer.sample_index])
        assert column is not None
        if 0 in column.format.leading_shape[:-1] and column.format.source_type is SourceType.TENSOR:
            column = column.replace_empty_frames()
        self._sources.append(column)
        return column

    def _add_images(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            column = self._add_source(node.column)
            self.tracer.add_image(node, len(self._sources) - 1, column.format, column.height, column.width)
        self.tracer.is_open = True

    def _add_targets(self, labeled: leaf_roles.TargetNodes, others: Sequence[Node]) -> None:
        tracer, (first, *later) = self.tracer, self.tracer.images
        for image, node in itertools.product(tracer.images, others):
            reject_unlabeled(tracer, image.height, image.width, node)
        if not labeled:
            return
        for file in [file for source in self._sources for file in source.files]:
            if file.is_rotated_by_default():
                tracer.fail(
                    f"{file.image.name} has EXIF orientation {file.orientation}, so its targets are ambiguous. Pass "
                    "apply_exif_orientation=False to EncodedImage if they refer to the stored pixels, or True if they "
                    "refer to the upright image"
                )
        size = first.height, first.width
        try:
            self.targets = entry.create_targets(self.tree, labeled, size)
        except (TypeError, ValueError) as error:
            tracer.fail(str(error), type(error))
        for earlier, target in itertools.product(self._finished_targets, self.targets):
            if type(earlier) is Boxes and type(target) is Boxes and earlier.node.column[0] is target.original:
                target.clampings = earlier.clampings  # external code passed these boxes through
        tracer.has_targets, first.observers = True, tuple(self.targets)
        flows = [target for target in self.targets if isinstance(target, Flows)]
        if flows and later:
            for image in later:
                if (image.height, image.width) != size:
                    tracer.fail(
                        f"the frames must have one size, got {first.describe_shape()} and {image.describe_shape()}"
                    )
            later[0].observers = tuple(map(SecondFrame, flows))
        if disparities := [target for target in flows if isinstance(target, Disparities)]:
            stereo_views.attach_disparities(tracer, disparities)

    def swap_stereo_views(self, images: list[ImageState]) -> None:
        stereo_views.swap_views(images, _get_targets(images))

    def expose_validity(self, flows: Flows) -> None:
        """Make the sample return the validity mask of `flows`."""
        try:
            self.tree = flows.expose_validity(self.tree)
        except ValueError as error:
            self.tracer.fail(str(error))

    def check_input_range(self, image: ImageState, scope: Scope, requirement: RangeRequirement) -> None:
        source = self._sources[image.source_index]
        if value_ranges.is_checked_on_gpu(source.format, image):
            earlier = self._required_ranges.get(image.source_index, requirement)
            self._required_ranges[image.source_index] = earlier.intersect(requirement)
        elif value_ranges.is_checked_on_host(source.format) and (
            message := value_ranges.find_range_violation(source, requirement)
        ):
            self.tracer.fail(message)

    def fork_targets(self, images: Sequence[ImageState], forks: Sequence[ImageState]) -> None:
        for fork, observers in zip(forks, entry.fork_observers([image.observers for image in images]), strict=True):
            fork.observers = observers

    def replace_targets(self, views: Sequence[Sequence[ImageState]], container: type) -> None:
        originals, copies = _get_targets(self.tracer.images), list(map(_get_targets, views))
        for original, *targets in zip(originals, *copies, strict=True):
            children = (node.replace_with_views(len(targets), container) for node in original.get_nodes())
            for target, *nodes in zip(targets, *children, strict=True):
                target.set_nodes(nodes)
        self.targets = [target for target in itertools.chain(self.targets, *copies) if target not in originals]

    def edit(self, function: ExternalFunction) -> None:
        """Execute the recorded operations, and replace the sample by `function(sample)`."""
        if self.tracer.is_open:
            close_samples([self], DEFAULT_EXECUTOR)
        self.tree = Node([function(self.tree.get_value())])

    def _call_seeded(
        self, function: ExternalFunction, inputs: Iterable[object], get_seed: Callable[[], int] | None
    ) -> SampleValue:
        if get_seed is None or not self.parent_call.is_seeded:
            return function(*inputs)
        with seed_torch(get_seed()):
            return function(*inputs)

    def _log_call(self, name: str) -> None:
        if self.parent_call.history is not None:
            self.parent_call.history.append(f"call {name}")

    def call(self, function: ExternalFunction, name: str, get_seed: Callable[[], int] | None) -> None:
        def call_function(sample: SampleValue) -> SampleValue:
            return self._call_seeded(function, sample if self.parent_call.unpacks else (sample,), get_seed)

        # External code supports neither files nor positional flow tuples.
        if not self.tracer.is_open and (self.is_positional() or self.tree.contains(EncodedImage)):
            self.open()
        self.edit(leaf_roles.with_flow_labels(call_function) if self.tracer.settings.is_flow else call_function)
        self._log_call(name)

    def map_images(
        self,
        images: Sequence[ImageState],
        function: ExternalFunction,
        name: str,
        get_seed: Callable[[], int] | None,
    ) -> None:
        tracer = self.tracer
        if not tracer.has_pixels:
            return
        live_images = tracer.images + tracer.forks
        fragment = self._finish_images(live_images)
        (outputs,) = run_fragments([fragment], [tracer.sample_index], self.parent_call, DEFAULT_EXECUTOR.run)
        results = self._convert_results(live_images, outputs)
        tracer.roots = live_images
        for image, values in zip(live_images, results, strict=True):
            known_range = image.max_value, image.normalizations, image.holds_indices
            if image in images:
                values = [self._call_seeded(function, values, get_seed)]
                if not isinstance(values[0], Tensor | np.ndarray | PIL.Image.Image):
                    tracer.fail(f"{name} must return an image, got {type(values[0]).__name__}", TypeError)
            column = self._add_source(values)
            tracer.load_image(image, len(self._sources) - 1, column.format, column.height, column.width)
            if image not in images:
                image.max_value, image.normalizations, image.holds_indices = known_range
        self._log_call(name)

    def _finish_images(self, images: Sequence[ImageState]) -> Fragment[EagerSource]:
        """Return the tracer's fragment, completed with the loads of its roots and the stores of `images`."""
        tracer = self.tracer
        self._stored_images = tracer.store_images(images, is_in_batch=tracer.sample_index is not None)
        for root in tracer.roots:
            if root.is_modified:
                column = self._sources[root.source_index]
                if column.format.source_type is SourceType.FILE:
                    source = column.sources[0]
                else:
                    rows = tracer.get_read_rows(root) if column.format.source_type is SourceType.PIL else None
                    (source,) = column.get_tensors(rows and [rows])
                required_range = self._required_ranges.get(root.source_index)
                tracer.fragment.loads.append(Load(root.buffer, source, root.device, required_range))
        fragment, tracer.fragment = tracer.fragment, Fragment()
        return fragment

    def _convert_results(self, images: Sequence[ImageState], outputs: Sequence[Tensor]) -> list[SampleColumn]:
        """Return the column of each image, and release the sources."""
        stored = dict(zip(self._stored_images, outputs, strict=False))
        results = []
        for image in images:
            source = self._sources[image.source_index]
            if image in stored:
                result = columns.convert_outputs(image, source, [stored[image]], is_stack=False)
                if source.empty_frames:
                    result = [columns.restore_empty_frames(result[0], source.empty_frames)]
            else:
                result = columns.convert_unmodified(image, source)
            results.append(result)
        self._sources, self._required_ranges = [], {}
        return results

    def finish_fragment(self) -> Fragment[EagerSource]:
        """Return the sample's part of the plan that closes it."""
        tracer = self.tracer
        if not tracer.has_pixels:
            tracer.roots, tracer.images[:], tracer.fragment = [], [], Fragment()
        fragment = self._finish_images(tracer.images)
        for target in self.targets:
            target.device = tracer.pending_device or target.device
            target.record(fragment)
        return fragment

    def store_results(self, outputs: Sequence[Tensor]) -> None:
        """Put the outputs of `finish_fragment`'s stores into the tree, and become closed."""
        tracer = self.tracer
        for image, column in zip(tracer.images, self._convert_results(tracer.images, outputs), strict=True):
            image.node.column = column
        if tracer.pending_device:
            columns.move_other_tensors(self.tree.get_leaves(), self.get_nodes_in_use(), tracer.pending_device)
        for target in self.targets:
            target.finish(outputs)
        self._finished_targets, self.targets = self.targets, ()
        tracer.close()


def get_sample(draw: Draw) -> EagerSample:
    """Return the concrete sample of `draw`. In a symbolic trace this makes the call run eagerly."""
    if not isinstance(draw.host, EagerSample):
        raise UntraceableError("the transform reads the sample's own values")
    return draw.host


def reject_unmovable_fields(draw: Draw, roles: leaf_roles.LeafRoles | None = None) -> None:
    """Reject unlabeled annotations now, and not only if a fused geometric operation follows."""
    for message in (roles or leaf_roles.find_roles(get_sample(draw).tree, has_images=True)).unmovable:
        draw.fail(message, TypeError)


def reject_unlabeled(tracer: Tracer, height: int, width: int, node: Node) -> None:
    """Reject a plain tensor of the image's size: passing it through, as torchvision does, would not move a mask."""
    if size := leaf_roles.find_shared_size(height, width, node.column):
        tracer.fail(
            f"a second plain tensor or array has the image's height and width, {size}. Label each with its "
            "class, such as tv_tensors.Image(...), tv_tensors.Mask(...) or Flow(...), which determines how "
            "it moves; or use flow.Compose for (img1, img2, flow, valid)",
            TypeError,
        )


def _can_defer_plan(samples: Sequence[EagerSample]) -> bool:
    """Return whether closing the samples and stacking their results reads no pixel."""
    layouts = set()
    for sample in samples:
        tracer, targets = sample.tracer, sample.targets
        if not tracer.is_open or not tracer.has_pixels or any(image.is_pil for image in tracer.images):
            return False
        if not all(target.can_finish_without_pixels() for target in targets):
            return False
        are_stacked = not any(isinstance(target, Boxes) for target in targets)
        layouts.add((len(tracer.images), *(target.has_records() for target in targets if are_stacked)))
    return len(layouts) == 1


def close_samples(samples: Sequence[EagerSample], executor: Executor) -> None:
    """Run the recorded operations of all `samples` as one plan, and put the results into their trees."""
    if not any(sample.tracer.is_open for sample in samples):
        return
    call, indices = samples[0].parent_call, [sample.tracer.sample_index for sample in samples]
    is_deferred = executor.defers_unsplit_plan and _can_defer_plan(samples)
    fragments = [sample.finish_fragment() for sample in samples]
    if executor.run_tail is None:
        results = run_fragments(fragments, indices, call, executor.run)
    elif is_deferred:
        results = run_fragments(fragments, indices, call, executor.run_tail)
    else:
        results = run_split_fragments(fragments, indices, call, executor.run, executor.run_tail)
    for sample, outputs in zip(samples, results, strict=True):
        sample.store_results(outputs)
