"""Renders a view as panels: its image with its targets, and its flow."""

import colorsys
import functools
from collections.abc import Iterable, Mapping, Sequence

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import torch
from torch import Tensor
from torchvision import utils
from torchvision.transforms.v2 import functional as F

from torchaug_ext.previews.reading import View

type ClassNames = Mapping[int, str] | Sequence[str]
type Color = tuple[int, int, int]

INVALID = (40, 40, 46)
_IGNORED_CLASS = 255
_MASK_OPACITY = 0.4
_GOLDEN_RATIO = 0.618034  # as a hue increment, it keeps consecutive colors distinct


@functools.cache
def get_font(size: int) -> PIL.ImageFont.FreeTypeFont | PIL.ImageFont.ImageFont:
    """Return Pillow's default font."""
    return PIL.ImageFont.load_default(size)


def get_label_color(index: int) -> Color:
    """Return the color of a class or an instance."""
    red, green, blue = (round(255 * fraction) for fraction in colorsys.hsv_to_rgb(index * _GOLDEN_RATIO % 1, 0.75, 1))
    return red, green, blue


def compute_flow_scale(views: Iterable[View]) -> float:
    """Return the flow magnitude that gets full saturation: the 99th percentile, which ignores outliers."""
    lengths = [view.flow.norm(dim=0).flatten() for view in views if view.flow is not None]
    finite_lengths = torch.cat([torch.tensor([1e-3]), *(each[each.isfinite()] for each in lengths)])
    return finite_lengths.kthvalue(len(finite_lengths) - len(finite_lengths) // 100).values.item()


def _resize_nearest(planes: Tensor, size: list[int]) -> Tensor:
    return F.resize(planes, size, F.InterpolationMode.NEAREST_EXACT)


def _overlay_masks(pixels: Tensor, view: View, color_indices: Sequence[int]) -> Tensor:
    size = list(pixels.shape[-2:])
    layers: list[tuple[Tensor, Color]] = []
    if view.masks is not None and len(view.masks):
        layers += zip(
            _resize_nearest(view.masks.byte(), size).bool(), map(get_label_color, color_indices), strict=False
        )
    if view.class_map is not None:
        classes = _resize_nearest(view.class_map[None].float(), size)[0]
        class_ids = (index for index in classes.unique().long().tolist() if index)
        layers += (
            (classes == each, (255, 255, 255) if each == _IGNORED_CLASS else get_label_color(each))
            for each in class_ids
        )
    for mask, color in layers:  # drawn together, their overlaps would be black
        pixels = utils.draw_segmentation_masks(pixels, mask, _MASK_OPACITY, color).where(mask, pixels)
    return pixels


def _draw_class_names(panel: PIL.Image.Image, boxes: Tensor, labels: Sequence[int], class_names: ClassNames) -> None:
    names = class_names if isinstance(class_names, Mapping) else dict(enumerate(class_names))
    drawing = PIL.ImageDraw.Draw(panel)
    for box, label in zip(boxes.long().tolist(), labels, strict=True):
        name, left, top = names.get(label, str(label)), max(box[0], 0), max(box[1] - 11, 0)
        width = drawing.textlength(name, get_font(10)) + 4
        if width <= 1.3 * (max(box[::2]) - min(box[::2])):  # a wider name would hide the object
            drawing.rectangle((left, top, left + width, top + 11), get_label_color(label))
            drawing.text((left + 2, top - 1), name, "black", get_font(10))


def _render_image(view: View, size: list[int], class_names: ClassNames) -> PIL.Image.Image:
    scale = size[1] / view.pixels.shape[2]
    pixels = _resize_nearest(view.pixels, size) if scale >= 2 else F.resize(view.pixels, size)
    count = max(len(each) if each is not None else 0 for each in (view.boxes, view.masks))
    color_indices = view.labels or range(1, count + 1)
    pixels = _overlay_masks(pixels, view, color_indices)
    boxes = torch.empty(0, 4) if view.boxes is None else (view.boxes * scale).nan_to_num()
    if boxes.shape[1] == 4:  # Pillow takes the first and the last pixel inside
        near, far = boxes.view(-1, 2, 2).round().aminmax(dim=1)
        boxes = torch.cat([near, (far - 1).maximum(near)], 1)
    if len(boxes):
        pixels = utils.draw_bounding_boxes(pixels, boxes, colors=list(map(get_label_color, color_indices)))
    if view.keypoints is not None:
        for color, radius in (("black", 3), ("yellow", 2)):
            pixels = utils.draw_keypoints(pixels, view.keypoints[None] * scale, colors=color, radius=radius)
    panel = F.to_pil_image(pixels)
    if view.labels:
        _draw_class_names(panel, boxes, view.labels, class_names)
    return panel


def _render_flow(flow: Tensor, size: list[int], flow_scale: float) -> PIL.Image.Image:
    flow = _resize_nearest(flow, size)
    vectors = (flow / flow.norm(dim=0).clamp(min=flow_scale)).nan_to_num()
    # The wheel is scaled to the longest vector in the batch, so a second field fixes that at 1.
    colors = utils.flow_to_image(torch.stack([vectors, torch.full_like(vectors, 0.5**0.5)]))[0]
    return F.to_pil_image(colors.where(flow[0].isfinite(), torch.tensor(INVALID, dtype=torch.uint8).view(3, 1, 1)))


def render_panels(
    views: Sequence[View], scale: float, flow_scale: float, class_names: ClassNames
) -> list[PIL.Image.Image]:
    """Return the panels of the images, and then those of the flow."""
    sized = [(view, [max(round(side * scale), 1) for side in view.pixels.shape[-2:]]) for view in views]
    flows = [_render_flow(view.flow, size, flow_scale) for view, size in sized if view.flow is not None]
    return [*(_render_image(view, size, class_names) for view, size in sized), *flows]
