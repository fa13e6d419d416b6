"""A dataset in COCO's format."""

from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as run_lengths
from torch.utils.data import Dataset

import torchaug_ext as T
from torchaug_ext import coco


def get_split_paths(root: Path, split: str) -> tuple[Path, Path]:
    """Return the image directory and the annotation file of `split`, which is "train" or "val"."""
    return root / f"{split}2017", root / "annotations" / f"instances_{split}2017.json"


def encode_mask(mask: np.ndarray) -> dict[str, Any]:
    """Return COCO's run-length encoding of `mask`."""
    encoded = run_lengths.encode(np.asfortranarray(mask, np.uint8))
    return {**encoded, "counts": encoded["counts"].decode()}


class CocoFileDataset(Dataset):
    """Returns (EncodedImage, target) pairs."""

    def __init__(self, root: Path, split: str, *, with_masks: bool = False) -> None:
        self.directory, path = get_split_paths(root, split)
        self.annotations = coco.read_annotations(path)
        self.ids = sorted(self.annotations.imgs)
        self.with_masks = with_masks

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> tuple[T.EncodedImage, dict[str, Any]]:
        path = self.directory / self.annotations.imgs[self.ids[index]]["file_name"]
        target = coco.build_target(self.annotations, self.ids[index], with_masks=self.with_masks)
        return T.EncodedImage(path, apply_exif_orientation=False), target  # annotations refer to the stored pixels
