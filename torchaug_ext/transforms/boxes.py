"""Transforms that depend on a sample's boxes. A sample without boxes is returned unchanged."""

from collections.abc import Callable
from typing import Any, override

import numpy as np
from torchvision.tv_tensors import BoundingBoxFormat

from torchaug_ext._runtime.instances import Instances, get_boxes
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Limits
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, Numbers, ValidatedAttribute
from torchaug_ext.transforms.base import Transform

_THRESHOLD_ATTEMPTS = 50  # after these, the image is not cropped


def _check_format(value: object) -> BoundingBoxFormat:
    name = value.name if isinstance(value, BoundingBoxFormat) else str(value).upper()
    return BoundingBoxFormat[arguments.one_of(*BoundingBoxFormat.__members__)(name)]


class ConvertBoundingBoxFormat(Transform):
    """Convert bounding boxes to another coordinate format.

    Args:
        format: A `BoundingBoxFormat` or its name: "XYXY", "XYWH" or "CXCYWH" for axis-aligned boxes, and "XYWHR",
            "CXCYWHR" or "XYXYXYXY" for rotated ones.

    Example:
        >>> boxes = tv_tensors.BoundingBoxes([[2, 4, 10, 8]], format="XYXY", canvas_size=(20, 20))
        >>> T.ConvertBoundingBoxFormat("XYWH")(boxes).tolist()
        [[2, 4, 8, 4]]
    """

    _is_deterministic = True

    format = ValidatedAttribute(_check_format)

    def __init__(self, format: str | BoundingBoxFormat) -> None:
        super().__init__()
        self.format = format

    @override
    def draw(self, draw: Draw) -> None:
        for boxes in get_boxes(draw):
            try:
                boxes.convert(self.format)
            except ValueError as error:
                draw.fail(str(error))


class ClampBoundingBoxes(Transform):
    """Clamp bounding boxes to their canvas.

    Args:
        clamping_mode: "soft" or "hard", which differ only for rotated boxes; None for no clamping; or "auto" for the
            boxes' own `clamping_mode`.

    Example:
        >>> boxes = tv_tensors.BoundingBoxes([[-5, 4, 30, 8]], format="XYXY", canvas_size=(20, 20))
        >>> T.ClampBoundingBoxes()(boxes).tolist()
        [[0, 4, 20, 8]]
    """

    _is_deterministic = True

    clamping_mode = ValidatedAttribute(arguments.one_of("auto", "soft", "hard", None))

    def __init__(self, clamping_mode: str | None = "auto") -> None:
        super().__init__()
        self.clamping_mode = clamping_mode

    @override
    def draw(self, draw: Draw) -> None:
        for boxes in get_boxes(draw):
            boxes.clamp(boxes.clamping_mode if self.clamping_mode == "auto" else self.clamping_mode)


class SanitizeBoundingBoxes(Transform):
    """Drop the instances whose boxes are too small or outside the canvas, with their masks, keypoints and labels.

    Args:
        min_size: The smallest side to keep, in pixels, at least 1.
        min_area: The smallest area to keep, in square pixels, at least 1.
        labels_getter: Selects the other fields to filter. "default" finds them by key, such as "labels", "area" or
            "iscrowd". A callable receives the sample and returns them. None filters no other field.
        min_visibility: The smallest fraction of its area that an axis-aligned box must retain after crops and warps, in
            [0, 1].

    Example:
        >>> boxes = tv_tensors.BoundingBoxes([[0, 0, 9, 9], [5, 5, 5, 9]], format="XYXY", canvas_size=(20, 20))
        >>> target = {"boxes": boxes, "labels": torch.tensor([1, 2])}
        >>> _, target = T.SanitizeBoundingBoxes()(torch.zeros(3, 20, 20), target)
        >>> target["labels"]
        tensor([1])
    """

    _is_deterministic = True

    min_size = ValidatedAttribute(arguments.number(Limits(1)))
    min_area = ValidatedAttribute(arguments.number(Limits(1)))
    min_visibility = ValidatedAttribute(arguments.number(arguments.FRACTION))
    labels_getter = ValidatedAttribute(arguments.optional(arguments.labels_getter))

    def __init__(
        self,
        min_size: FloatArg = 1.0,
        min_area: FloatArg = 1.0,
        labels_getter: str | Callable[[Any], Any] | None = "default",
        *,
        min_visibility: FloatArg = 0.0,
    ) -> None:
        super().__init__()
        self.min_size = min_size
        self.min_area = min_area
        self.labels_getter = labels_getter
        self.min_visibility = min_visibility

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"min_visibility": state.get("min_visibility", 0.0)})  # 0.2.0 has none

    @override
    def draw(self, draw: Draw) -> None:
        min_size, min_area = draw.value(self.min_size), draw.value(self.min_area)
        min_visibility = draw.value(self.min_visibility)
        for boxes in get_boxes(draw)[:1]:
            sides = boxes.sides() + 1e-9
            is_kept = (sides >= min_size).all(1) & (sides.prod(1) >= min_area) & boxes.is_in_view()
            if min_visibility:
                if boxes.columns() != 4:
                    draw.fail(f"min_visibility needs upright boxes, got {boxes.format.name}")
                is_kept &= boxes.compute_visibility() >= min_visibility - 1e-9
            Instances(draw, boxes, self.labels_getter).keep(is_kept)


