"""Composes square images from resized rectangles of several sources, in one plan."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor

from torchaug_ext._ir.fragment import Fragment, Store
from torchaug_ext._ir.geometry import GeometricOp, Size
from torchaug_ext._ir.ops import Filter, Op, PadMode
from torchaug_ext._ir.plan import get_max_value
from torchaug_ext._runtime.assembly import run_fragments
from torchaug_ext._runtime.call import DEFAULT_EXECUTOR, Call
from torchaug_ext._runtime.eager import EagerSample
from torchaug_ext._sample.collation import stack_rows
from torchaug_ext._sample.images import ImageColumn
from torchaug_ext._sample.tree import Node
from torchaug_ext._targets.masks import Masks


class Tile(NamedTuple):
    """A source that is resized to `size` and put at `position`, (top, left), of which the output shows `rectangle`."""

    source: int
    size: Size
    position: tuple[int, int]
    rectangle: tuple[int, int, int, int]  # top, left, height and width
    filter: int

    @classmethod
    def clip(
        cls, source: int, size: Size, position: tuple[int, int], window: Sequence[tuple[int, int]], filter: int
    ) -> Self | None:
        """Return the tile that is cut to the ranges of rows and of columns in `window`, or None if nothing is left."""
        (top, bottom), (left, right) = (
            (max(start, low), min(start + length, high))
            for start, length, (low, high) in zip(position, size, window, strict=True)
        )
        is_visible = top < bottom and left < right
        return cls(source, size, position, (top, left, bottom - top, right - left), filter) if is_visible else None

    def get_crop(self) -> tuple[int, int, int, int]:
        """Return the visible rectangle of the resized source."""
        top, left, height, width = self.rectangle
        return top - self.position[0], left - self.position[1], height, width

    def get_padding(self, side: int) -> tuple[int, int, int, int, PadMode]:
        """Return the parameters of the padding that puts the visible rectangle on the output."""
        top, left, height, width = self.rectangle
        return left, top, side - left - width, side - top - height, PadMode.CONSTANT

    def position_masks(self, masks: Tensor, side: int) -> Tensor:
        """Return the source's masks on the output."""
        target = Masks(Node(), masks, has_boxes=True)
        for op, parameters in ((Op.RESIZE, self.size), (Op.CROP, self.get_crop()), (Op.PAD, self.get_padding(side))):
            target.follow(GeometricOp(op, parameters, target.size))
        fragment: Fragment[Any] = Fragment()
        target.record(fragment)
        target.finish(run_fragments([fragment], [None], Call(None, None, {}, False), DEFAULT_EXECUTOR.run)[0])
        return target.node.column[0]


def compose_tiles(
    batch: EagerSample,
    sources: Sequence[ImageColumn],
    layouts: Sequence[Sequence[Tile]],
    side: int,
    fill_levels: Sequence[float],
    antialias: bool,
) -> Tensor:
    """Return a stack with an image for each layout, whose tiles do not overlap. Each source holds one image."""
    tracer, format = batch.tracer, sources[0].format
    formats = {(each.format.dtype, each.format.leading_shape, each.format.device) for each in sources}
    if len(formats) > 1 or len(format.leading_shape) != 1 or format.leading_shape[0] % len(fill_levels):
        tracer.fail(f"the images must be CHW with one dtype, device and channel count, which fill suits; got {formats}")
    fill = [level * get_max_value(format.dtype) / 255 for level in fill_levels]
    tensors = [each.get_tensors()[0] for each in sources]
    fragments = []
    for index, tiles in enumerate(layouts):
        fragment: Fragment[Any] = Fragment(dtypes={format.dtype}, backend=tracer.settings.backend)
        fragment.needs_torch_ops = any(each.format.needs_torch_ops for each in sources)
        # The largest tile is resized straight into the output, and the others are pasted.
        for tile in sorted(tiles, key=lambda tile: -tile.rectangle[2] * tile.rectangle[3]):
            buffer = fragment.add_load(tensors[tile.source], format.device)
            fragment.add_record(Op.RESIZE, buffer, *tile.size, tile.filter, antialias)
            fragment.add_record(Op.CROP, buffer, *tile.get_crop())
            fragment.add_record(Op.PAD, buffer, *tile.get_padding(side), *fill)
            if buffer:
                fragment.add_record(Op.PASTE, 0, buffer, *tile.rectangle)
        if not tiles:
            fragment.add_load(tensors[index], format.device)
            fragment.add_record(Op.RESIZE, 0, side, side, Filter.NEAREST, False)
            fragment.add_record(Op.ERASE, 0, 0, 0, side, side, *fill)
        fragment.add_store(Store(0, format.leading_shape, side, side, format.dtype, tracer.settings.channels_last))
        fragments.append(fragment)
    results = run_fragments(fragments, range(len(fragments)), batch.parent_call, DEFAULT_EXECUTOR.run)
    return stack_rows([outputs[0] for outputs in results])
