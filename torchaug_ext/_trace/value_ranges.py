"""What operations assume about an image's value range and layout, and the checks of those assumptions.

The range of an image is known if it was converted from integers, and is then checked during the trace. Otherwise the
host checks the source's values. uint8 needs no check.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchaug_ext._ir.expr import ROOT_SCOPE
from torchaug_ext._ir.fragment import RangeRequirement
from torchaug_ext._ir.plan import get_max_value
from torchaug_ext._sample.images import ImageColumn, ImageFormat, SourceType
from torchaug_ext._trace.control import DrawControl
from torchaug_ext._trace.images import MIN_SUSPECT_SIDE, ImageState

# The accepted values of floats that should lie in [0, 1]. Bicubic resizing overshoots that range by up to 0.45.
_UNIT_BOUNDS = -0.5, 2.0
# Normalize destroys no value, so it accepts outliers and rejects only another scale. A mean above this is in levels.
_MAX_UNIT_OUTLIER = 16.0
# Without a value above this, these dtypes hold 8- or 16-bit levels, and not their own range.
_WIDE_INTEGER_DTYPES = (torch.int32, torch.int64)
_MAX_LEVEL = 65535
_SAMPLED_VALUE_COUNT = 1 << 14


def _request_check(draw: DrawControl, image: ImageState, bounds: tuple[float, float], *, is_sampled: bool) -> None:
    requirement = RangeRequirement(type(draw.tracer.transform).__name__, *bounds, is_sampled)
    draw.host.check_input_range(image, draw.scope, requirement)


def require_full_range(draw: DrawControl, image: ImageState, *, clamps: bool = True) -> None:
    """Reject an image whose black and white are not 0 and the dtype's maximum, which is 1 for floats.

    With `clamps`, the operation would destroy single outliers, so every value is checked.
    """
    if image.dtype in _WIDE_INTEGER_DTYPES:
        if image.max_value is None:
            _request_check(draw, image, (-math.inf, math.inf), is_sampled=False)
        elif image.max_value <= _MAX_LEVEL:
            draw.fail(f"needs the range of {image.dtype}, got [0, {image.max_value}]; convert with scale=True")
        return
    if not image.dtype.is_floating_point:
        return
    if image.normalizations:
        draw.require_unconditional()
        _validate_normalized_range(draw, image)
    elif image.max_value is None:
        _request_check(draw, image, _UNIT_BOUNDS, is_sampled=not clamps)
    elif image.max_value > 1:
        draw.fail(f"floats must be in the range [0, 1], but these span [0, {image.max_value}]; convert with scale=True")
    if clamps and draw.scope is ROOT_SCOPE:
        image.max_value, image.normalizations = 1, ()


def _validate_normalized_range(draw: DrawControl, image: ImageState) -> None:
    for channel in range(image.channels):
        bounds = [0.0, image.max_value or 1.0]
        for means, stds in image.normalizations:
            bounds = [(bound - means[channel % len(means)]) / stds[channel % len(stds)] for bound in bounds]
        if min(bounds) < -0.01 or max(bounds) > 1.01:
            draw.fail(
                f"floats must be in the range [0, 1], so it cannot follow a Normalize that leaves them in "
                f"[{min(bounds):.3g}, {max(bounds):.3g}]; move it before Normalize"
            )


def validate_statistics(draw: DrawControl, image: ImageState, mean: Sequence[float], std: Sequence[float]) -> None:
    """Reject a mean and a standard deviation that describe another range than the float image's."""
    if image.normalizations or not draw.tracer.has_pixels:
        return
    are_unit_statistics = min(mean) > 0 and max(mean) <= 1 and max(std) <= 1
    if image.max_value is None:
        if are_unit_statistics:
            _request_check(draw, image, (-_MAX_UNIT_OUTLIER, _MAX_UNIT_OUTLIER), is_sampled=True)
    elif are_unit_statistics and image.max_value > 1:
        draw.fail(
            f"mean {tuple(mean)} and std {tuple(std)} are for the range [0, 1], but the floats span "
            f"[0, {image.max_value}]; convert with scale=True"
        )
    elif image.max_value == 1 and min(mean) > _MAX_UNIT_OUTLIER:
        draw.fail(
            f"mean {tuple(mean)} is in levels, but the floats are in the range [0, 1]; convert with scale=False, or "
            "divide mean and std by 255"
        )


