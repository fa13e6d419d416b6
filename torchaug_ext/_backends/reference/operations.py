"""Runs each record of a plan by itself, with torchvision's functionals wherever one exists."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from torchaug_ext._backends.reference import clahe, sampling
from torchaug_ext._backends.reference.flow import resample_flow
from torchaug_ext._ir.ops import LOOKUP_LENGTH, DType, Filter, Op, PadMode
from torchaug_ext._ir.plan import TORCH_DTYPES, OutputSpec, Plan, get_max_value


def _to_floats(image: Tensor) -> Tensor:
    """The same values, in a float type that holds them."""
    return image.double() if image.dtype in (torch.int32, torch.int64, torch.float64) else image.float()


def _to_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Floats as `dtype`, rounded and saturated. Half precision waits for the store."""
    if dtype.is_floating_point:
        return values.double() if dtype is torch.float64 else values.float()
    if dtype is torch.bool:
        return values != 0
    if dtype in (torch.int32, torch.int64):
        values = values.double()
    top = min(torch.iinfo(dtype).max, 2**63 - 1024)  # the largest double below 2^63
    return values.nan_to_num().round().clamp(torch.iinfo(dtype).min, top).to(dtype)


def _in_floats(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make a function of floats take any dtype."""
    return lambda image, *args, **kwargs: _to_dtype(function(_to_floats(image), *args, **kwargs), image.dtype)


def _in_unit_range(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make a function of floats in [0, 1] take any dtype."""

    def scaled(image: Tensor, *args: object) -> Tensor:
        max_value = get_max_value(image.dtype)
        return _to_dtype(function(_to_floats(image) / max_value, *args) * max_value, image.dtype)

    return scaled


def _without_tf32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make a convolution use float64 on a GPU. cuDNN rounds float32 to TF32 under a flag that all threads share."""
    return lambda image, *args: function(image.double() if image.is_cuda else image, *args).to(image.dtype)


def _per_channel(values: list[float], template: Tensor) -> Tensor:
    exact = torch.tensor(values, dtype=torch.float64, device="cpu").view(-1, 1, 1)
    return _to_dtype(exact, template.dtype).to(template.device)


def _convert(image: Tensor, code: DType, scale: int) -> Tensor:
    dtype = TORCH_DTYPES[code]
    if image.is_floating_point():
        return _to_dtype(image * get_max_value(dtype) if scale else image, dtype)
    if dtype.is_floating_point:
        floats = _to_dtype(_to_floats(image), dtype)
        return floats * (1 / get_max_value(image.dtype)) if scale else floats
    return F.to_dtype(image, dtype, scale=bool(scale) and torch.bool not in (dtype, image.dtype))


def _pad(image: Tensor, left: int, top: int, right: int, bottom: int, mode: PadMode, fill: list[float]) -> Tensor:
    padded = sampling.extend(image, left, top, right, bottom, mode)
    if mode is not PadMode.CONSTANT:
        return padded
    canvas = torch.empty_like(padded).copy_(_per_channel(fill, image))  # unlike the fill, it has vmap's dimension
    return _replace(canvas, top, left, image)


def _shift(image: Tensor, right: int, down: int, mode: PadMode, fill: list[float]) -> Tensor:
    height, width = image.shape[-2:]
    right, down = min(max(right, -width), width), min(max(down, -height), height)
    padded = _pad(image, max(right, 0), max(down, 0), max(-right, 0), max(-down, 0), mode, fill)
    return _crop(padded, max(-down, 0), max(-right, 0), height, width)


def _replace(image: Tensor, top: int, left: int, patch: Tensor) -> Tensor:
    result = image.clone(memory_format=torch.contiguous_format)
    result[..., top : top + patch.shape[-2], left : left + patch.shape[-1]] = patch
    return result


def _crop(image: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    return image[..., top : top + height, left : left + width]


def _resize(image: Tensor, height: int, width: int, filter: Filter, antialias: int) -> Tensor:
    if filter <= Filter.NEAREST_EXACT:
        return sampling.resize_nearest(image, height, width, filter)
    return _in_floats(sampling.resize)(image, height, width, filter, bool(antialias))


def _is_at_least(image: Tensor, fraction: float) -> Tensor:
    return (
        image >= fraction
        if image.is_floating_point()
        else _to_floats(image) >= fraction * get_max_value(image.dtype) - 1e-4
    )


def _solarize_add(image: Tensor, amount: float, threshold: float) -> Tensor:
    raised = _in_unit_range(lambda values: (values + amount).clamp(0, 1))(image)
    return torch.where(_is_at_least(image, threshold), image, raised)


def _noise(image: Tensor, top: int, left: int, height: int, width: int, *parameters: Any) -> Tensor:
    seed, mean, sigma, add, clip, per_channel = parameters

    def noisy(patch: Tensor) -> Tensor:
        shape = patch.shape if add else patch.shape[-3:]
        noise = sampling.standard_normal(shape, top, left, seed, patch.device) * sigma + mean
        noise = noise if per_channel else noise[..., :1, :, :]
        result = patch + noise if add else noise.expand_as(patch)
        return result.clamp(0, 1) if clip else result

    return _replace(image, top, left, _in_unit_range(noisy)(_crop(image, top, left, height, width)))


def _erase(image: Tensor, top: int, left: int, height: int, width: int, value: list[float]) -> Tensor:
    return _replace(image, top, left, _per_channel(value, image).expand(-1, height, width))


def _erase_with_mean(image: Tensor, rectangles: list[float]) -> Tensor:
    mean = _in_floats(torch.mean)(image, (-2, -1), keepdim=True)
    for top, left, height, width in zip(*[map(int, rectangles)] * 4, strict=True):
        image = _replace(image, top, left, mean.expand(*mean.shape[:-2], height, width))
    return image


def _normalize(image: Tensor, means_then_stds: list[float]) -> Tensor:
    return F.normalize(image, means_then_stds[: image.shape[-3]], means_then_stds[image.shape[-3] :])


def _look_up(image: Tensor, entries: list[float]) -> Tensor:
    table = image.new_tensor(entries).clamp(0, 1)
    position = image.nan_to_num(0).clamp(0, 1) * (LOOKUP_LENGTH - 1)
    index = position.detach().long().clamp(max=LOOKUP_LENGTH - 2)
    starts = torch.arange(0, len(table), LOOKUP_LENGTH, device=image.device).view(-1, 1, 1)
    return torch.lerp(table[starts + index], table[starts + index + 1], position - index)


def _adjust_saturation_and_value(image: Tensor, *parameters: float) -> Tensor:
    saturation_gain, saturation_shift, value_gain, value_shift = parameters
    value = image.amax(-3, keepdim=True)
    chroma = value - image.amin(-3, keepdim=True)
    saturation = (chroma / value.clamp(min=1e-12) * saturation_gain + saturation_shift).clamp(0, 1)
    depth = (value - image) / chroma.clamp(min=1e-12)  # 0 for the largest channel, and 1 for the smallest
    return (value * value_gain + value_shift).clamp(0, 1) * (1 - saturation * depth)


_STEPS: dict[Op, Callable[..., Tensor]] = {
    Op.CROP: _crop,
    Op.FLIP: lambda image, vertical: sampling.mirror(image, -2 if vertical else -1),
    Op.PAD: _pad,
    Op.SHIFT: _shift,
    Op.RESIZE: _resize,
    Op.WARP: _in_floats(sampling.warp),
    Op.CONVOLVE: _in_floats(_without_tf32(sampling.convolve)),
    Op.SHARPNESS: _in_unit_range(_without_tf32(F.adjust_sharpness)),
    Op.REMAP: _in_floats(sampling.remap),
    Op.FILTER_2D: _in_floats(_without_tf32(sampling.filter_2d)),
    Op.MEDIAN: _in_floats(sampling.filter_median),
    Op.LAB: _in_floats(clahe.convert_lab),
    Op.EQUALIZE_TILES: _in_floats(clahe.equalize_tiles),
    Op.FLOW: resample_flow,
    Op.BRIGHTNESS: _in_unit_range(F.adjust_brightness),
    Op.CONTRAST: _in_unit_range(F.adjust_contrast),
    Op.SATURATION: _in_unit_range(F.adjust_saturation),
    Op.HUE: _in_unit_range(F.adjust_hue),
    Op.OFFSET: _in_unit_range(lambda image, amounts: (image + _per_channel(amounts, image)).clamp(0, 1)),
    Op.GRAYSCALE: _in_floats(F.rgb_to_grayscale),
    Op.CHANNELS: lambda image, indices: torch.stack([image[..., int(index), :, :] for index in indices], -3),
    Op.INVERT: F.invert,
    Op.POSTERIZE: F.posterize,
    Op.SOLARIZE: lambda image, threshold: torch.where(_is_at_least(image, threshold), F.invert(image), image),
    Op.SOLARIZE_ADD: _solarize_add,
    Op.AUTOCONTRAST: _in_unit_range(F.autocontrast),
    Op.EQUALIZE: F.equalize,
    Op.LOOKUP: _in_unit_range(_look_up),
    Op.SATURATION_VALUE: _in_unit_range(_adjust_saturation_and_value),
    Op.NORMALIZE: _normalize,
    Op.CONVERT: _convert,
    Op.ERASE: _erase,
    Op.ERASE_WITH_MEAN: _erase_with_mean,
    Op.NOISE: _noise,
    Op.FORK: lambda _, other: other,
    Op.BLEND: _in_floats(lambda image, other, weight: image * (1 - weight) + other.to(image.dtype) * weight),
    Op.PASTE: lambda image, other, top, left, *size: _replace(image, top, left, _crop(other, top, left, *size)),
}


def _assemble(parts: dict[int, Tensor], output: OutputSpec) -> Tensor:
    if -1 in parts:
        tensor = parts[-1]
    else:
        unwritten_row = torch.zeros_like(parts[0]) if len(parts) < output.shape[0] else parts[0]
        tensor = torch.stack([parts.get(row, unwritten_row) for row in range(output.shape[0])])
    if output.channels_last:
        return tensor.movedim(-3, -1).contiguous().movedim(-1, -3)
    return tensor.contiguous()


def _report_range(image: Tensor, low: float, high: float, entry: Tensor) -> None:
    outliers = torch.where((image < low) | (image > high), image.detach(), 0)
    min_value, max_value = outliers.aminmax()
    entry.copy_(torch.where(max_value > 0, max_value, min_value).float(), non_blocking=True)


def run(plan: Plan) -> list[Tensor]:
    """Return the plan's outputs, which do not depend on autocast."""
    with contextlib.ExitStack() as contexts:
        for device_type in {tensor.device.type for tensor in plan.inputs}:
            if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
                contexts.enter_context(torch.autocast(device_type, enabled=False))
        return _run_steps(plan)


def _run_steps(plan: Plan) -> list[Tensor]:
    buffers: dict[int, Any] = {}
    stored: list[dict[int, Tensor]] = [{} for _ in plan.outputs]
    # The backward pass of indexing allocates a whole batch for each sample; that of one unbind allocates it once.
    get_rows = functools.cache(lambda index: plan.inputs[index].unbind())
    for step in plan.steps():
        arguments = list(step.arguments().values())
        if step.op is Op.LOAD:
            index, row = arguments
            image = plan.inputs[index] if row < 0 else get_rows(index)[row]
            buffers[step.buffer] = _to_floats(image) if image.is_floating_point() else image
        elif step.op is Op.DECODE:
            buffers[step.buffer] = plan.inputs[arguments[0]]
        elif step.op is Op.CHECK_RANGE:
            slot, low, high = arguments
            assert plan.range_report is not None
            _report_range(buffers[step.buffer], low, high, plan.range_report[slot])
        elif step.op is Op.STORE_VALIDITY:
            index, row = arguments
            is_valid = ~buffers[step.buffer][..., :1, :, :].isnan()
            stored[index][row], buffers[step.buffer] = is_valid.byte(), torch.where(is_valid, buffers[step.buffer], 0)
        elif step.op is Op.STORE:
            index, row = arguments
            # A copy, since a crop is a view of the caller's data.
            stored[index][row] = buffers.pop(step.buffer).to(plan.outputs[index].dtype, copy=row < 0)
        else:
            if step.op.fields[:1] == ("source",):
                arguments[0] = buffers[step.buffer + arguments[0]]
            buffers[step.buffer] = _STEPS[step.op](buffers.get(step.buffer), *arguments)
    return [_assemble(parts, output) for parts, output in zip(stored, plan.outputs, strict=True)]
