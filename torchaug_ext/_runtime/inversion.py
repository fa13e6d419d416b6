"""The plan that callers get, which can map predictions back to the input's coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, override

import numpy as np
from torch import Tensor
from torchvision import tv_tensors

from torchaug_ext._ir import plan as ir
from torchaug_ext._ir.geometry import GeometricOp, KeypointPairs, Size
from torchaug_ext._ir.ops import Border, Filter, Op
from torchaug_ext._runtime.call import DEFAULT_EXECUTOR, Call
from torchaug_ext._runtime.eager import close_samples
from torchaug_ext._runtime.segments import draw_eagerly
from torchaug_ext._runtime.steps import PipelineStep
from torchaug_ext._sample import adapters
from torchaug_ext._sample.tree import Node
from torchaug_ext._trace.draw import Draw

# By operation: how many of its record's parameters describe the geometry.
_PARAMETER_COUNTS = {Op.CROP: 4, Op.FLIP: 1, Op.PAD: 4, Op.SHIFT: 2, Op.RESIZE: 2, Op.WARP: 13}


class _Geometry(NamedTuple):
    """The geometric operations of one buffer, and the size that they leave."""

    operations: tuple[GeometricOp, ...]
    size: Size

    def add(self, step: ir.Step) -> "_Geometry":
        numbers = step.parameters[: _PARAMETER_COUNTS[step.op]]
        operation = GeometricOp(step.op, numbers if step.op is Op.WARP else list(map(int, numbers)), self.size)
        return _Geometry((*self.operations, operation), operation.new_size())


def _read_geometries(plan: ir.Plan) -> list[_Geometry]:
    """Return the geometry of each image that the plan stores, in the order of the samples and then of their views."""
    buffers: dict[int, _Geometry] = {}
    stored = []
    for step in plan.steps():
        if step.buffer in plan.target_buffers:
            continue
        if step.op is Op.LOAD:
            height, width = plan.inputs[int(step.parameters[0])].shape[-2:]
            buffers[step.buffer] = _Geometry((), (height, width))
        elif step.op is Op.DECODE:
            buffers[step.buffer] = _Geometry((), (int(step.parameters[1]), int(step.parameters[2])))
        elif step.op is Op.FORK:
            buffers[step.buffer] = buffers[step.buffer + int(step.parameters[0])]
        elif step.op is Op.STORE:
            stored.append(buffers[step.buffer])
        elif step.op is Op.REMAP:
            raise ValueError("invert: the plan has a distortion, which has no inverse here; plan the other steps only")
        elif step.op in _PARAMETER_COUNTS:
            buffers[step.buffer] = buffers[step.buffer].add(step)
    return stored


@dataclass(frozen=True)
class _Inverse(PipelineStep):
    """Applies the inverse of each operation, from the last to the first."""

    geometry: _Geometry
    fill: float
    keypoint_pairs: Sequence[KeypointPairs | None]

    @override
    def reads_images(self) -> bool:
        return True

    @override
    def draw(self, draw: Draw) -> None:
        if draw.size != self.geometry.size:
            raise ValueError(
                f"invert: the prediction must have the size of the pipeline's output, {self.geometry.size}, got "
                f"{draw.size}; resize it, or wrap coordinates in tv_tensors.BoundingBoxes or KeyPoints"
            )
        for operation in reversed(self.geometry.operations):
            self._invert_operation(draw, operation)

    def _invert_operation(self, draw: Draw, operation: GeometricOp) -> None:
        op, parameters, (height, width) = operation[:3]
        if op is Op.CROP:
            top, left, crop_height, crop_width = parameters
            draw.pad(left, top, width - left - crop_width, height - top - crop_height, fill=self.fill)
        elif op is Op.PAD:
            draw.crop(parameters[1], parameters[0], height, width)
        elif op is Op.SHIFT:
            draw.shift(-parameters[0], -parameters[1], fill=self.fill)
        elif op is Op.FLIP:
            if len(self.keypoint_pairs) > 1:
                raise ValueError("invert: all flips of the pipeline must have the same keypoint_pairs")
            draw.flip(vertical=bool(parameters[0]), keypoint_pairs=next(iter(self.keypoint_pairs), None))
        elif op is Op.RESIZE:
            draw.resize(height, width, Filter.BILINEAR, antialias=False)
        else:
            matrix = operation.matrix().ravel().tolist()
            draw.warp(matrix, Filter.BILINEAR, self.fill, size=(height, width), border=Border.HARD)


def _run_step(step: PipelineStep, sample: object) -> Any:
    samples = draw_eagerly([step], Call(None, None, {}, unpacks=False), [sample])
    close_samples(samples, DEFAULT_EXECUTOR)
    return samples[0].tree.get_rows()[0]


class Plan(ir.Plan):
    """The operations that a call would run, with its sampled parameters. `Transform.plan` returns it.

    `str(plan)` lists the operations, and gives the reason for each step that is not fused.

    Attributes:
        backend (str): The back end that would run it: "cpu", "cuda" or "torch".
        is_eager (bool): Whether the parameters were computed in Python, instead of by a traced program.

    Example:
        >>> plan = T.CenterCrop(8).plan(torch.zeros(3, 20, 30, dtype=torch.uint8))
        >>> [(step.op.name, step.parameters) for step in plan.steps() if step.op is T.Op.CROP]
        [('CROP', [6.0, 11.0, 8.0, 8.0])]
    """

    keypoint_pairs: Sequence[KeypointPairs | None] = ()  # the distinct ones of the pipeline's flips

    def invert(self, prediction: Any, index: int | None = None, *, fill: float = 0) -> Any:
        """Map a prediction for an output image back to the coordinates of the input.

        Args:
            prediction: A `Mask` or an integer tensor of class ids, a float tensor of logits, `BoundingBoxes`,
                `KeyPoints` or a `Flow` of the output's size, or a dict or a tuple of those. If the call has several
                output images and `index` is None, a list or a stack with one prediction for each.
            index: The output image, counted over the samples of a batch and then over their views.
            fill: The value of masks and logits at input pixels that the output does not show.

        Example:
            >>> plan = T.Compose([T.Resize(10), T.RandomHorizontalFlip(1)]).plan(torch.zeros(3, 20, 40))
            >>> plan.invert(tv_tensors.BoundingBoxes([[0, 0, 5, 5]], format="XYXY", canvas_size=(10, 20))).tolist()
            [[30, 0, 40, 10]]
        """
        for part in self.earlier:
            if isinstance(part, str) and not part.startswith("call convert("):
                raise ValueError(f"invert: the plan has {part!r}, which may move pixels; plan only the fused steps")
            if isinstance(part, ir.Plan) and any(geometry.operations for geometry in _read_geometries(part)):
                raise ValueError("invert: the image is converted by Pillow after it has moved; put RGB() first")
        geometries = _read_geometries(self)
        if not geometries:  # no operation modified the image
            return prediction
        if index is not None:
            if not -len(geometries) <= index < len(geometries):
                raise ValueError(f"invert: index must be below the {len(geometries)} output images, got {index}")
            return self._invert_one(prediction, geometries[index], fill)
        if len(geometries) == 1:
            return self._invert_one(prediction, geometries[0], fill)
        is_stack = isinstance(prediction, Tensor | np.ndarray) and prediction.ndim > 2
        if not (is_stack or isinstance(prediction, list | tuple)) or len(prediction) != len(geometries):
            raise ValueError(
                f"invert: the call has {len(geometries)} output images; pass a prediction for each, or index"
            )
        rows = Node(prediction).get_rows()
        return [self._invert_one(row, geometry, fill) for row, geometry in zip(rows, geometries, strict=True)]

    def _invert_one(self, prediction: object, geometry: _Geometry, fill: float) -> Any:
        step = _Inverse(geometry, fill, self.keypoint_pairs)
        if isinstance(prediction, np.ndarray):  # it is laid out as a tensor is, not as an HWC image
            return self._invert_one(adapters.as_tensor(prediction), geometry, fill).numpy()
        if type(prediction) is Tensor and not prediction.is_floating_point():
            return _run_step(step, tv_tensors.Mask(prediction)).as_subclass(Tensor)
        return _run_step(step, prediction)