def track_conversion(draw: DrawControl, image: ImageState, dtype: torch.dtype, scale: bool) -> None:
    """Validate the image for a conversion to `dtype`, and set the range that the result has."""
    if image.dtype.is_floating_point and (dtype.is_floating_point or not scale):
        return
    if scale:
        require_full_range(draw, image)
        image.max_value = get_max_value(dtype)
    elif image.max_value is None and image.dtype not in _WIDE_INTEGER_DTYPES:
        image.max_value = get_max_value(image.dtype)
    image.normalizations = ()


def is_checked_on_gpu(format: ImageFormat, image: ImageState) -> bool:
    """Return whether the back end checks the source's range, since reading it here would wait for the GPU."""
    is_on_gpu = format.device.type == "cuda" and image.device.type == "cuda"
    return format.is_readable and is_on_gpu and format.dtype.is_floating_point


def is_checked_on_host(format: ImageFormat) -> bool:
    """Return whether `find_range_violation` can read the source."""
    return format.is_readable and format.device.type == "cpu"


def _measure_bounds(tensor: Tensor, is_sampled: bool) -> tuple[float, float]:
    """Return the extremes without NaN, which marks missing values."""
    shape = tensor.shape
    row_step = max(min(shape.numel() // _SAMPLED_VALUE_COUNT, shape[-2] // 4), 1) if is_sampled else 1
    # NumPy reduces in memory order, and its calls cost a fraction of torch's.
    values = (tensor.float() if tensor.dtype.itemsize < 4 else tensor).numpy(force=True)
    values = values[..., row_step // 2 :: row_step, :]
    low, high = values.min().item(), values.max().item()
    return (low, high) if low == low else _measure_bounds(tensor.nan_to_num(0, 0, 0), is_sampled=False)


def find_range_violation(column: ImageColumn, requirement: RangeRequirement) -> str | None:
    """Return the error message for the first source that violates `requirement`, or None."""
    for tensor in column.get_tensors():
        low, high = _measure_bounds(tensor, requirement.is_sampled)
        if requirement.high == math.inf:
            if 0 < high <= _MAX_LEVEL:
                return (
                    f"int32 and int64 images must span their dtype's range, got only [{low:g}, {high:g}]; cast 8-bit "
                    "levels to uint8, and 16-bit levels to uint16"
                )
        elif low < requirement.low or high > requirement.high:
            return f"floats must be in the range [0, 1], got [{low:.4g}, {high:.4g}]; scale them, or pass uint8"
    return None


def validate_layout(draw: DrawControl, image: ImageState, *, only_arrays: bool) -> None:
    """Reject a source with many channels whose shape has a usual channel count at its other end."""
    if image.unchecked_layout is None or (only_arrays and image.unchecked_layout[0] is not SourceType.ARRAY):
        return
    source_type, height, width = image.unchecked_layout
    if draw.scope is ROOT_SCOPE:
        image.unchecked_layout = None
    frames, channels = image.frames, image.channels
    if source_type is SourceType.ARRAY:
        shape, short_side, long_side = (*frames, height, width, channels), height, width
        message = "a NumPy image must have the layout HWC, but shape {} looks like CHW; pass torch.from_numpy(array)"
    else:
        shape, short_side, long_side = (*frames, channels, height, width), width, height
        message = "a tensor must have the layout {}CHW, but shape {{}} looks like {}HWC; pass tensor.movedim(-1, -3)"
        message = message.format(*["T" if frames else ""] * 2)
    is_channel_count = (short_side == 1) | (short_side == 3) | (short_side == 4)
    draw.fail_where(is_channel_count & (long_side >= MIN_SUSPECT_SIDE), message, shape)
