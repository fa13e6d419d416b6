"""Records the geometry of a pipeline in the target, and maps predicted boxes back to the input image."""

from collections.abc import Mapping
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from torchaug_ext._ir.geometry import GeometricOp, GeometryObserver, Size
from torchaug_ext._ir.ops import Op
from torchaug_ext._memory.transfer import move_tensor
from torchaug_ext._runtime.eager import get_sample
from torchaug_ext._runtime.steps import apply_steps
from torchaug_ext._trace.draw import Draw
from torchaug_ext.transforms.containers import Container, flatten


class _GeometryRecorder(GeometryObserver):
    def __init__(self, size: Size) -> None:
        self.size = size
        self.matrix = np.eye(3)
        self.has_warped = False

    @override
    def follow(self, move: GeometricOp) -> None:
        self.has_warped |= move.op is Op.WARP or move.size != self.size
        self.matrix, self.size = move.matrix() @ self.matrix, move.new_size()


class ReportGeometry(Container):
    """Apply transforms, and record their geometry in the target for `restore_boxes`.

    It adds "scale", "offset" and "original_size" to the sample's dict. A position p of the input is at `p * scale -
    offset` in the output. Both are (x, y), and a flip makes a scale negative. "original_size" is (height, width).

    Args:
        transforms: The transforms. Their geometry may consist only of this package's crops, flips, padding and resizes.

    Example:
        >>> _, target = T.detection.ReportGeometry([T.Resize(20), T.CenterCrop(20)])(torch.zeros(3, 10, 30), {})
        >>> target["scale"].tolist(), target["offset"].tolist(), target["original_size"].tolist()
        ([2.0, 2.0], [20.0, 0.0], [10, 30])
    """

    _is_deterministic = True

    @override
    def reads_images(self) -> bool:
        return True

    @override
    def draw(self, draw: Draw) -> None:
        sample, original_size = get_sample(draw), draw.size
        recorder = _GeometryRecorder(original_size)
        sample.persistent_observers += (recorder,)
        draw.images[0].observers += (recorder,)
        apply_steps(flatten(self.transforms), draw)
        draw.tracer.transform = self
        if not draw.tracer.is_open:
            sample.open()
        sample.persistent_observers = tuple(each for each in sample.persistent_observers if each is not recorder)
        draw.release([recorder])
        if recorder.has_warped or recorder.size != draw.size:
            draw.fail("can report only this package's crops, flips, padding and resizes")
        target = sample.tree.find_last_dict()
        if target is None:
            draw.fail("needs a dict in the sample to report to, as in (image, target)")
        ((a, _, c), (_, b, d), _), device = recorder.matrix.tolist(), draw.images[0].device
        scale, offset = move_tensor(torch.from_numpy(np.array(((a, b), (0 - c, 0 - d)), np.float32)), device).unbind()
        target.set_entry("scale", scale)
        target.set_entry("offset", offset)
        target.set_entry("original_size", move_tensor(torch.from_numpy(np.array(original_size)), device))


def restore_boxes(boxes: Tensor, target: Mapping[str, Any]) -> Tensor:
    """Map boxes from a transformed image to the original image, and clamp them to it.

    Args:
        boxes: (x1, y1, x2, y2) in the transformed image's pixels, of shape (N, 4) or (B, N, 4). Rows of -1 are padding,
            and are kept.
        target: A dict with the entries of `ReportGeometry`, which are stacked for a batch.

    Example:
        >>> _, target = T.presets.retinanet_eval()(torch.zeros(3, 160, 320, dtype=torch.uint8), {})
        >>> T.detection.restore_boxes(torch.tensor([[0.0, 100, 640, 640]]), target).tolist()
        [[0.0, 50.0, 320.0, 160.0]]
    """
    boxes = boxes.as_subclass(Tensor)
    scale, offset, size = (
        target[key].to(boxes.device)[..., None, None, :] for key in ("scale", "offset", "original_size")
    )
    corners = ((boxes.unflatten(-1, (2, 2)) + offset) / scale).clamp(min=0).minimum(size.flip(-1))
    restored = torch.cat(corners.aminmax(dim=-2), -1)
    return torch.where((boxes == -1).all(-1, keepdim=True), -1, restored)
