"""The benchmark images, and their input formats."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch

import torchaug_ext as T

FORMS: dict[str, Callable[[PIL.Image.Image], Any]] = {
    "interleaved": lambda image: torch.from_numpy(np.array(image)).permute(2, 0, 1),  # as decoders return it
    "planar": lambda image: torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous(),
    "numpy": np.array,
    "pil": lambda image: image.copy(),
}
_SIZES = ((500, 375), (375, 500), (500, 333), (640, 480), (333, 500), (400, 300), (500, 500))


def generate_image(seed: int) -> PIL.Image.Image:
    """Return a fractal in random colors, with the size of a typical ImageNet photograph."""
    generator = np.random.default_rng(seed)
    width, height = _SIZES[seed % len(_SIZES)]
    x, y, span = generator.uniform(-1.3, -0.6), generator.uniform(0.05, 0.3), generator.uniform(0.1, 0.6)
    box = (x - span, y - span * height / width, x + span, y + span * height / width)
    depth = np.asarray(PIL.Image.effect_mandelbrot((width, height), box, 80), dtype=np.float32)[..., None]
    colors = 128 + 110 * np.sin(np.sqrt(depth) * generator.uniform(0.3, 1, 3) + generator.uniform(0, 6, 3))
    return PIL.Image.fromarray((colors + generator.normal(0, 3, colors.shape)).clip(0, 255).astype(np.uint8))


def find_image_files(directory: Path) -> list[Path]:
    """Return the paths of the image files under `directory`, recursively."""
    suffixes = {
        suffix for suffix, image_format in PIL.Image.registered_extensions().items() if image_format in PIL.Image.OPEN
    }
    paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in suffixes and path.name[0] != ".")
    if not paths:
        raise SystemExit(f"found no image files in {directory}")
    return paths


def load_images(directory: Path | None, count: int | None = None) -> list[PIL.Image.Image]:
    """Return the RGB images under `directory`, or synthetic ones. They are repeated to reach `count`."""
    if directory is None:
        return [generate_image(seed) for seed in range(count or len(_SIZES))]
    paths = find_image_files(directory)
    source_images = []
    for index in range(count or len(paths)):
        with PIL.Image.open(paths[index % len(paths)]) as image:
            source_images.append(T.RGB()(image).copy())
    return source_images
