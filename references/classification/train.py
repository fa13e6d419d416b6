"""Train a classifier on the class directories in DATA_PATH/train, and evaluate it on those in DATA_PATH/val."""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.datasets import ImageFolder

import torchaug_ext as T
from references.classification.generated import generate_dataset
from references.classification.pipelines import PRESETS, build_evaluation_pipeline, build_training_pipeline
from references.common import loaders, processes
from references.common.options import make_parser, parse_arguments
from references.common.training import Metrics, make_model, train_model


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command-line arguments."""
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--preset", choices=PRESETS, default="classification_train", help="the training recipe")
    add("--train-crop-size", type=int, default=224, help="the training crop's side; cifar_train always uses 32")
    add("--val-crop-size", type=int, default=224, help="the evaluation crop's side")
    add("--val-resize-size", type=int, help="the shorter side before the evaluation crop; 8/7 of the crop by default")
    add("--interpolation", help="bilinear, bicubic, ...")
    add("--auto-augment", help="ra, ta_wide, augmix or imagenet; for deit_train, a timm configuration string")
    add("--ra-magnitude", type=int, help="RandAugment's magnitude")
    add("--augmix-severity", type=int, help="AugMix's severity")
    add("--random-erase", type=float, help="the probability of random erasing")
    add("--mixup-alpha", type=float, default=0.0, help="MixUp's alpha; 0 disables it")
    add("--cutmix-alpha", type=float, default=0.0, help="CutMix's alpha; 0 disables it")
    add("--label-smoothing", type=float, default=0.0, help="the label smoothing of the loss")
    parser.set_defaults(model="resnet18", batch_size=32, epochs=90, lr=0.1)
    return parse_arguments(
        parser, arguments, generated_samples=384, epochs=8, lr=1e-3, train_crop_size=32, val_crop_size=32
    )


def compute_loss(model: nn.Module, batch: Any, smoothing: float) -> Tensor:
    """Return the cross-entropy for class indices or mixed labels."""
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels, label_smoothing=smoothing)


def evaluate(model: nn.Module, loader: T.Loader) -> Metrics:
    """Return the top-1 and top-5 accuracy, in percent."""
    label_ranks: list[int] = []
    for images, labels in loaders.add_progress_bar(loader, "evaluation"):
        label_ranks += (model(images).argsort(descending=True) == labels[:, None]).nonzero()[:, 1].tolist()
    all_label_ranks = torch.tensor(processes.gather_items(label_ranks))
    return {f"acc@{top}": 100 * (all_label_ranks < top).double().mean().item() for top in (1, 5)}


def main(arguments: Sequence[str] | None = None) -> list[Metrics]:
    """Run the script."""
    options = parse_options(arguments)
    with processes.initialize_process(options, generate_dataset):
        train, val = (ImageFolder(options.data_path / split, loader=T.EncodedImage) for split in ("train", "val"))
        if train.classes != val.classes:
            raise SystemExit("train and val must have the same class directories")
        val_loader = loaders.create_evaluation_loader(
            val, build_evaluation_pipeline(options), options, options.batch_size
        )
        return train_model(
            make_model(options, num_classes=len(train.classes)),
            loaders.create_training_loader(train, build_training_pipeline(options, len(train.classes)), options),
            functools.partial(compute_loss, smoothing=options.label_smoothing),
            functools.partial(evaluate, loader=val_loader),
            options,
        )


if __name__ == "__main__":
    main()
