"""The most common calls, on one image or one batch of images, without a tree and with the tensors bound in advance."""

import operator
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchaug_ext import _backends
from torchaug_ext._backends import pillow
from torchaug_ext._backends.image_call import ImageCall
from torchaug_ext._backends.implementations import Backend, CpuBackend
from torchaug_ext._compat import count_dispatch_modes
from torchaug_ext._ir.expr import Expr
from torchaug_ext._ir.hashing import KeyArray, split_key
from torchaug_ext._ir.plan import Plan
from torchaug_ext._native import cpu_library
from torchaug_ext._native.evaluator import Column
from torchaug_ext._runtime import columns
from torchaug_ext._runtime.call import Inputs
from torchaug_ext._runtime.compiled import CompiledSegment
from torchaug_ext._runtime.keys import Seed, derive_batch_keys, derive_key, needs_validation
from torchaug_ext._sample.images import ImageColumn, ImageFormat, ImageValue, SourceType, describe_column
from torchaug_ext._sample.leaf_roles import is_bare_image
from torchaug_ext._sample.tree import SampleColumn
from torchaug_ext._trace.value_ranges import find_range_violation


def describe_sample(inputs: Inputs) -> ImageColumn | None:
    """Describe the image of a sample that has one image and then only integer labels. Otherwise return None."""
    if not is_bare_image(inputs[0]) or (len(inputs) > 1 and any(type(label) is not int for label in inputs[1:])):
        return None
    return describe_column([inputs[0]])


def describe_batch(inputs: Inputs) -> ImageColumn | None:
    """Describe a stack or a list of plain tensors that only vectors of labels follow. Otherwise return None."""
    images = inputs[0]
    if type(images) is list:
        if set(map(type, images)) != {Tensor} or images[0].ndim < 3:
            return None
    elif type(images) is not Tensor or images.ndim < 4 or not images.shape[0]:
        return None
    if len(inputs) > 1 and any(type(labels) is not Tensor or labels.shape != (len(images),) for labels in inputs[1:]):
        return None
    return describe_column(images)


