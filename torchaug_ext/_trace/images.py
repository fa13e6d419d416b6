"""The state of one image during a trace."""

import math

import PIL.Image
from torch import Tensor

from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.fragment import Conversion, Store
from torchaug_ext._ir.geometry import GeometryObserver
from torchaug_ext._sample.adapters import PADDED_MODES, PALETTE_MODES
from torchaug_ext._sample.images import ImageFormat, SourceType
from torchaug_ext._sample.tree import Node

type Normalization = tuple[tuple[float, ...], tuple[float, ...]]  # the means and the standard deviations

MIN_SUSPECT_SIDE = 8  # an image with this many channels may have another layout than the expected one


class ImageState:
    """The format and size that the operations recorded so far give an image. Only values may be symbolic."""

    observers: tuple[GeometryObserver, ...] = ()
    mask_key: str | None = None  # the key of a mask, under which this unlabeled image was found
    is_pinned = False  # it will be blended into an image that has targets, so it must not move

    def __init__(self, node: Node) -> None:
        self.node = node  # receives the result

    def reset(self, source_index: int, buffer: int, format: ImageFormat, height: Value, width: Value) -> None:
        """Start from source number `source_index`, which has this format and size."""
        self.source_index, self.buffer, self.height, self.width = source_index, buffer, height, width
        self.output_class, self.dtype, self.device, self.mode = (
            format.output_class,
            format.dtype,
            format.device,
            format.mode,
        )
        self.is_pil = format.source_type is SourceType.PIL  # torchvision would pass it to Pillow
        self.is_flat = not format.leading_shape  # a tensor without a channel dimension
        self.frames, self.channels = format.leading_shape[:-1], (format.leading_shape or (1,))[-1]
        # Whether the result differs from the source. Arrays and files always become tensors.
        self.is_modified: Value = format.source_type >= SourceType.ARRAY
        # The values span [0, max_value], or the caller's unchecked range if that is None, before `normalizations`.
        self.max_value: float | None = None
        self.normalizations: tuple[Normalization, ...] = ()
        self.conversion: Conversion | None = None
        self.holds_indices = format.mode in PALETTE_MODES  # also after it has become a tensor
        self.unchecked_layout = (format.source_type, height, width) if self.channels >= MIN_SUSPECT_SIDE else None

    def describe_shape(self) -> tuple[int, ...]:
        """Return the shape, for messages."""
        return (*self.frames, self.channels, self.height, self.width)

    def set_output_class(self, output_class: type, mode: str | None) -> None:
        """Return the image as another class. Between tensor classes that needs no copy."""
        if self.is_pil or output_class is PIL.Image.Image or (self.is_flat and output_class is not Tensor):
            self.is_modified, self.is_flat = True, False
        self.output_class, self.mode, self.is_pil = output_class, mode, output_class is PIL.Image.Image

    def is_padded(self) -> bool:
        """Return whether the result has Pillow's unused fourth channel."""
        return self.is_pil and self.mode in PADDED_MODES

    def create_store(self, channels_last: bool) -> Store:
        """Return the store of its result. Several frame dimensions are stored as one."""
        frames = (math.prod(self.frames),) if self.frames else ()
        leading_shape = (*frames, 4 if self.is_padded() else self.channels)
        conversion = self.conversion if self.dtype.is_floating_point and not self.is_pil else None
        return Store(
            self.buffer, leading_shape, self.height, self.width, self.dtype, channels_last or self.is_pil, conversion
        )
