"""Filters a tensor that a transform needs as a parameter, such as the noise of an elastic distortion."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchaug_ext._ir.fragment import Fragment, Store
from torchaug_ext._ir.geometry import Size
from torchaug_ext._ir.ops import Filter, Op, PadMode
from torchaug_ext._runtime.assembly import EagerSource, run_fragments
from torchaug_ext._runtime.call import DEFAULT_EXECUTOR, Call


def smooth_planes(
    planes: Tensor, kernel_x: Sequence[float], kernel_y: Sequence[float], mode: PadMode, size: Size, margin: int = 0
) -> Tensor:
    """Return float32 `planes` of shape (channels, height, width) after a filter, a crop by `margin` and a resize."""
    fragment: Fragment[EagerSource] = Fragment(dtypes={torch.float32})
    buffer = fragment.add_load(planes, planes.device)
    fragment.add_record(Op.CONVOLVE, buffer, mode, len(kernel_x), *kernel_x, *kernel_y)
    fragment.add_record(Op.CROP, buffer, margin, margin, *(side - 2 * margin for side in planes.shape[1:]))
    fragment.add_record(Op.RESIZE, buffer, *size, Filter.BICUBIC, False)
    fragment.add_store(Store(buffer, (len(planes),), *size, torch.float32))
    return run_fragments([fragment], [None], Call(None, None, {}, False), DEFAULT_EXECUTOR.run)[0][0]
