"""Changes of dtype and of class, and normalization."""

from collections.abc import Mapping
from typing import Any, override

import PIL.Image
import torch
from torchvision import tv_tensors

from torchaug_ext._runtime.eager import get_targets
from torchaug_ext._sample import adapters
from torchaug_ext._targets.flows import Flows
from torchaug_ext._trace.draw import Draw
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import Numbers, ValidatedAttribute
from torchaug_ext.transforms.base import Transform

# The first mode that matches a tensor's channel count and dtype is its default.
_MODES = ("L", "LA", "RGB", "RGBA", "I;16", "I", "F", "CMYK", "RGBX", "YCbCr", "HSV")


def _check_std(value: object) -> tuple[float, ...]:
    stds = arguments.numbers(arguments.FINITE)(value)
    if 0 in stds:
        raise ValueError("must not contain 0")
    return stds


class Normalize(Transform):
    """Subtract a mean from each channel of a float image, and divide by a standard deviation.

    A PIL image is first converted to a float tensor in [0, 1].

    Args:
        mean: One value, or one for each channel, in the image's own units.
        std: One value, or one for each channel, in the image's own units. It must not contain 0.
        inplace: Ignored, and accepted for compatibility. The input is never modified.

    Example:
        >>> T.Normalize([0.5], [0.25])(torch.tensor([[[0.0, 0.5, 1.0]]])).tolist()
        [[[-2.0, 0.0, 2.0]]]
    """

    _is_deterministic = True

    mean = ValidatedAttribute(arguments.numbers(arguments.FINITE))
    std = ValidatedAttribute(_check_std)

    def __init__(self, mean: Numbers, std: Numbers, inplace: bool = False) -> None:
        super().__init__()
        self.mean = mean
        self.std = std
        self.inplace = inplace
        if len({len(self.mean), len(self.std)} - {1}) > 1:
            raise ValueError(f"Normalize: mean and std must have the same length, got {self.mean} and {self.std}")

    @override
    def draw(self, draw: Draw) -> None:
        for single in draw.each_image():
            if single.images[0].is_pil:
                if max(self.mean) > 1:
                    single.fail(f"mean must be at most 1 for a PIL image, got {self.mean}; use ToDtype first")
                single.return_as(torch.Tensor)
                single.convert(torch.float32, scale=True)
        draw.normalize(self.mean, self.std)


def _check_dtype_or_mapping(value: object) -> Any:
    if isinstance(value, Mapping):
        return {output_class: arguments.optional(arguments.dtype)(entry) for output_class, entry in value.items()}
    return arguments.dtype(value)


class ToDtype(Transform):
    """Convert images to another dtype. Integer results are rounded, and PIL images become tensors.

    Args:
        dtype: The target dtype, or a dict of them by class, such as `{tv_tensors.Mask: torch.int64, "others": None}`.
            An entry of None means no conversion.
        scale: Whether to rescale image values to the range of the new dtype, which is [0, 1] for floats.

    Example:
        >>> T.ToDtype(torch.float32, scale=True)(torch.tensor([[[0, 255]]], dtype=torch.uint8)).tolist()
        [[[0.0, 1.0]]]
    """

    _depends_on_layout = False
    _is_deterministic = True

    dtype = ValidatedAttribute(_check_dtype_or_mapping)

    def __init__(self, dtype: torch.dtype | Mapping[type | str, torch.dtype | None], scale: bool = False) -> None:
        super().__init__()
        self.dtype = dtype
        self.scale = scale

    @override
    def draw(self, draw: Draw) -> None:
        draw.return_as_tensors()
        if type(self.dtype) is not dict:
            draw.convert(self.dtype, scale=bool(self.scale))
            return
        for single in draw.each_image():
            if draw.tracer.has_pixels and (dtype := self._get_dtype(single, single.images[0].output_class)):
                single.convert(dtype, scale=bool(self.scale))
        for target in get_targets(draw):
            if not isinstance(target, Flows):  # half precision would lose whole pixels
                target.dtype = self._get_dtype(draw, target.output_class) or target.dtype

    def _get_dtype(self, draw: Draw, output_class: type) -> torch.dtype | None:
        if output_class not in self.dtype and "others" not in self.dtype:
            draw.fail(
                f'dtype has no entry for {output_class.__name__}; add one, or "others": None to leave it as it is'
            )
        return self.dtype.get(output_class, self.dtype.get("others"))


