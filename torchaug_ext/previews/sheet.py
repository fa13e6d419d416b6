"""Runs a pipeline with several seeds, and arranges the results in a grid."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import PIL.Image
import torch

from torchaug_ext.previews import layout
from torchaug_ext.previews.painting import ClassNames, compute_flow_scale, render_panels
from torchaug_ext.previews.reading import Reader, View
from torchaug_ext.transforms.base import Transform
from torchaug_ext.transforms.containers import Compose
from torchaug_ext.transforms.extension_points import is_builtin

_DEFAULT_SEEDS = range(11)  # twelve cells with the input, which most numbers of columns divide
_MAX_RELATIVE_SIDE = 1.25  # times the median result's side; a larger result is downscaled to that


def _get_max_size(views: Sequence[View]) -> tuple[int, int]:
    return max(view.pixels.shape[1] for view in views), max(view.pixels.shape[2] for view in views)


def _format_caption(title: str, views: Sequence[View]) -> str:
    sizes = dict.fromkeys("{}x{}".format(*view.pixels.shape[1:]) for view in views)
    return f"{title}  ({', '.join(sizes)})" if len(sizes) < 3 else title


def preview(
    pipeline: Callable[..., Any],
    *sample: object,
    seeds: Iterable[int] = _DEFAULT_SEEDS,
    columns: int | None = None,
    size: int = 224,
    class_names: ClassNames = (),
    **arguments: object,
) -> PIL.Image.Image:
    """Return a labeled grid of a sample, and of the pipeline's result for each seed.

    Normalization is undone, and boxes, masks and keypoints are drawn on their image. Frames and views are shown side by
    side. Flow has one color scale for the whole grid, and is dark gray where it is invalid.

    Args:
        pipeline: A transform, or any callable. torch's default generator is seeded too, for external code.
        *sample: The inputs of the pipeline.
        seeds: One seed for each cell. `pipeline(*sample, seed=seed)` reproduces the cell.
        columns: The number of columns, at least 1. None fits up to about 2000 pixels.
        size: The median result is shown with the area of a square of this side, in pixels, at least 1.
        class_names: The names of the target's "labels", by class id.
        **arguments: The values of the pipeline's `Arg`s, by name.

    Example:
        >>> T.preview(T.presets.resnet_train(), torch.rand(3, 300, 300), seeds=range(3)).size
        (946, 257)
    """
    seeds = list(seeds)
    if not sample or not seeds:
        raise ValueError(f"preview: needs a sample and at least one seed, got {len(sample)} inputs and seeds={seeds}")
    if size < 1 or (columns is not None and columns < 1):
        raise ValueError(f"preview: size and columns must be at least 1, got {size} and {columns}")
    is_seeded = isinstance(pipeline, Transform) and is_builtin(type(pipeline).forward)
    transform: Any = pipeline if is_seeded else Compose([pipeline])
    reader = Reader(transform, sample if len(sample) > 1 else sample[0])

    def call_seeded(call: Callable[..., Any], seed: int) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return call(*sample, seed=seed, **arguments)

    results = [reader.get_views(call_seeded(transform, seed), call_seeded(transform.plan, seed)) for seed in seeds]
    input_views = reader.get_input_views()
    flow_scale = compute_flow_scale(view for views in (input_views, *results) for view in views)
    sides = [math.sqrt(math.prod(_get_max_size(views))) for views in results]
    scales = [size / max(sorted(sides)[len(sides) // 2], side / _MAX_RELATIVE_SIDE) for side in sides]
    cells = [
        (
            _format_caption(f"seed {seed}", views),
            layout.arrange_row(render_panels(views, scale, flow_scale, class_names)),
        )
        for seed, views, scale in zip(seeds, results, scales, strict=True)
    ]
    # The input has a scale of its own, at which it is no larger than the other cells.
    height, width = _get_max_size(input_views)
    panel_count = len(input_views) + sum(view.flow is not None for view in input_views)
    panel_size = layout.compute_panel_size([cell for _, cell in cells], panel_count)
    panels = render_panels(input_views, min(panel_size[0] / height, panel_size[1] / width), flow_scale, class_names)
    return layout.arrange_grid([(_format_caption("input", input_views), layout.arrange_row(panels)), *cells], columns)