class DirectCall:
    """Runs a compiled segment that maps one image to one image, with a single evaluation."""

    def __init__(self, segment: CompiledSegment, is_random: bool) -> None:
        self.moves_labels = segment.device is not None
        self._is_random = is_random or segment.is_random
        self._evaluator, self._backend = segment.unsplit.evaluator, segment.unsplit.backend
        (self._image,), (self._store,) = segment.images, segment.unsplit.stores
        self._required_range = segment.range_requests[0].requirement if segment.range_requests else None
        self._image_call: tuple[Backend | None, ImageCall | None] = None, None  # and the back end that it is for
        self._devices, self._moves = [self._image.device], segment.moves
        values = [self._image.is_modified, self._store.height, self._store.width, *segment.read_rows.get(0, ())]
        # For each value, the index of the program's result that holds it, or None for a constant.
        self._values = [
            (segment.probed_orders.index(each.order) if type(each) is Expr else None, each) for each in values
        ]
        self._keeps_size = self._image.is_modified is True and all(
            map(operator.is_, values[1:3], segment.input_sizes[0])
        )
        is_static = not segment.probed_orders and not segment.read_rows
        self._outputs = [self._store.get_spec(self._store.height, self._store.width)] if is_static else None

    @staticmethod
    def supports(segment: CompiledSegment, source_type: SourceType, is_batch: bool) -> bool:
        """Return whether `segment` has one result, and needs no file. In a batch, its size must not be random.

        A range check must be on the host, and be cheap or apply to every sample.
        """
        if len(segment.images) != 1 or len(segment.unsplit.stores) != 1 or segment.makes_views():
            return False
        if is_batch and (segment.has_random_size or segment.images[0].is_pil):
            return False
        return source_type is not SourceType.FILE and all(
            not is_on_gpu and (is_needed is True or requirement.is_sampled)
            for is_needed, requirement, is_on_gpu in segment.range_requests.values()
        )

    def _is_out_of_range(self, column: ImageColumn) -> bool:
        return self._required_range is not None and find_range_violation(column, self._required_range) is not None

    def _read_values(self, key: int) -> list[int]:
        """Return whether the last evaluation modifies the image, its output size, and any bounds of the rows read."""
        results = self._evaluator.read_results(key)
        return [value if index is None else int(results[index]) for index, value in self._values]

    def _suits_pillow(self, format: ImageFormat) -> bool:
        keeps_mode = self._image.is_pil and self._image.mode == format.mode and format.mode in pillow.MODES
        return keeps_mode and type(_backends.backends_by_name[self._backend]) is CpuBackend

    def run_sample(
        self, column: ImageColumn, seed: Seed, argument_inputs: Sequence[Column]
    ) -> tuple[ImageValue | None, int]:
        """Return the transformed image, or None if the call must run eagerly, and the key."""
        key = derive_key(seed) if self._is_random or needs_validation(seed) else 0
        if self._is_out_of_range(column):
            return None, key
        # The load and the store each bind tensor 0, which is no stack.
        inputs = *argument_inputs, column.height, column.width, 0, 0, 0, 0
        if (evaluation := self._evaluator.write_plan(key, inputs)) is None:
            return None, key
        outputs, rows = self._outputs, None
        if outputs is None:
            is_modified, height, width, *bounds = self._read_values(key)
            if not is_modified:
                return columns.convert_unmodified(self._image, column)[0], key
            outputs, rows = [self._store.get_spec(height, width)], [(bounds[0], bounds[1])] if bounds else None
        records, workspace = evaluation
        if self._suits_pillow(column.format) and (result := pillow.run(records, column.sources[0])):
            return result, key
        plan = Plan(records, column.get_tensors(rows), self._devices, outputs, self._backend, workspace, self._moves)
        return columns.convert_outputs(self._image, column, _backends.run(plan), False)[0], key

    def can_run_tensor(self, format: ImageFormat) -> bool:
        """Return whether `run_tensor` serves images of `format`, whose results then need no conversion."""
        is_plain = format.output_class is self._image.output_class is Tensor and len(format.leading_shape) in (1, 2)
        return is_plain and not (self._required_range or format.needs_torch_ops or self.moves_labels or self._moves)

    def _bind_image_call(self, backend: Backend, dtype: torch.dtype) -> tuple[Backend, ImageCall | None]:
        if type(backend) is not CpuBackend:  # a subclass may override `execute`
            return backend, None
        return backend, ImageCall(self._evaluator.program, dtype, self._store, backend.isa or cpu_library.get_isa())

    def run_tensor(self, image: Tensor, shape: tuple[int, ...], seed: Seed) -> tuple[Tensor | None, int]:
        """Act as `run_sample` without a column. After a kernel all Python code is cold, so each frame counts."""
        key = derive_key(seed) if self._is_random or needs_validation(seed) else 0
        backend, image_call = self._image_call
        if backend is not (current_backend := _backends.backends_by_name[self._backend]):
            _, image_call = self._image_call = self._bind_image_call(current_backend, image.dtype)
        inputs = *shape[-2:], 0, 0, 0, 0
        if self._keeps_size:
            outputs = [self._store.get_spec(shape[-2], shape[-1])]
        elif self._outputs is not None:
            outputs = self._outputs
        else:
            if self._evaluator.write_plan(key, inputs) is None:
                return None, key
            is_modified, height, width = self._read_values(key)
            if not is_modified:
                return image, key
            outputs = [self._store.get_spec(height, width)]
        # A dispatch mode, such as that of a tracer, has to see the operator.
        result = image_call.run(key, image, shape, outputs[0]) if image_call and not count_dispatch_modes() else None
        if result is not None:
            return result, key
        if (evaluation := self._evaluator.write_plan(key, inputs)) is None:
            return None, key
        plan = Plan(evaluation[0], [image], self._devices, outputs, self._backend, evaluation[1])
        return _backends.run(plan)[0], key

    def run_batch(self, column: ImageColumn, seed: Seed) -> tuple[SampleColumn | None, KeyArray | None]:
        """Return the transformed stack, or None if the call must run eagerly, and the keys for that."""
        if self._is_out_of_range(column):
            return None, None
        is_stack = type(column.values) is not list
        count = column.sources[0].shape[0] if is_stack else len(column.values)
        inputs = column.height, column.width, 0, is_stack, 0, 1
        height, width = self._store.height, self._store.width
        if type(height) is Expr or type(width) is Expr:
            if type(column.height) is not int or self._evaluator.write_plan(0, inputs) is None:
                return None, None
            _, height, width = self._read_values(0)
        needs_key = self._is_random or needs_validation(seed)
        keys: int | KeyArray
        if type(column.height) is int and (seed is None or type(seed) is int):  # the evaluator splits the key
            keys = derive_key(seed) if needs_key else 0
        else:
            keys = derive_batch_keys(seed, count) if needs_key else np.zeros(count, np.uint64)
        if (evaluation := self._evaluator.write_plan(keys, inputs, count if isinstance(keys, int) else 0)) is None:
            return None, split_key(keys, count) if isinstance(keys, int) else keys
        records, workspace = evaluation
        tensors, outputs = column.get_tensors(), [self._store.get_spec(height, width, count)]
        plan = Plan(records, tensors, self._devices * len(tensors), outputs, self._backend, workspace, self._moves)
        return columns.convert_outputs(self._image, column, _backends.run(plan), True), None
