"""Image files as pipeline inputs: reading them, and dividing their decoding between the native library and Pillow."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from types import MappingProxyType
from typing import NamedTuple, cast

import numpy as np
import PIL.Image
import torch

from torchaug_ext import _compat
from torchaug_ext._ir.ops import Op
from torchaug_ext._ir.plan import Allocator, OutputSpec, Plan
from torchaug_ext._memory import pool
from torchaug_ext._native import cpu_library, file_reader
from torchaug_ext._native.status import DecodeError
from torchaug_ext._sample import adapters
from torchaug_ext._sample.file_errors import ImageFileError
from torchaug_ext._sample.pillow_decoder import PillowDecoder

type Region = Sequence[int]  # the reduction, and then the top, left, height and width at that scale
type SampleFile = tuple[LoadedImageFile, int | None]  # with the sample index that its errors name


class LoadedImageFile(NamedTuple):
    """A file that was read. Its size is the one after `orientation`."""

    image: "EncodedImage"
    tensor: torch.Tensor  # the bytes of a JPEG file for the native decoder, or else read-only (3, H, W) pixels
    height: int
    width: int
    orientation: int = 1  # the EXIF orientation to apply to the bytes, or that was applied to the pixels

    def get_parameters(self) -> tuple[int, int, int, int]:
        """Return the parameters of its decode record that follow the tensor."""
        if self.tensor.ndim > 1:
            return self.height, self.width, 1, 1
        return self.height, self.width, self.orientation, int(self.image.exact)

    def is_rotated_by_default(self) -> bool:
        """Return whether it has an EXIF orientation, and the caller did not state whether to apply that."""
        return self.orientation != 1 and self.image.apply_exif_orientation is None


# By the id of their EncodedImage.
_preloaded_files: ContextVar[Mapping[int, LoadedImageFile]] = ContextVar("files", default=MappingProxyType({}))


class EncodedImage:
    """An image file, of which a pipeline decodes only the region that it reads.

    It yields RGB with Pillow's pixels, at the file's bit depth. It serves as the `loader=` of torchvision's
    datasets. The file is read each time it is used.

    Args:
        source: A path, or the bytes of a file in any format that Pillow opens.
        exact: If False, a JPEG file may be decoded at a reduced scale before a resize that shrinks it at least
            sixfold. That changes the result by less than 1 level on average.
        apply_exif_orientation: Whether to rotate the image upright. The default does so, but raises an error if a
            rotated image has boxes, masks or other targets, which could refer to either orientation.

    Example:
        >>> import io, PIL.Image
        >>> file = io.BytesIO()
        >>> PIL.Image.new("RGB", (64, 48)).save(file, "JPEG")
        >>> image = T.EncodedImage(file.getvalue())
        >>> image.size, T.CenterCrop(16)(image).shape
        ((64, 48), torch.Size([3, 16, 16]))
    """

    __slots__ = ("_decoded", "apply_exif_orientation", "exact", "source")

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes | bytearray | memoryview,
        *,
        exact: bool = True,
        apply_exif_orientation: bool | None = None,
    ) -> None:
        if type(source) is str:
            self.source: str | bytes = source
        elif isinstance(source, str | os.PathLike):
            self.source = os.fsdecode(source)
        elif isinstance(source, bytes | bytearray | memoryview):
            self.source = bytes(source)
        else:
            raise TypeError(f"EncodedImage: source must be a path or a file's bytes, got {type(source).__name__}")
        self.exact = exact
        self.apply_exif_orientation = apply_exif_orientation
        self._decoded: tuple[torch.Tensor, int] | None = None

    def __setstate__(self, state: tuple[None, dict[str, object]]) -> None:
        for name, value in {"_decoded": None, **state[1]}.items():
            setattr(self, name, value)

    @property
    def name(self) -> str:
        """The path, or the byte count in angle brackets."""
        return self.source if isinstance(self.source, str) else f"<{len(self.source)} bytes>"

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height after the orientation, in the order of a PIL image's."""
        file = self.open()
        return file.width, file.height

    def decode(self) -> torch.Tensor:
        """Return the whole image as a new tensor of shape (3, H, W). It is uint8 unless the file has more bits."""
        if self._decoded:
            return decode_files([self.open()])[0]
        if isinstance(self.source, bytes) and self.source:
            # For one file, a copy takes less time than a view of read-only memory.
            contents = torch.frombuffer(bytearray(self.source), dtype=torch.uint8)
        else:
            (contents,) = _read_files([self], [None])
        if (pixels := file_reader.decode_regular_jpeg(contents)) is not None:
            return pixels
        return decode_files(_parse_files([self], [contents], [None]), [None])[0]

    def open(self) -> LoadedImageFile:
        """Read the file. A format that the native decoder does not support is decoded at once."""
        return load_files([self], [None])[0]

    def open_with_pillow(self) -> PIL.Image.Image:
        """Return the loaded and oriented PIL image in its own mode, with its palette indices or 16-bit gray values."""
        return self.create_pillow_decoder(_read_files([self], [None])[0]).decode_image()

    def with_pixels(self, pixels: torch.Tensor, orientation: int = 1) -> "EncodedImage":
        """Return a copy for which pipelines read `pixels` instead of the file.

        Args:
            pixels: The result of `decode` or `decode_files`, with any strides. It is neither modified nor returned.
            orientation: The file's `LoadedImageFile.orientation`, which `pixels` already reflects.
        """
        image = object.__new__(EncodedImage)
        image.source, image.exact, image.apply_exif_orientation = self.source, self.exact, self.apply_exif_orientation
        image._decoded = pixels, orientation
        return image

    def create_pillow_decoder(self, contents: torch.Tensor) -> PillowDecoder:
        """Return Pillow's decoder for `contents`, the bytes that were read from `source`."""
        data = self.source if isinstance(self.source, bytes) else contents.numpy().tobytes()
        return PillowDecoder(self.name, data, self.apply_exif_orientation is None or bool(self.apply_exif_orientation))

    def __repr__(self) -> str:
        return f"EncodedImage({self.name!r})"


