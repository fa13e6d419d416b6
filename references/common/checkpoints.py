"""Writes and reads checkpoints."""

import os
from pathlib import Path
from typing import Any

import torch


def save(state: dict[str, Any], path: Path) -> None:
    """Write `state` to `path` atomically, so that a crash leaves either the old or the new file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".partial")
    with temporary_path.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def load(path: str | Path) -> dict[str, Any]:
    """Return the checkpoint at `path`, with its tensors on the CPU."""
    return torch.load(path, map_location="cpu", weights_only=True)
