"""Describes the images at one position of every sample: their shared format, their sizes and their pixels."""

import enum
import functools
import itertools
import operator
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torchvision import tv_tensors

from torchaug_ext import _compat
from torchaug_ext._ir.expr import Value
from torchaug_ext._sample import adapters
from torchaug_ext._sample.files import EncodedImage, LoadedImageFile, load_files
from torchaug_ext._sample.tree import SampleColumn

type ImageValue = Tensor | np.ndarray | PIL.Image.Image | EncodedImage

_CPU = torch.device("cpu")
_get_shape, _get_dtype, _get_requires_grad, _get_is_cpu, _get_device, _get_mode, _get_size = map(
    operator.attrgetter, ("shape", "dtype", "requires_grad", "is_cpu", "device", "mode", "size")
)


class SourceType(enum.IntEnum):
    """The form in which the caller passed an image."""

    TENSOR = 0
    PIL = 1
    ARRAY = 2
    FILE = 3


class ImageFormat(NamedTuple):
    """All that a trace may depend on: everything about an image except its size and its pixels."""

    source_type: SourceType
    output_class: type  # PIL's image class, or a tensor class
    dtype: torch.dtype
    leading_shape: tuple[int, ...]  # the frames and the channels; empty for a tensor of shape (H, W)
    device: torch.device = _CPU
    mode: str | None = None  # of a PIL image
    needs_torch_ops: bool = False  # autograd or one of torch's tracers must see the operations
    is_readable: bool = True  # it is no tracing tensor of torch.export or torch.func


class ImageColumn(NamedTuple):
    """One image of every sample. Sizes are numbers if all samples share them, and otherwise arrays."""

    values: SampleColumn  # as the caller passed them: a list, or a stack whose first dimension counts the samples
    sources: Sequence[Any]  # a list of the images or of the one stack, without tensor subclasses
    format: ImageFormat
    height: Value
    width: Value
    empty_frames: tuple[int, ...] = ()  # the leading dimensions of an empty batch, which `sources` replaces
    files: Sequence[LoadedImageFile] = ()  # set by `load_files`

    def replace_empty_frames(self) -> "ImageColumn":
        """Return the column of one empty tensor with a black source, whose result has the right format."""
        *frames, channels = self.format.leading_shape
        shape = (*[1] * len(frames), channels)
        source = torch.zeros((), dtype=self.format.dtype, device=self.format.device)
        format = self.format._replace(leading_shape=shape)
        return self._replace(
            sources=[source.expand(*shape, self.height, self.width)], format=format, empty_frames=tuple(frames)
        )

    def load_files(self, samples: Sequence[int | None] | None = None) -> "ImageColumn | None":
        """Return the column with its files read, or None if their dtypes differ. Errors name an entry of `samples`."""
        files = load_files(self.sources, samples)
        dtypes = {file.tensor.dtype for file in files}
        if dtypes != {torch.uint8}:  # decode records are uint8, so these pixels continue as arrays
            if len(dtypes) > 1:
                return None
            column = _describe_arrays([file.tensor.permute(1, 2, 0).numpy() for file in files])
            return column and column._replace(files=files)
        sizes = _split_shapes([(file.height, file.width) for file in files], 0)
        assert sizes is not None
        return ImageColumn(self.values, files, self.format, *sizes[:2], files=files)

    def get_tensors(self, row_ranges: Sequence[tuple[int, int]] | None = None) -> list[Tensor]:
        """Return the sources as ([samples,] [frames,] C, H, W). Rows outside (top, bottom) may be missing."""
        source_type, rank = self.format.source_type, len(self.format.leading_shape)
        if source_type is SourceType.TENSOR and 0 < rank <= 2:
            return list(self.sources)
        if source_type is SourceType.PIL:
            return list(map(adapters.from_pil, self.sources, row_ranges or itertools.repeat(None)))
        tensors = list(self.sources if source_type is SourceType.TENSOR else map(adapters.from_numpy, self.sources))
        if rank > 2:
            return [tensor.flatten(-2 - rank, -4) for tensor in tensors]
        return tensors if rank else [tensor.unsqueeze(-3) for tensor in tensors]


def _is_uniform(values: Sequence[object]) -> bool:
    return values.count(values[0]) == len(values)


