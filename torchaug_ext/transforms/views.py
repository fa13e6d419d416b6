"""Transforms that sample parameters for each image of a sample, or produce several views of one image."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, override

import PIL.Image
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Value
from torchaug_ext._runtime.keys import Seed
from torchaug_ext._runtime.steps import apply_steps
from torchaug_ext._trace.draw import Draw
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, SizeArg, ValidatedAttribute
from torchaug_ext.transforms.base import Transform
from torchaug_ext.transforms.containers import Container, flatten


class Views(Container):
    """Replace the image, and each of its targets, by a list of independently augmented views.

    The steps before it are computed once. `Batched` returns a batch for each view.

    Args:
        transforms: One transform for each view. At least one.

    Example:
        >>> large, small = T.Views([T.RandomResizedCrop(8), T.RandomResizedCrop(4)])(torch.zeros(3, 20, 30))
        >>> large.shape, small.shape
        (torch.Size([3, 8, 8]), torch.Size([3, 4, 4]))
    """

    _is_deterministic = True

    @override
    def reads_images(self) -> bool:
        return True

    @override
    def draw(self, draw: Draw) -> None:
        if not self.transforms:
            draw.fail("needs at least one transform, got transforms=[]")
        views = []
        for steps in self._branches():
            views.append(draw.fork(with_targets=True))
            apply_steps(steps, views[-1])
        draw.tracer.transform = self
        draw.replace_with(views)


class FiveCrop(Transform):
    """Replace the image, and each of its targets, by a tuple of five crops: the four corners and the center.

    Args:
        size: (height, width) of a crop, or one side for both, in pixels, from 1 to the image's.

    Example:
        >>> [crop.item() for crop in T.FiveCrop(1)(torch.arange(9, dtype=torch.uint8).view(1, 3, 3))]
        [0, 2, 6, 8, 4]
    """

    _is_deterministic = True

    size = ValidatedAttribute(arguments.size)

    def __init__(self, size: SizeArg) -> None:
        super().__init__()
        self.size = size

    @override
    def forward(self, *inputs: object, seed: Seed = None, **arguments: object) -> Any:
        """Transform one sample. The crops of a single plain tensor are views of it, as in torchvision."""
        image = inputs[0] if len(inputs) == 1 and not arguments and not self.find_overrides() else None
        if isinstance(image, PIL.Image.Image) or (type(image) is Tensor and image.ndim > 1):
            sides = zip(self.size if type(self.size) is tuple else (None, None), F.get_size(image), strict=True)
            if all(type(side) is int and side <= limit for side, limit in sides):
                return self._crop_with_torchvision(image)
        return super().forward(*inputs, seed=seed, **arguments)

    def _crop_with_torchvision(self, image: object) -> tuple[Any, ...]:
        return F.five_crop(image, list(self.size))

    @override
    def draw(self, draw: Draw) -> None:
        draw.replace_with(list(self._generate_views(draw, draw.pair(self.size))), tuple)

    def _generate_views(
        self, draw: Draw, size: tuple[Value, Value], is_vertical_flip: bool | None = None
    ) -> Iterator[Draw]:
        (height, width), (crop_height, crop_width) = draw.size, size
        draw.fail_where(
            (crop_height > height) | (crop_width > width),
            "cannot crop {}x{} from an image of {}x{}",
            crop_height,
            crop_width,
            height,
            width,
        )
        bottom, right = height - crop_height, width - crop_width
        for top, left in (
            (0, 0),
            (0, right),
            (bottom, 0),
            (bottom, right),
            (v.rounded(bottom / 2), v.rounded(right / 2)),
        ):
            view = draw.fork(with_targets=True)
            if is_vertical_flip is not None:
                view.flip(vertical=is_vertical_flip)
            view.crop(top, left, crop_height, crop_width)
            yield view


class TenCrop(FiveCrop):
    """Replace the image, and each of its targets, by the crops of `FiveCrop` and those of the flipped image.

    Args:
        size: (height, width) of a crop, or one side for both, in pixels, from 1 to the image's.
        vertical_flip: Whether to flip vertically instead of horizontally.

    Example:
        >>> [crop.item() for crop in T.TenCrop(1)(torch.arange(9, dtype=torch.uint8).view(1, 3, 3))]
        [0, 2, 6, 8, 4, 2, 0, 8, 6, 4]
    """

    def __init__(self, size: SizeArg, vertical_flip: bool = False) -> None:
        super().__init__(size)
        self.vertical_flip = vertical_flip

    @override
    def _crop_with_torchvision(self, image: object) -> tuple[Any, ...]:
        if math.prod(F.get_size(image)) > 40 * math.prod(self.size):  # torchvision would mirror all of it
            return Transform.forward(self, image, seed=0)
        return F.ten_crop(image, list(self.size), bool(self.vertical_flip))

    @override
    def draw(self, draw: Draw) -> None:
        size = draw.pair(self.size)
        draw.replace_with(
            [*self._generate_views(draw, size), *self._generate_views(draw, size, bool(self.vertical_flip))], tuple
        )


class Asymmetric(Container):
    """With probability `p`, sample a transform's parameters independently for each image of a sample.

    Otherwise the images share their parameters, as they do by default. Flow is corrected for the difference between the
    two frames' geometry. Other targets follow the first image.

    Args:
        transform: The transform to apply.
        p: The probability of independent parameters, in [0, 1].

    Example:
        >>> frames = [tv_tensors.Image(torch.full((3, 8, 8), 0.5))] * 2
        >>> first, second = T.Asymmetric(T.ColorJitter(0.4), p=1)(frames, seed=0)
        >>> torch.equal(first, second)
        False
    """

    p = ValidatedAttribute(arguments.probability)

    def __init__(self, transform: Callable[..., Any], p: FloatArg = 0.2) -> None:
        super().__init__([transform])
        self.p = p

    @override
    def reads_images(self) -> bool:
        return True

    @override
    def draw(self, draw: Draw) -> None:
        draw_asymmetrically(draw, self.p, functools.partial(apply_steps, flatten(self.transforms)))


def draw_asymmetrically(draw: Draw, p: FloatArg, draw_steps: Callable[[Draw], None]) -> None:
    """Call `draw_steps` for each image with probability `p`, and otherwise for all together."""
    if len(draw.images) == 1 and draw.images[0].frames:
        draw.fail("needs the frames as separate images, since those of one tensor share every step", TypeError)
    is_separate = draw.coin(draw.value(p))
    shared, separate = draw.where(is_separate ^ True), draw.where(is_separate)
    if shared:
        draw_steps(shared)
    if separate:
        for index in range(len(draw.images)):
            draw_steps(separate.frame(index))