class RandomIoUCrop(Transform):
    """Apply SSD's crop, which contains the center of a box and overlaps that box by a minimum IoU.

    Boxes whose centers are outside the crop become empty, so follow it with `SanitizeBoundingBoxes`.

    Args:
        min_scale: The lower bound of each side of the crop, as a fraction of the image's, in [0, 1].
        max_scale: The upper bound, in [0, 1].
        min_aspect_ratio: The lower bound of the crop's width divided by its height, at least 0.
        max_aspect_ratio: The upper bound, above 0.
        sampler_options: The IoU thresholds, each at least 0, of which one is sampled. A threshold of 1 or more means no
            crop. None means (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1).
        trials: The number of crops to try for each threshold, in [1, 10000].

    Example:
        >>> boxes = tv_tensors.BoundingBoxes([[20, 20, 80, 80]], format="XYXY", canvas_size=(100, 100))
        >>> image, boxes = T.RandomIoUCrop(sampler_options=[0.5])(torch.zeros(3, 100, 100), boxes, seed=0)
        >>> image.shape, boxes.tolist()
        (torch.Size([3, 81, 79]), [[17, 11, 77, 71]])
    """

    min_scale = ValidatedAttribute(arguments.number(arguments.FRACTION))
    max_scale = ValidatedAttribute(arguments.number(arguments.FRACTION))
    min_aspect_ratio = ValidatedAttribute(arguments.number(arguments.NON_NEGATIVE))
    max_aspect_ratio = ValidatedAttribute(arguments.number(arguments.POSITIVE))
    options = ValidatedAttribute(arguments.numbers(arguments.NON_NEGATIVE))
    trials = ValidatedAttribute(Limits(1, 10_000, is_integer=True).check)

    def __init__(
        self,
        min_scale: FloatArg = 0.3,
        max_scale: FloatArg = 1.0,
        min_aspect_ratio: FloatArg = 0.5,
        max_aspect_ratio: FloatArg = 2.0,
        sampler_options: Numbers | None = None,
        trials: int = 40,
    ) -> None:
        super().__init__()
        self.min_scale = min_scale
        self.max_scale = max_scale
        self.min_aspect_ratio = min_aspect_ratio
        self.max_aspect_ratio = max_aspect_ratio
        self.options = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0) if sampler_options is None else sampler_options
        self.trials = trials

    @override
    def draw(self, draw: Draw) -> None:
        box_sets = get_boxes(draw)
        chosen = draw.where(bool(box_sets and box_sets[0].instances()))
        if not chosen:
            return
        bounds = box_sets[0].bounds()
        _, crop, is_within = chosen.retry(_THRESHOLD_ATTEMPTS, lambda attempt: self._propose_crop(attempt, bounds))
        if crop:
            chosen.crop(*crop)
            for boxes in box_sets:
                if boxes.instances() == len(bounds):
                    boxes.values = boxes.values * is_within[:, None]

    def _propose_crop(self, draw: Draw, bounds: np.ndarray) -> tuple[bool, list[int] | None, np.ndarray | None]:
        """Return whether to stop retrying, the crop or None, and the mask of the boxes that it keeps."""
        threshold = self.options[draw.integer(0, len(self.options) - 1)]
        if threshold >= 1:
            return True, None, None
        (height, width), units = draw.size, draw.uniform_matrix(4, self.trials)
        low, high = draw.value(self.min_scale), draw.value(self.max_scale)
        sizes = np.array([[height], [width]])
        crop_height, crop_width = crop_sizes = (sizes * (low + units[:2] * (high - low))).astype(int)
        top, left = (units[2:] * (sizes - crop_sizes + 1)).astype(int)
        starts, ends = np.stack([left, top], 1)[:, None], np.stack([left + crop_width, top + crop_height], 1)[:, None]

        centers = (bounds[:, :2] + bounds[:, 2:]) / 2
        is_within = ((starts < centers) & (centers < ends)).all(2)
        overlap = (np.minimum(ends, bounds[:, 2:]) - np.maximum(starts, bounds[:, :2])).clip(0).prod(2)
        union = (crop_height * crop_width)[:, None] + (bounds[:, 2:] - bounds[:, :2]).prod(1) - overlap
        fits = (is_within & (overlap >= threshold * union)).any(1)
        fits &= (crop_width >= draw.value(self.min_aspect_ratio) * crop_height) & (
            crop_width <= draw.value(self.max_aspect_ratio) * crop_height
        )
        first = fits.argmax()
        if not fits[first]:
            return False, None, None
        return True, [int(each[first]) for each in (top, left, crop_height, crop_width)], is_within[first]
