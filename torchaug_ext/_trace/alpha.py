"""Resamples PIL images that have an alpha channel. Pillow does it, since it premultiplies the colors by the alpha."""

from collections.abc import Sequence

import PIL.Image

from torchaug_ext._ir.geometry import GeometricOp
from torchaug_ext._ir.ops import Filter, Op
from torchaug_ext._trace.control import DrawControl
from torchaug_ext._trace.images import ImageState


def resample(draw: DrawControl, image: ImageState, operation: GeometricOp, filter: int, fill: Sequence[float]) -> None:
    """Execute a resize or a warp of `image`."""
    size, resampling = operation.new_size()[::-1], PIL.Image.Resampling[Filter(filter).name]

    def apply(pixels: PIL.Image.Image) -> PIL.Image.Image:
        if operation.op is Op.RESIZE:
            return pixels.resize(size, resampling)
        *matrix, depth = operation.parameters[4:]
        color = tuple(map(round, fill)) * (image.channels // len(fill))
        coefficients = [entry / depth for entry in matrix]
        return pixels.transform(size, PIL.Image.Transform.PERSPECTIVE, coefficients, resampling, fillcolor=color)

    draw.host.map_images([image], apply, f"Pillow's {operation.op.name.lower()}, for the alpha channel", None)
