"""Albumentations' geometric transforms. Each function draws with the original's arguments."""

from collections.abc import Mapping, Sequence

from torchvision import tv_tensors

from torchaug_ext import values as v
from torchaug_ext._ir.geometry import Fill
from torchaug_ext._ir.ops import Border, Filter, PadMode
from torchaug_ext._trace.draw import Draw
from torchaug_ext.transforms.warps import DEGREE, affine_matrix

type Range = Sequence[float]

# By OpenCV's codes.
FILTERS = {0: Filter.NEAREST, 1: Filter.BILINEAR, 2: Filter.BICUBIC}
PAD_MODES = {0: PadMode.CONSTANT, 1: PadMode.EDGE, 2: PadMode.SYMMETRIC, 4: PadMode.REFLECT}
BORDERS = {0: Border.BLEND, 1: Border.EDGE, 2: Border.SYMMETRIC, 3: Border.WRAP, 4: Border.REFLECT}


def combine_fills(fill: Fill, fill_mask: Fill) -> Fill:
    """Return the fills of images and of masks as one argument."""
    return {tv_tensors.Mask: fill_mask or 0, "others": fill}


def flip(draw: Draw, *, vertical: bool) -> None:
    """HorizontalFlip and VerticalFlip."""
    draw.flip(vertical=vertical)


def transpose(draw: Draw) -> None:
    """Transpose."""
    draw.rotate_90(1, mirrored=True)


def apply_symmetry(draw: Draw, *, mirrors: bool) -> None:
    """RandomRotate90, or with `mirrors` D4."""
    draw.rotate_90(draw.integer(0, 3), mirrored=mirrors and draw.coin())


def pad(
    draw: Draw,
    min_height: int | None,
    min_width: int | None,
    position: str,
    border_mode: int,
    fill: Fill,
    fill_mask: Fill,
    pad_height_divisor: int | None = None,
    pad_width_divisor: int | None = None,
) -> None:
    """PadIfNeeded. `position` is that of the image."""
    (height, width), starts = draw.size, []
    rows = v.maximum(min_height - height, 0) if min_height else -height % (pad_height_divisor or 1)
    columns = v.maximum(min_width - width, 0) if min_width else -width % (pad_width_divisor or 1)
    for amount, far_side in ((rows, "bottom"), (columns, "right")):
        fixed_start = amount // 2 if position == "center" else amount * (far_side in position)
        starts.append(draw.integer(0, amount) if position == "random" else fixed_start)
    top, left = starts
    if padded := draw.restrict(rows + columns > 0):
        padded.pad(left, top, columns - left, rows - top, PAD_MODES[border_mode], combine_fills(fill, fill_mask))


def crop(
    draw: Draw,
    height: int,
    width: int,
    pad_if_needed: bool,
    pad_position: str,
    border_mode: int,
    fill: Fill,
    fill_mask: Fill,
    *,
    is_random: bool,
) -> None:
    """RandomCrop and CenterCrop."""
    if pad_if_needed:
        pad(draw, height, width, pad_position, border_mode, fill, fill_mask)
    slack = draw.size[0] - height, draw.size[1] - width
    draw.fail_where(v.minimum(*slack) < 0, "cannot crop {}x{} from an image of {}x{}", height, width, *draw.size)
    top, left = (draw.integer(0, amount) if is_random else amount // 2 for amount in slack)
    draw.crop(top, left, height, width)


def resize(draw: Draw, height: int, width: int, interpolation: int) -> None:
    """Resize."""
    draw.resize(height, width, FILTERS[interpolation], antialias=False)


def resize_side(draw: Draw, max_size: int | Sequence[int], interpolation: int, *, is_longest: bool) -> None:
    """LongestMaxSize and SmallestMaxSize."""
    side = max_size if isinstance(max_size, int) else v.pick(draw.integer(0, len(max_size) - 1), max_size)
    reference_side = (v.maximum if is_longest else v.minimum)(*draw.size)
    height, width = (v.maximum(v.rounded(each * side / reference_side), 1) for each in draw.size)
    resize(draw, height, width, interpolation)


def warp_affine(
    draw: Draw,
    rotate: Range,
    interpolation: int,
    border_mode: int,
    fill: Fill,
    fill_mask: Fill,
    scale: Mapping[str, Range] | None = None,
    keep_ratio: bool = False,
    shear: Mapping[str, Range] | None = None,
    translate_percent: Mapping[str, Range] | None = None,
    translate_px: Mapping[str, Range] | None = None,
) -> None:
    """Affine, Rotate and ShiftScaleRotate: scale, rotate, shear and translate about the center."""
    sides = dict(zip("yx", draw.size, strict=True))
    scales = [draw.uniform(*scale[axis]) if scale else 1 for axis in "xy"]
    angle = draw.uniform(*rotate) * DEGREE
    slope_x, slope_y = (v.tan(-draw.uniform(*shear[axis]) * DEGREE) if shear else 0 for axis in "xy")
    shifts = [0, 0]
    if translate_px:
        shifts = [draw.integer(*map(int, translate_px[axis])) for axis in "xy"]
    elif translate_percent:
        shifts = [v.truncated(draw.uniform(*translate_percent[axis]) * sides[axis]) for axis in "xy"]
    cos, sin, scale_x, scale_y = v.cos(angle), v.sin(angle), scales[0], scales[not keep_ratio]
    a, b = (cos - slope_x * sin) * scale_x, (sin + slope_x * cos) * scale_y
    c, d = (slope_y * cos - sin) * scale_x, (slope_y * sin + cos) * scale_y
    determinant = a * d - b * c
    draw.fail_where(determinant == 0, "scale and shear must leave an area, got the scales {} and {}", scale_x, scale_y)
    center_x, center_y = sides["x"] / 2, sides["y"] / 2
    backwards = [entry / determinant for entry in (d, -b, -c, a)]
    matrix = affine_matrix(backwards, (center_x + shifts[0], center_y + shifts[1]), (center_x, center_y))
    draw.warp(matrix, FILTERS[interpolation], combine_fills(fill, fill_mask), border=BORDERS[border_mode])


def shift_scale_rotate(
    draw: Draw,
    shift_range_x: Range,
    shift_range_y: Range,
    scale_range: Range,
    rotate_range: Range,
    interpolation: int,
    border_mode: int,
    fill: Fill,
    fill_mask: Fill,
    *,
    keep_ratio: bool,
) -> None:
    """ShiftScaleRotate."""
    scale, shifts = (
        dict.fromkeys("xy", (1 + scale_range[0], 1 + scale_range[1])),
        {"x": shift_range_x, "y": shift_range_y},
    )
    warp_affine(draw, rotate_range, interpolation, border_mode, fill, fill_mask, scale, keep_ratio, None, shifts)
