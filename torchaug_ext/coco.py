"""Converts COCO's annotations to the targets that the detection presets take. It needs pycocotools."""

import contextlib
import io
import os
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_convert

__all__ = ["build_target", "read_annotations"]


def read_annotations(path: str | os.PathLike[str]) -> Any:
    """Load an annotation file as a `pycocotools.coco.COCO` index, without printing progress.

    Args:
        path: The path of the JSON file, such as `instances_val2017.json`.

    Example:
        >>> import json, pathlib, tempfile
        >>> from torchaug_ext import coco
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "instances.json")
        ...     _ = path.write_text(json.dumps({"images": [{"id": 7, "height": 8, "width": 8}], "annotations": []}))
        ...     coco.read_annotations(path).getImgIds()
        [7]
    """
    from pycocotools.coco import COCO

    with contextlib.redirect_stdout(io.StringIO()):
        return COCO(path)


def build_target(annotations: Any, image_id: int, *, with_masks: bool) -> dict[str, Any]:
    """Return an image's target: "image_id", "boxes" as (x1, y1, x2, y2), "labels", "iscrowd" and optionally "masks".

    Args:
        annotations: The result of `read_annotations`, or any `pycocotools.coco.COCO` index.
        image_id: The id of the image in the annotation file.
        with_masks: Whether to rasterize the instances' masks, as uint8 of shape (N, H, W).

    Example:
        >>> from pycocotools.coco import COCO
        >>> from torchaug_ext import coco
        >>> annotations = COCO()
        >>> annotations.imgToAnns[7] = [{"bbox": [1, 2, 4, 4], "category_id": 3}]
        >>> target = coco.build_target(annotations, 7, with_masks=False)
        >>> target["boxes"].tolist(), target["labels"]
        ([[1.0, 2.0, 5.0, 6.0]], tensor([3]))
    """
    instances = annotations.imgToAnns[image_id]
    boxes = torch.tensor([each["bbox"] for each in instances], dtype=torch.float32).view(-1, 4)
    target = {
        "image_id": image_id,
        "boxes": box_convert(boxes, "xywh", "xyxy"),
        "labels": torch.tensor([each["category_id"] for each in instances], dtype=torch.int64),
        "iscrowd": torch.tensor([each.get("iscrowd", 0) for each in instances], dtype=torch.int64),
    }
    if with_masks:
        target["masks"] = _rasterize_masks(annotations, instances, annotations.imgs[image_id])
    return target


def _parse_run_lengths(text: str | bytes) -> np.ndarray:
    """Return the lengths of the alternating runs of 0 and 1 in COCO's compressed form.

    A character holds 5 bits of a signed number and a continuation bit. Later numbers are relative to the second last.
    """
    characters = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(characters < 32)
    starts = np.concatenate(([0], ends[:-1] + 1))
    digits = characters & 31
    digits[ends] -= 2 * (digits[ends] & 16)
    shifts = 5 * (np.arange(len(digits)) - starts.repeat(ends - starts + 1))
    lengths = np.add.reduceat(digits << shifts, starts)
    lengths[1::2], lengths[2::2] = lengths[1::2].cumsum(), lengths[2::2].cumsum()
    return lengths


def _rasterize_masks(annotations: Any, instances: list[dict[str, Any]], image: dict[str, Any]) -> torch.Tensor:
    """Equal `annToMask`, which fills whole images in column-major order, but write only the columns that are set."""
    height, width = image["height"], image["width"]
    masks = np.zeros((len(instances), height, width), np.uint8)
    for mask, instance in zip(masks, instances, strict=True):
        encoded = annotations.annToRLE(instance)
        lengths = _parse_run_lengths(encoded["counts"])
        if list(encoded["size"]) != [height, width] or lengths.sum() != height * width:
            raise ValueError(f"the mask of annotation {instance.get('id')} must cover its {height}x{width} image")
        if len(lengths) < 2:
            continue
        left, lengths[0] = divmod(lengths[0], height)
        if len(lengths) % 2:
            lengths[-1] %= height
        columns = (np.arange(len(lengths)) % 2).astype(np.uint8).repeat(lengths).reshape(-1, height)
        mask[:, left : left + len(columns)] = columns.T
    return torch.from_numpy(masks)
