"""Generates a small dataset in the layout of ImageFolder."""

from pathlib import Path

from references.common.scenes import CLASSES, make_scene


def generate_dataset(root: Path, count: int) -> None:
    """Write `count` images to train/, and a quarter as many to val/."""
    for index in range(count + count // 4):
        label = 1 + index % (len(CLASSES) - 1)
        directory = root / ("train" if index < count else "val") / CLASSES[label]
        directory.mkdir(parents=True, exist_ok=True)
        make_scene(index, (64, 48), [label]).image.save(directory / f"{index}.jpg", quality=90)
