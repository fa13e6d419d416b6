"""Arranges panels in cells, and cells in a grid."""

from collections.abc import Sequence

import PIL.Image
import PIL.ImageDraw

from torchaug_ext.previews.painting import get_font

BACKGROUND = (246, 247, 249)
_CAPTION_COLOR = (70, 76, 88)
MARGIN = 10
_PANEL_GAP = 3
_CAPTION_HEIGHT = 18
_DEFAULT_WIDTH = 2000


def arrange_row(panels: Sequence[PIL.Image.Image]) -> PIL.Image.Image:
    """Return the panels in a row. Small ones are stacked vertically while they fit."""
    height = max(panel.height for panel in panels)
    positions, left, top, right = [], 0, 0, 0
    for panel in panels:
        if top + panel.height > height:
            left, top = right + _PANEL_GAP, 0
        positions.append((left, top))
        top, right = top + panel.height + _PANEL_GAP, max(right, left + panel.width)
    cell = PIL.Image.new("RGB", (right, height), BACKGROUND)
    for panel, position in zip(panels, positions, strict=True):
        cell.paste(panel, position)
    return cell


def compute_panel_size(cells: Sequence[PIL.Image.Image], count: int) -> tuple[int, int]:
    """Return the height and width of each of `count` panels that together are no larger than the largest cell."""
    width = max(cell.width for cell in cells)
    return max(cell.height for cell in cells), max((width + _PANEL_GAP) // count - _PANEL_GAP, 1)


def arrange_grid(cells: Sequence[tuple[str, PIL.Image.Image]], columns: int | None = None) -> PIL.Image.Image:
    """Return the cells under their captions. By default, with the most columns that fit and fill the last row."""
    pitch = max(max(cell.width, round(get_font(12).getlength(caption))) for caption, cell in cells) + MARGIN
    if columns is None:
        max_columns = max(_DEFAULT_WIDTH // pitch, 1)
        columns = next(
            (count for count in range(max_columns, max_columns // 2, -1) if len(cells) % count == 0), max_columns
        )
    rows = [cells[start : start + columns] for start in range(0, len(cells), columns)]
    heights = [_CAPTION_HEIGHT + max(cell.height for _, cell in row) + MARGIN // 2 for row in rows]
    sheet = PIL.Image.new("RGB", (MARGIN + pitch * len(rows[0]), MARGIN + sum(heights)), BACKGROUND)
    drawing, top = PIL.ImageDraw.Draw(sheet), MARGIN // 2
    for row, height in zip(rows, heights, strict=True):
        for column, (caption, cell) in enumerate(row):
            drawing.text((MARGIN + column * pitch, top + 1), caption, _CAPTION_COLOR, get_font(12))
            sheet.paste(cell, (MARGIN + column * pitch, top + _CAPTION_HEIGHT))
        top += height
    return sheet


def stack(sheets: Sequence[PIL.Image.Image]) -> PIL.Image.Image:
    """Return the sheets stacked vertically."""
    size = max(sheet.width for sheet in sheets), sum(sheet.height for sheet in sheets)
    stacked, top = PIL.Image.new("RGB", size, BACKGROUND), 0
    for sheet in sheets:
        stacked.paste(sheet, (0, top))
        top += sheet.height
    return stacked
