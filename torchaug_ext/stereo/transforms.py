"""Transforms for rectified stereo pairs."""

from typing import Any, override

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors

from torchaug_ext._runtime.eager import get_sample, get_targets
from torchaug_ext._sample import adapters
from torchaug_ext._sample.flow_tensors import Disparity, ValidMask
from torchaug_ext._sample.leaf_roles import is_bare_image
from torchaug_ext._targets.disparities import Disparities
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Limits
from torchaug_ext.transforms.arguments import ValidatedAttribute
from torchaug_ext.transforms.base import LabelingTransform, Transform


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _label_image(image: object) -> Any:
    if isinstance(image, np.ndarray):
        image = adapters.from_numpy(image)
    return image.as_subclass(tv_tensors.Image) if type(image) is Tensor else image


def _label_maps(draw: Draw, disparity: Any, valid: Any) -> tuple[Any, Any]:
    """Return one view's disparity and mask with their classes. A missing mask allows every pixel."""
    if disparity is None:
        return None, None
    for name, value in (("disparity", disparity), ("valid", valid)):
        if not isinstance(value, Tensor | np.ndarray | None):
            draw.fail(f"{name} must be a tensor, an array or None, got {type(value).__name__}", TypeError)
    disparity, valid = (
        adapters.as_tensor(each) if isinstance(each, np.ndarray) else each for each in (disparity, valid)
    )
    if valid is None:
        valid = torch.ones(disparity.shape[-2:], dtype=torch.bool, device=disparity.device)
    return disparity.as_subclass(Disparity), valid.as_subclass(ValidMask)


class LabelViews(LabelingTransform):
    """Label the values of a stereo sample by their positions, and give each disparity a mask.

    The sample is (left, right, disparity, valid), in which the last two may be None, omitted, or pairs for the two
    views. It may also be three pairs (images, disparities, masks), as torchvision's stereo datasets pass them.

    Example:
        >>> view = torch.zeros(3, 4, 6)
        >>> [type(value).__name__ for value in T.stereo.LabelViews()(view, view, torch.ones(1, 4, 6))]
        ['Image', 'Image', 'Disparity', 'ValidMask']
    """

    _is_deterministic = True

    @override
    def draw(self, draw: Draw) -> None:
        def label_sample(sample: object) -> Any:
            values: list[Any] = list(sample) if isinstance(sample, tuple | list) else []
            has_image_pair = len(values) == 3 and _is_pair(values[0])
            values = [*values[0], *values[1:]] if has_image_pair else values
            if not 2 <= len(values) <= 4 or not all(map(is_bare_image, values[:2])):
                message = "takes (left, right, disparity, valid), or (images, disparities, masks) as pairs"
                draw.fail(f"{message}, got {[type(value).__name__ for value in values or [sample]]}", TypeError)
            images = tuple(map(_label_image, values[:2]))
            disparity, valid = (values + [None] * 2)[2:4]
            if _is_pair(disparity):
                if disparity[0] is None and disparity[1] is not None:
                    draw.fail("the right view's disparity needs the left view's too")
                if not _is_pair(valid) and valid is not None:
                    message = "valid must be a pair or None, since disparity is a pair"
                    draw.fail(f"{message}, got {type(valid).__name__}", TypeError)
                views = [_label_maps(draw, *maps) for maps in zip(disparity, valid or (None, None), strict=True)]
                disparity, valid = zip(*views, strict=True)
            else:
                disparity, valid = _label_maps(draw, disparity, valid)
            return (images, disparity, valid) if has_image_pair else (*images, disparity, valid)

        get_sample(draw).edit(label_sample)


class RandomRowOffset(Transform):
    """Simulate imperfect rectification by displacing the right view vertically.

    Both views lose `2 * max_offset` rows. The displacement is deliberate noise, so disparities keep their values.

    Args:
        max_offset: The largest displacement up or down, in rows, in [0, 1024].

    Example:
        >>> rows = tv_tensors.Image(torch.arange(7, dtype=torch.uint8).view(1, 7, 1))
        >>> left, right = T.stereo.RandomRowOffset(2)(rows, rows, seed=0)
        >>> left.flatten().tolist(), right.flatten().tolist()
        ([2, 3, 4], [4, 5, 6])
    """

    max_offset = ValidatedAttribute(Limits(0, 2**10, is_integer=True).check)

    def __init__(self, max_offset: int = 2) -> None:
        super().__init__()
        self.max_offset = max_offset

    @override
    def draw(self, draw: Draw) -> None:
        if len(draw.images) != 2:
            draw.fail(f"needs the two views as separate images, got {len(draw.images)}", TypeError)
        (height, width), margin = draw.size, self.max_offset
        draw.fail_where(height <= 2 * margin, "needs more than {} rows, got {}", 2 * margin, height)
        offset = draw.integer(-margin, margin)
        for view, top in zip(draw.each_image(), (margin, margin + offset), strict=True):
            view.crop(top, 0, height - 2 * margin, width)
        for target in get_targets(draw):
            if isinstance(target, Disparities) and target.second_frame is not None:
                correction = np.array(((1, 0, 0), (0, 1, offset if target.is_left else -offset), (0, 0, 1)))
                target.second_frame = correction @ target.second_frame
