"""Crops, flips, padding and resizing."""

import math
from collections.abc import Sequence
from typing import Any, override

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.geometry import Fill, KeypointPairs
from torchaug_ext._ir.ops import PadMode
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Distribution
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, InterpolationArg, RangeArg, SizeArg, ValidatedAttribute
from torchaug_ext.transforms.base import RandomlyApplied, Transform, draw_filter

BOX_ATTEMPTS = 10


class _Flip(RandomlyApplied):
    _is_vertical: bool

    keypoint_pairs = ValidatedAttribute(arguments.optional(arguments.keypoint_pairs))

    def __init__(self, p: FloatArg = 0.5, *, keypoint_pairs: KeypointPairs | None = None) -> None:
        super().__init__(p)
        self.keypoint_pairs = keypoint_pairs

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"keypoint_pairs": state.get("keypoint_pairs")})  # 0.2.0 has none

    @override
    def draw_chosen(self, draw: Draw) -> None:
        draw.flip(vertical=self._is_vertical, keypoint_pairs=self.keypoint_pairs)


class RandomHorizontalFlip(_Flip):
    """Mirror the sample left to right with probability `p`.

    Args:
        p: The probability of a flip, in [0, 1].
        keypoint_pairs: The pairs of keypoint indices that a flip swaps, such as those of the two eyes. By default, a
            pose of COCO's 17 keypoints swaps COCO's pairs, and `KeyPoints` swap none.

    Example:
        >>> T.RandomHorizontalFlip(p=1)(torch.tensor([[[1, 2, 3]]], dtype=torch.uint8)).tolist()
        [[[3, 2, 1]]]
    """

    _is_vertical = False


class RandomVerticalFlip(_Flip):
    """Mirror the sample top to bottom with probability `p`.

    Args:
        p: The probability of a flip, in [0, 1].
        keypoint_pairs: The pairs of keypoint indices that a flip swaps, as for `RandomHorizontalFlip`.

    Example:
        >>> T.RandomVerticalFlip(p=1)(torch.tensor([[[1, 2], [3, 4]]], dtype=torch.uint8)).tolist()
        [[[3, 4], [1, 2]]]
    """

    _is_vertical = True


def _check_resize_size(value: object) -> Any:
    if isinstance(value, Distribution):
        return arguments.size(value)
    sides = arguments.numbers(arguments.SIDE, 1, 2, each=arguments.number)(value)
    return sides if len(sides) == 1 else arguments.size(sides)


