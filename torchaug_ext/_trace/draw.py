"""The operations that a transform can record."""

from collections.abc import Iterable, Sequence

import torch

from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.fragment import Conversion
from torchaug_ext._ir.geometry import Fill
from torchaug_ext._ir.ops import LOOKUP_LENGTH, MAX_MEDIAN_SIZE, DType, Op, PadMode
from torchaug_ext._ir.plan import DTYPE_CODES
from torchaug_ext._sample.adapters import ALPHA_MODES
from torchaug_ext._trace import value_ranges
from torchaug_ext._trace.geometry import DrawGeometry
from torchaug_ext._trace.images import ImageState

_COLOR_MODES = (None, "L", "RGB", "F", "I", "I;16", "I;16L", "I;16B")


class Draw(DrawGeometry):
    """The argument of `Transform.draw`: it provides random values, and records operations on the selected images.

    A parameter of type `Value` is a number, or is computed from random values and sizes with the ordinary operators and
    the functions of `values`. Geometric operations also move the sample's targets. The value range is [0, 255] for
    uint8, and [0, 1] for floats.

    Example:
        >>> class InvertOrFlip(T.Transform):
        ...     def draw(self, draw):
        ...         for index, branch in draw.branches(draw.choice([1, 1])):
        ...             if index == 0:
        ...                 branch.invert()
        ...             else:
        ...                 branch.flip()
        >>> images = torch.tensor([0, 55], dtype=torch.uint8).expand(2, 1, 1, 2)
        >>> T.Batched(InvertOrFlip())(images, seed=[0, 1]).flatten(1).tolist()
        [[55, 0], [255, 200]]
    """

    __slots__ = ()

    def _validate_color_inputs(self, *, clamps: bool = True, needs_rgb: bool = True) -> list[ImageState]:
        """Return the images, which must suit a color operation."""
        for image in self.images:
            if image.mask_key:
                self._reject_mask(image)
            if image.holds_indices:
                self.fail("needs colors, got the indices of a palette image (mode P); put RGB() first", TypeError)
            if (needs_rgb and (image.channels not in (1, 3) or image.mode not in _COLOR_MODES)) or image.mode == "1":
                got = f"mode {image.mode}; RGB() converts it" if image.mode else f"shape {image.describe_shape()}"
                self.fail(f"needs a CHW image of 1 or 3 channels, got {got}", TypeError)
            if clamps and image.dtype.is_floating_point:
                value_ranges.require_full_range(self, image)
        return self.images

    def _validate_tone_inputs(self, *, clamps: bool = True) -> list[ImageState]:
        """Return the images, which must suit an operation that maps the dtype's range in every channel."""
        for image in self._validate_color_inputs(clamps=False, needs_rgb=False):
            if image.mode in ALPHA_MODES:
                self.fail(f"would change the alpha channel of mode {image.mode}; RGB() converts it", TypeError)
            if image.dtype is not torch.uint8:
                value_ranges.require_full_range(self, image, clamps=clamps)
        return self.images

    def convolve(self, kernel_x: Sequence[Value], kernel_y: Sequence[Value], mode: PadMode = PadMode.REFLECT) -> None:
        """Apply a separable filter.

        Args:
            kernel_x: The horizontal weights, of odd length.
            kernel_y: The vertical weights, of odd length.
            mode: How to extend the image.
        """
        for image in self._validate_color_inputs(clamps=False, needs_rgb=False):
            self._record(image, Op.CONVOLVE, mode, len(kernel_x), *kernel_x, *kernel_y)

    def filter_2d(self, kernel: Sequence[Sequence[Value]], mode: PadMode = PadMode.REFLECT) -> None:
        """Correlate each channel with a kernel, as `cv2.filter2D` does. Weights of 0 cost no time.

        Args:
            kernel: An odd number of rows, each with the same odd number of weights.
            mode: What lies beyond the image's edge; any `PadMode` but `CONSTANT`.
        """
        lengths = [len(row) for row in kernel]
        if len(set(lengths)) != 1 or sum(lengths) % 2 == 0:
            self.fail(f"kernel must have an odd number of rows of one odd length, got the lengths {lengths}")
        for image in self._validate_color_inputs(clamps=False, needs_rgb=False):
            self._record(image, Op.FILTER_2D, mode, lengths[0], *(weight for row in kernel for weight in row))

    def median_blur(self, size: Value) -> None:
        """Replace each value by the median of a square around it. The image's edge repeats.

        Args:
            size: The square's side in pixels, an odd number up to 15.
        """
        is_invalid = (size < 1) | (size > MAX_MEDIAN_SIZE) | (size % 2 != 1)
        self.fail_where(is_invalid, "size must be an odd number from 1 to {}, got {}", MAX_MEDIAN_SIZE, size)
        for image in self._validate_color_inputs(clamps=False, needs_rgb=False):
            self._record(image, Op.MEDIAN, size)

    def adjust(self, op: Value, amount: Value) -> None:
        """Adjust a property of the colors, as torchvision's `adjust_*` functions do.

        Args:
            op: `Op.BRIGHTNESS`, `Op.CONTRAST`, `Op.SATURATION`, `Op.SHARPNESS` or `Op.HUE`.
            amount: The factor, at least 0. For the hue, the shift in turns of the color wheel, in [-0.5, 0.5].
        """
        self.adjust_in_turn([(op, amount)])

    def adjust_in_turn(self, steps: Iterable[Sequence[Value]]) -> None:
        """Apply several adjustments in order.

        Args:
            steps: The (op, amount) of each, as for `adjust`.
        """
        validated: list[ImageState] = []
        for op, amount in steps:
            validated = validated or self._validate_color_inputs()
            for image in validated:
                self._record(image, op, amount)

    def offset(self, amounts: Sequence[Value]) -> None:
        """Add a constant to each channel, and clamp.

        Args:
            amounts: One offset, or one for each channel, as a fraction of the value range.
        """
        for image in self._validate_color_inputs(needs_rgb=len(amounts) > 1):
            self._record(image, Op.OFFSET, *self._per_channel(image, amounts, "the offset"))

    def look_up(self, table: Sequence[Value]) -> None:
        """Map the values through a table. Floats interpolate it.

        Args:
            table: 256 fractions of the value range, or 256 for each channel, concatenated.
        """
        for image in self._validate_tone_inputs():
            if len(table) not in (LOOKUP_LENGTH, LOOKUP_LENGTH * image.channels):
                self.fail(f"needs one table, or one for each of {image.channels} channels, got {len(table)} values")
            self._record(image, Op.LOOKUP, *table)

    def adjust_saturation_and_value(
        self, saturation_gain: Value, saturation_shift: Value, value_gain: Value, value_shift: Value
    ) -> None:
        """Scale and shift the saturation and the value of HSV, both in [0, 1]. Gray stays gray.

        Args:
            saturation_gain: The factor of the saturation.
            saturation_shift: The offset that is then added to the saturation.
            value_gain: The factor of the value.
            value_shift: The offset that is then added to the value.
        """
        for image in self._validate_color_inputs():
            self._record(image, Op.SATURATION_VALUE, saturation_gain, saturation_shift, value_gain, value_shift)

    def grayscale(self, channels: int | None = None) -> None:
        """Convert to grayscale.

        Args:
            channels: The number of output channels, 1 or 3. None keeps the number.
        """
        for single in self.each_image():
            (image,) = single._validate_color_inputs(clamps=False)
            output_channels = channels or image.channels
            self._record(image, Op.GRAYSCALE)
            if output_channels > 1:
                self._record(image, Op.CHANNELS, *[0] * output_channels)
            self._set_channels(image, output_channels)

    def select_channels(self, indices: Sequence[Value]) -> None:
        """Reorder, repeat or drop channels.

        Args:
            indices: The index of the input channel for each output channel.
        """
        for image in self._validate_color_inputs(clamps=False, needs_rgb=False):
            self._record(image, Op.CHANNELS, *indices)
            self._set_channels(image, len(indices))

    def _set_channels(self, image: ImageState, channels: int) -> None:
        if channels != image.channels:
            self.require_unconditional()
            image.channels, image.mode = channels, None

    def invert(self) -> None:
        """Invert the colors."""
        for image in self._validate_tone_inputs(clamps=False):
            self._record(image, Op.INVERT)

    def posterize(self, bits: Value) -> None:
        """Keep only the most significant bits of each value.

        Args:
            bits: The number of bits to keep out of 8, in [0, 8].
        """
        for image in self._validate_tone_inputs():
            self._record(image, Op.POSTERIZE, bits)

    def solarize(self, threshold: Value) -> None:
        """Invert the values at or above a threshold.

        Args:
            threshold: The lowest value to invert, as a fraction of the value range.
        """
        for image in self._validate_tone_inputs(clamps=False):
            self._record(image, Op.SOLARIZE, threshold)

    def solarize_add(self, amount: Value, threshold: Value = 128 / 255) -> None:
        """Add a constant to the values below a threshold, and clamp.

        Args:
            amount: The constant, as a fraction of the value range.
            threshold: The exclusive limit, as a fraction of the value range.
        """
        for image in self._validate_tone_inputs():
            self._record(image, Op.SOLARIZE_ADD, amount, threshold)

    def autocontrast(self) -> None:
        """Rescale each channel so that it spans the full value range."""
        for image in self._validate_color_inputs():
            self._record(image, Op.AUTOCONTRAST)

    def equalize(self) -> None:
        """Equalize each channel's histogram."""
        for image in self._validate_tone_inputs():
            self._record(image, Op.EQUALIZE)

    def equalize_locally(self, clip_limit: Value, tile_rows: int = 8, tile_columns: int = 8) -> None:
        """Apply OpenCV's CLAHE to a gray image, or to the lightness of an RGB image, at 8 bits.

        Args:
            clip_limit: The largest count of a level in a tile, as a multiple of the mean count, or 0 for no limit.
            tile_rows: The number of tiles from top to bottom, from 1 to 64.
            tile_columns: The number of tiles from left to right, from 1 to 64.
        """
        self._validate_color_inputs()
        for image in self._validate_tone_inputs():
            steps: list[tuple[Value, ...]] = [(Op.EQUALIZE_TILES, clip_limit, tile_rows, tile_columns)]
            if image.channels == 3:
                steps = [(Op.LAB, False), *steps, (Op.LAB, True)]
            if image.dtype is not torch.uint8:
                steps = [(Op.CONVERT, DType.UINT8, True), *steps, (Op.CONVERT, DTYPE_CODES[image.dtype], True)]
            for step in steps:
                self._record(image, *step)

    def normalize(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """Subtract a mean from each channel of a float image and divide by a standard deviation, without clamping.

        Args:
            mean: One Python number, or one for each channel.
            std: One Python number, or one for each channel. It must not contain 0.
        """
        self.require_unconditional()
        for image in self._validate_color_inputs(clamps=False, needs_rgb=False):
            if not image.dtype.is_floating_point:
                self.fail(
                    f"needs floats, got {image.dtype}; put ToDtype(torch.float32, scale=True) before it", TypeError
                )
            value_ranges.validate_statistics(self, image, mean, std)
            means, stds = mean, std
            if not len(mean) == len(std) == image.channels:
                if image.channels == 1:  # broadcast, as torchvision does
                    image.channels = max(len(mean), len(std))
                    self._record(image, Op.CHANNELS, *[0] * image.channels)
                means = [*self._per_channel(image, mean, "mean")] * (image.channels // len(mean))
                stds = [*self._per_channel(image, std, "std")] * (image.channels // len(std))
            self._record(image, Op.NORMALIZE, *means, *stds)
            image.normalizations += ((tuple(means), tuple(stds)),)

    def convert(self, dtype: torch.dtype, *, scale: bool) -> None:
        """Convert to another dtype.

        Args:
            dtype: The target dtype.
            scale: Whether to rescale the values to the range of `dtype`.
        """
        for image in self.images:
            if image.dtype is dtype:
                continue
            self.require_unconditional()
            if image.dtype is torch.uint8:
                record_index = len(self.tracer.fragment.records)
                image.conversion = Conversion(record_index, image.channels, image.height, image.width)
            value_ranges.track_conversion(self, image, dtype, scale)
            self._record(image, Op.CONVERT, DTYPE_CODES[dtype], scale)
            image.dtype = dtype
            self.tracer.fragment.dtypes.add(dtype)

    def return_as(self, output_class: type, mode: str | None = None) -> None:
        """Set the class in which the images are returned.

        Args:
            output_class: `torch.Tensor`, a subclass such as `tv_tensors.Image`, or `PIL.Image.Image`.
            mode: The mode of a PIL image, such as "RGB".
        """
        for image in self.images:
            if image.output_class is not output_class:
                self.require_unconditional()
                image.set_output_class(output_class, mode)

    def return_as_tensors(self) -> None:
        """Return PIL images as tensors."""
        for image in self.images:
            if image.is_pil:
                self.require_unconditional()
                image.set_output_class(torch.Tensor, None)

    def erase(self, top: Value, left: Value, height: Value, width: Value, value: Fill) -> None:
        """Set a rectangle, which must lie inside the images, to a value.

        Args:
            top: The first row, an integer of at least 0.
            left: The first column, an integer of at least 0.
            height: The number of rows, at least 0.
            width: The number of columns, at least 0.
            value: A number or one for each channel, in the image's own units.
        """
        for image in self.images:
            self._record(image, Op.ERASE, top, left, height, width, *self._fill(image, value, "value"))

    def erase_with_mean(self, rectangles: Iterable[Sequence[Value]]) -> None:
        """Set rectangles to the image's current mean color.

        Args:
            rectangles: The (top, left, height, width) of each, in pixels, as for `erase`.
        """
        numbers = [number for rectangle in rectangles for number in rectangle]
        for image in self.images:
            self._record(image, Op.ERASE_WITH_MEAN, *numbers)

    def add_noise(self, mean: Value, sigma: Value, *, clip: bool = True, per_channel: bool = True) -> None:
        """Add Gaussian noise, which is independent for each image and each frame.

        Args:
            mean: The mean, as a fraction of the value range.
            sigma: The standard deviation, as a fraction of the value range, at least 0.
            clip: Whether to clamp float results to [0, 1].
            per_channel: Whether the noise is also independent for each channel of a pixel.
        """
        seed = self.seed()
        for index, image in enumerate(self._validate_color_inputs(clamps=clip, needs_rgb=False)):
            region = 0, 0, image.height, image.width
            self._record(image, Op.NOISE, *region, seed ^ index, mean, sigma, True, clip, per_channel)

    def erase_with_noise(self, top: Value, left: Value, height: Value, width: Value) -> None:
        """Set a rectangle to standard Gaussian noise. An integer image gets noise around mid-gray.

        Args:
            top: The first row, an integer of at least 0.
            left: The first column, an integer of at least 0.
            height: The number of rows, at least 0.
            width: The number of columns, at least 0.
        """
        seed = self.seed()
        for image in self.images:
            mean, sigma = (0, 1) if image.dtype.is_floating_point else (0.5, 0.25)
            self._record(image, Op.NOISE, top, left, height, width, seed, mean, sigma, False, False, True)

    def blend(self, fork: "Draw", weight: Value) -> None:
        """Replace each image by a weighted mean of itself and its copy in a fork.

        Args:
            fork: A result of `fork`, whose images have the same size and format.
            weight: The weight of the fork, in [0, 1].
        """
        for image, source in zip(self._validate_color_inputs(clamps=False, needs_rgb=False), fork.images, strict=True):
            source.is_modified = True  # so that its buffer is loaded
            self._record(image, Op.BLEND, source.buffer - image.buffer, weight)

    def paste(self, fork: "Draw", top: Value, left: Value, height: Value, width: Value) -> None:
        """Copy a rectangle from a fork to the same position.

        Args:
            fork: A result of `fork`, whose images have the same size and format.
            top: The first row, an integer of at least 0.
            left: The first column, an integer of at least 0.
            height: The number of rows, at least 0.
            width: The number of columns, at least 0.
        """
        for image, source in zip(self.images, fork.images, strict=True):
            source.is_modified = True
            self._record(image, Op.PASTE, source.buffer - image.buffer, top, left, height, width)
