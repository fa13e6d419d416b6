"""Generates a small dataset in COCO's format."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from references.common.scenes import CLASSES, make_scene
from references.detection.dataset import encode_mask, get_split_paths

_WIDTH, _HEIGHT = 128, 96


def generate_dataset(root: Path, count: int) -> None:
    """Write `count` images to train on, and a quarter as many to evaluate."""
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES) if label]
    for split, ids in (("train", range(count)), ("val", range(count, count + count // 4))):
        directory, path = get_split_paths(root, split)
        for output_directory in (directory, path.parent):
            output_directory.mkdir(parents=True, exist_ok=True)
        images = [{"id": index, "file_name": f"{index}.jpg", "width": _WIDTH, "height": _HEIGHT} for index in ids]
        instances: list[dict[str, Any]] = []
        for index in ids:
            labels = np.random.default_rng(index).integers(1, len(CLASSES), 1 + index % 2).tolist()
            scene = make_scene(index, (_WIDTH, _HEIGHT), labels)
            scene.image.save(directory / f"{index}.jpg", quality=90)
            for label, mask, (left, top, right, bottom) in zip(labels, scene.masks, scene.boxes.tolist(), strict=True):
                identifiers = {"id": len(instances) + 1, "image_id": index, "category_id": label, "iscrowd": 0}
                geometry = {"bbox": [left, top, right - left, bottom - top], "area": int(mask.sum())}
                instances.append({**identifiers, **geometry, "segmentation": encode_mask(mask)})
        path.write_text(json.dumps({"images": images, "annotations": instances, "categories": categories}))
