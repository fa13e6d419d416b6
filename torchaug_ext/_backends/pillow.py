"""Runs a single crop, flip or constant padding of a PIL image in Pillow, which needs no conversion to do it."""

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from torchaug_ext._ir.ops import Op, PadMode
from torchaug_ext._ir.plan import Plan
from torchaug_ext._sample.adapters import PADDED_MODES

MODES = frozenset({"L", "RGB", "RGBA"})
_MAX_RECORDS_LENGTH = 32  # of any such plan


def run(records: NDArray[np.float64], image: PIL.Image.Image) -> PIL.Image.Image | None:
    """Return the result of a plan that keeps the mode of `image`, or None if it has any other operation."""
    if len(records) > _MAX_RECORDS_LENGTH:
        return None
    # Between the load and the store, which for a padded mode follows a selection of four channels.
    steps = list(Plan(records, [], [], [], "").steps())[1 : -2 if image.mode in PADDED_MODES else -1]
    match steps:
        case [(Op.FLIP, _, [is_vertical])]:
            transpose = PIL.Image.Transpose
            return image.transpose(transpose.FLIP_TOP_BOTTOM if is_vertical else transpose.FLIP_LEFT_RIGHT)
        case [(Op.CROP, _, [top, left, height, width])]:
            return image.crop((left, top, left + width, top + height))
        case [(Op.PAD, _, [left, top, right, bottom, PadMode.CONSTANT, *fill])]:
            size = int(left + image.width + right), int(top + image.height + bottom)
            color = tuple(int(value + 0.5) for value in fill) * (len(image.mode) // len(fill))
            result = PIL.Image.new(image.mode, size, color)
            result.paste(image, (int(left), int(top)))
            result.info = image.info.copy()
            return result
    return None
