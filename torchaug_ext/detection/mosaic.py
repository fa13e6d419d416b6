"""YOLO's mosaic, with its random scale and translation."""

from collections.abc import Sequence
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.geometry import Fill, Size
from torchaug_ext._ir.hashing import split_key
from torchaug_ext._memory.transfer import move_tensor
from torchaug_ext._runtime import mixing
from torchaug_ext._runtime.eager import EagerSample
from torchaug_ext._runtime.tiling import Tile, compose_tiles
from torchaug_ext._sample import adapters
from torchaug_ext._sample.custom_tensors import unwrap_tensor
from torchaug_ext._sample.images import describe_column
from torchaug_ext._sample.rows import select_rows
from torchaug_ext._trace.draw import Draw
from torchaug_ext._trace.tracer import Tracer
from torchaug_ext.detection.batch_step import BatchStep
from torchaug_ext.detection.batch_targets import DetectionTarget, concatenate_instances, select_instances, unpack_batch
from torchaug_ext.distributions import Limits
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, InterpolationArg, RangeArg, ValidatedAttribute
from torchaug_ext.transforms.base import draw_filter

# A box is kept if both sides exceed this many pixels, and if its aspect ratio is below the second number.
_MIN_BOX_SIDE, _MAX_BOX_ASPECT_RATIO = 2, 100


class _Layout(NamedTuple):
    """One output's random parameters. Positions are (x, y) in its pixels."""

    is_mosaic: Value
    zoom: Value
    middle_x: Value  # where the middle of the canvas lands
    middle_y: Value
    corner_x: Value  # where the four tiles meet
    corner_y: Value
    filter: Value
    first_partner: Value  # in [0, 1), as a fraction of the batch
    second_partner: Value
    third_partner: Value


class _TileSource(NamedTuple):
    """A tile, with the target, the box corners and the size of the image that it shows."""

    tile: Tile
    target: DetectionTarget
    corners: np.ndarray
    size: Size

    def get_geometry(self) -> tuple[float, ...]:
        """Return the scale and the offset to the output, and the visible rectangle's two corners, each as x and y."""
        (height, width), (y, x), (top, left, row_count, column_count) = self.tile[1:4]
        return width / self.size[1], height / self.size[0], x, y, left, top, left + column_count, top + row_count

    def index_pixel_fields(self) -> DetectionTarget:
        """Return the target with row indices in place of its boxes and masks, whose canvases differ between tiles."""
        keys = ("boxes", "masks") if isinstance(self.target.get("masks"), tv_tensors.Mask) else ("boxes",)
        return self.target | dict.fromkeys(keys, np.arange(len(self.corners)))


