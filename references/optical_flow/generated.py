"""Generates a small dataset in the layout of FlyingChairs."""

import struct
from pathlib import Path

import numpy as np

from references.common.scenes import make_scene


def write_flo(flow: np.ndarray, path: Path) -> None:
    """Save (2, H, W) in Middlebury's format."""
    header = b"PIEH" + struct.pack("<ii", flow.shape[2], flow.shape[1])
    path.write_bytes(header + flow.transpose(1, 2, 0).astype("<f4").tobytes())


def generate_dataset(root: Path, count: int) -> None:
    """Write `count` pairs to train on, and a quarter as many to evaluate."""
    directory = root / "FlyingChairs" / "data"
    directory.mkdir(parents=True)
    splits = ["1"] * count + ["2"] * (count // 4)
    (directory.parent / "FlyingChairs_train_val.txt").write_text("\n".join(splits))
    for index in range(len(splits)):
        scene = make_scene(index, (144, 136), [1, 2, 3])
        scene.image.save(directory / f"{index:05}_img1.ppm")
        scene.second.save(directory / f"{index:05}_img2.ppm")
        write_flo(scene.flow, directory / f"{index:05}_flow.flo")
