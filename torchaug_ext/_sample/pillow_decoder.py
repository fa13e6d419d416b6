"""Decodes image files with Pillow, which also decides every file's orientation."""

import io
import itertools
import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageFile
import torch
from PIL.ExifTags import Base as Tag
from PIL.Image import Transpose
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

from torchaug_ext._ir.ops import MAX_PIXELS
from torchaug_ext._sample import adapters, bit_depth
from torchaug_ext._sample.file_errors import ImageFileError

# By EXIF orientation.
_TRANSPOSITIONS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # every other orientation is its own inverse
# Pillow fills in whatever a JPEG file's data does not cover. Above this size, an impossible header is an error.
_MAX_UNVERIFIED_PIXELS = 2**22
# Each scan passes over the whole image, so a small file with many scans could take hours.
_MAX_JPEG_SCANS = 1000
_START_OF_SCAN, _ARITHMETIC_CONDITIONING = b"\xff\xda\x00", b"\xff\xcc\x00"
_TIFF_THUMBNAIL_OR_MASK_FLAGS = 0b101
_warning_filter_lock = threading.Lock()


def _validate_jpeg(image: JpegImageFile, contents: bytes) -> None:
    if contents.count(_START_OF_SCAN) > _MAX_JPEG_SCANS:
        raise ValueError(f"a JPEG file may have at most {_MAX_JPEG_SCANS} scans")
    pixel_count = image.width * image.height
    if pixel_count <= _MAX_UNVERIFIED_PIXELS or _ARITHMETIC_CONDITIONING in contents:
        return
    _, horizontal, vertical, _ = zip(*image.layer, strict=True)
    values_per_pixel = np.dot(horizontal, vertical) / (max(horizontal) * max(vertical))
    min_bits_per_block = 1 if image.info.get("progressive") else 2
    if pixel_count * values_per_pixel / 64 * min_bits_per_block > 8 * len(contents):
        raise ValueError(f"its header claims {image.height}x{image.width} pixels, too many for {len(contents)} bytes")


def _validate_tiff(image: TiffImageFile) -> None:
    remedy = "read its bands with a library such as tifffile, and pass them as a tensor"
    if len(image.tag_v2.get(Tag.ExtraSamples, ())) > 1:
        raise ValueError(f"the TIFF file has {image.tag_v2[Tag.SamplesPerPixel]} bands; {remedy}")
    size = image.size
    for page in itertools.count(1):
        try:
            image.seek(page)
        except (EOFError, SyntaxError, TypeError, ValueError, OSError):  # no further page that Pillow can read
            return
        if image.size == size and not image.tag_v2.get(Tag.NewSubfileType, 0) & _TIFF_THUMBNAIL_OR_MASK_FLAGS:
            raise ValueError(f"the TIFF file has several pages of {size[1]}x{size[0]} pixels; {remedy}")


def _read_orientation(image: PIL.Image.Image) -> int:
    """Return the orientation that `PIL.ImageOps.exif_transpose` applies, or 1 if the metadata cannot be parsed."""
    try:
        orientation = image.getexif().get(Tag.Orientation, 1)
        return int(orientation) if orientation in _TRANSPOSITIONS else 1
    except Warning:
        raise
    except Exception:
        return 1


def _transpose(image: PIL.Image.Image, orientation: int) -> PIL.Image.Image:
    return image if orientation == 1 else image.transpose(_TRANSPOSITIONS[orientation])


class DecodedPixels(NamedTuple):
    """An RGB image of shape (3, H, W), which may be a read-only view, and the orientation that was applied."""

    pixels: torch.Tensor
    orientation: int


class PillowDecoder(NamedTuple):
    """The contents of one file. Every public method raises `ImageFileError` for any failure."""

    name: str
    contents: bytes
    applies_orientation: bool

    def read_orientation(self) -> int:
        """Return the orientation to apply to a JPEG file, without decoding it."""
        return self._call(lambda: _read_orientation(self._open()) if self.applies_orientation else 1)

    def decode_image(self) -> PIL.Image.Image:
        """Return the loaded and oriented image in its own mode."""
        return self._call(lambda: self._load(self._open())[0])

    def decode_pixels(self, reduction: int = 1) -> DecodedPixels:
        """Return RGB at the file's bit depth. A JPEG file's sides are divided by `reduction`: 1, 2, 4 or 8."""
        return self._call(lambda: self._decode_pixels(reduction))

    def _call[Result](self, function: Callable[[], Result]) -> Result:
        try:
            try:
                return function()
            except UserWarning:
                # Pillow warns about malformed metadata. The pixels must not depend on the caller's warning filter.
                with _warning_filter_lock, warnings.catch_warnings(action="ignore", category=UserWarning):
                    return function()
        except PIL.UnidentifiedImageError:
            raise ImageFileError.about(self.name, "it is not an image, or its header is damaged") from None
        except Exception as error:
            raise ImageFileError.about(self.name, str(error) or type(error).__name__) from None

    def _open(self) -> PIL.ImageFile.ImageFile:
        image = PIL.Image.open(io.BytesIO(self.contents))
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"an image has at most 2^28 pixels, and its header claims {image.height}x{image.width}")
        if isinstance(image, JpegImageFile):
            _validate_jpeg(image, self.contents)
        elif isinstance(image, TiffImageFile):
            _validate_tiff(TiffImageFile(io.BytesIO(self.contents)))
        return image

    def _load(self, image: PIL.Image.Image) -> tuple[PIL.Image.Image, int]:
        """Return the decoded and oriented image, and the orientation that was applied to the stored pixels."""
        if isinstance(image, TiffImageFile):  # its plugin always applies the orientation, and then deletes the tag
            orientation = _read_orientation(image)
            image.load()
            if self.applies_orientation:
                return image, orientation
            return _transpose(image, _INVERSE_ORIENTATIONS.get(orientation, orientation)), 1
        image.load()
        orientation = _read_orientation(image) if self.applies_orientation else 1
        return _transpose(image, orientation), orientation

    def _decode_pixels(self, reduction: int) -> DecodedPixels:
        file = self._open()
        if reduction > 1:
            file.draft(None, (file.width // reduction, file.height // reduction))
        if bit_depth.loses_bits(file, self.contents):
            low_bytes = self._open()
            channel_count = bit_depth.select_low_bytes(low_bytes)
            image, orientation = self._load(file)
            array = np.asarray(image)[..., :channel_count].astype(np.uint16) << 8
            array |= np.asarray(self._load(low_bytes)[0])[..., :channel_count]
        else:
            image, orientation = self._load(file)
            if not image.mode.startswith(("I", "F")):
                return DecodedPixels(adapters.from_pil(adapters.to_mode(image, "RGB")), orientation)
            array = np.asarray(image)
            if image.mode == "I" and file.format == "PPM":  # Pillow widens 16-bit PGM files
                array = array.astype(np.uint16)
        return DecodedPixels(adapters.from_numpy(array).expand(3, -1, -1), orientation)
