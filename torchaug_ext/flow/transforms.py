"""RAFT's augmentations."""

from collections.abc import Sequence
from typing import Any, override

from torch import Tensor

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.ops import PadMode
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Limits
from torchaug_ext.flow.samples import FlowTransform
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, InterpolationArg, RangeArg, SizeArg, ValidatedAttribute
from torchaug_ext.transforms.base import RandomlyApplied
from torchaug_ext.transforms.color import ColorJitter
from torchaug_ext.transforms.erasing import draw_patch
from torchaug_ext.transforms.scales import Resizing
from torchaug_ext.transforms.views import draw_asymmetrically

_EXPONENT = Limits(-16, 16)
_MAX_TRACED_RECTANGLES = 8
_MARGIN = Limits(0, 2**20, is_integer=True)


class AsymmetricColorJitter(FlowTransform, ColorJitter):
    """A `ColorJitter` whose parameters are sampled for each frame with probability `p`, and otherwise shared.

    Args:
        brightness: The range of the brightness factor, at least 0. A number x means (max(0, 1 - x), 1 + x).
        contrast: The range of the contrast factor, in the same form.
        saturation: The range of the saturation factor, in the same form.
        hue: The range of the hue shift, in turns of the color wheel, in [-0.5, 0.5]. A number x means (-x, x).
        p: The probability of independent parameters, in [0, 1].

    Example:
        >>> frame = torch.full((3, 1, 1), 100, dtype=torch.uint8)
        >>> first, second, _, _ = T.flow.AsymmetricColorJitter(0.4, p=1)(frame, frame, None, None, seed=0)
        >>> first[0].item(), second[0].item()
        (90, 71)
    """

    p = ValidatedAttribute(arguments.probability)

    def __init__(
        self,
        brightness: RangeArg = 0,
        contrast: RangeArg = 0,
        saturation: RangeArg = 0,
        hue: RangeArg = 0,
        p: FloatArg = 0.2,
    ) -> None:
        super().__init__(brightness, contrast, saturation, hue)
        self.p = p

    @override
    def draw(self, draw: Draw) -> None:
        draw_asymmetrically(draw, self.p, super().draw)


