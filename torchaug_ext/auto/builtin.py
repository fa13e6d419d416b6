"""The functions behind the built-in operations. Their ranges are in conventions.py."""

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.ops import Op
from torchaug_ext._trace.draw import Draw
from torchaug_ext.auto.operation import Style
from torchaug_ext.transforms.filters import pillow_blur
from torchaug_ext.transforms.warps import affine_matrix, rotation


def identity(draw: Draw, _: None) -> None:
    """Do nothing."""


def without_parameter(step: str, draw: Draw, _: None) -> None:
    """Record the operation named `step`."""
    getattr(draw, step)()


def enhance(op: Op, draw: Draw, factor: Value) -> None:
    """Adjust the brightness, contrast, saturation or sharpness by `factor`."""
    draw.adjust(op, factor)


def shear(vertical: bool, draw: Draw, slope: Value, style: Style) -> None:
    """Shear about the top left corner, as every published policy does."""
    style.warp(draw, (1, 0, 0, slope, 1, 0) if vertical else (1, slope, 0, 0, 1, 0))


def translate(vertical: bool, relative: bool, truncates: bool, draw: Draw, amount: Value, style: Style) -> None:
    """Translate right or down, by pixels or by a fraction of the side."""
    pixels = amount * draw.size[not vertical] if relative else amount
    pixels = v.truncated(pixels * (1 + 1e-9)) if truncates else pixels
    right, down = (0, pixels) if vertical else (pixels, 0)
    if truncates:
        style.shift(draw, right, down)
    else:
        style.warp(draw, (1, 0, -right, 0, 1, -down))


def rotate(draw: Draw, degrees: Value, style: Style) -> None:
    """Rotate counterclockwise about the center."""
    height, width = draw.size
    center = (width / 2, height / 2)
    style.warp(draw, affine_matrix(rotation(degrees), center, center))


def blur_up_to(draw: Draw, radius: Value) -> None:
    """Apply Pillow's blur, with a radius sampled from [0.1, `radius`]."""
    pillow_blur(draw, draw.uniform(0.1, radius))
