"""Albumentations' transforms of pixel values."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from torchaug_ext import values as v
from torchaug_ext._ir.ops import LOOKUP_LENGTH, Op
from torchaug_ext._trace.draw import Draw
from torchaug_ext.albumentations_compat.geometry import FILTERS, Range
from torchaug_ext.transforms.filters import (
    compute_gaussian_kernel,
    draw_radius,
    pillow_blur,
    record_motion_blur,
    record_sharpening,
)

_FRACTIONS = np.linspace(0, 1, LOOKUP_LENGTH)


def _look_up(draw: Draw, fractions: np.ndarray) -> None:
    """Record a curve. Albumentations truncates its tables for uint8."""
    is_byte = draw.images[0].dtype is torch.uint8
    draw.look_up((np.floor(fractions * 255 + 1e-4) / 255 if is_byte else fractions).tolist())


def adjust_brightness_and_contrast(
    draw: Draw, brightness_range: Range, contrast_range: Range, brightness_by_max: bool
) -> None:
    """RandomBrightnessContrast. Without `brightness_by_max`, it has the meaning that AlbumentationsX gives it."""
    gain, brightness = 1 + draw.uniform(*contrast_range), draw.uniform(*brightness_range)
    if brightness_by_max:
        _look_up(draw, gain * _FRACTIONS + brightness)
    else:
        draw.adjust_in_turn([(Op.CONTRAST, gain), (Op.BRIGHTNESS, 1 + brightness)])


def adjust_gamma(draw: Draw, gamma_range: Range) -> None:
    """RandomGamma."""
    _look_up(draw, _FRACTIONS ** (draw.uniform(*gamma_range) / 100))


def shift_hsv(draw: Draw, hue_shift_range: Range, sat_shift_range: Range, val_shift_range: Range) -> None:
    """HueSaturationValue, whose units are those of OpenCV's 8-bit HSV."""
    hue, saturation, value = (draw.uniform(*each) for each in (hue_shift_range, sat_shift_range, val_shift_range))
    draw.adjust(Op.HUE, (hue // 1 / 180 + 0.5) % 1 - 0.5)
    draw.adjust_saturation_and_value(1, v.rounded(saturation) / 255, 1, v.rounded(value) / 255)


def shift_rgb(draw: Draw, r_shift_range: Range, g_shift_range: Range, b_shift_range: Range) -> None:
    """RGBShift. A range within [-1, 1] is a fraction of 255."""
    ranges = r_shift_range, g_shift_range, b_shift_range
    draw.offset([draw.uniform(*each) / (255 if max(map(abs, each)) > 1 else 1) for each in ranges])


def convert_to_gray(draw: Draw, num_output_channels: int) -> None:
    """ToGray."""
    if draw.images[0].channels > 1:
        draw.grayscale(num_output_channels)


def blur_box(draw: Draw, blur_range: Range) -> None:
    """Blur."""
    side = 2 * draw_radius(draw, blur_range) + 1
    draw.convolve([1 / side] * side, [1 / side] * side)


def blur_gaussian(draw: Draw, blur_range: Range, sigma_range: Range, *, uses_pillow: bool) -> None:
    """GaussianBlur. Without a size, AlbumentationsX computes Pillow's blur."""
    side, sigma = draw.integer(int(blur_range[0]), int(blur_range[1])), draw.uniform(*sigma_range)
    if uses_pillow and not side:
        pillow_blur(draw, sigma)
    else:
        kernel = compute_gaussian_kernel(side | 1 if side else 2 * int(3.5 * sigma) + 1, max(sigma, 1e-9))
        draw.convolve(kernel, kernel)


def blur_median(draw: Draw, blur_range: Range) -> None:
    """MedianBlur."""
    draw.median_blur(2 * draw_radius(draw, blur_range) + 1)


def blur_motion(draw: Draw, blur_range: Range, rotate: Range, direction_range: Range, allow_shifted: bool) -> None:
    """MotionBlur."""
    radius = max(draw_radius(draw, blur_range), 1)
    record_motion_blur(draw, radius, draw.uniform(*rotate), draw.uniform(*direction_range), allow_shifted)


def sharpen(draw: Draw, alpha_range: Range, lightness_range: Range) -> None:
    """Sharpen, by its method "kernel"."""
    record_sharpening(draw, draw.uniform(*alpha_range), draw.uniform(*lightness_range))


def equalize_locally(draw: Draw, clip_range: Range, tile_grid_size: Sequence[int]) -> None:
    """CLAHE, whose grid is (columns, rows)."""
    draw.equalize_locally(draw.uniform(*clip_range), *reversed(tile_grid_size))


def _encode_and_decode(image: Tensor, compression_type: str, quality: int) -> Tensor:
    """Return the image after compression. Albumentations passes RGB to OpenCV, which takes it for BGR."""
    levels = F.to_dtype(image.as_subclass(Tensor), torch.uint8, scale=True).cpu()
    parts = []
    for part in (levels[:3].flip(0), *levels[3:, None]) if len(levels) >= 3 else levels[:, None]:
        F.to_pil_image(part).save(file := io.BytesIO(), compression_type, quality=quality)
        parts.append(F.pil_to_tensor(PIL.Image.open(file).convert("RGB" if len(part) == 3 else "L")).flip(0))
    return F.to_dtype(torch.cat(parts), image.dtype, scale=True).to(image.device).as_subclass(type(image))


def compress(draw: Draw, compression_type: str, quality_range: Range) -> None:
    """ImageCompression, with Pillow's codecs."""
    quality = draw.integer(*map(int, quality_range))
    draw.map_images(
        lambda image: _encode_and_decode(image, compression_type, quality), "ImageCompression", keeps_geometry=True
    )


def add_noise(draw: Draw, mean_range: Range, std_range: Range, per_channel: bool) -> None:
    """GaussNoise."""
    draw.add_noise(draw.uniform(*mean_range), draw.uniform(*std_range), per_channel=per_channel)


def drop_rectangles(
    draw: Draw, num_holes_range: Range, hole_height_range: Range, hole_width_range: Range, fill: Any
) -> None:
    """CoarseDropout. Sizes are pixels if the largest height is at least 1, and otherwise fractions."""
    for _ in range(draw.integer(*map(int, num_holes_range))):
        height, width = (
            min(draw.integer(*map(int, sides)), limit)
            if hole_height_range[1] >= 1
            else int(limit * draw.uniform(*sides))
            for sides, limit in zip((hole_height_range, hole_width_range), draw.size, strict=True)
        )
        draw.erase(draw.integer(0, draw.size[0] - height), draw.integer(0, draw.size[1] - width), height, width, fill)


def downscale(draw: Draw, scale_range: Range, interpolation_pair: Mapping[str, int]) -> None:
    """Downscale. It works on a fork, which no target follows."""
    (height, width), scale, fork = draw.size, draw.uniform(*scale_range), draw.fork()
    fork.resize(
        max(round(height * scale), 1), max(round(width * scale), 1), FILTERS[interpolation_pair["downscale"]], False
    )
    fork.resize(height, width, FILTERS[interpolation_pair["upscale"]], False)
    draw.paste(fork, 0, 0, height, width)
    draw.discard(fork)


def normalize(draw: Draw, mean: float | Sequence[float], std: float | Sequence[float], max_pixel_value: float) -> None:
    """Normalize."""
    draw.convert(torch.float32, scale=False)
    draw.normalize(*((np.ravel(values) * max_pixel_value).tolist() for values in (mean, std)))
