"""The geometric operations that a transform can record."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Expr, Value, merge
from torchaug_ext._ir.geometry import (
    SIZE_PRESERVING_OPS,
    Displacement,
    Fill,
    GeometricOp,
    KeypointPairs,
    TargetError,
    count_field_rows,
    infer_output_size,
)
from torchaug_ext._ir.ops import Border, Filter, Op, PadMode
from torchaug_ext._sample.adapters import ALPHA_MODES
from torchaug_ext._trace import alpha
from torchaug_ext._trace.control import DrawControl
from torchaug_ext._trace.images import ImageState


def _has_non_finite_value(values: Sequence[Value]) -> bool:
    return not all(type(value) is Expr or math.isfinite(value) for value in values)


def _select_border(border: Border | None, fill: Fill, fill_values: Sequence[Value], is_pil: bool) -> Border:
    """Return `border`, or else the one with which the fill meets the image as it does in torchvision."""
    if border is not None:
        return border
    is_hard = is_pil or (fill is not None and _has_non_finite_value(fill_values))
    return Border.HARD if is_hard else Border.BLEND if fill is None else Border.FADE


class DrawGeometry(DrawControl):
    """Records operations that move pixels, and passes them to the boxes, keypoints, masks and flow of each image."""

    __slots__ = ()

    def _record(self, image: ImageState, op: Value, *parameters: Value) -> None:
        self.tracer.record(image, self.scope, op, parameters)

    def _resample_with_alpha(
        self, image: ImageState, operation: GeometricOp, filter: Value, fill: Sequence[float] = ()
    ) -> None:
        self.tracer.check_size(operation.parameters[0], operation.parameters[1], self.scope)
        self.tracer.notify_observers(image, operation)
        alpha.resample(self, image, operation, filter, fill)

    def _propagate_geometry(
        self, image: ImageState, op: Op, parameters: Sequence[Value], fill: Fill = None, **options: Any
    ) -> None:
        """Pass a geometric operation to the image's observers, and update its size."""
        if image.observers:
            operation = GeometricOp(op, parameters, (image.height, image.width), fill, scope=self.scope, **options)
            self.tracer.notify_observers(image, operation)
        if op in SIZE_PRESERVING_OPS:
            return
        height, width = infer_output_size(op, parameters, image.height, image.width)
        if op is not Op.CROP:
            self.tracer.check_size(height, width, self.scope)
        image.height, image.width = merge(self.scope, height, image.height), merge(self.scope, width, image.width)

    def _per_channel(self, image: ImageState, values: Sequence[Value], name: str) -> Sequence[Value]:
        if len(values) not in (1, image.channels):
            self.fail(f"{name} must have 1 value or one for each of {image.channels} channels, got {len(values)}")
        return values

    def _fill(self, image: ImageState, fill: Fill, name: str = "fill") -> Sequence[float]:
        if type(fill) is dict:
            fill = fill.get(image.output_class, fill.get("others"))
        values = fill if isinstance(fill, (tuple, list)) else (0 if fill is None else fill,)
        if image.dtype is torch.uint8:
            for value in values:
                message = "{} must be in [0, 255] for a uint8 image, got {}"
                self.fail_where((value < 0) | (value > 255) | (value != value), message, name, fill)
        elif _has_non_finite_value(values):
            if not image.dtype.is_floating_point:
                self.fail(f"{name} must be finite for an image of {image.dtype}, got {fill}")
            self.tracer.fragment.needs_torch_ops = True  # the native back ends take only finite parameters
        return self._per_channel(image, values, name)

    def _select_filter(self, image: ImageState, filter: Value, nearest: Filter) -> Value:
        """Return `filter`, or `nearest` for an image whose values must not be interpolated."""
        if image.holds_indices or image.mode == "1":
            return nearest
        if image.mask_key and filter > Filter.NEAREST_EXACT:
            self._reject_mask(image)
        return filter

    def _reject_mask(self, image: ImageState) -> NoReturn:
        self.fail(
            f"field {image.mask_key!r} is an unlabeled image, whose class ids this step would change; wrap it in "
            "tv_tensors.Mask, or in tv_tensors.Image if it holds intensities",
            TypeError,
        )

    def crop(self, top: Value, left: Value, height: Value, width: Value) -> None:
        """Crop a rectangle, which must lie inside the images.

        Args:
            top: The first row, an integer of at least 0.
            left: The first column, an integer of at least 0.
            height: The number of rows, at least 1.
            width: The number of columns, at least 1.
        """
        for image in self.images:
            self._record(image, Op.CROP, top, left, height, width)
            self._propagate_geometry(image, Op.CROP, (top, left, height, width))

    def flip(self, *, vertical: bool = False, keypoint_pairs: KeypointPairs | None = None) -> None:
        """Mirror the images.

        Args:
            vertical: Whether to mirror top to bottom, instead of left to right.
            keypoint_pairs: The pairs of keypoint indices to swap, as for `RandomHorizontalFlip`.
        """
        for image in self.images:
            self._record(image, Op.FLIP, vertical)
            self._propagate_geometry(image, Op.FLIP, (vertical,), keypoint_pairs=keypoint_pairs)
        if self.tracer.is_stereo and not vertical:
            try:
                self.host.swap_stereo_views(self.images)
            except TargetError as error:
                self.fail(str(error), error.error_type)

    def pad(
        self, left: Value, top: Value, right: Value, bottom: Value, mode: PadMode = PadMode.CONSTANT, fill: Fill = 0
    ) -> None:
        """Pad the borders.

        Args:
            left: The number of new columns on the left, at least 0.
            top: The number of new rows at the top, at least 0.
            right: The number of new columns on the right, at least 0.
            bottom: The number of new rows at the bottom, at least 0.
            mode: How to extend the image.
            fill: The value of constant padding, as for `Pad`.
        """
        for image in self.images:
            self._record(image, Op.PAD, left, top, right, bottom, mode, *self._fill(image, fill))
            self._propagate_geometry(image, Op.PAD, (left, top, right, bottom, mode), fill)

    def shift(self, right: Value, down: Value, mode: PadMode = PadMode.CONSTANT, fill: Fill = 0) -> None:
        """Translate by whole pixels, keeping the size. Unlike a warp, this fuses with a resize before it.

        Args:
            right: The horizontal shift, in pixels, an integer.
            down: The vertical shift, in pixels, an integer.
            mode: How to extend the image.
            fill: The value of constant padding, as for `Pad`.
        """
        for image in self.images:
            if not image.is_pinned:
                self._record(image, Op.SHIFT, right, down, mode, *self._fill(image, fill))
            self._propagate_geometry(image, Op.SHIFT, (right, down, mode), fill)

    def resize(
        self,
        height: Value,
        width: Value,
        filter: Value = Filter.BILINEAR,
        antialias: bool = True,
        *,
        scatter_flow: bool = False,
    ) -> None:
        """Resample to a size.

        Args:
            height: The output's height, in pixels, at least 1.
            width: The output's width, in pixels, at least 1.
            filter: A `Filter`, which may differ between samples.
            antialias: Whether to low-pass filter when downscaling. PIL images always are.
            scatter_flow: Whether to move each valid flow vector to one pixel, instead of interpolating.
        """
        for image in self.images:
            image_filter = self._select_filter(image, filter, Filter.NEAREST_EXACT)
            if image.is_pil:  # Pillow always antialiases, and samples at pixel centers
                image_filter = v.where(image_filter == Filter.NEAREST, Filter.NEAREST_EXACT, image_filter)
            if image.mode in ALPHA_MODES and image_filter > Filter.NEAREST_EXACT:
                operation = GeometricOp(Op.RESIZE, (height, width), (image.height, image.width), None, scatter_flow)
                self._resample_with_alpha(image, operation, image_filter)
            else:
                for size in (*self._get_intermediate_sizes(image, height, width), (height, width)):
                    self._record(image, Op.RESIZE, *size, image_filter, antialias or image.is_pil)
                    self._propagate_geometry(image, Op.RESIZE, size, scatters=scatter_flow)

    def _get_intermediate_sizes(self, image: ImageState, height: Value, width: Value) -> list[tuple[Value, Value]]:
        """Return the size after shrinking one axis, if enlarging the other first would take quadratic time."""
        cross_area = image.width * 1.0 * height + image.height * 1.0 * width
        is_costly = cross_area > 64.0 * image.height * image.width + (64.0 * height * width + 2**22)
        if type(is_costly) is Expr:
            self.fail_where(is_costly, "needs two passes")  # only makes such a call run eagerly
            return []
        return [(min(height, image.height), min(width, image.width))] if is_costly else []

    def warp(
        self,
        matrix: Sequence[Value],
        filter: Value = Filter.BILINEAR,
        fill: Fill = None,
        *,
        size: tuple[Value, Value] | None = None,
        border: Border | None = None,
    ) -> None:
        """Resample through an affine or projective map.

        Args:
            matrix: The 6 or 9 entries, row by row, of the map from output to input coordinates (x, y). Pixel i covers
                [i, i + 1).
            filter: A `Filter`: nearest, nearest-exact, bilinear or bicubic.
            fill: The value of pixels outside the input, as for `Pad`.
            size: (height, width) of the output, in pixels. None keeps the size.
            border: How the image's edge is extended or blended with `fill`. None follows torchvision.
        """
        height, width = size or self.size
        for image in self.images:
            if image.is_pinned:
                continue
            fill_values = self._fill(image, fill)
            image_border = _select_border(border, fill, fill_values, image.is_pil)
            image_filter, homography = self._select_filter(image, filter, Filter.NEAREST), (*matrix, 0, 0, 1)[:9]
            parameters = height, width, image_filter, image_border, *homography
            if image.mode in ALPHA_MODES and image_border is Border.HARD and image_filter > Filter.NEAREST_EXACT:
                operation = GeometricOp(Op.WARP, parameters, (image.height, image.width), fill)
                self._resample_with_alpha(image, operation, image_filter, fill_values)
            else:
                self._record(image, Op.WARP, *parameters, *fill_values)
                self._propagate_geometry(image, Op.WARP, parameters, fill)

    def rotate_90(self, turns: Value, *, mirrored: Value = False, keypoint_pairs: KeypointPairs | None = None) -> None:
        """Rotate counterclockwise by a multiple of 90 degrees, without interpolation.

        Args:
            turns: The number of quarter turns, from 0 to 3.
            mirrored: Whether to flip left and right first. With one turn, that is a transposition.
            keypoint_pairs: The pairs of keypoint indices that the flip exchanges.
        """
        is_even = turns % 2 == 0
        if flipped := self.restrict(mirrored if self.tracer.has_targets else mirrored & is_even):
            flipped.flip(keypoint_pairs=keypoint_pairs)
        if half_turned := self.restrict(turns == 2):
            for vertical in (False, True):
                half_turned.flip(vertical=vertical, keypoint_pairs=())  # two mirrors swap no sides
        if turned := self.restrict(turns % 2 == 1):
            # Without targets, the flip is part of the warp, which saves a pass over the image.
            step_y = 2 - turns
            step_x = -step_y if self.tracer.has_targets else v.where(mirrored, step_y, -step_y)
            for single in turned.each_image():
                height, width = single.size
                matrix = 0, step_x, v.where(step_x < 0, width, 0), step_y, 0, v.where(step_y < 0, height, 0)
                single.warp(matrix, Filter.NEAREST, size=(width, height), border=Border.EDGE)

    def remap(
        self,
        displacement: Tensor | np.ndarray,
        filter: Value = Filter.BILINEAR,
        fill: Fill = None,
        *,
        border: Border | None = None,
        row_spacing: int = 1,
    ) -> None:
        """Resample, so that output position p shows the input at p + displacement(p). The sample is drawn eagerly.

        Args:
            displacement: x and y in pixels, of shape (2, rows, width). Keypoints and flow follow it exactly
                while the map stretches by a factor between 0 and 2.5.
            filter: `Filter.NEAREST`, `BILINEAR` or `BICUBIC`.
            fill: The value outside the image, as for `warp`.
            border: What lies outside the image, as for `warp`.
            row_spacing: The distance in pixels of the field's rows, which are interpolated linearly. The first is at
                the image's first row, and the last is the first one at or below the image's last row.
        """
        height, width = map(int, self.size)
        values = torch.as_tensor(displacement, dtype=torch.float32, device="cpu").detach().contiguous()
        if row_spacing < 1 or values.shape != (2, count_field_rows(height, row_spacing), width):
            self.fail(
                f"displacement must have shape (2, ceil((height - 1) / row_spacing) + 1, width) for an image of "
                f"{height}x{width} and row_spacing={row_spacing} >= 1, got {tuple(values.shape)}"
            )
        if any(observer.tracks_flow() for image in self.images for observer in image.observers):
            if self.images is not self.tracer.images:
                self.fail("must distort both frames of a flow alike; move it out of Asymmetric and Views", TypeError)
            self.execute()
        source, field = self.tracer.add_constant(values), Displacement(values, row_spacing)
        for image in self.images:
            if image.is_pinned:
                continue
            fill_values, image_filter = self._fill(image, fill), self._select_filter(image, filter, Filter.NEAREST)
            parameters = image_filter, _select_border(border, fill, fill_values, is_pil=False)
            self._record(image, Op.REMAP, source - image.buffer, *parameters, row_spacing, *fill_values)
            self._propagate_geometry(image, Op.REMAP, parameters, fill, displacement=field)
