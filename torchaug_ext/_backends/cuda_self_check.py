"""Decides once for each GPU whether the CUDA kernels may be used, by comparing them with the torch back end."""

import functools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchaug_ext._backends import cuda
from torchaug_ext._backends.reference import operations
from torchaug_ext._ir.ops import Border, DType, Filter, Op, PadMode
from torchaug_ext._ir.plan import OutputSpec, Plan
from torchaug_ext._native.libraries import load_library

# Neither is a multiple of the tile size, and the odd width gives the rows every alignment.
_INPUT_SIZE = (19, 45)
_RESIZED_SIZE = (11, 35)
_MAX_DIFFERENCE = 1.01  # in levels of 255

type _Step = Sequence[float]  # an operation, and then its parameters


class _Case(NamedTuple):
    """A sample with at most one inexact step, so that the back ends must agree within one level."""

    name: str
    steps: Sequence[_Step]
    size: tuple[int, int] = _INPUT_SIZE
    dtype: torch.dtype = torch.uint8
    is_interleaved: bool = False
    channel_count: int = 3


def _make_resize(filter: Filter) -> _Step:
    return Op.RESIZE, *_RESIZED_SIZE, filter, True


def _make_warp(filter: Filter) -> _Step:
    return Op.WARP, *_INPUT_SIZE, filter, Border.BLEND, 0.9, 0.3, -1.3, -0.2, 1.1, 2.1, 0, 0, 1, 77


def _make_conversion(dtype: DType) -> _Step:
    return Op.CONVERT, dtype, True


def _make_flow_steps() -> list[_Step]:
    """Return steps that take two channels for a flow, and shrink it."""
    scale_y, scale_x = (new / old for new, old in zip(_RESIZED_SIZE, _INPUT_SIZE, strict=True))
    matrices = np.diag([1 / scale_x, 1 / scale_y, 1]), np.zeros((3, 3)), np.diag([scale_x, scale_y, 1])[:, :2]
    rectangles = 0, 0, *_INPUT_SIZE, 0, 0, *_RESIZED_SIZE
    resize = Op.FLOW, 0, *_RESIZED_SIZE, False, 1000, *rectangles, *np.concatenate(matrices, axis=None)
    return [(Op.CHANNELS, 0, 1), _make_conversion(DType.FLOAT32), resize]


# A leading inversion is exact, and makes the next fetch read an intermediate.
_INVERT = (Op.INVERT,)
_CASES = (
    _Case("planar resize", [_make_resize(Filter.BILINEAR)], _RESIZED_SIZE),
    _Case("interleaved resize", [_make_resize(Filter.BICUBIC)], _RESIZED_SIZE, is_interleaved=True),
    _Case("intermediate resize", [_INVERT, _make_resize(Filter.LANCZOS)], _RESIZED_SIZE),
    _Case("nearest resize", [_make_resize(Filter.NEAREST_EXACT)], _RESIZED_SIZE),
    _Case("convolution", [(Op.CONVOLVE, PadMode.REFLECT, 3, 0.2, 0.5, 0.3, 0.1, 0.6, 0.3)]),
    _Case("bilinear warp", [_make_warp(Filter.BILINEAR)]),
    _Case("bicubic warp", [_INVERT, _make_warp(Filter.BICUBIC)]),
    _Case("sharpness", [(Op.SHARPNESS, 1.7)]),
    _Case("flip and shift", [(Op.FLIP, False), (Op.SHIFT, 3, -2, PadMode.CONSTANT, 99)]),
    _Case("grayscale", [(Op.GRAYSCALE,), _make_resize(Filter.NEAREST)], _RESIZED_SIZE, channel_count=1),
    _Case("contrast", [(Op.CONTRAST, 0.4)]),
    _Case("hue", [(Op.HUE, 0.2)]),
    _Case("autocontrast", [(Op.AUTOCONTRAST,)]),
    _Case("equalization", [(Op.EQUALIZE,)]),
    _Case("tile equalization", [(Op.EQUALIZE_TILES, 40, 2, 3)]),
    _Case("Lab conversion", [(Op.LAB, False)]),
    _Case("2-D filter", [(Op.FILTER_2D, PadMode.REFLECT, 3, 0.2, 0, 0.8)]),
    _Case("median", [(Op.MEDIAN, 3)]),
    _Case(
        "float16 output", [_make_conversion(DType.FLOAT16), (Op.NORMALIZE, *[0.4] * 3, *[0.8] * 3)], dtype=torch.half
    ),
    _Case("float resize", [_make_conversion(DType.FLOAT32), _make_resize(Filter.BICUBIC)], _RESIZED_SIZE, torch.float),
    _Case("blend", [_INVERT, (Op.BLEND, 0, 0.3)]),
    _Case("float warp", [_make_conversion(DType.FLOAT32), _make_warp(Filter.BILINEAR)], dtype=torch.float),
    _Case("flow", _make_flow_steps(), _RESIZED_SIZE, torch.float, channel_count=2),
    _Case("float contrast", [_make_conversion(DType.FLOAT32), (Op.CONTRAST, 0.4)], dtype=torch.float),
)


