"""The recipes of Ultralytics' YOLO 8.3."""

import torch

from torchaug_ext import detection
from torchaug_ext._ir.geometry import KeypointPairs
from torchaug_ext.presets.detection import create_entry_steps
from torchaug_ext.transforms.arguments import FloatArg, RangeArg
from torchaug_ext.transforms.base import Transform
from torchaug_ext.transforms.containers import Compose
from torchaug_ext.transforms.conversion import ToDtype, ToPureTensor
from torchaug_ext.transforms.geometry import RandomHorizontalFlip
from torchaug_ext.transforms.tone import RandomHSV


def _create_exit_steps(dtype: torch.dtype) -> list[Transform]:
    return [ToDtype(dtype, scale=True), ToPureTensor(), detection.NormalizeBoxes()]


def yolo_train(
    size: int = 640,
    *,
    mosaic_prob: FloatArg = 1.0,
    scale: RangeArg = (0.5, 1.5),
    translate: FloatArg = 0.1,
    mixup_prob: FloatArg = 0.0,
    copy_paste_prob: FloatArg = 0.0,
    hflip_prob: FloatArg = 0.5,
    keypoint_pairs: KeypointPairs | None = None,
    dtype: torch.dtype = torch.float32,
) -> Compose:
    """Build YOLO's training recipe for `Batched` or `Loader`: mosaic, zoom, translation, HSV jitter and a flip.

    The output images are in [0, 1], and the boxes are center x, center y, width and height in [0, 1].

    Args:
        size: The side of the square results, in pixels, in [1, 8192].
        mosaic_prob: The probability of a mosaic, in [0, 1]. Pass an `Arg` to set it to 0 for the last epochs.
        scale: The range of the zoom factor, in (0, 16].
        translate: The largest translation, as a fraction of `size`, in [0, 0.5].
        mixup_prob: The probability of blending with another result, in [0, 1].
        copy_paste_prob: The probability of pasting instances of another result, in [0, 1]. It needs masks.
        hflip_prob: The probability of a horizontal flip, in [0, 1].
        keypoint_pairs: The pairs of keypoint indices that a flip swaps, as for `RandomHorizontalFlip`.
        dtype: The dtype of the output images.

    Example:
        >>> image = torch.zeros(3, 48, 64, dtype=torch.uint8)
        >>> target = {"boxes": torch.tensor([[8.0, 8, 56, 40]]), "labels": torch.tensor([1])}
        >>> images, targets = T.Batched(T.presets.yolo_train(96))([image] * 4, [target] * 4)
        >>> images.shape, images.dtype, len(targets)
        (torch.Size([4, 3, 96, 96]), torch.float32, 4)
    """
    steps: list[Transform] = [detection.Mosaic(size, mosaic_prob, scale, translate)]
    steps += [detection.CopyPaste(p=copy_paste_prob)] if copy_paste_prob else []
    steps += [detection.MixUp(p=mixup_prob)] if mixup_prob else []
    steps += [RandomHSV(), RandomHorizontalFlip(hflip_prob, keypoint_pairs=keypoint_pairs)]
    return Compose([*create_entry_steps(adds_masks=False), *steps, *_create_exit_steps(dtype)])


def yolo_eval(size: int = 640, *, stride: int | None = None, dtype: torch.dtype = torch.float32) -> Compose:
    """Build YOLO's letterbox, with results in the formats of `yolo_train` and the entries that `restore_boxes` needs.

    Args:
        size: The longer side of the results, in pixels, at least 1.
        stride: If set, the shorter side is padded only to a multiple of this many pixels. At least 1.
        dtype: The dtype of the output images.

    Example:
        >>> target = {"boxes": torch.tensor([[0.0, 0, 64, 32]]), "labels": torch.tensor([1])}
        >>> image, target = T.presets.yolo_eval(128)(torch.zeros(3, 32, 64, dtype=torch.uint8), target)
        >>> image.shape, target["boxes"].tolist()
        (torch.Size([3, 128, 128]), [[0.5, 0.5, 1.0, 0.5]])
    """
    letterbox = detection.ReportGeometry([detection.Letterbox(size, stride=stride)])
    return Compose([*create_entry_steps(adds_masks=False), letterbox, *_create_exit_steps(dtype)])
