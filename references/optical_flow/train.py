"""Train RAFT on one of torchvision's flow datasets, and measure its end-point error on others."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import datasets

import torchaug_ext as T
from references.common import loaders, processes
from references.common.options import make_parser, parse_arguments
from references.common.training import Metrics, make_model, train_model
from references.optical_flow.generated import generate_dataset

MAX_FLOW = 400  # RAFT excludes longer vectors from the loss
STAGES = ("chairs", "things", "sintel", "kitti", "hd1k")
VALIDATION_SETS = ("chairs", "sintel-clean", "sintel-final", "kitti")


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command-line arguments."""
    parser = make_parser(__doc__, "--dataset-root")
    add = parser.add_argument
    add("--train-dataset", choices=STAGES, default="chairs", help="also the stage of the raft_train preset")
    add("--val-dataset", choices=VALIDATION_SETS, nargs="+", default=["chairs"], help="the validation sets")
    add("--crop-size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"), help="the stage's by default")
    add("--num-train-flow-updates", type=int, default=12, help="RAFT's iterations in training")
    add("--num-val-flow-updates", type=int, default=24, help="RAFT's iterations in evaluation")
    add("--gamma", type=float, default=0.8, help="the weight of an iteration's loss, relative to the next one's")
    add("--freeze-batch-norm", action="store_true", help="freeze batch normalization, as RAFT does after stage 1")
    parser.set_defaults(model="raft_large", batch_size=2, epochs=20, opt="adamw", lr=4e-4, clip_grad_norm=1.0)
    model = {"model": "raft_small", "num_train_flow_updates": 2, "num_val_flow_updates": 2}
    return parse_arguments(parser, arguments, generated_samples=64, epochs=5, lr=1e-3, crop_size=(128, 128), **model)


def open_dataset(name: str, root: Path, *, is_training: bool) -> Any:
    """Return a dataset of (img1, img2, flow), and a mask if the flow is sparse."""
    name, _, pass_name = name.partition("-")
    if name == "chairs":  # FlyingChairs has no loader argument
        return datasets.FlyingChairs(root, "train" if is_training else "val")
    if name in ("things", "sintel"):
        dataset_class = datasets.FlyingThings3D if name == "things" else datasets.Sintel
        return dataset_class(root, pass_name=pass_name or "both", loader=T.EncodedImage)
    return (datasets.KittiFlow if name == "kitti" else datasets.HD1K)(root, loader=T.EncodedImage)


def compute_sequence_loss(predictions: Sequence[Tensor], flow: Tensor, valid: Tensor, gamma: float) -> Tensor:
    """Return the sum of all iterations' L1 errors, each weighted by `gamma` relative to the next."""
    is_included = (valid & (flow.norm(dim=1) < MAX_FLOW))[:, None]
    errors = [((prediction - flow).abs() * is_included).mean() for prediction in reversed(predictions)]
    return torch.stack([gamma**reverse_index * error for reverse_index, error in enumerate(errors)]).sum()


def compute_loss(model: nn.Module, batch: Any, options: argparse.Namespace) -> Tensor:
    """Return the sequence loss of a batch."""
    if options.freeze_batch_norm:
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
    first, second, flow, valid = batch
    predictions = model(first, second, num_flow_updates=options.num_train_flow_updates)
    return compute_sequence_loss(predictions, flow, valid, options.gamma)


def compute_error_sums(prediction: Tensor, flow: Tensor, valid: Tensor) -> list[float]:
    """Return the sum of end-point errors, the count of KITTI outliers and the pixel count, over the valid pixels."""
    errors, lengths = (prediction - flow).norm(dim=1)[valid], flow.norm(dim=1)[valid]
    return [errors.sum().item(), ((errors > 3) & (errors > 0.05 * lengths)).sum().item(), len(errors)]


def evaluate(model: nn.Module, val_loaders: dict[str, T.Loader], update_count: int) -> Metrics:
    """Return each validation set's end-point error over all its valid pixels, and its percentage of outliers."""
    metrics: Metrics = {}
    for name, loader in val_loaders.items():
        sums = [  # `valid` excludes the padding
            compute_error_sums(model(first, second, num_flow_updates=update_count)[-1], flow, valid)
            for first, second, flow, valid in loaders.add_progress_bar(loader, name)
        ]
        error, outlier_count, count = map(sum, zip(*processes.gather_items(sums), strict=True))
        metrics |= {f"{name}/epe": error / count, f"{name}/f1": 100 * outlier_count / count}
    return metrics


def main(arguments: Sequence[str] | None = None) -> list[Metrics]:
    """Run the script."""
    options = parse_options(arguments)
    with processes.initialize_process(options, generate_dataset):
        val_loaders = {
            name: loaders.create_evaluation_loader(
                open_dataset(name, options.data_path, is_training=False),
                T.presets.raft_eval(padding="kitti" if name == "kitti" else "sintel"),
                options,
                batch_size=1,  # KITTI's frames differ in size
            )
            for name in options.val_dataset
        }
        train = open_dataset(options.train_dataset, options.data_path, is_training=True)
        pipeline = T.presets.raft_train(options.train_dataset, crop_size=options.crop_size)
        return train_model(
            make_model(options),
            loaders.create_training_loader(train, pipeline, options),
            functools.partial(compute_loss, options=options),
            functools.partial(evaluate, val_loaders=val_loaders, update_count=options.num_val_flow_updates),
            options,
        )


if __name__ == "__main__":
    main()
