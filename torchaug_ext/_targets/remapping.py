"""Moves positions and flow through a displacement field."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from torchaug_ext._ir.geometry import Displacement, Size

# A damped fixed-point iteration converges while the map's local scale is between 0 and 2 / _DAMPING.
_DAMPING = 0.75
_ITERATION_COUNT = 16
_TIE_MARGIN = 1e-3  # in pixels; the kernels round positions differently


def _sample_field(field: Displacement, positions: Tensor) -> Tensor:
    """Return the displacement at `positions`, which have shape (..., 2) and are pixel indices (x, y)."""
    values = field.values.to(positions)
    extent = positions.new_tensor((values.shape[2] - 1, (values.shape[1] - 1) * field.row_spacing)).clamp(min=1)
    grid = (positions * (2 / extent) - 1).reshape(1, 1, -1, 2)
    return grid_sample(values[None], grid, "bilinear", "border", align_corners=True)[0, :, 0].T.reshape(positions.shape)


def _find_outputs(field: Displacement, sources: Tensor) -> Tensor:
    """Return the positions p for which p + d(p) is `sources`."""
    positions = sources - _sample_field(field, sources)
    for _ in range(_ITERATION_COUNT):
        positions = positions.lerp(sources - _sample_field(field, positions), _DAMPING)
    return positions


def move_points(field: Displacement, points: np.ndarray) -> np.ndarray:
    """Return the output positions of input `points`, which have shape (..., 2) and are pixel indices (x, y)."""
    return _find_outputs(field, torch.from_numpy(np.ascontiguousarray(points))).numpy() if points.size else points


def _map_pixels(field: Displacement, size: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the index (x, y) of each output pixel, and the input position that it shows."""
    y, x = (torch.arange(side, dtype=torch.float32, device=device) for side in size)
    indices = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
    return indices, indices + _sample_field(field, indices)


def extend_to_shown_pixels(field: Displacement, size: Size, boxes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return `bounds`, extended to the center of each output pixel that shows the inside of its input box.

    The outline of a box does not bound those if the field folds the image. Both arrays hold x1, y1, x2 and y2.
    """
    _, sources = _map_pixels(field, size, torch.device("cpu"))
    source_x, source_y = (sources + 0.5).movedim(-1, 0).contiguous().numpy()
    max_offset, bounds = float(field.values.abs().max().nan_to_num()) + 1, bounds.copy()
    for (x1, y1, x2, y2), bound in zip(boxes.tolist(), bounds, strict=True):
        left, top, right, bottom = (
            int(min(max(edge, 0), max(size)))
            for edge in (x1 - max_offset, y1 - max_offset, x2 + max_offset, y2 + max_offset)
        )
        x, y = source_x[top:bottom, left:right], source_y[top:bottom, left:right]
        is_inside = (x > x1 - _TIE_MARGIN) & (x < x2 + _TIE_MARGIN) & (y > y1 - _TIE_MARGIN) & (y < y2 + _TIE_MARGIN)
        columns, rows = np.flatnonzero(is_inside.any(0)) + left + 0.5, np.flatnonzero(is_inside.any(1)) + top + 0.5
        if len(rows) and x1 < x2 and y1 < y2:
            bound[:2] = np.minimum(bound[:2], (columns[0], rows[0]))
            bound[2:] = np.maximum(bound[2:], (columns[-1], rows[-1]))
    return bounds


def _gather_nearest(planes: Tensor, sources: Tensor, fill: float) -> Tensor:
    (height, width), (x, y) = planes.shape[-2:], sources.round().long().unbind(-1)
    is_outside = (x < 0) | (x >= width) | (y < 0) | (y >= height)
    return planes[..., y.clamp(0, height - 1), x.clamp(0, width - 1)].masked_fill(is_outside, fill)


def resample_nearest(field: Displacement, planes: Tensor, fill: float) -> Tensor:
    """Return the remapped `planes`, which have shape (..., height, width)."""
    return _gather_nearest(planes, _map_pixels(field, planes.shape[-2:], planes.device)[1], fill)


def move_flow(field: Displacement, flow: Tensor, fill: float) -> Tensor:
    """Return the flow, of shape (..., 2, height, width), between two frames that were both remapped.

    Outputs that show no input, or a vector that is NaN, get `fill`.
    """
    indices, sources = _map_pixels(field, flow.shape[-2:], flow.device)
    vectors = _gather_nearest(flow.float(), sources, torch.nan).movedim(-3, -1)
    is_invalid = vectors.isnan().any(-1, keepdim=True)
    ends = _find_outputs(field, sources + vectors.masked_fill(is_invalid, 0))
    return (ends - indices).masked_fill(is_invalid, fill).movedim(-1, -3).contiguous()
