"""Compact JSON summaries of pipeline outputs, and their comparison."""

import numpy as np
import PIL.Image
import torch
from torch.nn.functional import adaptive_avg_pool2d
from torch.utils._pytree import keystr, tree_flatten_with_path
from torchvision.transforms.v2.functional import pil_to_tensor

THUMBNAIL_SIDE = 5
MIN_IMAGE_SIDE = 10  # smaller tensors, such as boxes and labels, are stored whole
COORDINATE_UNIT = 1e-3
# One level between instruction sets, and half a level from rounding the recorded value.
TOLERANCE_IN_UNITS = 1.5


def compute_thumbnail(planes):
    """Each plane's block means, followed by its mean absolute gradient, which reveals blur and noise."""
    gradient = sum(planes.diff(dim=dim).abs().mean((1, 2)) for dim in (1, 2)) / 2
    return torch.cat([adaptive_avg_pool2d(planes, THUMBNAIL_SIDE).flatten(1), gradient[:, None]], 1)


def measure_leaf(leaf):
    """Returns the exact properties of `leaf`, its numbers, and the unit in which they are compared (0 for exact)."""
    properties = {"type": type(leaf).__name__}
    if isinstance(leaf, PIL.Image.Image):
        leaf = pil_to_tensor(leaf)
    if not isinstance(leaf, torch.Tensor | np.ndarray | float):
        return properties | {"value": repr(leaf)}, np.zeros(0), 0
    tensor = torch.as_tensor(leaf).as_subclass(torch.Tensor)
    properties |= {"dtype": str(tensor.dtype), "shape": list(tensor.shape)}
    for name in ("format", "canvas_size", "clamping_mode"):
        if hasattr(leaf, name):
            properties[name] = str(getattr(leaf, name))
    values = tensor.double()
    if tensor.ndim < 2 or min(tensor.shape[-2:]) < MIN_IMAGE_SIDE or not tensor.numel():
        return properties, values.flatten().numpy(), COORDINATE_UNIT if tensor.is_floating_point() else 0
    value_range = max(values.max().item(), 1) - min(values.min().item(), 0)
    level = 1 if tensor.dtype == torch.uint8 and value_range > 32 else value_range / 255
    return properties, compute_thumbnail(values.reshape(-1, *tensor.shape[-2:])).flatten().numpy(), level


def measure_output(output):
    return {keystr(path): measure_leaf(leaf) for path, leaf in tree_flatten_with_path(output)[0]}


def summarize_output(output):
    """A JSON-compatible summary of each leaf of `output`, by its path."""
    summary = {}
    for path, (properties, values, unit) in measure_output(output).items():
        unit = float(f"{unit:.3g}")
        counts = np.rint(values / (unit or 1)).astype(int).tolist()
        summary[path] = {"properties": properties, "unit": unit, "values": counts}
    return summary


def assert_matches_summary(output, summary, call_name):
    leaves = measure_output(output)
    assert leaves.keys() == summary.keys(), call_name
    for path, (properties, values, _) in leaves.items():
        expected, location = summary[path], f"{call_name}: output{path}"
        assert properties == expected["properties"], location
        tolerance = expected.get("tolerance", TOLERANCE_IN_UNITS) if expected["unit"] else 0
        actual = values / (expected["unit"] or 1)
        np.testing.assert_allclose(actual, expected["values"], rtol=0, atol=tolerance, err_msg=location)
