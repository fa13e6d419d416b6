"""The command-line options common to all scripts. Their names match torchvision's reference scripts."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch


def make_parser(description: str | None, data_flag: str = "--data-path") -> argparse.ArgumentParser:
    """Return a parser with the common options. A script adds its options, and its model and optimizer defaults."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add(data_flag, dest="data_path", type=Path, help="the dataset's root; if omitted, a small one is generated")
    add("--generated-samples", type=int, default=256, help="the size of the generated training set")
    add("--model", help="a model name for torchvision.models.get_model")
    add("--model-options", type=json.loads, default={}, help="additional model arguments, as JSON")
    add("--weights", help="the initial weights: a torchvision weights name, or a checkpoint path")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="cuda or cpu")
    add("-b", "--batch-size", type=int, help="the batch size of each process")
    add("-j", "--workers", type=int, default=8, help="the number of loader workers of each process")
    add("--threads", type=int, default=0, help="the number of loader threads; replaces the workers")
    add("--cache", help="the size of each process's cache of decoded training images, such as 8GB")
    add("--epochs", type=int, help="the total number of epochs, including those before --resume")
    add("--opt", choices=("sgd", "adamw"), default="sgd", help="the optimizer")
    add("--lr", type=float, help="the peak learning rate, between a linear warm-up and a cosine decay")
    add("--lr-warmup-epochs", type=float, default=0.5, help="the warm-up length; can be fractional")
    add("--momentum", type=float, default=0.9, help="SGD's momentum")
    add("--wd", "--weight-decay", dest="weight_decay", type=float, default=1e-4, help="applies to all parameters")
    add("--clip-grad-norm", type=float, help="the maximum gradient norm")
    add("--amp", action="store_true", help="train in bfloat16")
    add("--seed", type=int, default=0, help="seeds the initial weights, the shuffle and the augmentation")
    add("--output-dir", type=Path, default=Path("runs"), help="the directory for checkpoint.pth")
    add("--checkpoint-interval", type=int, default=0, help="steps between checkpoints inside an epoch; 0 for none")
    add("--resume", type=Path, help="the checkpoint to resume from")
    add("--test-only", action="store_true", help="evaluate without training")
    return parser


def parse_arguments(
    parser: argparse.ArgumentParser, arguments: Sequence[str] | None, **generated_data_defaults: Any
) -> argparse.Namespace:
    """Return the options. Without a data path, `generated_data_defaults` shorten the run to about a minute."""
    if parser.parse_args(arguments).data_path is None:
        parser.set_defaults(workers=0, opt="adamw", **generated_data_defaults)
    options = parser.parse_args(arguments)
    for path in (options.data_path, options.resume):
        if path and not path.exists():
            parser.error(f"{path} does not exist")
    return options
