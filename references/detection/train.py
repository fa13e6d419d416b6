"""Train a detector on DATA_PATH/train2017, and evaluate it on val2017, with annotations/instances_*.json."""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import torchaug_ext as T
from references.common import loaders, processes
from references.common.options import make_parser, parse_arguments
from references.common.training import Metrics, make_model, train_model
from references.detection.dataset import CocoFileDataset
from references.detection.evaluation import evaluate
from references.detection.generated import generate_dataset

POLICIES = ("hflip", "multiscale", "lsj", "ssd", "ssdlite")
SMALL_MODEL_OPTIONS = {"min_size": 96, "max_size": 128, "box_batch_size_per_image": 16, "rpn_post_nms_top_n_test": 20}


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command-line arguments."""
    parser = make_parser(__doc__)
    parser.add_argument("--data-augmentation", choices=POLICIES, default="hflip", help="detection_train's policy")
    parser.add_argument("--weights-backbone", help="the name of torchvision's weights, such as DEFAULT")
    parser.set_defaults(model="maskrcnn_resnet50_fpn", batch_size=2, epochs=26, lr=0.02)
    model = {"model": "fasterrcnn_mobilenet_v3_large_320_fpn", "model_options": SMALL_MODEL_OPTIONS}
    return parse_arguments(parser, arguments, generated_samples=96, batch_size=4, epochs=4, lr=5e-4, **model)


def compute_loss(model: nn.Module, batch: Any) -> Tensor:
    """Return the sum of the model's losses."""
    images, targets = batch
    return torch.stack(list(model(list(images), targets).values())).sum()


def main(arguments: Sequence[str] | None = None) -> list[Metrics]:
    """Run the script."""
    options = parse_options(arguments)
    with processes.initialize_process(options, generate_dataset):
        with_masks = options.model.startswith("maskrcnn")
        train, val = (
            CocoFileDataset(options.data_path, "train", with_masks=with_masks),
            CocoFileDataset(options.data_path, "val"),
        )
        pipeline = T.presets.detection_train(options.data_augmentation)
        pipeline.transforms.insert(1, T.detection.DropCrowds())  # after the step that labels the target
        # The models resize and normalize internally, and predict in the coordinates of their input.
        val_pipeline = T.Compose([T.detection.LabelTarget(), T.ToDtype(torch.float32, scale=True)])
        val_loader = loaders.create_evaluation_loader(val, val_pipeline, options, batch_size=1)
        return train_model(
            make_model(options, num_classes=max(train.annotations.cats) + 1, weights_backbone=options.weights_backbone),
            loaders.create_training_loader(train, pipeline, options),
            compute_loss,
            functools.partial(evaluate, loader=val_loader, with_masks=with_masks),
            options,
        )


if __name__ == "__main__":
    main()
