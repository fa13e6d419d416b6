"""Builds the sample that a preset takes from files, and synthesizes the parts that a single image lacks."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import masks_to_boxes
from torchvision.transforms.v2 import functional as F

from torchaug_ext import coco

_FLO_MAGIC, _FLO_HEADER_BYTES = b"PIEH", 12


def read_flo(path: Path) -> Tensor:
    """Read a Middlebury .flo file as (2, H, W)."""
    contents = path.read_bytes()
    width, height = (int.from_bytes(contents[start : start + 4], "little") for start in (4, 8))
    if not contents.startswith(_FLO_MAGIC) or len(contents) != _FLO_HEADER_BYTES + 8 * width * height:
        raise ValueError(f"cannot read {path}: it is not a whole .flo file")
    return torch.tensor(np.frombuffer(contents, "<f4", offset=_FLO_HEADER_BYTES)).view(height, width, 2).movedim(2, 0)


def _get_pixel_centers(height: int, width: int) -> tuple[Tensor, ...]:
    return torch.meshgrid(torch.arange(width) + 0.5, torch.arange(height) + 0.5, indexing="xy")


def create_zoomed_pair(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return a second frame that is zoomed in by a tenth, and the flow to it, which has every direction."""
    height, width = image.shape[1:]
    top, left = height // 20, width // 20
    box_height, box_width = height - 2 * top, width - 2 * left
    x, y = _get_pixel_centers(height, width)
    flow = torch.stack([(x - left) * width / box_width - x, (y - top) * height / box_height - y])
    return F.resized_crop(image, top, left, box_height, box_width, [height, width]), flow


def create_stereo_pair(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return a right view in which the image is a floor that recedes upwards, and the left view's disparity."""
    height, width = image.shape[1:]
    x, y = _get_pixel_centers(height, width)
    disparity = y / height * width / 10
    grid = torch.stack([(x + disparity) / width, y / height], -1) * 2 - 1
    right = torch.nn.functional.grid_sample(image[None].float(), grid[None], padding_mode="border", align_corners=False)
    return right[0].round().to(image.dtype), disparity


def create_synthetic_target(image: Tensor) -> tuple[dict[str, Any], dict[int, str]]:
    """Return a target and its class names: an oval and a diamond, off center so that flips are visible."""
    height, width = image.shape[1:]
    x, y = _get_pixel_centers(height, width)
    x, y = x / width, y / height
    masks = torch.stack([torch.hypot(x - 0.35, y - 0.55) < 0.22, (x - 0.76).abs() + (y - 0.3).abs() < 0.15])
    target = {"boxes": masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1]), "labels": torch.tensor([1, 2])}
    return {**target, "masks": masks.byte()}, {1: "synthetic", 2: "synthetic"}


def read_annotated_target(path: Path, image: Path) -> tuple[dict[str, Any], dict[int, str]]:
    """Return the target that a COCO file has for the image of that name, and the class names."""
    try:
        annotations = coco.read_annotations(path)
        ids = [number for number, entry in annotations.imgs.items() if Path(entry["file_name"]).name == image.name]
        has_masks = all(each.get("segmentation") for number in ids for each in annotations.imgToAnns[number])
        targets = [coco.build_target(annotations, number, with_masks=has_masks) for number in ids]
        names = {number: category["name"] for number, category in annotations.cats.items()}
    except ImportError:
        raise ValueError("--annotations needs pycocotools; run `pip install pycocotools`") from None
    except (ValueError, KeyError, TypeError, AssertionError):
        raise ValueError(f"cannot read {path}: it is not a file of COCO annotations") from None
    if not targets:
        raise ValueError(f"{path} lists no image named {image.name}")
    return targets[0], names


def create_class_map(target: dict[str, Any]) -> Tensor:
    """Return the label of the last instance that covers each pixel, or 0."""
    if "masks" not in target:
        raise ValueError("a segmentation preset needs annotations with masks")
    classes = torch.zeros(target["masks"].shape[1:], dtype=torch.int64)
    for mask, label in zip(target["masks"], target["labels"], strict=True):
        classes[mask.bool()] = label
    return classes
