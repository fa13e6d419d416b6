"""Kernels for flow in torchvision's transforms, whose geometric ones would otherwise pass it through unchanged."""

import functools
from typing import Any, NoReturn

from torch import Tensor
from torchvision.transforms.v2 import functional as F

from torchaug_ext._ir.geometry import Displacement
from torchaug_ext._sample.flow_tensors import FLOW_CLASSES, Depth, Flow, ValidMask
from torchaug_ext._targets.remapping import move_flow, resample_nearest

_GEOMETRIC = (
    *(F.horizontal_flip, F.vertical_flip, F.resize, F.pad, F.crop, F.center_crop, F.resized_crop),
    *(F.affine, F.rotate, F.perspective, F.five_crop, F.ten_crop, F.uniform_temporal_subsample),
)


def _reject(name: str, value: Tensor, *_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        f"torchvision's {name} would move the frames and leave the {type(value).__name__} as it is. "
        "Use the transform of the same name from torchaug_ext"
    )


def _to_field(displacement: Tensor) -> Displacement:
    """Convert torchvision's displacement, whose unit is half a side."""
    _, height, width, _ = displacement.shape
    return Displacement((displacement[0] * displacement.new_tensor((width / 2, height / 2))).movedim(-1, 0))


def _remap_map(values: ValidMask | Depth, displacement: Tensor, *_: Any, **__: Any) -> Tensor:
    return resample_nearest(_to_field(displacement), values.as_subclass(Tensor), 0).as_subclass(type(values))


def _remap_flow(flow: Flow, displacement: Tensor, *_: Any, **__: Any) -> Flow:
    return Flow(move_flow(_to_field(displacement), flow.as_subclass(Tensor), 0))


def register_kernels() -> None:
    """Tell torchvision about this package's tensor classes."""
    elastic_kernels = {Flow: _remap_flow, ValidMask: _remap_map, Depth: _remap_map}
    for tensor_class in FLOW_CLASSES:
        for functional in (*_GEOMETRIC, F.elastic):
            kernel: Any = functools.update_wrapper(functools.partial(_reject, functional.__name__), _reject)
            kernel = elastic_kernels.get(tensor_class, kernel) if functional is F.elastic else kernel
            F.register_kernel(functional, tensor_class)(kernel)