def _split_shapes(shapes: list[tuple[int, ...]], axis: int) -> tuple[Value, Value, tuple[int, ...]] | None:
    """Return the dimensions `axis` and `axis + 1`, and the other dimensions, or None if those differ."""
    first = shapes[0]
    axis %= len(first)
    rest = (*first[:axis], *first[axis + 2 :])
    if first == shapes[-1] and _is_uniform(shapes):
        return first[axis], first[axis + 1], rest
    if not _is_uniform(list(map(len, shapes))):
        return None
    packed = struct.pack(f"{len(shapes) * len(first)}q", *itertools.chain.from_iterable(shapes))
    columns = np.frombuffer(packed, np.int64).reshape(len(shapes), -1).T
    if any((columns[index] != first[index]).any() for index in range(len(first)) if not axis <= index <= axis + 1):
        return None
    return columns[axis], columns[axis + 1], rest


@functools.lru_cache(maxsize=256)
def _create_tensor_format(
    output_class: type,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    device: torch.device,
    needs_grad: bool,
    is_readable: bool,
) -> ImageFormat:
    needs_torch_ops = needs_grad or not is_readable
    return ImageFormat(SourceType.TENSOR, output_class, dtype, shape, device, None, needs_torch_ops, is_readable)


def _describe_tensor(tensor: Tensor, output_class: type, leading_shape: tuple[int, ...]) -> ImageFormat:
    is_readable = type(tensor) is Tensor and not _compat.is_func_transform_active()
    needs_grad = tensor.requires_grad and torch.is_grad_enabled()
    return _create_tensor_format(output_class, tensor.dtype, leading_shape, tensor.device, needs_grad, is_readable)


def _describe_tensors(values: Any) -> ImageColumn | None:
    is_stack = type(values) is not list
    sources = [values] if is_stack else values
    output_class = type(sources[0])
    if output_class is not Tensor:
        if not issubclass(output_class, _compat.TRACING_TENSOR_TYPES):  # a subclass would intercept every later call
            sources = [tensor.as_subclass(Tensor) for tensor in sources]
        output_class = output_class if issubclass(output_class, tv_tensors.TVTensor) else Tensor
    first = sources[0]
    if len(sources) == 1:
        shape = (*first.shape,) if type(first) is Tensor else tuple(map(int, first.shape))
        return ImageColumn(
            values, sources, _describe_tensor(first, output_class, shape[is_stack:-2]), shape[-2], shape[-1]
        )
    getters = [_get_dtype, _get_is_cpu if first.is_cpu else _get_device]
    getters += [_get_requires_grad] if first.is_floating_point() else []
    sizes = _split_shapes(list(map(_get_shape, sources)), -2)
    if sizes is None or not all(_is_uniform(list(map(getter, sources))) for getter in getters):
        return None
    return ImageColumn(values, sources, _describe_tensor(first, output_class, sizes[2]), *sizes[:2])


def _describe_arrays(values: Any) -> ImageColumn | None:
    is_stack = type(values) is not list
    arrays = values[:1] if is_stack else values
    sizes = _split_shapes(list(map(_get_shape, arrays)), -2 if arrays[0].ndim == 2 else -3)
    if sizes is None or not _is_uniform(list(map(_get_dtype, arrays))):
        return None
    # None is rejected with the other unsupported dtypes.
    dtype = cast(torch.dtype, adapters.get_torch_dtype(arrays[0].dtype))
    sources = values if not is_stack else [values[..., None] if values.ndim == 3 else values]
    return ImageColumn(values, sources, ImageFormat(SourceType.ARRAY, Tensor, dtype, sizes[2] or (1,)), *sizes[:2])


def _describe_pil_images(images: list[PIL.Image.Image]) -> ImageColumn | None:
    sizes = _split_shapes(list(map(_get_size, images)), 0)
    if sizes is None or not _is_uniform(list(map(_get_mode, images))):
        return None
    channels, dtype = adapters.get_pil_format(images[0].mode)
    format = ImageFormat(SourceType.PIL, PIL.Image.Image, cast(torch.dtype, dtype), (channels,), _CPU, images[0].mode)
    return ImageColumn(images, images, format, sizes[1], sizes[0])


_FILE_FORMAT = ImageFormat(SourceType.FILE, Tensor, torch.uint8, (3,))


def describe_column(values: SampleColumn) -> ImageColumn | None:
    """Describe a list or a stack of images, or return None if their formats differ. Files are not read yet."""
    first = values[0] if type(values) is list else values
    if isinstance(first, Tensor):
        return _describe_tensors(values)
    if isinstance(first, np.ndarray):
        return _describe_arrays(values)
    assert isinstance(values, list)  # only tensors and arrays form stacks
    if isinstance(first, EncodedImage):
        return ImageColumn(values, values, _FILE_FORMAT, 0, 0)
    return _describe_pil_images(values)
