"""Albumentations' distortions. Each `draw_*_field` function has the original's own arguments."""

import functools
import inspect
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from torchaug_ext._ir.geometry import Fill
from torchaug_ext._ir.ops import PadMode
from torchaug_ext._runtime.fields import smooth_planes
from torchaug_ext._trace.draw import Draw
from torchaug_ext.albumentations_compat.geometry import BORDERS, FILTERS, Range, combine_fills
from torchaug_ext.transforms import distortions
from torchaug_ext.transforms.distortions import Field
from torchaug_ext.transforms.filters import compute_gaussian_kernel

_APPROXIMATE_KERNEL_LENGTH = 17


@dataclass(frozen=True)
class Distortion:
    """Applies a field. It takes the arguments of `draw_field`, and those that all distortions share."""

    draw_field: Callable[..., Field]

    def __call__(
        self, draw: Draw, *, interpolation: int, border_mode: int, fill: Fill, fill_mask: Fill, **options: object
    ) -> None:
        (field, row_spacing), fills = self.draw_field(draw, **options), combine_fills(fill, fill_mask)
        draw.remap(field, FILTERS[interpolation], fills, border=BORDERS[border_mode], row_spacing=row_spacing)

    @property
    def __signature__(self) -> inspect.Signature:
        _, *shared, _ = inspect.signature(self.__call__).parameters.values()
        return inspect.Signature([*inspect.signature(self.draw_field).parameters.values(), *shared])


def _compute_spline_weights(positions: np.ndarray, length: int, control_count: int) -> np.ndarray:
    """Return the weight of each control point of a uniform cubic B-spline that spans `length` pixels."""
    distances = np.abs(positions[:, None] * ((control_count - 3) / max(length - 1, 1)) + 1 - np.arange(control_count))
    outer, inner = np.maximum(2 - distances, 0), np.maximum(1 - distances, 0)
    return ((outer * outer * outer - 4 * inner * inner * inner) / 6).astype(np.float32)


@functools.lru_cache(maxsize=8)
def _get_spline_bases(height: int, width: int, row_count: int, column_count: int) -> tuple[np.ndarray, np.ndarray, int]:
    rows, row_spacing = distortions.list_field_rows(height, None if row_count <= 8 else 1)
    column_weights = _compute_spline_weights(np.arange(width), width, column_count).T.copy()
    return _compute_spline_weights(rows, height, row_count), column_weights, row_spacing


def draw_spline_field(draw: Draw, displacement_range: Range, control_grid_shape: Sequence[int]) -> Field:
    """AlbumentationsX's ElasticTransform: a cubic B-spline whose control vectors are uniform in a disk."""
    row_weights, column_weights, row_spacing = _get_spline_bases(*draw.size, *control_grid_shape)
    max_radius = draw.uniform(*displacement_range) * (min(draw.size) - 1)
    areas, turns = draw.uniform_matrix(2, math.prod(control_grid_shape)).reshape(2, *control_grid_shape)
    controls = max_radius * np.sqrt(areas) * np.array([np.cos(turns * math.tau), np.sin(turns * math.tau)])
    return row_weights @ controls.astype(np.float32) @ column_weights, row_spacing


def draw_noise_field(
    draw: Draw, alpha: float, sigma: float, approximate: bool, same_dxdy: bool, noise_distribution: str
) -> Field:
    """2.0.8's ElasticTransform. Under a wide blur, one value stands for the mean of a cell of noise."""
    height, width = draw.size
    cell_side = 1 if approximate else max(int(min(sigma / 2, height / 8, width / 8)), 1)
    # The components are blurred as one image. The blur repeats its edge, which is a single pixel and not a mean, so
    # that gets a ring of cells outside the image.
    component_count, margin = 1 if same_dxdy else 2, int(cell_side > 1)
    shape = 1, *(-(-side // cell_side) + 2 * margin for side in (component_count * height, width))
    generator = np.random.default_rng(draw.seed())
    if noise_distribution == "gaussian":
        # The original divides by its largest magnitude, which is drawn here from the distribution of that maximum.
        tail = -math.expm1(math.log(draw.uniform(1e-9, 1 - 1e-9)) / (component_count * height * width))
        noise = generator.standard_normal(shape, np.float32) / -statistics.NormalDist().inv_cdf(tail / 2)
    else:
        noise = generator.random(shape, np.float32) * 2 - 1
    noise *= alpha / cell_side
    noise[:, [0, -1]] *= math.sqrt(cell_side)
    noise[:, :, [0, -1]] *= math.sqrt(cell_side)
    length = _APPROXIMATE_KERNEL_LENGTH if approximate else round(8 * sigma / cell_side + 1) | 1
    kernel = compute_gaussian_kernel(length, sigma / cell_side)
    field = smooth_planes(
        torch.from_numpy(noise), kernel, kernel, PadMode.EDGE, (component_count * height, width), margin
    )
    return field.view(-1, height, width).expand(2, -1, -1).numpy(), 1


def draw_continuous_grid_field(draw: Draw, num_steps: int, distort_range: Range, normalized: bool) -> Field:
    """AlbumentationsX's GridDistortion."""
    return distortions.draw_grid_field(draw, num_steps, tuple(distort_range), normalized=normalized)


def draw_stepped_grid_field(draw: Draw, num_steps: int, distort_range: Range, normalized: bool) -> Field:
    """2.0.8's GridDistortion, in which the last pixel of a cell and the first of the next show the same position."""

    def draw_offsets(length: int) -> np.ndarray:
        draw.fail_where(length < num_steps, "num_steps must be at most the side of {}, got {}", length, num_steps)
        step, positions = length // num_steps, np.arange(length)
        scales = np.array([1 + draw.uniform(*distort_range) for _ in range(num_steps + 1)])
        last_length = min(length - num_steps * step, step)
        if normalized:
            scales[-1] *= last_length / step
            scales *= length / step / scales.sum()
        cells = np.minimum(positions // step, num_steps)
        fractions = (positions - cells * step) / np.maximum(np.where(cells < num_steps, step, last_length) - 1, 1)
        return step * (np.cumsum(scales)[cells] + (fractions - 1) * scales[cells]) - positions

    height, width = draw.size
    return distortions.build_separable_field(draw_offsets(width), draw_offsets(height)), 1


def draw_lens_field(draw: Draw, distort_range: Range, mode: str, *, is_x: bool) -> Field:
    """OpticalDistortion. In 2.0.8, a fisheye's center and a camera's whole result are half a pixel off."""
    size, k = draw.size, draw.uniform(*distort_range)
    if mode == "camera":
        field, row_spacing = distortions.build_radial_field(size, [(side - 1) / 2 for side in size], size, k, k)
        return field if is_x else field + 0.5, row_spacing
    return distortions.build_radial_field(size, [(side - is_x) / 2 for side in size], [math.hypot(*size) / 2] * 2, k, 0)
