"""The torch back end's steps that torchvision lacks, in whole or for some filters and borders."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as nn_functional

from torchaug_ext._ir.ops import Border, Filter, PadMode

# Radius and weight of the filters that only Pillow has in every supported torch.
_PILLOW_FILTERS: dict[Filter, tuple[float, Callable[[Tensor], Tensor]]] = {
    Filter.BOX: (0.5, lambda x: ((x > -0.5) & (x <= 0.5)).double()),
    Filter.HAMMING: (1, lambda x: (x.abs() < 1) * x.sinc() * (0.54 + 0.46 * (math.pi * x).cos())),
    Filter.LANCZOS: (3, lambda x: (x.abs() < 3) * x.sinc() * (x / 3).sinc()),
}


def _select(image: Tensor, dim: int, indices: object) -> Tensor:
    # Indexing has kernels for every dtype, where flip, pad and index_select lack some.
    chosen = torch.as_tensor(indices, device=image.device)
    return image[..., chosen] if dim == -1 else image[..., chosen, :]


def mirror(image: Tensor, dim: int) -> Tensor:
    """Reverse the rows (-2) or the columns (-1)."""
    return _select(image, dim, np.arange(image.shape[dim] - 1, -1, -1))


def extend(image: Tensor, left: int, top: int, right: int, bottom: int, mode: PadMode) -> Tensor:
    """Pad with the image's own pixels, by any amount. Constant padding repeats the edge."""
    name: Any = "edge" if mode is PadMode.CONSTANT else mode.name.lower()
    image = _select(image, -2, np.pad(np.arange(image.shape[-2]), (top, bottom), name))
    return _select(image, -1, np.pad(np.arange(image.shape[-1]), (left, right), name))


def resize_nearest(image: Tensor, height: int, width: int, filter: Filter) -> Tensor:
    """Nearest resizing for any dtype. torch's kernels disagree at ties, and this follows that for small 2-D outputs."""
    for dim, length in ((-2, height), (-1, width)):
        positions = torch.arange(length, dtype=torch.float32, device="cpu") + 0.5 * (filter is Filter.NEAREST_EXACT)
        indices = (positions * (image.shape[dim] / length)).long().clamp(max=image.shape[dim] - 1)
        image = _select(image, dim, indices)
    return image


def _resize_axis(image: Tensor, dim: int, length: int, filter: Filter) -> Tensor:
    radius, weigh = _PILLOW_FILTERS[filter]
    scale = image.shape[dim] / length
    stretch = max(scale, 1.0)
    centers = (torch.arange(length, dtype=torch.float64, device="cpu")[:, None] + 0.5) * scale
    first = (centers - radius * stretch + 0.5).long().clamp(min=0)
    taps = first + torch.arange(math.ceil(2 * radius * stretch), device="cpu")
    weights = weigh((taps - centers + 0.5) * (1 / stretch)) * (taps < image.shape[dim])
    weights[:, 0] += weights.sum(1) == 0  # a tie that rounding gave to neither side
    weights = (weights / weights.sum(1, keepdim=True)).to(image)
    gathered = _select(image.transpose(dim, -1), -1, taps.clamp(max=image.shape[dim] - 1))
    return (gathered * weights).sum(-1).transpose(dim, -1)


def resize(image: Tensor, height: int, width: int, filter: Filter, antialias: bool) -> Tensor:
    """An interpolating resize of floats."""
    if filter in _PILLOW_FILTERS:
        return _resize_axis(_resize_axis(image, -1, width, filter), -2, height, filter)
    if width == 1 < height:  # torch's antialiasing repeats the first row of such an output
        return resize(image.mT, width, height, filter, antialias).mT
    frames = image.reshape(-1, *image.shape[-3:])
    resized = nn_functional.interpolate(frames, (height, width), mode=filter.name.lower(), antialias=antialias)
    return resized.reshape(*image.shape[:-2], height, width)


def convolve(image: Tensor, mode: PadMode, width: int, weights: list[float]) -> Tensor:
    """A separable filter on floats."""
    kernel_x, kernel_y = image.new_tensor(weights[:width]), image.new_tensor(weights[width:])
    radius_x, radius_y = len(kernel_x) // 2, len(kernel_y) // 2
    planes = extend(image, radius_x, radius_y, radius_x, radius_y, mode).flatten(0, -3)[:, None]
    planes = nn_functional.conv2d(planes, kernel_x.view(1, 1, 1, -1))
    return nn_functional.conv2d(planes, kernel_y.view(1, 1, -1, 1)).reshape(image.shape)