class Mosaic(BatchStep):
    """Tile each image of a batch with three others around a random point, then zoom, translate and crop the result.

    Each image is first fitted to `size`. The whole geometry of a tile is one resize, and no canvas is allocated. The
    other three images come from the batch, so a single sample is tiled with itself. Boxes that end up with a side of at
    most 2 pixels are dropped. Targets are those of `LabelTarget`, with boxes in the format XYXY.

    Args:
        size: The side of the square results, in pixels, in [1, 8192].
        p: The probability of a mosaic, in [0, 1]. Otherwise the image alone is zoomed and translated.
        scale: The range of the zoom factor, in (0, 16].
        translate: The largest translation, as a fraction of `size`, in [0, 0.5].
        fill: The value of pixels that no tile covers, or one for each channel, in [0, 255]. It is rescaled for dtypes
            other than uint8.
        min_visibility: A box is dropped unless more than this fraction of its area stays visible. In [0, 1].
        interpolation: The filter for the images, as for `Resize`.
        antialias: Whether to low-pass filter images when downscaling.

    Example:
        >>> image = torch.zeros(3, 48, 64, dtype=torch.uint8)
        >>> target = {"boxes": torch.tensor([[0.0, 0, 64, 48]]), "labels": torch.tensor([1])}
        >>> mosaic = T.Batched(T.Compose([T.detection.LabelTarget(), T.detection.Mosaic(96)]))
        >>> images, targets = mosaic([image] * 4, [target] * 4, seed=0)
        >>> images.shape, targets[0]["labels"]
        (torch.Size([4, 3, 96, 96]), tensor([1, 1]))
    """

    size = ValidatedAttribute(Limits(1, 2**13, is_integer=True).check)
    p = ValidatedAttribute(arguments.probability)
    scale = ValidatedAttribute(arguments.interval(Limits(0, 16, above_low=True)))
    translate = ValidatedAttribute(arguments.number(Limits(0, 0.5)))
    fill = ValidatedAttribute(arguments.numbers(Limits(0, 255)))
    min_visibility = ValidatedAttribute(arguments.FRACTION.check)
    interpolation = ValidatedAttribute(arguments.interpolation())

    def __init__(
        self,
        size: int = 640,
        p: FloatArg = 1.0,
        scale: RangeArg = (0.5, 1.5),
        translate: FloatArg = 0.1,
        fill: Fill = 114,
        min_visibility: float = 0.1,
        interpolation: InterpolationArg = "bilinear",
        antialias: bool = False,
    ) -> None:
        super().__init__()
        self.size = size
        self.p = p
        self.scale = scale
        self.translate = translate
        self.fill = fill
        self.min_visibility = min_visibility
        self.interpolation = interpolation
        self.antialias = antialias

    def _draw_layout(self, draw: Draw) -> _Layout:
        is_mosaic, zoom, translate = draw.coin(draw.value(self.p)), draw.value(self.scale), draw.value(self.translate)
        middle = [(0.5 + draw.uniform(-translate, translate)) * self.size for _ in "xy"]
        corner = [v.rounded(center + draw.uniform(-0.5, 0.5) * self.size * zoom) for center in middle]
        partners = [draw.uniform() for _ in range(3)]
        return _Layout._make([is_mosaic, zoom, *middle, *corner, draw_filter(draw, self.interpolation), *partners])

    def _compute_tile_layout(self, layout: _Layout, index: int, sizes: Sequence[Size]) -> list[Tile]:
        """Return the tiles that output `index` shows."""
        partners = [int(fraction * len(sizes)) for fraction in layout[-3:]] if layout.is_mosaic else []
        radius = self.size * layout.zoom  # of the canvas, which cuts the tiles
        window = [
            (max(round(middle - radius), 0), min(round(middle + radius), self.size))
            for middle in (layout.middle_y, layout.middle_x)
        ]
        tiles = []
        for quadrant, source in enumerate((index, *partners)):
            height, width = (max(round(side * radius / max(sizes[source])), 1) for side in sizes[source])
            if layout.is_mosaic:
                top, left = (
                    int(layout.corner_y) - height * (quadrant < 2),
                    int(layout.corner_x) - width * (1 - quadrant % 2),
                )
            else:
                top, left = round(layout.middle_y - height / 2), round(layout.middle_x - width / 2)
            tile = Tile.clip(source, (height, width), (top, left), window, int(layout.filter))
            tiles += [tile] if tile else []
        return tiles

    @override
    def _transform_batch(self, sample: EagerSample, key: int, inputs: Sequence[Any]) -> Any:
        batch, tracer = unpack_batch(sample.tracer, inputs), sample.tracer
        sources = [column for image in batch.images if (column := describe_column([image]))]
        sizes = [(source.height, source.width) for source in sources]
        for target, size in zip(batch.targets, sizes, strict=True):
            if tuple(target["boxes"].canvas_size) != size:
                tracer.fail(f"field 'boxes' has the canvas_size {target['boxes'].canvas_size}, but the image is {size}")
        cache = self.get_pipeline().value_programs if self.is_cacheable() else {}
        columns = mixing.draw_value_columns(self._draw_layout, sample, split_key(key, len(sizes)), cache, None)
        rows = np.stack(np.broadcast_arrays(*columns), 1).tolist()
        layouts = [self._compute_tile_layout(_Layout(*row), index, sizes) for index, row in enumerate(rows)]
        images = compose_tiles(sample, sources, layouts, self.size, self.fill, bool(self.antialias))
        corners = [adapters.to_float64(unwrap_tensor(target["boxes"])).reshape(-1, 2, 2) for target in batch.targets]
        targets = [
            self._combine_targets(
                tracer,
                target,
                [
                    _TileSource(tile, batch.targets[tile.source], corners[tile.source], sizes[tile.source])
                    for tile in tiles
                ],
            )
            for target, tiles in zip(batch.targets, layouts, strict=True)
        ]
        return batch.pack(images, targets)

    def _get_empty_target(self, target: DetectionTarget) -> DetectionTarget:
        empty = select_instances(target, np.empty(0, np.int64))
        for key, value in empty.items():
            if isinstance(value, tv_tensors.Mask):
                empty[key] = tv_tensors.Mask(value.new_empty(0, self.size, self.size))
            elif isinstance(value, tv_tensors.TVTensor):
                value.canvas_size = self.size, self.size
        return empty

    def _find_visible_boxes(self, corners: np.ndarray, clipped: np.ndarray) -> np.ndarray:
        (widths, heights), (full_widths, full_heights) = ((each[:, 1] - each[:, 0]).T for each in (clipped, corners))
        shorter, longer = np.minimum(widths, heights), np.maximum(widths, heights)
        is_kept = (shorter > _MIN_BOX_SIDE) & (longer < _MAX_BOX_ASPECT_RATIO * shorter)
        return np.flatnonzero(is_kept & (widths * heights > self.min_visibility * (full_widths * full_heights)))

    def _combine_targets(
        self, tracer: Tracer, target: DetectionTarget, sources: Sequence[_TileSource]
    ) -> DetectionTarget:
        """Return the instances that the tiles show, in the output's coordinates, with the other fields of `target`."""
        if not sources:
            return self._get_empty_target(target)
        tile_indices = np.arange(len(sources)).repeat([len(source.corners) for source in sources])
        geometry = np.array([source.get_geometry() for source in sources], float).reshape(-1, 4, 1, 2)[tile_indices]
        scale, offset, low, high = geometry.swapaxes(0, 1)
        corners = np.concatenate([source.corners for source in sources]) * scale + offset
        clipped = np.minimum(np.maximum(corners, low), high)
        if not len(indices := self._find_visible_boxes(corners, clipped)):
            return self._get_empty_target(target)

        merged = concatenate_instances(
            tracer, [target | {"boxes": ()}, *(source.index_pixel_fields() for source in sources)]
        )
        result = select_instances(merged, indices)
        rows, tile_indices = result["boxes"], tile_indices[indices]
        result["boxes"] = _replace_values(
            sources[tile_indices[0]].target["boxes"], clipped[indices].reshape(-1, 4), self.size
        )
        if isinstance(keypoints := result.get("keypoints"), tv_tensors.KeyPoints):
            result["keypoints"] = _replace_values(keypoints, _move_keypoints(keypoints, geometry[indices]), self.size)
        if isinstance(sources[tile_indices[0]].target.get("masks"), tv_tensors.Mask):
            parts = [
                source.tile.position_masks(tv_tensors.Mask(select_rows(source.target["masks"], source_rows)), self.size)
                for index, source in enumerate(sources)
                if len(source_rows := rows[tile_indices == index])
            ]
            result["masks"] = tv_tensors.Mask(torch.cat(parts)) if len(parts) > 1 else parts[0]
        return result


def _move_keypoints(keypoints: Tensor, geometry: np.ndarray) -> np.ndarray:
    """Return the keypoints in the output's coordinates. `geometry` has `_TileSource.get_geometry` for each row."""
    values = adapters.to_float64(unwrap_tensor(keypoints))
    points, (scale, offset, low, high) = values.reshape(len(values), -1, values.shape[-1]), geometry.swapaxes(0, 1)
    centers = (points[..., :2] + 0.5) * scale + offset
    points[..., :2] = centers - 0.5
    if points.shape[-1] == 3:  # a keypoint outside its tile would lie on another one
        points *= ((centers >= low) & (centers < high)).all(-1, keepdims=True) & (points[..., 2:] > 0)
    return points.reshape(values.shape)


def _replace_values(coordinates: Tensor, values: np.ndarray, side: int) -> Tensor:
    result = move_tensor(adapters.from_float64(values, coordinates.dtype), coordinates.device).as_subclass(
        type(coordinates)
    )
    vars(result).update(vars(coordinates), canvas_size=(side, side))
    return result