class ConvertImageDtype(ToDtype):
    """Convert images to another dtype and rescale their values, as `ToDtype(dtype, scale=True)` does.

    Args:
        dtype: The target dtype.

    Example:
        >>> T.ConvertImageDtype(torch.uint8)(torch.tensor([[[0.0, 1.0]]])).tolist()
        [[[0, 255]]]
    """

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(dtype, scale=True)


class ToImage(Transform):
    """Convert tensors, PIL images and arrays to `tv_tensors.Image`, without scaling their values.

    Example:
        >>> import numpy as np
        >>> image = T.ToImage()(np.zeros((4, 6, 3), np.uint8))
        >>> type(image).__name__, image.shape
        ('Image', torch.Size([3, 4, 6]))
    """

    _depends_on_layout = False
    _is_deterministic = True

    @override
    def draw(self, draw: Draw) -> None:
        for single in draw.each_image():
            if single.images[0].output_class is not tv_tensors.Video:
                single.return_as(tv_tensors.Image)


class ToPureTensor(Transform):
    """Convert all `tv_tensors` of a sample to plain tensors, which discards their metadata.

    Example:
        >>> type(T.ToPureTensor()(tv_tensors.Image(torch.zeros(3, 4, 6))))
        <class 'torch.Tensor'>
    """

    _depends_on_layout = False
    _is_deterministic = True

    @override
    def draw(self, draw: Draw) -> None:
        for single in draw.each_image():
            if not single.images[0].is_pil:
                single.return_as(torch.Tensor)
        for target in get_targets(draw):
            target.output_class = torch.Tensor
            if isinstance(target, Flows):
                target.mask_class = torch.Tensor


class PILToTensor(Transform):
    """Convert PIL images to CHW tensors, without scaling their values.

    Example:
        >>> import PIL.Image
        >>> T.PILToTensor()(PIL.Image.new("RGB", (1, 1), "red")).flatten()
        tensor([255,   0,   0], dtype=torch.uint8)
    """

    _depends_on_layout = False
    _is_deterministic = True

    @override
    def draw(self, draw: Draw) -> None:
        draw.return_as_tensors()


class ToTensor(Transform):
    """Convert PIL images and NumPy arrays to CHW tensors, with 8- and 16-bit values scaled to floats in [0, 1].

    Example:
        >>> import PIL.Image
        >>> T.ToTensor()(PIL.Image.new("RGB", (1, 1), "red")).flatten()
        tensor([1., 0., 0.])
    """

    _depends_on_layout = False
    _is_deterministic = True

    @override
    def draw(self, draw: Draw) -> None:
        for single in draw.each_image():
            images = single.images[0]
            if images.is_pil or draw.tracer.settings.from_numpy:
                single.return_as(torch.Tensor)
                if images.dtype in (torch.uint8, torch.uint16):
                    single.convert(torch.get_default_dtype(), scale=True)


class ToPILImage(Transform):
    """Convert images to PIL images. Floats in [0, 1] become 8-bit values, unless `mode` is "F".

    Args:
        mode: "L", "LA", "RGB", "RGBA", "I;16", "I", "F", "CMYK", "RGBX", "YCbCr" or "HSV". None selects the first of
            these that matches the channel count and the dtype.

    Example:
        >>> image = T.ToPILImage()(torch.ones(3, 4, 6))
        >>> image.mode, image.size, image.getpixel((0, 0))
        ('RGB', (6, 4), (255, 255, 255))
    """

    _is_deterministic = True

    mode = ValidatedAttribute(arguments.one_of(None, *_MODES))

    def __init__(self, mode: str | None = None) -> None:
        super().__init__()
        self.mode = mode

    @override
    def draw(self, draw: Draw) -> None:
        for single in draw.each_image():
            images = single.images[0]
            if images.is_pil:
                continue
            if images.dtype.is_floating_point:
                single.convert(torch.float32 if self.mode == "F" else torch.uint8, scale=True)
            modes = [mode for mode in _MODES if adapters.get_pil_format(mode) == (images.channels, images.dtype)]
            if images.frames or not modes or self.mode not in (None, *modes):
                single.fail(
                    f"mode {self.mode} does not match shape {images.describe_shape()} and {images.dtype}; "
                    f"matching modes: {[] if images.frames else modes}"
                )
            single.return_as(PIL.Image.Image, self.mode or modes[0])
