"""Times decoding, and the ResNet recipe from encoded files, on one thread in microseconds per sample."""

import argparse
import io
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL.Image
import PIL.JpegImagePlugin
import torch
import torchvision.io
from torchvision.transforms.v2.functional import pil_to_tensor

import torchaug_ext as T
from benchmarks import workloads
from benchmarks.images import find_image_files, load_images
from benchmarks.timing import format_comparison, make_candidate, measure_best_times, use_one_thread

_RESNET = workloads.WORKLOADS["resnet"]
_SAMPLINGS = {2: "4:2:0", 0: "4:4:4"}  # by Pillow's code
_BATCH_SIZE = 32
_OTHER_FORMATS: dict[str, dict[str, Any]] = {
    "progressive JPEG": {"format": "JPEG", "quality": 92, "progressive": True},
    "PNG": {"format": "PNG"},
    "WebP": {"format": "WEBP", "quality": 90},
}


def _encode_image(image: PIL.Image.Image, **options: Any) -> bytes:
    image.save(file := io.BytesIO(), **options)
    return file.getvalue()


def _encode_jpeg(image: PIL.Image.Image, subsampling: int) -> bytes:
    return _encode_image(image, format="JPEG", quality=92, subsampling=subsampling)


def _get_sampling(contents: bytes) -> int:
    image = PIL.Image.open(io.BytesIO(contents))
    return PIL.JpegImagePlugin.get_sampling(image) if image.format == "JPEG" else -1


def _read_files(directory: Path, count: int) -> list[bytes]:
    return [path.read_bytes() for path in find_image_files(directory)[:count]]


def _repeat_files(files: list[bytes], count: int) -> list[bytes]:
    return list(itertools.islice(itertools.cycle(files), count))


def _create_mosaics(images: list[PIL.Image.Image]) -> list[bytes]:
    """Return 12-megapixel files of 64 images each. An enlarged image would lack a photograph's detail."""
    tiles = np.stack([np.array(image.resize((500, 375))) for image in images])
    mosaics = (
        np.roll(tiles, shift, 0).reshape(8, 8, 375, 500, 3).swapaxes(1, 2).reshape(3000, 4000, 3) for shift in range(4)
    )
    return [_encode_jpeg(PIL.Image.fromarray(mosaic), 2) for mosaic in mosaics]


def decode_with_opencv(contents: bytes) -> Any:
    """Return an HWC array in RGB."""
    return cv2.imdecode(np.frombuffer(contents, np.uint8), cv2.IMREAD_COLOR_RGB)


def _decode_with_pillow(contents: bytes) -> PIL.Image.Image:
    image = PIL.Image.open(io.BytesIO(contents))
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def _decode_with_torchvision(contents: bytearray) -> torch.Tensor:
    return torchvision.io.decode_image(torch.frombuffer(contents, dtype=torch.uint8), torchvision.io.ImageReadMode.RGB)


def _time_per_sample(
    peers: dict[str, Any], transform_batch: Any, files: list[bytes], batch_size: int, rounds: int
) -> tuple[str, float, float]:
    """Return the fastest peer, its time, and this package's time. Each batch's best round is used."""
    totals = dict.fromkeys([*peers, "package"], 0.0)
    for index, batch in enumerate(itertools.batched(files, batch_size)):
        buffers = list(map(bytearray, batch))  # torch wraps only writable memory
        candidates = {
            name: make_candidate(peer, zip(buffers if peer is _decode_with_torchvision else batch))
            for name, peer in peers.items()
        }
        candidates["package"] = make_candidate(transform_batch, [(batch, index)])
        for name, seconds in measure_best_times(candidates, rounds).items():
            totals[name] += seconds * 1e6 / len(files)
    fastest = min(peers, key=totals.__getitem__)
    return fastest, totals[fastest], totals["package"]


def measure_targets(options: argparse.Namespace) -> Iterator[tuple[str, tuple[str, float, float], float]]:
    """Yield each workload's name, its times and its target speed-up."""
    images = load_images(options.data, 64)
    generated = [_encode_jpeg(image, 2 * (index % 2)) for index, image in enumerate(images)]
    files = _read_files(options.data, options.count) if options.data else generated
    peer_pipelines, pipeline = workloads.build_peer_pipelines(_RESNET), T.Batched(workloads.build_pipeline(_RESNET))
    augrs, torchvision_pipeline = peer_pipelines["augrs"][0], peer_pipelines["torchvision"][0]

    def transform_batch(batch: tuple[bytes, ...], seed: int) -> None:
        pipeline(list(map(T.EncodedImage, batch)), seed=seed)

    def time_recipe(contents: list[bytes], count: int, batch_size: int = _BATCH_SIZE) -> tuple[str, float, float]:
        peers = {"OpenCV + augrs": lambda file: augrs(decode_with_opencv(file))}
        return _time_per_sample(peers, transform_batch, _repeat_files(contents, count), batch_size, options.rounds)

    yield "jpeg", time_recipe(files, options.count), 3
    for code, name in _SAMPLINGS.items():
        matching = [file for file in files if _get_sampling(file) == code]
        yield (
            f"jpeg, {name}",
            time_recipe(matching or [_encode_jpeg(source_image, code) for source_image in images], options.count),
            2.5,
        )
    if options.coco:
        yield "jpeg, COCO", time_recipe(_read_files(options.coco, options.count), options.count), 2.5
    else:
        resized = [
            _encode_image(image.resize((640, 480)), format="JPEG", quality=96, subsampling=0) for image in images
        ]
        yield "jpeg, re-encoded as COCO's files are", time_recipe(resized, options.count), 2.5
    yield "jpeg, 12 megapixels", time_recipe(_create_mosaics(images), 32, batch_size=4), 2.5

    def decode_batch(batch: tuple[bytes, ...], _: int) -> None:
        for file in batch:
            T.EncodedImage(file).decode()

    decoders = {"torchvision": _decode_with_torchvision, "OpenCV": decode_with_opencv, "Pillow": _decode_with_pillow}
    repeated = _repeat_files(files, options.count)
    yield "`decode()`", _time_per_sample(decoders, decode_batch, repeated, _BATCH_SIZE, options.rounds), 1.6

    peers = {"Pillow + torchvision": lambda file: torchvision_pipeline(pil_to_tensor(_decode_with_pillow(file)))}
    for name, format_options in _OTHER_FORMATS.items():
        encoded = [_encode_image(image, **format_options) for image in images]
        yield name, _time_per_sample(peers, transform_batch, encoded, _BATCH_SIZE, options.rounds), 1


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory of JPEG photographs (default: generated images)")
    parser.add_argument("--coco", type=Path, help="a directory of COCO's files (default: `coco` beside --data, if any)")
    parser.add_argument("--count", type=int, default=256, help="the number of files for each workload")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.data and not options.coco and (options.data.parent / "coco").is_dir():
        options.coco = options.data.parent / "coco"
    use_one_thread()
    warnings.filterwarnings("ignore", "The image decoding and encoding")  # torchvision deprecates its codecs
    print("| Workload | Against | This package | Speed-up (target) |\n|---|---|---|---|")
    for name, (peer, peer_time, package_time), target in measure_targets(options):
        print(f"| {name} | {peer} {peer_time:.0f} | {format_comparison(peer_time, package_time, target)} |", flush=True)


if __name__ == "__main__":
    main()
