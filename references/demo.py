"""Run the ResNet recipe in a plain DataLoader against torchvision's, and save a contact sheet of its outputs."""

import argparse
import functools
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import PIL.Image
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

import torchaug_ext as T
from benchmarks.images import load_images
from benchmarks.timing import measure_best_times
from torchaug_ext.presets.classification import IMAGENET_MEAN, IMAGENET_STD
from torchaug_ext.previews.layout import stack

IMAGE_COUNT = 256
SHEET_ROW_COUNT, SEEDS_PER_ROW = 5, 7


class MappedDataset(Dataset):
    """Applies `functions` in order to each of `items`."""

    def __init__(self, items: Sequence[Any], *functions: Callable[[Any], Any]) -> None:
        self.items = items
        self.functions = functions

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return functools.reduce(lambda value, function: function(value), self.functions, self.items[index])


def build_resnet_pipeline(library: Any) -> Any:
    """Return the recipe built from `library`. Only torchaug_ext has the lighting transform."""
    lighting = [library.PCALighting(0.1)] if library is T else []
    return library.Compose(
        [
            library.ToImage(),
            library.RandomResizedCrop(224),
            library.RandomHorizontalFlip(),
            library.ColorJitter(0.4, 0.4, 0.4),
            *lighting,
            library.ToDtype(torch.float32, scale=True),
            library.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )


def encode_jpeg(image: PIL.Image.Image) -> bytes:
    """Return the bytes of `image` as a JPEG file."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


def decode_jpeg(jpeg: bytes) -> PIL.Image.Image:
    """Decode with Pillow, as ImageFolder does."""
    return PIL.Image.open(io.BytesIO(jpeg)).convert("RGB")


def run_epoch(dataset: Dataset) -> None:
    """Load every batch."""
    for _ in DataLoader(dataset, batch_size=32):
        pass


def save_sheet(images: Sequence[PIL.Image.Image], path: Path) -> None:
    """Save a contact sheet with one row per image: the input, and then an output for each seed."""
    rows = [
        T.preview(build_resnet_pipeline(T), image, seeds=range(row * SEEDS_PER_ROW, (row + 1) * SEEDS_PER_ROW))
        for row, image in enumerate(images)
    ]
    stack(rows).save(path)


def main() -> None:
    """Run the demo."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory of photographs; synthetic images by default")
    parser.add_argument("--out", type=Path, default=Path("contact_sheet.png"))
    options = parser.parse_args()

    torch.set_num_threads(1)
    images = load_images(options.data, IMAGE_COUNT)
    sources: dict[str, tuple[Any, ...]] = {
        "decoded images": (images,),
        "JPEG bytes": (list(map(encode_jpeg, images)), decode_jpeg),
    }
    print("The ResNet recipe in a DataLoader on one thread, in images per second:")
    for name, source in sources.items():
        epochs = {
            library.__name__: functools.partial(run_epoch, MappedDataset(*source, build_resnet_pipeline(library)))
            for library in (T, v2)
        }
        package_rate, peer_rate = (IMAGE_COUNT / seconds for seconds in measure_best_times(epochs, rounds=3).values())
        rates = f"torchaug_ext {package_rate:5.0f}   torchvision {peer_rate:5.0f}"
        print(f"  from {name + ':':16} {rates}   {package_rate / peer_rate:.1f}x")
    save_sheet(images[:SHEET_ROW_COUNT], options.out)
    print(f"Saved {options.out}")


if __name__ == "__main__":
    main()