def fit_sides(side: Value, limit: int | None, height: Value, width: Value) -> tuple[Value, Value]:
    """Return the size whose shorter side is `side` and whose longer side is at most `limit`. One may be None."""
    short, long = v.minimum(height, width), v.maximum(height, width)
    if side is not None:
        short, long = side, side * long // short
    if limit is not None:
        is_limited = side is None or long > limit
        short = v.where(is_limited, v.maximum(limit * short // long, 1), short)
        long = v.where(is_limited, limit, long)
    return v.where(width <= height, long, short), v.where(width <= height, short, long)


class Resize(Transform):
    """Resize to a given size, or resize the shorter side and keep the aspect ratio.

    Args:
        size: (height, width), or the length of the shorter side, in pixels, at least 1. With None, the longer side
            becomes `max_size`.
        interpolation: "nearest", "nearest-exact", "bilinear", "bicubic", "lanczos", "box" or "hamming", as a name, an
            `InterpolationMode` or Pillow's code. A list selects one at random for each sample.
        max_size: The limit of the longer side, in pixels. It must exceed `size`, which must be one number or None.
        antialias: Whether to low-pass filter when downscaling.

    Example:
        >>> T.Resize(10)(torch.zeros(3, 20, 30)).shape
        torch.Size([3, 10, 15])
    """

    _is_deterministic = True

    size = ValidatedAttribute(arguments.optional(_check_resize_size))
    interpolation = ValidatedAttribute(arguments.interpolation())
    max_size = ValidatedAttribute(arguments.optional(arguments.SIDE.check))

    def __init__(
        self,
        size: SizeArg | None,
        interpolation: InterpolationArg = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        super().__init__()
        self.size = size
        self.interpolation = interpolation
        self.max_size = max_size
        self.antialias = antialias
        self._validate_size_and_limit()

    def _validate_size_and_limit(self) -> None:
        size, limit = self.size, self.max_size
        if size is None and limit is None:
            raise ValueError("Resize: needs size, max_size or both, got None for both")
        if (
            type(size) is tuple
            and limit is not None
            and (len(size) == 2 or (isinstance(size[0], int) and limit <= size[0]))
        ):
            raise ValueError(
                f"Resize: max_size must be above a size that is one number, got max_size={limit} and size={size}"
            )

    @override
    def draw(self, draw: Draw) -> None:
        self._validate_size_and_limit()
        target = tuple(map(draw.value, self.size)) if type(self.size) is tuple else draw.value(self.size)
        target = target if type(target) is tuple else (target,)
        filter = draw_filter(draw, self.interpolation)
        for single in draw.each_image():
            height, width = target if len(target) == 2 else fit_sides(target[0], self.max_size, *single.size)
            single.resize(height, width, filter, bool(self.antialias))


class CenterCrop(Transform):
    """Crop the center. A smaller image is padded with zeros first.

    Args:
        size: (height, width) of the crop, or one side for both, in pixels, at least 1.

    Example:
        >>> T.CenterCrop(2)(torch.arange(16, dtype=torch.uint8).view(1, 4, 4)).tolist()
        [[[5, 6], [9, 10]]]
    """

    _is_deterministic = True

    size = ValidatedAttribute(arguments.size)

    def __init__(self, size: SizeArg) -> None:
        super().__init__()
        self.size = size

    @override
    def draw(self, draw: Draw) -> None:
        crop_height, crop_width = draw.pair(self.size)
        for single in draw.each_image():
            height, width = single.size
            if smaller := single.restrict((crop_height > height) | (crop_width > width)):
                padding_y, padding_x = v.maximum(crop_height - height, 0), v.maximum(crop_width - width, 0)
                smaller.pad(padding_x // 2, padding_y // 2, (padding_x + 1) // 2, (padding_y + 1) // 2)
                height, width = single.size
            single.crop(
                v.rounded((height - crop_height) / 2), v.rounded((width - crop_width) / 2), crop_height, crop_width
            )


def _draw_padding(draw: Draw, padding: SizeArg) -> Any:
    return (draw.value(padding),) * 4 if isinstance(padding, Distribution) else padding


def _pad_or_crop(draw: Draw, sides: Sequence[Value], mode: PadMode, fill: Fill) -> None:
    """Pad by (left, top, right, bottom). A negative amount crops."""
    left, top, right, bottom = (v.maximum(-side, 0) for side in sides)
    if trimmed := draw.restrict(left + top + right + bottom > 0):
        for single in trimmed.each_image():
            height, width = single.size
            is_empty = (top + bottom >= height) | (left + right >= width)
            single.fail_where(
                is_empty, "negative padding must leave at least one pixel of a {}x{} image", height, width
            )
            single.crop(top, left, height - top - bottom, width - left - right)
    draw.pad(sides[0] + left, sides[1] + top, sides[2] + right, sides[3] + bottom, mode, fill)


class Pad(Transform):
    """Pad the borders.

    Args:
        padding: One amount for all sides, (left and right, top and bottom), or (left, top, right, bottom), in pixels. A
            negative amount crops.
        fill: The value of constant padding, in the image's own units: a number, one for each channel, or a dict of
            those by class, such as `{tv_tensors.Mask: 255, "others": 0}`.
        padding_mode: "constant", "edge", "reflect" or "symmetric".

    Example:
        >>> T.Pad((2, 0), padding_mode="reflect")(torch.tensor([[[1, 2, 3]]], dtype=torch.uint8)).tolist()
        [[[3, 2, 1, 2, 3, 2, 1]]]
    """

    _is_deterministic = True

    padding = ValidatedAttribute(arguments.padding)
    fill = ValidatedAttribute(arguments.fill)
    padding_mode = ValidatedAttribute(arguments.pad_mode)

    def __init__(self, padding: SizeArg, fill: Fill = 0, padding_mode: str = "constant") -> None:
        super().__init__()
        self.padding = padding
        self.fill = fill
        self.padding_mode = padding_mode

    @override
    def draw(self, draw: Draw) -> None:
        _pad_or_crop(draw, _draw_padding(draw, self.padding), arguments.PAD_MODES[self.padding_mode], self.fill)


class RandomCrop(Transform):
    """Crop at a uniformly random position, after optional padding.

    Args:
        size: (height, width) of the crop, or one side for both, in pixels, at least 1.
        padding: The padding before the crop, in pixels, as for `Pad`.
        pad_if_needed: Whether to pad an image that is smaller than the crop. Otherwise that is an error.
        fill: The value of constant padding, as for `Pad`.
        padding_mode: "constant", "edge", "reflect" or "symmetric".

    Example:
        >>> T.RandomCrop(2)(torch.arange(16, dtype=torch.uint8).view(1, 4, 4), seed=0).tolist()
        [[[8, 9], [12, 13]]]
    """

    size = ValidatedAttribute(arguments.size)
    padding = ValidatedAttribute(arguments.optional(arguments.padding))
    fill = ValidatedAttribute(arguments.fill)
    padding_mode = ValidatedAttribute(arguments.pad_mode)

    def __init__(
        self,
        size: SizeArg,
        padding: SizeArg | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: str = "constant",
    ) -> None:
        super().__init__()
        self.size = size
        self.padding = padding
        self.pad_if_needed = pad_if_needed
        self.fill = fill
        self.padding_mode = padding_mode

    @override
    def draw(self, draw: Draw) -> None:
        crop_height, crop_width = draw.pair(self.size)
        sides = _draw_padding(draw, self.padding)
        if self.pad_if_needed:
            left, top, right, bottom = sides or (0, 0, 0, 0)
            height, width = draw.size
            padding_y = v.maximum(crop_height - (height + top + bottom), 0)
            padding_x = v.maximum(crop_width - (width + left + right), 0)
            sides = left + padding_x, top + padding_y, right + padding_x, bottom + padding_y
        if sides:
            _pad_or_crop(draw, sides, arguments.PAD_MODES[self.padding_mode], self.fill)

        height, width = draw.size
        message = "cannot crop {}x{} from an image of {}x{}; pad_if_needed=True would pad it"
        draw.fail_where((crop_height > height) | (crop_width > width), message, crop_height, crop_width, height, width)
        draw.crop(draw.integer(0, height - crop_height), draw.integer(0, width - crop_width), crop_height, crop_width)


def draw_sides(draw: Draw, area: Value, scale: RangeArg, ratio: RangeArg) -> tuple[Value, Value]:
    """Sample the sides of a box with a fraction `scale` of `area`. The second is `ratio` times the first.

    A range of ratios is sampled log-uniformly.
    """
    area = area * draw.value(scale)
    ratio = v.exp(draw.uniform(math.log(ratio[0]), math.log(ratio[1]))) if type(ratio) is tuple else draw.value(ratio)
    first = v.sqrt(area / ratio)
    return v.rounded(first), v.rounded(first * ratio)


class RandomResizedCrop(Transform):
    """Crop a region of random area and aspect ratio, and resize it to `size`.

    If none of ten attempts fits the image, it takes the largest central crop whose aspect ratio is in range.

    Args:
        size: (height, width) of the output, or one side for both, in pixels, at least 1.
        scale: The range of the crop's area, as a fraction of the image's, at least 0.
        ratio: The range of the crop's width divided by its height, above 0. It is sampled log-uniformly.
        interpolation: The resampling filter, as for `Resize`.
        antialias: Whether to low-pass filter when downscaling.

    Example:
        >>> T.RandomResizedCrop(8, scale=(0.5, 1.0))(torch.zeros(3, 20, 30)).shape
        torch.Size([3, 8, 8])
    """

    size = ValidatedAttribute(arguments.size)
    scale = ValidatedAttribute(arguments.interval(arguments.NON_NEGATIVE))
    ratio = ValidatedAttribute(arguments.interval(arguments.POSITIVE))
    interpolation = ValidatedAttribute(arguments.interpolation())

    def __init__(
        self,
        size: SizeArg,
        scale: RangeArg = (0.08, 1.0),
        ratio: RangeArg = (3 / 4, 4 / 3),
        interpolation: InterpolationArg = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        super().__init__()
        self.size = size
        self.scale = scale
        self.ratio = ratio
        self.interpolation = interpolation
        self.antialias = antialias

    def _draw_box(self, draw: Draw) -> Sequence[Value]:
        """Return whether an attempt fits, and the height and the width of the first that does."""
        height, width = draw.size

        def propose(attempt: Draw) -> tuple[Value, Value, Value]:
            crop_height, crop_width = self.propose_box(attempt, height * width)
            fits = (crop_height > 0) & (crop_height <= height) & (crop_width > 0) & (crop_width <= width)
            return fits, crop_height, crop_width

        return draw.retry(BOX_ATTEMPTS, propose)

    @override
    def draw(self, draw: Draw) -> None:
        height, width = draw.size
        fits, crop_height, crop_width = self._draw_box(draw)
        all_fit = v.all_true(fits)
        if not all_fit:
            low, high = (
                self.ratio if type(self.ratio) is tuple else (crop_width / v.maximum(crop_height, 1) + 1e-9,) * 2
            )
            crop_height = v.where(fits, crop_height, v.clip(v.rounded(width / low), 1, height))
            crop_width = v.where(fits, crop_width, v.clip(v.rounded(height * high), 1, width))
        top, left = draw.integer(0, height - crop_height), draw.integer(0, width - crop_width)
        if not all_fit:
            top, left = v.where(fits, top, (height - crop_height) // 2), v.where(fits, left, (width - crop_width) // 2)
        draw.crop(top, left, crop_height, crop_width)
        draw.resize(*draw.pair(self.size), draw_filter(draw, self.interpolation), bool(self.antialias))

    def propose_box(self, draw: Draw, area: Value) -> tuple[Value, Value]:
        """Sample the crop's height and width for one attempt."""
        return draw_sides(draw, area, self.scale, self.ratio)
