"""Loading of the native libraries."""

from pathlib import Path

import torch


def load_library(path: Path) -> str | None:
    """Register the operators of the library at `path`. Return None, or the cause of a failure with its remedy."""
    remedy = "Reinstall the package from source with `pip install .`"
    if not path.exists():
        return f"{path} is not built. {remedy}"
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        # torch wraps the dynamic loader's error, which is the one that names the missing dependency or symbol.
        return f"{path} failed to load ({error.__cause__ or error}). {remedy}"
    return None
