"""The torch back end's flow step."""

import math
from typing import Any

import torch
from torch import Tensor

_TIE_BREAK = 2**-9  # as in csrc/pixel/flow.h


def _project(matrix: list[float], x: Tensor, y: Tensor) -> list[Tensor]:
    return [a * x + (b * y + c) for a, b, c in (matrix[:3], matrix[3:6], matrix[6:9])]


def _interpolate(field: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors at these positions, and their validity. `field` is u, v and validity, with a margin of zeros."""

    def taps(position: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
        position = position.nan_to_num(-2).clamp(-2, length + 2)
        nearest = (position + _TIE_BREAK).floor()
        distance = position - (nearest + 0.5)
        pairs = (nearest, 1 - distance.abs()), (nearest + distance.sign(), distance.abs())
        return [((index + 1).clamp(0, length - 1).long(), weight) for index, weight in pairs]

    along_y, along_x = taps(y, field.shape[-2]), taps(x, field.shape[-1])
    parts = [field[..., row, column] * (a * b) for row, a in along_y for column, b in along_x]
    total = torch.stack(parts).sum(0)
    return total[..., :2, :, :] / total[..., 2:, :, :].clamp(min=1e-6), parts[0][..., 2:, :, :] > 0


def _scatter(field: Tensor, dim: int, length: int, step: float, offset: float) -> Tensor:
    """Along one axis, move each vector to where it lands. The third channel is its weight; the heaviest stays."""
    field = field.movedim(dim, -1)
    count = field.shape[-1]
    sources = torch.arange(count, device=field.device)
    landing = (sources + 0.5 - offset) / step
    target = (landing + math.copysign(_TIE_BREAK, step)).floor()
    closeness = ((1 - (landing - (target + 0.5)).abs()) * 251).round() * ((target >= 0) & (target < length))
    weight = field[..., 2:, :, :].detach() * closeness
    index = target.clamp(0, length - 1).long().expand_as(weight)
    max_weight = weight.new_zeros(*weight.shape[:-1], length).scatter_reduce(-1, index, weight, "amax")
    candidates = torch.where(weight == max_weight.gather(-1, index), sources, count - 1)
    winner = torch.full_like(max_weight, count - 1, dtype=torch.long).scatter_reduce(-1, index, candidates, "amin")
    vectors = field[..., :2, :, :].gather(-1, winner.expand(*winner.shape[:-3], 2, -1, -1))
    return torch.cat([vectors, max_weight], -3).movedim(-1, dim)


def resample_flow(flow: Tensor, mask: Tensor, height: int, width: int, *parameters: Any) -> Tensor:
    """`Op.FLOW`. Without a mask, `mask` is the flow itself."""
    scatter, limit, top, left, rows, columns, shown_top, shown_left, shown_rows, shown_columns, matrices = parameters
    to_source, drift, turn = matrices[:9], matrices[9:18], matrices[18:]
    known = (flow.abs() < float(limit)).all(-3, keepdim=True)
    known = known if mask is flow else known & (mask != 0)
    field = torch.cat([torch.where(known, flow, 0), known], -3)[..., top : top + rows, left : left + columns]

    x = torch.arange(width, device=flow.device, dtype=flow.dtype) + 0.5
    y = torch.arange(height, device=flow.device, dtype=flow.dtype)[:, None] + 0.5
    source_x, source_y, depth = _project(to_source, x, y)
    if scatter:
        field = _scatter(field, -1, width, to_source[0], to_source[2] - left)
        field = _scatter(field, -2, height, to_source[4], to_source[5] - top)
        vectors, valid = field[..., :2, :, :], field[..., 2:, :, :] > 0
    else:
        with_margin = torch.nn.functional.pad(field, (1, 1, 1, 1))
        vectors, valid = _interpolate(with_margin, source_x / depth - left, source_y / depth - top)
    valid = valid & (x > shown_left) & (x < shown_left + shown_columns) & (y > shown_top) & (y < shown_top + shown_rows)

    u, v = (vectors * depth).unbind(-3)
    along_x, along_y, along_depth = (
        still + u * turn[2 * row] + v * turn[2 * row + 1] for row, still in enumerate(_project(drift, x, y))
    )
    moved = torch.stack([along_x - x * along_depth, along_y - y * along_depth], -3) / (along_depth + 1).clamp(
        min=1e-6
    ).unsqueeze(-3)
    return torch.where(valid, moved, math.nan)
