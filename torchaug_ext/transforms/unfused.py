"""The transforms that run torchvision's own code, once for each sample. `seed` determines their randomness too."""

from collections.abc import Callable, Sequence
from typing import Any, override

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from torchaug_ext._runtime.eager import get_sample
from torchaug_ext._runtime.steps import PipelineStep
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Limits
from torchaug_ext.transforms.arguments import ValidatedAttribute
from torchaug_ext.transforms.base import Transform


class Lambda(Transform, v2.Lambda):
    """Apply a function to each value of the sample. It is not fused, and `seed` does not control its randomness.

    Args:
        lambd: A function of one value.
        *types: The classes of the values to apply it to. By default, it is applied to all values.

    Example:
        >>> T.Lambda(str.upper, str)({"image": torch.zeros(3, 4, 4), "name": "cat"})["name"]
        'CAT'
    """

    _is_deterministic = True

    _is_seeded = False  # like any external callable, it keeps its own randomness

    def __init__(self, lambd: Callable[[Any], Any], *types: type) -> None:
        super().__init__(lambd, *types)

    @override
    def extra_repr(self) -> str:
        return v2.Lambda.extra_repr(self)


def _is_torchvision_image(value: object) -> bool:
    is_plain = type(value) is torch.Tensor and value.ndim >= 3
    return is_plain or isinstance(value, PIL.Image.Image | tv_tensors.Image | tv_tensors.Video)


class _ArraysToTensors(PipelineStep):
    """torchvision would pass a NumPy image through. Opening the run makes it a tensor."""

    @override
    def draw(self, draw: Draw) -> None:
        if not draw.tracer.is_open:
            values = [leaf.column[0] for leaf in get_sample(draw).tree.get_leaves()]
            has_array = any(isinstance(value, np.ndarray) and value.ndim >= 2 for value in values)
            if has_array and not any(map(_is_torchvision_image, values)):
                draw.host.open()


class _Unfused(Transform):
    @override
    def flattened(self) -> Sequence[PipelineStep]:
        return _ArraysToTensors(), self


class ClampKeyPoints(_Unfused, v2.ClampKeyPoints):
    """Clamp keypoints to their canvas. It runs torchvision's code, unfused.

    Example:
        >>> T.ClampKeyPoints()(tv_tensors.KeyPoints([[-3, 25]], canvas_size=(20, 20))).tolist()
        [[0, 19]]
    """

    _is_deterministic = True


class JPEG(_Unfused, v2.JPEG):
    """Compress and decompress uint8 images on the CPU, which adds JPEG artifacts. It runs torchvision's code, unfused.

    Args:
        quality: The JPEG quality or its inclusive range, in [1, 100].

    Example:
        >>> stripes = torch.tensor([120, 130], dtype=torch.uint8).repeat(1, 8, 4)
        >>> T.JPEG(5)(stripes)[0, 0].tolist()
        [128, 128, 128, 128, 128, 128, 128, 128]
    """

    def __init__(self, quality: int | Sequence[int]) -> None:
        super().__init__(quality)


class LinearTransformation(_Unfused, v2.LinearTransformation):
    """Flatten a tensor image, subtract a vector and multiply by a matrix, as whitening does.

    The result has the input's shape. It runs torchvision's code, unfused.

    Args:
        transformation_matrix: A tensor of shape (D, D), where D is C * H * W. It multiplies from the right.
        mean_vector: A tensor of shape (D,), with the matrix's dtype and device.

    Example:
        >>> T.LinearTransformation(2 * torch.eye(2), torch.ones(2))(torch.tensor([[[1.0, 3.0]]])).tolist()
        [[[0.0, 4.0]]]
    """

    _is_deterministic = True

    def __init__(self, transformation_matrix: torch.Tensor, mean_vector: torch.Tensor) -> None:
        super().__init__(transformation_matrix, mean_vector)


def _get_no_labels(_sample: object) -> None:
    return None


class SanitizeKeyPoints(_Unfused, v2.SanitizeKeyPoints):
    """Drop the keypoints outside the canvas, and any group of keypoints that has one outside.

    It runs torchvision's code, unfused.

    Args:
        labels_getter: Selects other tensors to filter in the same way: a callable that receives the sample and returns
            them, "default" for the entry "labels", or None for none.

    Example:
        >>> T.SanitizeKeyPoints()(tv_tensors.KeyPoints([[5, 5], [30, 5]], canvas_size=(20, 20))).tolist()
        [[5, 5]]
    """

    _is_deterministic = True

    def __init__(self, labels_getter: Callable[[Any], Any] | str | None = None) -> None:
        super().__init__(labels_getter)
        if labels_getter is None:
            self._labels_getter = _get_no_labels  # torchvision's lambda cannot be pickled for a worker


class SetClampingMode(_Unfused, v2.SetClampingMode):
    """Set the `clamping_mode` of bounding boxes, which later transforms follow. It runs torchvision's code, unfused.

    Args:
        clamping_mode: "soft" or "hard", which differ only for rotated boxes, or None for no clamping.

    Example:
        >>> boxes = tv_tensors.BoundingBoxes([[0, 0, 8, 8]], format="XYXY", canvas_size=(8, 8))
        >>> T.Compose([T.SetClampingMode(None), T.CenterCrop(4)])(boxes).tolist()
        [[-2, -2, 6, 6]]
    """

    _is_deterministic = True

    def __init__(self, clamping_mode: str | None) -> None:
        super().__init__(clamping_mode)


class UniformTemporalSubsample(_Unfused, v2.UniformTemporalSubsample):
    """Select evenly spaced frames of a video of shape (..., T, C, H, W). It runs torchvision's code, unfused.

    Args:
        num_samples: The number of output frames, in [0, 65536]. Frames repeat if it exceeds T.

    Example:
        >>> video = tv_tensors.Video(torch.arange(9, dtype=torch.uint8).view(9, 1, 1, 1))
        >>> T.UniformTemporalSubsample(3)(video).flatten().tolist()
        [0, 4, 8]
    """

    _is_deterministic = True

    num_samples = ValidatedAttribute(Limits(0, 2**16, is_integer=True).check)

    def __init__(self, num_samples: int) -> None:
        super().__init__(num_samples)
