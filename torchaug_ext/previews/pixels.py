"""Converts a pipeline's images back to 8-bit RGB."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from torchaug_ext._ir.ops import Op
from torchaug_ext._ir.plan import OutputSpec, Plan, get_max_value
from torchaug_ext._sample import adapters
from torchaug_ext._sample.files import EncodedImage

type Normalizations = list[list[float]]  # the means and then the deviations, of each step in turn


def to_image_tensor(image: Any) -> Tensor:
    """Return an image of any class as a (..., C, H, W) tensor on the CPU."""
    if isinstance(image, EncodedImage):
        return image.decode()
    if isinstance(image, PIL.Image.Image):
        return adapters.from_pil(adapters.to_mode(image, "RGB"))
    if isinstance(image, np.ndarray):
        return adapters.as_tensor(np.atleast_3d(image)).movedim(-1, -3)
    tensor = image.detach().cpu().as_subclass(Tensor)
    return tensor if tensor.ndim > 2 else tensor[None]


def _iterate_outputs(plan: Plan) -> Iterator[tuple[OutputSpec, Normalizations]]:
    applied: dict[int, Normalizations] = {}
    for op, buffer, parameters in plan.steps():
        if op is Op.FORK:
            applied[buffer] = list(applied.get(buffer + int(parameters[0]), ()))
        elif op is Op.NORMALIZE:
            applied.setdefault(buffer, []).append(parameters)
        elif op is Op.STORE:
            yield plan.outputs[int(parameters[0])], applied.get(buffer, [])


def find_normalizations(images: Sequence[Tensor], plan: Plan | None) -> list[Normalizations]:
    """Return the normalizations that were applied to each output image, over all fused runs of the call."""
    found: list[Normalizations] = [[] for _ in images]
    formats = [(tuple(image.shape), image.dtype) for image in images]
    for run in (*plan.earlier, plan) if plan else ():
        stored = list(_iterate_outputs(run)) if isinstance(run, Plan) else []
        for index, image_format in enumerate(formats if stored else ()):
            # A plan does not say which result an output became, but those of one format keep their order.
            candidates = [steps for output, steps in stored if output[:2] == image_format] or [stored[0][1]]
            found[index] += candidates[min(formats[:index].count(image_format), len(candidates) - 1)]
    return found


def to_rgb(image: Tensor, normalizations: Normalizations) -> Tensor:
    """Return the frames of an image as uint8 of shape (N, 3, H, W), with `normalizations` reversed."""
    pixels = image.reshape(-1, *image.shape[-3:]).float().nan_to_num(0, 1, 0) / get_max_value(image.dtype)
    for parameters in reversed(normalizations):
        mean, std = torch.tensor(parameters).view(2, -1, 1, 1)
        pixels = pixels * std + mean if len(mean) == pixels.shape[1] else pixels
    if pixels.mean() > 2:  # floats in [0, 255]
        pixels = pixels / 255
    elif not normalizations and (pixels.min() < -0.5 or pixels.max() > 1.5):  # normalized by external code
        pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-6)
    colors = pixels[:, :3] if pixels.shape[1] >= 3 else pixels[:, :1].expand(-1, 3, -1, -1)
    return (colors * 255).round().clamp(0, 255).byte()