def _build_plan() -> Plan:
    """Return a CPU plan with one sample for each case."""
    interleaved = torch.from_numpy(np.random.default_rng(0).integers(20, 230, (*_INPUT_SIZE, 3), np.uint8))
    inputs = [interleaved.movedim(-1, 0).contiguous(), interleaved.movedim(-1, 0)]
    records: list[float] = []
    for index, case in enumerate(_CASES):
        for op, *parameters in ((Op.LOAD, case.is_interleaved, -1), *case.steps, (Op.STORE, index, -1)):
            records += op, index, len(parameters), *parameters
    outputs = [OutputSpec((case.channel_count, *case.size), case.dtype, channels_last=False) for case in _CASES]
    return Plan(np.array(records, np.float64), inputs, [tensor.device for tensor in inputs], outputs, "torch")


def _to_levels(image: Tensor) -> Tensor:
    return image.cpu().float() * (255 if image.is_floating_point() else 1)


def find_mismatch(device: torch.device) -> str | None:
    """Run every kernel on `device`. Return a description of the first wrong result, or None."""
    plan = _build_plan()
    outputs = [cuda.allocate(output, device).zero_() for output in plan.outputs]
    device_plan = plan._replace(inputs=[tensor.to(device) for tensor in plan.inputs])
    cuda.enqueue(device_plan, outputs, transfers_inputs=False)
    for case, actual, expected in zip(_CASES, outputs, operations.run(plan), strict=True):
        difference = (_to_levels(actual) - _to_levels(expected)).abs().max().item()
        if not difference <= _MAX_DIFFERENCE:
            return f"its {case.name} differs from the torch back end's by {difference:.3g} levels"
    return None


def find_failure(device: torch.device) -> str | None:
    """Return why the CUDA library cannot be used on `device`, or None if it can."""
    if cause := load_library(cuda.LIBRARY):
        return cause
    cuda.reject_graph_capture()
    # A stream of its own, so that reading the results does not wait for the caller's work.
    stream = torch.cuda.Stream(device)
    try:
        with torch.cuda.stream(stream), torch.device("cpu"):
            return find_mismatch(device)
    except torch.OutOfMemoryError:
        raise  # it is transient, so the next call checks again
    except RuntimeError as error:  # for example, the library has no kernel image for this GPU
        return f"it failed to run ({str(error).partition('\n')[0]})"


@functools.cache
def _check_once(device: torch.device) -> bool:
    if failure := find_failure(device):
        warnings.warn(
            f"torchaug_ext's CUDA library is unusable on {device}, so tensors there run on the much slower torch "
            f"back end: {failure}",
            stacklevel=2,
        )
    return not failure


def is_usable(device: torch.device) -> bool:
    """Whether the CUDA library works on `device`. The first call for a device checks that, and warns if it does not."""
    return _check_once(device if device.index is not None else torch.device(device.type, torch.cuda.current_device()))
