"""Elastic, grid and lens distortions. Each computes a displacement field for `Draw.remap`."""

from collections.abc import Sequence
from typing import Any, override

import numpy as np
import torch

from torchaug_ext._ir.geometry import Fill, Size, count_field_rows
from torchaug_ext._ir.ops import Border, PadMode
from torchaug_ext._runtime.eager import get_sample, get_targets
from torchaug_ext._runtime.fields import smooth_planes
from torchaug_ext._targets.disparities import Disparities
from torchaug_ext._targets.flows import Flows
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Limits
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, InterpolationArg, Numbers, RangeArg, ValidatedAttribute
from torchaug_ext.transforms.base import RandomlyApplied, Transform, draw_filter
from torchaug_ext.transforms.filters import compute_gaussian_kernel
from torchaug_ext.transforms.warps import BORDERS

type Field = tuple[np.ndarray, int]  # the displacement and the row spacing that `Draw.remap` takes

_MAX_ELASTIC_SIGMA = 511  # its blur then has the longest kernel that GaussianBlur takes
_SMOOTH_FIELD_ROW_COUNT = 64  # interpolating a lens or a spline between this many rows errs by under 0.1 pixels


def list_field_rows(height: int, row_spacing: int | None = None) -> tuple[np.ndarray, int]:
    """Return the image rows at which a field is given, and their spacing, which by default suits a smooth field."""
    spacing = row_spacing or min(max(height // _SMOOTH_FIELD_ROW_COUNT, 1), 8)
    return np.arange(count_field_rows(height, spacing), dtype=np.float32) * spacing, spacing


def build_separable_field(offsets_x: np.ndarray, offsets_y: np.ndarray) -> np.ndarray:
    """Return the field with one horizontal offset for each column, and one vertical offset for each row."""
    field = np.empty((2, len(offsets_y), len(offsets_x)), np.float32)
    field[0], field[1] = offsets_x, offsets_y[:, None]
    return field


def draw_grid_field(draw: Draw, cell_count: int, distortion: RangeArg, *, normalized: bool = True) -> Field:
    """Return a field that scales each row and each column of cells by 1 + `distortion`."""
    height, width = map(int, draw.size)
    rows, row_spacing = list_field_rows(height, max(height // cell_count, 1))

    def draw_offsets(positions: np.ndarray, length: int) -> np.ndarray:
        # A last, smaller cell takes the remainder.
        knots = np.append(np.arange(cell_count + 1) * max(length // cell_count, 1), 2 * (length + cell_count))
        scales = [1 + float(draw.value(distortion)) for _ in range(cell_count + 1)]
        sources = np.append(0, np.cumsum(np.diff(knots) * scales))
        if normalized and (last_source := np.interp(length - 1, knots, sources)) > 0:
            sources *= (length - 1) / last_source
        return np.interp(positions, knots, sources) - positions

    return build_separable_field(draw_offsets(np.arange(width), width), draw_offsets(rows, height)), row_spacing


def build_radial_field(size: Size, center: Sequence[float], radii: Sequence[float], k1: float, k2: float) -> Field:
    """Return the field that shows radius r (1 + k1 r^2 + k2 r^4) at r. `center` and the unit `radii` are (y, x)."""
    rows, row_spacing = list_field_rows(size[0])
    y, x = rows[:, None] - center[0], np.arange(size[1], dtype=np.float32) - center[1]
    squared_radius = (x / radii[1]) ** 2 + (y / radii[0]) ** 2
    gain = squared_radius * (k1 + k2 * squared_radius)
    return np.stack([x * gain, y * gain]), row_spacing


def _validate_pair(limits: Limits) -> arguments.Check:
    return lambda value: [float(number) for number in (arguments.numbers(limits, 1, 2)(value) * 2)[:2]]


class ElasticTransform(Transform):
    """Displace the pixels by smoothed random noise, as torchvision's class does.

    The noise comes from torch's generator, or from `seed=`. A `Flow` gains a mask of its valid vectors.

    Args:
        alpha: The magnitude of the displacement, or one for x and one for y. The noise spans ±alpha / 2 pixels before
            it is smoothed.
        sigma: The standard deviation of the smoothing in pixels, from 0 to 511, or one for x and one for y.
        interpolation: The resampling filter, as for `RandomAffine`.
        fill: The value of pixels outside the input, as for `Pad`.

    Example:
        >>> T.ElasticTransform(alpha=80)(torch.zeros(3, 48, 64)).shape
        torch.Size([3, 48, 64])
    """

    alpha = ValidatedAttribute(_validate_pair(arguments.FINITE))
    sigma = ValidatedAttribute(_validate_pair(Limits(0, _MAX_ELASTIC_SIGMA)))
    interpolation = ValidatedAttribute(arguments.interpolation(warps=True))
    fill = ValidatedAttribute(arguments.fill)

    def __init__(
        self, alpha: Numbers = 50.0, sigma: Numbers = 5.0, interpolation: InterpolationArg = "bilinear", fill: Fill = 0
    ) -> None:
        super().__init__()
        self.alpha = alpha
        self.sigma = sigma
        self.interpolation = interpolation
        self.fill = fill

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_fill"})
        self.interpolation = state["interpolation"]  # 0.2.0 stored it as it was given

    @override
    def draw(self, draw: Draw) -> None:
        sample, get_seed = get_sample(draw), draw.defer_seed()
        generator = torch.Generator("cpu").manual_seed(get_seed()) if sample.parent_call.is_seeded else None
        components = []
        for alpha, sigma in zip(self.alpha, self.sigma, strict=True):
            noise = torch.rand(1, *draw.size, generator=generator, dtype=torch.float32, device="cpu")
            length = int(8 * sigma + 1) | 1
            kernel_x, kernel_y = (compute_gaussian_kernel(length, max(each, 1e-9)) for each in self.sigma)
            components.append(
                smooth_planes(noise, kernel_x, kernel_y, PadMode.REFLECT, draw.size).sub_(0.5).mul_(alpha)
            )
        for target in get_targets(draw):
            if isinstance(target, Flows) and not isinstance(target, Disparities):
                sample.expose_validity(target)
        draw.remap(torch.cat(components), draw_filter(draw, self.interpolation), self.fill)


class GridDistortion(RandomlyApplied):
    """Divide the image into a grid, and stretch or shrink each row and each column of cells. The edges stay fixed.

    Args:
        num_steps: The number of cells along each axis, from 1 to 1024.
        distortion: The range of each cell's change of size, as a fraction, in [-0.95, 0.95]. A number d means (-d, d).
        p: The probability of the distortion, in [0, 1].
        interpolation: The resampling filter, as for `RandomAffine`.

    Example:
        >>> ramp = torch.arange(50.0).expand(1, 10, 50)
        >>> T.GridDistortion(p=1)(ramp)[0, 0, [0, -1]].round()
        tensor([ 0., 49.])
    """

    num_steps = ValidatedAttribute(Limits(1, 1024, is_integer=True).check)
    distortion = ValidatedAttribute(arguments.interval(Limits(-0.95, 0.95), arguments.symmetric))
    interpolation = ValidatedAttribute(arguments.interpolation(warps=True))

    def __init__(
        self,
        num_steps: int = 5,
        distortion: RangeArg = 0.3,
        p: FloatArg = 0.5,
        *,
        interpolation: InterpolationArg = "bilinear",
    ) -> None:
        super().__init__(p)
        self.num_steps = num_steps
        self.distortion = distortion
        self.interpolation = interpolation

    @override
    def draw_chosen(self, draw: Draw) -> None:
        field, row_spacing = draw_grid_field(draw, self.num_steps, self.distortion)
        draw.remap(field, draw_filter(draw, self.interpolation), border=Border.EDGE, row_spacing=row_spacing)


class OpticalDistortion(RandomlyApplied):
    """Apply the barrel or pincushion distortion of a lens.

    The output at radius r shows the input at r (1 + k r^2 + k r^4), where r is in units of the width and the height.

    Args:
        distortion: The range of k, in [-1, 1]. Positive values give a barrel. A number k means (-k, k).
        p: The probability of the distortion, in [0, 1].
        interpolation: The resampling filter, as for `RandomAffine`.
        fill: The value of pixels outside the input, as for `Pad`.
        padding_mode: How to extend the input: "constant" for `fill`, "edge", "reflect", "symmetric" or "wrap".

    Example:
        >>> T.OpticalDistortion((0.5, 0.5), p=1)(torch.ones(1, 21, 21))[0, [0, 10], [0, 10]]
        tensor([0., 1.])
    """

    distortion = ValidatedAttribute(arguments.interval(Limits(-1, 1), arguments.symmetric))
    interpolation = ValidatedAttribute(arguments.interpolation(warps=True))
    fill = ValidatedAttribute(arguments.fill)
    padding_mode = ValidatedAttribute(arguments.one_of(*BORDERS))

    def __init__(
        self,
        distortion: RangeArg = 0.05,
        p: FloatArg = 0.5,
        *,
        interpolation: InterpolationArg = "bilinear",
        fill: Fill = 0,
        padding_mode: str = "constant",
    ) -> None:
        super().__init__(p)
        self.distortion = distortion
        self.interpolation = interpolation
        self.fill = fill
        self.padding_mode = padding_mode

    @override
    def draw_chosen(self, draw: Draw) -> None:
        (height, width), k = map(int, draw.size), float(draw.value(self.distortion))
        center = (height - 1) / 2, (width - 1) / 2
        field, row_spacing = build_radial_field((height, width), center, (height, width), k, k)
        filter = draw_filter(draw, self.interpolation)
        draw.remap(field, filter, self.fill, border=BORDERS[self.padding_mode], row_spacing=row_spacing)