def _map_in_threads[Result](
    function: Callable[[int], Result], indices: Sequence[int], samples: Sequence[int | None]
) -> list[Result]:
    """Return `function(index)` for each index, from up to `torch.get_num_threads()` threads."""

    def call_for_sample(index: int) -> Result:
        try:
            return function(index)
        except ImageFileError as error:
            raise error.with_sample(samples[index]) from None

    if len(indices) < 2 or torch.get_num_threads() < 2:
        return list(map(call_for_sample, indices))
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        return list(executor.map(call_for_sample, indices))


def _read_files(images: Sequence[EncodedImage], samples: Sequence[int | None]) -> list[torch.Tensor]:
    """Return the bytes of each file."""
    from_paths = iter(file_reader.read_files([image.source for image in images if isinstance(image.source, str)]))
    contents = []
    for image, sample in zip(images, samples, strict=True):
        if isinstance(image.source, str):
            result = next(from_paths)
        elif not image.source:
            result = file_reader.EMPTY_FILE
        else:
            result = adapters.as_tensor(np.frombuffer(image.source, np.uint8))
        if isinstance(result, str):
            raise ImageFileError.about(image.name, result, sample)
        contents.append(result)
    return contents


def _wrap_pixels(image: EncodedImage, pixels: torch.Tensor, orientation: int) -> LoadedImageFile:
    _, height, width = pixels.shape
    return LoadedImageFile(image, pixels, height, width, orientation)


def _parse_files(
    images: Sequence[EncodedImage], contents: list[torch.Tensor], samples: Sequence[int | None]
) -> list[LoadedImageFile]:
    """Read each file's header, and decode with Pillow those that the native decoder does not support."""
    heights, widths, orientations = file_reader.read_jpeg_headers(contents)
    files = list(map(LoadedImageFile, images, contents, heights, widths))

    def apply_orientation(index: int, orientation: int) -> None:
        image, tensor, height, width, _ = files[index]
        if image.apply_exif_orientation is None or image.apply_exif_orientation:
            size = (width, height) if orientation > 4 else (height, width)
            files[index] = LoadedImageFile(image, tensor, *size, orientation)

    def parse_with_pillow(index: int) -> None:
        image, tensor, height, _, _ = files[index]
        decoder = image.create_pillow_decoder(tensor)
        if not height:
            files[index] = _wrap_pixels(image, *decoder.decode_pixels())
        else:
            apply_orientation(index, decoder.read_orientation())

    for index, orientation in enumerate(orientations):
        if orientation > 1:
            apply_orientation(index, orientation)
    if not all(orientations):
        _map_in_threads(parse_with_pillow, [index for index, value in enumerate(orientations) if not value], samples)
    return files


def load_files(images: Sequence[EncodedImage], samples: Sequence[int | None] | None = None) -> list[LoadedImageFile]:
    """Read the files and their headers without the GIL. Pillow decodes, in threads, what the native decoder cannot.

    Args:
        images: The files.
        samples: The sample index that an `ImageFileError` names for each file. By default, its index in `images`.
    """
    samples = range(len(images)) if samples is None else samples
    preloaded = _preloaded_files.get()
    files = [_wrap_pixels(image, *image._decoded) if image._decoded else preloaded.get(id(image)) for image in images]
    unread = [index for index, file in enumerate(files) if file is None]
    if unread:
        images, samples = [images[index] for index in unread], [samples[index] for index in unread]
        for index, file in zip(unread, _parse_files(images, _read_files(images, samples), samples), strict=True):
            files[index] = file
    return cast(list[LoadedImageFile], files)


