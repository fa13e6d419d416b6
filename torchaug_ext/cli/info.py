"""Reports the versions and the back ends of this installation."""

import platform

import numpy as np
import PIL
import torch
import torchvision

import torchaug_ext
from torchaug_ext._backends import cuda, cuda_self_check
from torchaug_ext._native import cpu_library

_FALLBACK = "the much slower torch back end stands in"


def _describe_cpu_backend() -> str:
    if not cpu_library.list_isas():
        return f"{'unusable' if cpu_library.LIBRARY.exists() else 'not built'}; {_FALLBACK}"
    return f"in use, with the {cpu_library.get_isa()} kernels (this CPU runs {', '.join(cpu_library.list_isas())})"


def _describe_cuda_backend() -> str:
    if not torch.cuda.is_available():
        return f"{'built' if cuda.LIBRARY.exists() else 'not built'}; torch finds no GPU"
    if failure := cuda_self_check.find_failure(torch.device("cuda")):
        return f"unusable, since {failure}; {_FALLBACK}"
    return f"in use, on {torch.cuda.get_device_name()} with CUDA {torch.version.cuda}"


def describe() -> str:
    """Return the versions, the back ends and the JPEG decoder, one on each line."""
    entries = {
        **{module.__name__: module.__version__ for module in (torchaug_ext, torch, torchvision, np)},
        "Pillow": PIL.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "cpu back end": _describe_cpu_backend(),
        "cuda back end": _describe_cuda_backend(),
        "JPEG decoder": "native for baseline files, and otherwise Pillow" if cpu_library.list_isas() else "Pillow",
        "threads": torch.get_num_threads(),
    }
    return "\n".join(f"{name:15}{value}" for name, value in entries.items())
