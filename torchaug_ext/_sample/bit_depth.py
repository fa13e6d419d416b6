"""Recovers the bits that Pillow drops from files with more than 8 bits per channel."""

import sys

import PIL.ImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, TiffImageFile

from torchaug_ext import _compat

_NATIVE_ORDER = "L" if sys.byteorder == "little" else "B"
# Pillow keeps the high byte of 16-bit color. The raw mode of the opposite byte order selects the low byte.
_LOW_BYTE_RAW_MODES = {
    f"{bands};16{order}": f"{bands};16{'B' if order.replace('N', _NATIVE_ORDER) == 'L' else 'L'}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order in "BLN"
}
_GRAY_ALPHA_RAW_MODE = "LA;16B"
_LOW_BYTE_RAW_MODES[_GRAY_ALPHA_RAW_MODE] = "ARGB"  # the second byte of each pixel becomes the first channel
_JPEG2000_SIZE_MARKER = b"\xff\x4f\xff\x51"
_JPEG2000_DEPTH_OFFSET = 42
_AV1_CONFIGURATION_BOX = b"av1C"
_AV1_DEPTH_OFFSET = 6
_AV1_HIGH_DEPTH_FLAG = 0x40


def loses_bits(image: PIL.ImageFile.ImageFile, contents: bytes) -> bool:
    """Return whether Pillow would decode the unloaded `image` to fewer bits than its file `contents` stores."""
    if image.mode.startswith(("I", "F")):
        return False
    if isinstance(image, TiffImageFile):
        return bool(max(image.tag_v2.get(BITSPERSAMPLE, (1,))) > 8)
    match image.format:
        case "PNG":
            return ";16" in _compat.get_pil_decoder_arguments(image)[0]
        case "PPM":
            max_value = _compat.get_pil_decoder_arguments(image)[-1]
            return isinstance(max_value, int) and max_value > 255
        case "SGI":
            return contents[3] > 1
        case "JPEG2000":
            return contents[contents.index(_JPEG2000_SIZE_MARKER) + _JPEG2000_DEPTH_OFFSET] & 0x7F >= 8
        case "AVIF":
            return bool(contents[contents.index(_AV1_CONFIGURATION_BOX) + _AV1_DEPTH_OFFSET] & _AV1_HIGH_DEPTH_FLAG)
    return False


def select_low_bytes(image: PIL.ImageFile.ImageFile) -> int:
    """Make the unloaded `image` decode the low bytes of its 16-bit values, and return its channel count without alpha.

    Raises:
        ValueError: Pillow cannot unpack the low bytes of this format.
    """
    is_interleaved_tiff = isinstance(image, TiffImageFile) and image.tag_v2.get(PLANAR_CONFIGURATION) != 2
    raw_mode = _compat.get_pil_decoder_arguments(image)[0] if image.format == "PNG" or is_interleaved_tiff else ""
    if raw_mode not in _LOW_BYTE_RAW_MODES:
        raise ValueError(
            f"Pillow would reduce this {image.format} file of mode {image.mode} to 8 bits per channel; "
            "convert it to a 16-bit PNG file, or pass PIL.Image.open(path) to accept the loss"
        )
    _compat.set_pil_raw_mode(image, _LOW_BYTE_RAW_MODES[raw_mode])
    return 1 if raw_mode == _GRAY_ALPHA_RAW_MODE else 3