@contextlib.contextmanager
def preload_files(images: Sequence[object]) -> Iterator[None]:
    """Load the files among one value of each sample as a batch. Within the context, `load_files` reuses them."""
    by_sample = {sample: image for sample, image in enumerate(images) if isinstance(image, EncodedImage)}
    files = load_files(list(by_sample.values()), list(by_sample))
    token = _preloaded_files.set({id(file.image): file for file in files})
    try:
        yield
    finally:
        _preloaded_files.reset(token)


def decode_files(files: Sequence[LoadedImageFile], samples: Sequence[int | None] | None = None) -> list[torch.Tensor]:
    """Return each whole image as a new contiguous tensor of shape (3, H, W). `samples` is as for `load_files`."""
    samples = range(len(files)) if samples is None else samples
    encoded = [(file, sample) for file, sample in zip(files, samples, strict=True) if file.tensor.ndim == 1]
    regions = [(1, 0, 0, file.height, file.width) for file, _ in encoded]
    decoded = iter(decode_regions(encoded, regions, pool.allocate))
    return [
        next(decoded) if file.tensor.ndim == 1 else file.tensor.clone(memory_format=torch.contiguous_format)
        for file in files
    ]


def decode_with_pillow(files: Sequence[SampleFile]) -> list[torch.Tensor]:
    """Return the read-only pixels of each whole image, without the native decoder."""

    def decode(index: int) -> torch.Tensor:
        file = files[index][0]
        if file.tensor.ndim > 1:
            return file.tensor
        return file.image.create_pillow_decoder(file.tensor).decode_pixels().pixels

    return _map_in_threads(decode, range(len(files)), [sample for _, sample in files])


def decode_natively(
    files: Sequence[LoadedImageFile], regions: Sequence[Region], outputs: list[torch.Tensor], isa: str | None = None
) -> None:
    """Decode a region of each JPEG file into `outputs` in one native call. Raise `DecodeError` if one is rejected."""
    records: list[float] = []
    for index, (file, (reduction, top, left, height, width)) in enumerate(zip(files, regions, strict=True)):
        records += Op.DECODE, 0, 5, index, file.height, file.width, file.orientation, reduction
        records += Op.CROP, 0, 4, top, left, height, width, Op.STORE, 0, 2, index, -1
    plan = Plan(np.array(records, np.float64), [file.tensor for file in files], [], [], "cpu")
    cpu_library.run(plan, outputs, isa or cpu_library.get_isa())


def recover_with_pillow(file: LoadedImageFile, rejection: DecodeError, reduction: int = 1) -> torch.Tensor:
    """Return Pillow's pixels for a file that the native decoder rejected. An error names the damage if it is known."""
    try:
        return file.image.create_pillow_decoder(file.tensor).decode_pixels(reduction).pixels
    except ImageFileError as error:
        raise ImageFileError.about(error.name, rejection.reason if rejection.is_damage else error.reason) from None


def _decode_separately(files: Sequence[SampleFile], regions: Sequence[Region], outputs: list[torch.Tensor]) -> None:
    """Fill `outputs` with one call for each file, and with Pillow's pixels where the native decoder rejects it."""

    def decode(index: int) -> DecodeError | None:
        file, (reduction, top, left, height, width) = files[index][0], regions[index]
        try:
            decode_natively([file], [regions[index]], [outputs[index]])
            return None
        except DecodeError as rejection:
            pixels = recover_with_pillow(file, rejection, reduction)
            np.copyto(outputs[index].numpy(), pixels.numpy()[:, top : top + height, left : left + width])
            return rejection

    errors = _map_in_threads(decode, range(len(files)), [sample for _, sample in files])
    for (file, _), error in zip(files, errors, strict=True):
        if error and error.is_damage:
            message = f"damaged image file {file.image.name}: {error.reason}; using the pixels that Pillow recovered"
            warnings.warn(message, stacklevel=1)


def decode_regions(files: Sequence[SampleFile], regions: Sequence[Region], allocate: Allocator) -> list[torch.Tensor]:
    """Return the pixels of a region of each JPEG file."""
    outputs = [allocate(OutputSpec((3, *region[3:]), torch.uint8, channels_last=False)) for region in regions]
    try:
        if files:
            decode_natively([file for file, _ in files], regions, outputs)
    except DecodeError:
        _decode_separately(files, regions, outputs)
    return outputs


# torchvision's dataset wrappers query an image's size.
_compat.register_size_query(EncodedImage, lambda image: list(image.size[::-1]))
