"""Saves a grid of a preset's results for an image file."""

import argparse
import ast
from pathlib import Path
from typing import Any

import torch

from torchaug_ext import detection, flow, presets, stereo
from torchaug_ext._sample.files import EncodedImage
from torchaug_ext.cli import samples
from torchaug_ext.previews import preview
from torchaug_ext.transforms.containers import Compose


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Define the command's options."""
    add = parser.add_argument
    add("image", type=Path)
    add("--preset", default="resnet_train", metavar="NAME", help=f"one of {', '.join(presets.__all__)}")
    add("--set", action="append", default=[], metavar="OPTION=VALUE", help="an argument of the preset; may be repeated")
    add("--out", type=Path, default=Path("sheet.png"))
    add("--second", type=Path, metavar="IMAGE", help="for flow: the second frame; by default a zoom of the first")
    add("--flow", type=Path, metavar="FILE", help="for flow: a .flo file, from the image to --second")
    add("--annotations", type=Path, metavar="FILE", help="for detection: COCO's JSON; by default two synthetic shapes")
    add("--draws", type=int, default=11, help="the number of results, each with its own seed")
    add("--seed", type=int, default=0, help="the seed of the first result")
    add("--columns", type=int)
    add("--size", type=int, default=224, help="the side of a square result in the grid, in pixels")


def _build_preset(name: str, settings: list[str]) -> Compose:
    if name not in presets.__all__:
        raise ValueError(f"no preset is named {name!r}; the names are {', '.join(presets.__all__)}")
    options: dict[str, Any] = {}
    for setting in settings:
        option, equals, value = setting.partition("=")
        if not equals:
            raise ValueError(f"--set takes OPTION=VALUE, got {setting!r}")
        try:
            options[option] = ast.literal_eval(value)
        except (ValueError, SyntaxError):
            options[option] = value
    return getattr(presets, name)(**options)


def _create_flow_sample(image: torch.Tensor, options: argparse.Namespace) -> tuple[Any, ...]:
    if options.second:
        second, vectors = EncodedImage(options.second).decode(), options.flow and samples.read_flo(options.flow)
    elif options.flow:
        raise ValueError("--flow needs --second, the frame that it leads to")
    else:
        second, vectors = samples.create_zoomed_pair(image)
    # Without a mask, a result would not tell invalid vectors from zeros.
    return image, second, vectors, None if vectors is None else torch.ones(vectors.shape[1:], dtype=torch.bool)


def save_sheet(options: argparse.Namespace) -> str:
    """Run the command, and return the message to print."""
    pipeline = _build_preset(options.preset, options.set)
    takes_flow = isinstance(pipeline, flow.Compose)
    takes_target = isinstance(pipeline.transforms[0], detection.LabelTarget | detection.LabelClassMap)
    for flag, is_taken in (("second", takes_flow), ("flow", takes_flow), ("annotations", takes_target)):
        if getattr(options, flag) and not is_taken:
            raise ValueError(f"{options.preset} takes no --{flag}")

    # Annotations refer to the pixels as they are stored.
    image = EncodedImage(options.image, apply_exif_orientation=not options.annotations).decode()
    sample: tuple[Any, ...] = _create_flow_sample(image, options) if takes_flow else (image,)
    if isinstance(pipeline.transforms[0], stereo.LabelViews):
        sample = image, *samples.create_stereo_pair(image)
    names: dict[int, str] = {}
    if takes_target:
        path = options.annotations
        target, names = (
            samples.read_annotated_target(path, options.image) if path else samples.create_synthetic_target(image)
        )
        takes_classes = isinstance(pipeline.transforms[0], detection.LabelClassMap)
        sample = image, samples.create_class_map(target) if takes_classes else target
    seeds = range(options.seed, options.seed + options.draws)
    sheet = preview(pipeline, *sample, seeds=seeds, columns=options.columns, size=options.size, class_names=names)
    sheet.save(options.out)
    return f"Saved {options.out}"
