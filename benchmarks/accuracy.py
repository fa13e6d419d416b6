"""Check that changing the import does not reduce accuracy, in training and with a pretrained model."""

import argparse
import io
import statistics
import tarfile
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

import PIL.Image
import timm
import torch
from torch import Tensor, nn
from torchvision import transforms as v1
from torchvision.transforms import v2

import torchaug_ext as T
from benchmarks.images import load_images
from torchaug_ext.presets.classification import CIFAR10_MEAN, CIFAR10_STD

LIBRARIES = {"torchvision": v2, "torchaug_ext": T}
PRETRAINED = "resnet18.a1_in1k"
BATCH_SIZE = 50

type Split = tuple[list[PIL.Image.Image], Tensor]


def read_splits(archive: Path) -> tuple[Split, Split]:
    """Return the training and validation images and labels, from an archive of <split>/<class>/<image> files."""
    source_images = {}
    with tarfile.open(archive) as members:
        for member in members:
            if file := members.extractfile(member):
                source_images[PurePosixPath(member.name)] = PIL.Image.open(io.BytesIO(file.read())).convert("RGB")
    classes = sorted({path.parent.name for path in source_images})

    def select_split(is_training: bool) -> Split:
        paths = [path for path in sorted(source_images) if (path.parent.parent.name == "train") == is_training]
        return [source_images[path] for path in paths], torch.tensor(
            [classes.index(path.parent.name) for path in paths]
        )

    return select_split(True), select_split(False)


def make_pipelines(library: ModuleType) -> tuple[Any, Any]:
    """Return the training and validation pipelines, built from `library`."""
    normalize = [library.ToImage(), library.ToDtype(torch.float32, True), library.Normalize(CIFAR10_MEAN, CIFAR10_STD)]
    augment = [library.RandomResizedCrop(32, (0.6, 1)), library.RandomHorizontalFlip(), library.TrivialAugmentWide()]
    return library.Compose([*augment, *normalize, library.RandomErasing(0.1)]), library.Compose(normalize)


def make_network(class_count: int) -> nn.Module:
    """Return a network of three convolutions, small enough for one core."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in ((3, 16), (16, 32), (32, 64)):
        layers += [
            nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, class_count))


def transform_and_stack(pipeline: Any, source_images: list[PIL.Image.Image]) -> Tensor:
    """Call `pipeline` once per image, as a Dataset does, and stack the outputs."""
    return torch.stack([pipeline(source_image) for source_image in source_images]).contiguous(
        memory_format=torch.channels_last
    )


def measure_trained_accuracy(library: ModuleType, training: Split, validation: Split, seed: int, epochs: int) -> float:
    """Return the validation accuracy in percent. `seed` gives both libraries the same initial weights and batches."""
    (source_images, labels), (augment, val_pipeline) = training, make_pipelines(library)
    torch.manual_seed(seed)
    network = make_network(int(labels.max()) + 1)
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(labels)).split(BATCH_SIZE)]
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        images = transform_and_stack(augment, [source_images[index] for index in batch.tolist()])
        nn.functional.cross_entropy(network(images), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    with torch.inference_mode():
        predictions = network.eval()(transform_and_stack(val_pipeline, validation[0])).argmax(1)
    return 100 * (predictions == validation[1]).double().mean().item()


def report_training(archive: Path, seeds: list[int], epochs: int) -> None:
    """Print a Markdown table with a row for each library."""
    splits = read_splits(archive)
    print("| Transforms |", *(f"Seed {seed} |" for seed in seeds), "Mean |")
    print("|---" * (len(seeds) + 2) + "|")
    for name, library in LIBRARIES.items():
        accuracies = [measure_trained_accuracy(library, *splits, seed, epochs) for seed in seeds]
        print(f"| {name} |", *(f"{value:.1f}% |" for value in [*accuracies, statistics.mean(accuracies)]), flush=True)


def report_agreement(directory: Path) -> None:
    """Compare a pretrained model's predictions with its torchvision evaluation pipeline and with the converted one."""
    model = timm.create_model(PRETRAINED, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    side = config["input_size"][-1]
    resize = v1.Resize(int(side / config["crop_pct"]), v1.InterpolationMode(config["interpolation"]))
    original = v1.Compose([resize, v1.CenterCrop(side), v1.ToTensor(), v1.Normalize(config["mean"], config["std"])])
    source_images = load_images(directory)
    with torch.inference_mode():
        expected, actual = (
            torch.cat([model(transform_and_stack(pipeline, [source_image])) for source_image in source_images]).softmax(
                1
            )
            for pipeline in (original, T.from_torchvision(original))
        )
    agreement_count = int((expected.argmax(1) == actual.argmax(1)).sum())
    print(
        f"{PRETRAINED} gives the same prediction for {agreement_count} of {len(source_images)} images. "
        f"No probability changes by more than {(expected - actual).abs().max():.3f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", type=Path, help="a tar archive of <split>/<class>/<image>; one split is 'train'")
    parser.add_argument("--photographs", type=Path, help=f"a directory of images for {PRETRAINED}, which is downloaded")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()
    if not options.cifar and not options.photographs:
        parser.error("pass --cifar, --photographs or both")
    torch.set_num_threads(1)
    if options.cifar:
        report_training(options.cifar, options.seeds, options.epochs)
    if options.photographs:
        report_agreement(options.photographs)


if __name__ == "__main__":
    main()
