"""Random erasing."""

from typing import Any, override

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Value
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Limits
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, Numbers, RangeArg, ValidatedAttribute
from torchaug_ext.transforms.base import RandomlyApplied
from torchaug_ext.transforms.geometry import BOX_ATTEMPTS, draw_sides


def _check_erase_value(value: object) -> Any:
    if isinstance(value, str) and value != "random":
        raise ValueError('must be a number, one for each channel, or "random"')
    return value if isinstance(value, str) else arguments.pixel_values(value)


def draw_patch(draw: Draw, scale: RangeArg, ratio: RangeArg) -> tuple[Value, Value, Value, Value]:
    """Sample (top, left, height, width) of a rectangle with a fraction `scale` of the area, or an empty one."""
    height, width = draw.size

    def propose(attempt: Draw) -> tuple[Value, Value, Value]:
        patch_width, patch_height = draw_sides(attempt, height * width, scale, ratio)
        return (patch_height < height) & (patch_width < width), patch_height, patch_width

    fits, patch_height, patch_width = draw.retry(BOX_ATTEMPTS, propose)
    patch_height, patch_width = patch_height * fits, patch_width * fits
    return draw.integer(0, height - patch_height), draw.integer(0, width - patch_width), patch_height, patch_width


class RandomErasing(RandomlyApplied):
    """Overwrite a random rectangle of the image with probability `p`. Targets are not changed.

    Args:
        p: The probability of erasing, in [0, 1].
        scale: The range of the rectangle's area, as a fraction of the image's, in [0, 1].
        ratio: The range of the rectangle's height divided by its width, above 0. It is sampled log-uniformly.
        value: A number or one for each channel, in the image's own units, or "random" for standard Gaussian noise.
        inplace: Ignored, and accepted for compatibility. The input is never modified.

    Example:
        >>> erased = T.RandomErasing(p=1, scale=(0.25, 0.25), ratio=(1, 1))(torch.ones(3, 8, 8))
        >>> erased.mean().item()
        0.75
    """

    scale = ValidatedAttribute(arguments.interval(arguments.FRACTION))
    ratio = ValidatedAttribute(arguments.interval(arguments.POSITIVE))
    value = ValidatedAttribute(_check_erase_value)

    def __init__(
        self,
        p: FloatArg = 0.5,
        scale: RangeArg = (0.02, 0.33),
        ratio: RangeArg = (0.3, 3.3),
        value: Numbers | str = 0.0,
        inplace: bool = False,
    ) -> None:
        super().__init__(p)
        self.scale = scale
        self.ratio = ratio
        self.value = value
        self.inplace = inplace

    @override
    def draw_chosen(self, draw: Draw) -> None:
        top, left, patch_height, patch_width = draw_patch(draw, self.scale, self.ratio)
        if self.value == "random":
            draw.erase_with_noise(top, left, patch_height, patch_width)
        else:
            draw.erase(top, left, patch_height, patch_width, self.value)


class CoarseDropout(RandomlyApplied):
    """Overwrite several random rectangles of the image. Targets are not changed.

    Args:
        count: The number of rectangles, or its inclusive range, in [0, 256].
        height: The range of a rectangle's height, as a fraction of the image's, in [0, 1].
        width: The range of a rectangle's width, as a fraction of the image's, in [0, 1].
        value: A number or one for each channel, in the image's own units, or "random" for standard Gaussian noise.
        p: The probability of erasing any rectangle, in [0, 1].

    Example:
        >>> T.CoarseDropout(1, height=(0.5, 0.5), width=(0.25, 0.25), p=1)(torch.ones(3, 8, 8)).mean().item()
        0.875
    """

    count = ValidatedAttribute(arguments.interval(Limits(0, 256, is_integer=True), lambda count: (count, count)))
    height = ValidatedAttribute(arguments.interval(arguments.FRACTION))
    width = ValidatedAttribute(arguments.interval(arguments.FRACTION))
    value = ValidatedAttribute(_check_erase_value)

    def __init__(
        self,
        count: RangeArg = (1, 2),
        height: RangeArg = (0.1, 0.2),
        width: RangeArg = (0.1, 0.2),
        value: Numbers | str = 0.0,
        p: FloatArg = 0.5,
    ) -> None:
        super().__init__(p)
        self.count = count
        self.height = height
        self.width = width
        self.value = value

    @override
    def draw_chosen(self, draw: Draw) -> None:
        is_range = type(self.count) is tuple
        count = draw.integer(*map(int, self.count)) if is_range else draw.value(self.count)
        image_height, image_width = draw.size
        holes = draw.where(True)  # a scope, since the number of draws may vary
        for index in range(int(self.count[1]) if is_range else count):
            if holes and (hole := holes.where(index < count)):
                height = v.truncated(hole.value(self.height) * image_height)
                width = v.truncated(hole.value(self.width) * image_width)
                rectangle = hole.integer(0, image_height - height), hole.integer(0, image_width - width), height, width
                if self.value == "random":
                    hole.erase_with_noise(*rectangle)
                else:
                    hole.erase(*rectangle, self.value)
