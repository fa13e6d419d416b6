"""OpenCV's 8-bit Lab and its contrast-limited adaptive histogram equalization, in torch."""

import torch
from torch import Tensor

from torchaug_ext._backends.reference.sampling import extend
from torchaug_ext._ir.ops import PadMode

_LEVEL_COUNT = 256
_LINEAR_WHITE = 2040  # OpenCV rounds linear RGB and XYZ to integers up to this
# From linear sRGB to XYZ, relative to the white point D65.
_TO_XYZ = ((0.433953, 0.376219, 0.189828), (0.212671, 0.715160, 0.072169), (0.017758, 0.109477, 0.872766))


def _mix_channels(matrix: Tensor, image: Tensor) -> Tensor:
    return (matrix.to(image)[:, :, None, None] * image.unsqueeze(-4)).sum(-3)


def convert_lab(levels: Tensor, is_inverse: int) -> Tensor:
    """Convert float levels from sRGB to Lab, or back."""
    to_xyz = torch.tensor(_TO_XYZ, dtype=torch.float64, device="cpu")
    if is_inverse:
        lightness, a, b = levels.unbind(-3)
        y = (lightness / 2.55 + 16) / 116
        roots = torch.stack([y + (a - 128) / 500, y, y - (b - 128) / 200], -3)
        xyz = torch.where(roots < 6 / 29, (roots - 16 / 116) / 7.787, roots**3)
        linear = _mix_channels(to_xyz.inverse(), xyz).clamp(0, 1)
        return 255 * torch.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    encoded = levels / 255
    linear = torch.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    xyz = (
        _mix_channels((to_xyz * 4096).round() / 4096, (linear * _LINEAR_WHITE).round()) + 0.5
    ).floor() / _LINEAR_WHITE
    x, y, z = torch.where(xyz < 0.008856, 7.787 * xyz + 16 / 116, xyz ** (1 / 3)).unbind(-3)
    return torch.stack([296 * (y * 2**15).round() / 2**15 - 40.79998, 500 * (x - y) + 128, 200 * (y - z) + 128], -3)


def _compute_tables(tiles: Tensor, clip_limit: float) -> Tensor:
    """Return the result for each level, from levels whose last dimension lists a tile."""
    area, levels = tiles.shape[-1], torch.arange(_LEVEL_COUNT, device=tiles.device)
    counts = tiles.new_zeros(*tiles.shape[:-1], _LEVEL_COUNT).scatter_add(-1, tiles, torch.ones_like(tiles))
    counts = counts.clamp(max=int(min(max(clip_limit * area / _LEVEL_COUNT, 1), area)) if clip_limit > 0 else area)
    excess = area - counts.sum(-1, keepdim=True)
    remainder = excess % _LEVEL_COUNT
    step = _LEVEL_COUNT // remainder.clamp(min=1)
    counts = counts + excess // _LEVEL_COUNT + ((levels % step == 0) & (levels < step * remainder))
    return (counts.cumsum(-1).float() * (255 / area)).round()


def _list_tile_weights(
    length: int, tile_length: int, tile_count: int, device: torch.device
) -> list[tuple[Tensor, Tensor]]:
    position = torch.arange(length, device=device) / tile_length - 0.5
    first = position.floor()
    return [((first + tap).long().clamp(0, tile_count - 1), 1 - (position - first - tap).abs()) for tap in (0, 1)]


def equalize_tiles(levels: Tensor, clip_limit: float, row_count: int, column_count: int) -> Tensor:
    """Equalize the first channel of float levels."""
    height, width = levels.shape[-2:]
    planes = levels[..., 0, :, :].long().reshape(-1, height, width)
    is_extended = bool(height % row_count or width % column_count)
    tile_height, tile_width = height // row_count + is_extended, width // column_count + is_extended
    extended = extend(
        planes, 0, 0, tile_width * column_count - width, tile_height * row_count - height, PadMode.REFLECT
    )
    tiles = extended.reshape(-1, row_count, tile_height, column_count, tile_width).transpose(2, 3).flatten(3)
    tables, frames = _compute_tables(tiles, clip_limit), torch.arange(len(planes), device=levels.device).view(-1, 1, 1)
    results = [
        tables[frames, row[:, None], column, planes] * (row_weight[:, None] * column_weight)
        for row, row_weight in _list_tile_weights(height, tile_height, row_count, levels.device)
        for column, column_weight in _list_tile_weights(width, tile_width, column_count, levels.device)
    ]
    equalized = torch.stack(results).sum(0).reshape(*levels.shape[:-3], 1, height, width)
    return torch.cat([equalized, levels[..., 1:, :, :]], -3)
