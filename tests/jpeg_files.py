"""Generates JPEG files, and decodes them natively and with Pillow."""

import io
import struct

import cv2
import numpy as np
import PIL.Image
import torch
from common import encode_image, make_noise, make_smooth_image

import torchaug_ext as T
from torchaug_ext._sample import files

SAMPLINGS = ["gray", "444", "422", "440", "420"]
# The horizontal and vertical factors of luma and chroma, as FFmpeg and some cameras write them.
UNUSUAL_FACTORS = [(0x22, 0x12), (0x22, 0x21), (0x12, 0x12), (0x21, 0x21)]


def create_image(content, height, width, seed=0):
    match content:
        case "noise":
            return make_noise(3, height, width, seed=seed)
        case "binary":
            return make_noise(3, height, width, seed=seed) // 128 * 255
        case "scene":
            return make_smooth_image(height, width, seed)
        case "flat":
            return make_noise(3, 1, 1, seed=seed).expand(3, height, width)
        case "mixed":  # the density of its scan varies a hundredfold
            image = make_noise(3, height, width, seed=seed)
            image[:, height // 5 : height * 4 // 5] = 90
            return image


def encode_jpeg(image, sampling="420", quality=90, restart_interval=0, optimize=False):
    pixels = image.permute(1, 2, 0).contiguous().numpy()
    options = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_RST_INTERVAL, restart_interval]
    options += cv2.IMWRITE_JPEG_OPTIMIZE, int(optimize)
    if sampling != "gray":
        options += cv2.IMWRITE_JPEG_SAMPLING_FACTOR, getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")
    return cv2.imencode(".jpg", pixels[..., 0] if sampling == "gray" else pixels, options)[1].tobytes()


def encode_with_factors(luma, chroma, height, width):
    """No encoder here writes these factors, so the blocks of a gray file are relabeled as three components."""
    mcu_count = -(-height // (8 * (luma & 15))) * -(-width // (8 * (luma >> 4)))
    block_count = mcu_count * ((luma >> 4) * (luma & 15) + 2 * (chroma >> 4) * (chroma & 15))
    gray = encode_image(make_noise(1, 8, 8 * block_count) // 4 + 96, quality=90)
    frame, scan = gray.index(b"\xff\xc0"), gray.index(b"\xff\xda")
    components = bytes([1, luma, 0, 2, chroma, 0, 3, chroma, 0])
    new_frame = struct.pack(">HHBHHB", 0xFFC0, 17, 8, height, width, 3) + components
    new_scan = struct.pack(">HH", 0xFFDA, 12) + bytes([3, 1, 0, 2, 0, 3, 0, 0, 63, 0])
    return gray[:frame] + new_frame + gray[frame + 13 : scan] + new_scan + gray[scan + 10 :]


def decode_with_pillow(contents, reduction=1):
    """Return the stored pixels as a CHW array."""
    with PIL.Image.open(io.BytesIO(contents)) as image:
        if reduction > 1:
            image.draft(None, (image.width // reduction, image.height // reduction))
        return np.asarray(image.convert("RGB")).transpose(2, 0, 1)


def decode_natively(contents, size, region, isa):
    """Return a region (reduction, top, left, height, width) of the stored pixels, with no fallback to Pillow."""
    data = torch.from_numpy(np.frombuffer(contents, np.uint8).copy())  # of the exact size, for the sanitizer
    output = torch.empty(3, *region[3:], dtype=torch.uint8)
    files.decode_natively([files.LoadedImageFile(T.EncodedImage(contents), data, *size)], [region], [output], isa)
    return output.numpy()


def sample_region(random, size, reduction):
    """Return a region that often touches an edge, or is one pixel thin."""
    spans = []
    for side in (-(-length // reduction) for length in size):
        start, end = sorted(random.choice([0, side - 1, random.randrange(side)]) for _ in range(2))
        spans.append((0, side) if random.random() < 0.3 else (start, end - start + 1))
    return reduction, spans[0][0], spans[1][0], spans[0][1], spans[1][1]


def crop_region(pixels, region):
    _, top, left, height, width = region
    return pixels[:, top : top + height, left : left + width]