def filter_2d(image: Tensor, mode: PadMode, width: int, weights: list[float]) -> Tensor:
    """Correlate floats with a kernel that is listed by rows."""
    kernel = image.new_tensor(weights).view(1, 1, -1, width)
    radius_y, radius_x = (side // 2 for side in kernel.shape[2:])
    planes = extend(image, radius_x, radius_y, radius_x, radius_y, mode).flatten(0, -3)[:, None]
    return nn_functional.conv2d(planes, kernel).reshape(image.shape)


def filter_median(image: Tensor, size: int) -> Tensor:
    """Return the median of each square of floats."""
    radius = size // 2
    windows = extend(image, radius, radius, radius, radius, PadMode.EDGE).unfold(-2, size, 1).unfold(-2, size, 1)
    # In parts, since flattening copies each value once for each of its windows.
    parts = windows.chunk(size * size, -4)
    return torch.cat([part.flatten(-2).kthvalue(size * size // 2 + 1).values for part in parts], -2)


def _warp_taps(
    position: Tensor, length: int, filter: Filter, border: Border
) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
    """The (index, weight) pairs along one axis, and how much of each result the image covers."""
    if border is Border.WRAP:
        position = position % length
    elif border in (Border.REFLECT, Border.SYMMETRIC):
        start = 0.5 if border is Border.REFLECT else 0
        span = max(length - 2 * start, 2**-10)
        position = start + span - ((position - start) % (2 * span) - span).abs()
    position = position.nan_to_num(-4.0).clamp(-4, length + 4)
    base = (position - 0.5).floor()
    t = position - 0.5 - base
    if filter is Filter.BILINEAR:
        taps = [(base, 1 - t), (base + 1, t)]
    elif filter is Filter.BICUBIC:
        cubic = (-t * (1 - t) ** 2, 1 - t * t * (2 - t), t * (1 + t - t * t), -t * t * (1 - t))
        taps = [(base + offset, weight) for offset, weight in enumerate(cubic, -1)]
    else:
        taps = [(position.floor() if border is Border.HARD else (position - 0.5).round(), torch.ones_like(t))]

    if border in (Border.BLEND, Border.FADE):
        taps = [(index, weight * ((index >= 0) & (index < length))) for index, weight in taps]
    coverage = torch.stack([weight for _, weight in taps]).sum(0)
    if border is Border.HARD:
        coverage = ((position >= 0) & (position < length)).to(t.dtype)
    return [(index.clamp(0, length - 1).long(), weight) for index, weight in taps], coverage


def warp(image: Tensor, height: int, width: int, filter: Filter, border: Border, *parameters: Any) -> Tensor:
    """An affine or perspective warp of floats."""
    *matrix, fill = parameters
    x = torch.arange(width, device=image.device, dtype=image.dtype) + 0.5
    y = torch.arange(height, device=image.device, dtype=image.dtype)[:, None] + 0.5
    source_x, source_y, depth = (a * x + b * y + c for a, b, c in (matrix[:3], matrix[3:6], matrix[6:]))
    return _interpolate(image, source_x / depth, source_y / depth, filter, border, fill)


def remap(image: Tensor, field: Tensor, filter: Filter, border: Border, row_spacing: int, fill: list[float]) -> Tensor:
    """Resample floats through a displacement field."""
    rows, columns = (torch.arange(side, device=image.device) for side in image.shape[-2:])
    above, below = (field[:, (rows + offset) // row_spacing].to(image) for offset in (0, row_spacing - 1))
    offset_x, offset_y = above.lerp(below, (rows % row_spacing / row_spacing).to(image)[:, None])
    return _interpolate(image, columns + 0.5 + offset_x, rows[:, None] + 0.5 + offset_y, filter, border, fill)


def _interpolate(image: Tensor, x: Tensor, y: Tensor, filter: Filter, border: Border, values: list[float]) -> Tensor:
    kernel_x, coverage_x = _warp_taps(x, image.shape[-1], filter, border)
    kernel_y, coverage_y = _warp_taps(y, image.shape[-2], filter, border)
    sampled = sum(image[..., row, column] * (a * b) for row, a in kernel_y for column, b in kernel_x)
    coverage = coverage_x * coverage_y
    fill = image.new_tensor(values).view(-1, 1, 1)
    if border is Border.HARD:  # the fill may be NaN
        return torch.where(coverage != 0, sampled, fill)
    inside = sampled if border is Border.BLEND else sampled * coverage
    return inside + (1 - coverage) * fill


def _hash_pair(key: Tensor | int, counter: Tensor) -> Tensor:
    bits = (counter * 0x9E3779B9 ^ key) & 0xFFFFFFFF
    bits = (bits ^ bits >> 16) * 0x7FEB352D & 0xFFFFFFFF
    bits = (bits ^ bits >> 15) * 0x846CA68B & 0xFFFFFFFF
    return bits ^ bits >> 16


def standard_normal(shape: Sequence[int], top: int, left: int, seed: int, device: torch.device) -> Tensor:
    """The noise of csrc/pixel/noise.h, for a patch of `shape` at (top, left)."""
    *planes, height, width = shape
    bits = _hash_pair(seed, torch.arange(math.prod(planes), device=device).view(*planes, 1, 1))
    bits = _hash_pair(bits, torch.arange(top, top + height, device=device)[:, None])
    bits = _hash_pair(bits, torch.arange(left, left + width, device=device))
    radius = (-2 * (((bits >> 12) + 0.5) * 2**-20).log()).sqrt()
    return radius * ((((bits & 0xFFF) + 0.5) * 2**-12 - 0.5) * math.pi).sin()