class RandomResizeAndCrop(FlowTransform, Resizing):
    """Resize by a random factor and crop at a random position, as RAFT does. Only the cropped pixels are computed.

    Args:
        crop_size: (height, width) of the output, or one side for both, in pixels, at least 1.
        min_scale: The lower bound of the factor's base-2 logarithm, in [-16, 16].
        max_scale: The upper bound, from `min_scale` to 16.
        stretch_prob: The probability that each axis gets an additional, independent factor, in [0, 1].
        resize_prob: The probability of the resize, in [0, 1]. Frames smaller than the crop are always resized.
        max_stretch: The largest magnitude of the additional factor's base-2 logarithm, in [0, 4].
        size_margin: The factors are raised until the frames exceed the crop by this many pixels. At least 0.
        crop_margin: (vertical, horizontal), in pixels, at least 0. The range of the crop's offset is extended by this
            much at the bottom and on both sides, and the offset is then clamped, which favors the edges. RAFT uses (20,
            50) for sparse flow.
        scatter: Whether to move each valid vector to one pixel instead of interpolating, as RAFT does with sparse flow.
            Of vectors that collide, the one nearest to the pixel's center is kept.
        interpolation: The resampling filter of the frames, as for `Resize`.
        antialias: Whether to low-pass filter the frames when downscaling.

    Example:
        >>> frame, flow = torch.zeros(3, 40, 60), torch.ones(2, 40, 60)
        >>> double = T.flow.RandomResizeAndCrop(32, min_scale=1, max_scale=1, stretch_prob=0, resize_prob=1)
        >>> _, _, flow, _ = double(frame, frame, flow, None)
        >>> flow.shape, flow[:, 0, 0].tolist()
        (torch.Size([2, 32, 32]), [2.0, 2.0])
    """

    crop_size = ValidatedAttribute(arguments.size)
    min_scale = ValidatedAttribute(arguments.number(_EXPONENT))
    max_scale = ValidatedAttribute(arguments.number(_EXPONENT))
    stretch_prob = ValidatedAttribute(arguments.probability)
    resize_prob = ValidatedAttribute(arguments.probability)
    max_stretch = ValidatedAttribute(arguments.number(Limits(0, 4)))
    size_margin = ValidatedAttribute(_MARGIN.check)
    crop_margin = ValidatedAttribute(arguments.numbers(_MARGIN, 2))

    def __init__(
        self,
        crop_size: SizeArg,
        min_scale: FloatArg = -0.2,
        max_scale: FloatArg = 0.5,
        stretch_prob: FloatArg = 0.8,
        *,
        resize_prob: FloatArg = 0.8,
        max_stretch: FloatArg = 0.2,
        size_margin: int = 8,
        crop_margin: Sequence[int] = (0, 0),
        scatter: bool = False,
        interpolation: InterpolationArg = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        super().__init__(interpolation, antialias)
        self.crop_size = crop_size
        self.min_scale = min_scale
        self.max_scale = max_scale
        self.stretch_prob = stretch_prob
        self.resize_prob = resize_prob
        self.max_stretch = max_stretch
        self.size_margin = size_margin
        self.crop_margin = crop_margin
        self.scatter = scatter
        if isinstance(min_scale, int | float) and isinstance(max_scale, int | float) and min_scale > max_scale:
            raise ValueError(
                f"RandomResizeAndCrop: min_scale must be at most max_scale, got {min_scale} and {max_scale}"
            )

    @override
    def draw(self, draw: Draw) -> None:
        (height, width), (crop_height, crop_width) = draw.size, draw.pair(self.crop_size)
        exponent = draw.uniform(draw.value(self.min_scale), draw.value(self.max_scale))
        stretch = draw.value(self.max_stretch) * draw.coin(draw.value(self.stretch_prob))
        min_factor = v.maximum((crop_height + self.size_margin) / height, (crop_width + self.size_margin) / width)
        resizes = draw.coin(draw.value(self.resize_prob)) | (height < crop_height) | (width < crop_width)
        height, width = (
            v.where(
                resizes,
                v.rounded(side * v.maximum(2 ** (exponent + draw.uniform(-stretch, stretch)), min_factor)),
                side,
            )
            for side in (height, width)
        )
        self.resize(draw, height, width, scatter_flow=bool(self.scatter))

        margin_y, margin_x = self.crop_margin
        top = v.minimum(draw.integer(0, height - crop_height + margin_y), height - crop_height)
        left = v.clip(draw.integer(-margin_x, width - crop_width + margin_x), 0, width - crop_width)
        draw.crop(top, left, crop_height, crop_width)


def _check_erase_value(value: object) -> Any:
    if isinstance(value, str) and value not in ("mean", "random"):
        raise ValueError('must be "mean", "random", a number, or one for each channel')
    return value if isinstance(value, str) else arguments.pixel_values(value)


class RandomErasing(FlowTransform, RandomlyApplied):
    """Overwrite random rectangles of the second frame with probability `p`. The flow and its mask are not changed.

    Args:
        p: The probability of erasing any rectangle, in [0, 1].
        scale: The range of a rectangle's area, as a fraction of the frame's, in [0, 1]. With None, `sides` applies.
        ratio: The range of a rectangle's height divided by its width, above 0. It applies only with `scale`.
        value: "mean" for the frame's mean color, "random" for noise, or a number or one for each channel in the frame's
            own units.
        max_erase: The largest number of rectangles, in [1, 1000]. The smallest is 1.
        sides: The inclusive range of a rectangle's sides, in pixels, at least 1. As in RAFT, a rectangle starts
            anywhere and is clipped to the frame.

    Example:
        >>> frame = torch.ones(3, 8, 8)
        >>> erase = T.flow.RandomErasing(p=1, scale=(0.25, 0.25), ratio=(1, 1), value=0, max_erase=1)
        >>> first, second, _, _ = erase(frame, frame, None, None)
        >>> first.mean().item(), second.mean().item()
        (1.0, 0.75)
    """

    scale = ValidatedAttribute(arguments.optional(arguments.interval(arguments.FRACTION)))
    ratio = ValidatedAttribute(arguments.interval(arguments.POSITIVE))
    value = ValidatedAttribute(_check_erase_value)
    max_erase = ValidatedAttribute(Limits(1, 1000, is_integer=True).check)
    sides = ValidatedAttribute(arguments.interval(arguments.SIDE))

    def __init__(
        self,
        p: FloatArg = 0.5,
        scale: RangeArg | None = None,
        ratio: RangeArg = (0.3, 3.3),
        value: arguments.Numbers | str = "mean",
        *,
        max_erase: int = 2,
        sides: RangeArg = (50, 99),
    ) -> None:
        super().__init__(p)
        self.scale = scale
        self.ratio = ratio
        self.value = value
        self.max_erase = max_erase
        self.sides = sides

    @override
    def draw(self, draw: Draw) -> None:
        if len(draw.images) < 2:
            draw.fail(f"needs the two frames as separate images, got {len(draw.images)}", TypeError)
        super().draw(draw)

    @override
    def draw_chosen(self, draw: Draw) -> None:
        second = draw.frame(1)
        count = second.integer(1, self.max_erase)
        # A trace has a branch for each count, so its size is quadratic in max_erase.
        for candidate in range(1, self.max_erase + 1) if self.max_erase <= _MAX_TRACED_RECTANGLES else [int(count)]:
            if branch := second.restrict(count == candidate):
                self._erase_rectangles(branch, candidate)

    def _erase_rectangles(self, second: Draw, count: int) -> None:
        rectangles = [self._draw_rectangle(second) for _ in range(count)]
        if self.value == "mean":
            second.erase_with_mean(rectangles)
            return
        for rectangle in rectangles:
            if self.value == "random":
                second.erase_with_noise(*rectangle)
            else:
                second.erase(*rectangle, self.value)

    def _draw_rectangle(self, draw: Draw) -> tuple[Value, Value, Value, Value]:
        if self.scale is not None:
            return draw_patch(draw, self.scale, self.ratio)
        height, width = draw.size
        top, left = draw.integer(0, height - 1), draw.integer(0, width - 1)
        crop_height, crop_width = (
            draw.integer(*map(int, self.sides)) if type(self.sides) is tuple else draw.value(self.sides) for _ in "hw"
        )
        return top, left, v.minimum(crop_height, height - top), v.minimum(crop_width, width - left)


class PadToMultiple(FlowTransform):
    """Repeat the edges until both sides are multiples of `multiple`, for evaluation. The padded flow is invalid.

    Args:
        multiple: The divisor of the padded sides, in pixels, at least 1.
        mode: "sintel" pads the height at the top and the bottom, and "kitti" only at the bottom. The width is always
            padded on both sides.

    Example:
        >>> pad, frame = T.flow.PadToMultiple(8), torch.rand(3, 436, 1020)
        >>> padded, _ = pad(frame, frame)
        >>> padded.shape[-2:], torch.equal(pad.unpad(padded, (436, 1020)), frame)
        (torch.Size([440, 1024]), True)
    """

    _is_deterministic = True

    multiple = ValidatedAttribute(arguments.SIDE.check)
    mode = ValidatedAttribute(arguments.one_of("sintel", "kitti"))

    def __init__(self, multiple: int = 8, mode: str = "sintel") -> None:
        super().__init__()
        self.multiple = multiple
        self.mode = mode

    def _compute_padding(self, height: int, width: int) -> tuple[int, int, int, int]:
        margin_y, margin_x = -height % self.multiple, -width % self.multiple
        top = margin_y // 2 if self.mode == "sintel" else 0
        return margin_x // 2, top, margin_x - margin_x // 2, margin_y - top

    @override
    def draw(self, draw: Draw) -> None:
        draw.pad(*self._compute_padding(*draw.size), PadMode.EDGE)

    def unpad(self, padded: Tensor, size: Sequence[int]) -> Tensor:
        """Remove the padding from a tensor, such as a predicted flow.

        Args:
            padded: A tensor of shape (..., H, W) with the padded size.
            size: (height, width) before padding, in pixels.
        """
        height, width = size
        left, top, right, bottom = self._compute_padding(height, width)
        if padded.shape[-2:] != (top + height + bottom, left + width + right):
            raise ValueError(f"PadToMultiple: an image of {height}x{width} does not pad to {tuple(padded.shape)}")
        return padded[..., top : top + height, left : left + width]
