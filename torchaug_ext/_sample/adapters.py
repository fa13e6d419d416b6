"""PIL images and NumPy arrays as CHW tensors, without a copy wherever one can be avoided."""

import contextlib
import functools

import numpy as np
import PIL.Image
import PIL.ImageMode
import torch

from torchaug_ext import _compat
from torchaug_ext._ir.plan import OutputSpec
from torchaug_ext._memory import pool

# Modes in which Pillow keeps each pixel in four bytes, with the channels first.
_FOUR_BYTE_MODES = frozenset({"RGB", "RGBA", "RGBX", "CMYK", "YCbCr", "HSV"})
_EXPORTABLE_MODES = _FOUR_BYTE_MODES | {"L", "P"}
PADDED_MODES = frozenset({"RGB", "YCbCr", "HSV"})  # their results get a fourth channel too
PALETTE_MODES = frozenset({"P", "PA"})
ALPHA_MODES = frozenset({"RGBA", "LA"})


class _ExternalMemory:
    """Memory that NumPy may view for as long as `owner` lives."""

    def __init__(
        self, owner: object, address: int, shape: tuple[int, ...], strides: tuple[int, ...], typestr: str
    ) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": shape,
            "strides": strides,
            "typestr": typestr,
        }


def _view_memory(
    owner: object, address: int, shape: tuple[int, ...], strides: tuple[int, ...], typestr: str
) -> torch.Tensor:
    return torch.from_numpy(np.asarray(_ExternalMemory(owner, address, shape, strides, typestr)))


@functools.cache
def get_torch_dtype(dtype: np.dtype) -> torch.dtype | None:
    """Return the torch dtype with the name of `dtype`, if there is one."""
    return getattr(torch, dtype.name, None)


@functools.cache
def get_pil_format(mode: str) -> tuple[int, torch.dtype | None]:
    """Return the channel count and the dtype of a Pillow mode."""
    description = PIL.ImageMode.getmode(mode)
    return len(description.bands), torch.uint8 if mode == "1" else get_torch_dtype(np.dtype(description.typestr))


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """Return a read-only CHW view of an HW or ...HWC array."""
    return as_tensor(array[None] if array.ndim == 2 else array.swapaxes(-1, -2).swapaxes(-2, -3))


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Return a read-only tensor of `array`, which is copied only if torch cannot view it."""
    if min(array.strides, default=0) < 0 or not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="), order="K")
    if array.flags.writeable:
        return torch.from_numpy(array)
    return _view_memory(array, array.ctypes.data, array.shape, array.strides, array.dtype.str)  # or torch would warn


def to_float64(tensor: torch.Tensor) -> np.ndarray:
    """Return a copy of a plain tensor's values."""
    if not tensor.is_cpu or tensor.requires_grad or tensor.dtype is not torch.float32:
        tensor = tensor.detach().to("cpu", torch.float64)
    return tensor.numpy().astype(np.float64)


def from_float64(values: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """Return a contiguous copy of `values`, rounded to `dtype`."""
    if dtype is torch.float32:  # NumPy converts a small array several times as fast
        return torch.from_numpy(values.astype(np.float32, order="C"))
    rounded = values if dtype.is_floating_point else np.rint(values)
    return torch.from_numpy(rounded).to(dtype, copy=True, memory_format=torch.contiguous_format)


def from_pil(image: PIL.Image.Image, rows: tuple[int, int] | None = None) -> torch.Tensor:
    """Return a read-only view of the image's memory. Copying it would take longer than the pipeline.

    If Pillow does not export the memory, the pixels are copied: all, or only the (top, bottom) range `rows`.
    """
    image.load()
    if (mode := image.mode) not in _EXPORTABLE_MODES:
        return from_numpy(np.asarray(image.convert("L") if mode == "1" else image))
    pixel_bytes, channels, (width, height) = 4 if mode in _FOUR_BYTE_MODES else 1, get_pil_format(mode)[0], image.size
    # Pillow exports neither an image on an external buffer, which is read-only, nor a large one in several blocks.
    with contextlib.suppress(ValueError):
        if not image.readonly:
            capsule, address = _compat.export_pil_memory(image)
            return _view_memory(
                capsule, address, (channels, height, width), (1, pixel_bytes * width, pixel_bytes), "|u1"
            )
    pixels = pool.allocate(OutputSpec((height, width, pixel_bytes), torch.uint8, channels_last=False))
    top, bottom = rows or (0, height)
    _compat.copy_from_pil(image, top, pixels.numpy()[top:bottom])
    return pixels.permute(2, 0, 1)[:channels]


def to_mode(image: PIL.Image.Image, mode: str) -> PIL.Image.Image:
    """Return the image in "RGB" or "L", from any mode."""
    # Pillow would clip 16 bits, not scale them. It widens those of a PGM file.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        image = PIL.Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.mode == mode:
        return image
    return image.convert("RGBA" if "transparency" in image.info else mode).convert(mode)


def to_pil(tensor: torch.Tensor, mode: str | None, original: object) -> PIL.Image.Image:
    """Return a CHW tensor as a PIL image. Without a `mode`, the channel count and the dtype determine it."""
    array = tensor.movedim(-3, -1).numpy(force=True)
    if mode in _EXPORTABLE_MODES and tensor.dtype is torch.uint8 and array.shape[2] in (1, 4):
        image = PIL.Image.new(mode, array.shape[1::-1], None)
        _compat.copy_to_pil(np.ascontiguousarray(array), image)
    elif mode is not None and tensor.dtype is torch.uint8 and mode != "1":
        image = PIL.Image.frombytes(mode, array.shape[1::-1], np.ascontiguousarray(array).data)
    else:
        image = PIL.Image.fromarray(array[..., 0] if array.shape[-1] == 1 else array)
    if mode == "1":
        image = image.convert("1", dither=PIL.Image.Dither.NONE)
    if isinstance(original, PIL.Image.Image) and original.mode == image.mode:
        image.info = original.info.copy()
        if original.palette is not None:
            image.putpalette(original.getpalette(original.palette.mode) or [], original.palette.mode)
    return image
