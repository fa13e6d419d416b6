"""Time the flow and detection workloads against their peers, in microseconds per sample."""

import argparse
import random
from pathlib import Path
from typing import Any

import augrs
import cv2
import numpy as np
import PIL.Image
import torch
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

import torchaug_ext as T
from benchmarks.images import FORMS, load_images
from benchmarks.timing import format_comparison, make_candidate, measure_per_sample, use_one_thread
from benchmarks.workloads import compose_with_normalization

_JITTER = augrs.Compose([augrs.ColorJitter((0.6, 1.4), (0.6, 1.4), (0.6, 1.4), (-0.16, 0.16), p=1)])
_NORMALIZATION_TABLE = np.arange(256, dtype=np.float32) / 127.5 - 1


def run_opencv_raft_recipe(first: np.ndarray, second: np.ndarray, flow: np.ndarray, _: None) -> tuple[np.ndarray, ...]:
    """Apply RAFT's Sintel recipe with OpenCV and augrs, on HWC arrays."""
    (height, width), (crop_height, crop_width) = first.shape[:2], (368, 768)
    if random.random() < 0.2:
        first, second = (_JITTER(image=frame)["image"] for frame in (first, second))
    else:
        first, second = np.split(_JITTER(image=np.concatenate([first, second]))["image"], 2)
    if random.random() < 0.5:
        mean = cv2.mean(second)[:3]
        for _count in range(random.randint(1, 2)):
            y, x = random.randrange(height), random.randrange(width)
            second[y : y + random.randint(50, 99), x : x + random.randint(50, 99)] = mean

    parts, factors = [first, second, flow.transpose(1, 2, 0)], np.ones(2, np.float32)
    if random.random() < 0.8:
        exponents = random.uniform(-0.2, 0.6) + np.random.uniform(-0.2, 0.2, 2) * (random.random() < 0.8)
        factors = np.maximum(2**exponents, max((crop_height + 8) / height, (crop_width + 8) / width)).astype(np.float32)
        parts = [cv2.resize(part, None, fx=float(factors[0]), fy=float(factors[1])) for part in parts]
    top, left = random.randint(0, parts[0].shape[0] - crop_height), random.randint(0, parts[0].shape[1] - crop_width)
    parts = [part[top : top + crop_height, left : left + crop_width] for part in parts]
    for axis, probability in enumerate((0.5, 0.1)):
        if random.random() < probability:
            parts, factors[axis] = [cv2.flip(part, 1 - axis) for part in parts], -factors[axis]
    vectors = cv2.transform(parts[2], np.diag(factors))
    valid = cv2.inRange(vectors, np.full(2, -1000.0), np.full(2, 1000.0))
    return cv2.LUT(parts[0], _NORMALIZATION_TABLE), cv2.LUT(parts[1], _NORMALIZATION_TABLE), vectors, valid


def make_flow_samples(
    source_images: list[PIL.Image.Image], size: tuple[int, int], *, sparse: bool
) -> list[tuple[Any, ...]]:
    """Return samples in the memory layout of torchvision's datasets, with interleaved flow components."""
    generator, frames = (
        np.random.default_rng(0),
        [np.array(source_image.resize(size[::-1])) for source_image in source_images],
    )
    density = 0.24 * (np.arange(size[0])[:, None] > size[0] / 3)  # 16% overall; KITTI has no ground truth in the sky
    return [
        (
            first,
            second,
            generator.normal(0, 5, (*size, 2)).astype(np.float32).transpose(2, 0, 1),
            generator.random(size) < density if sparse else None,
        )
        for first, second in zip(frames[::2], frames[1::2], strict=False)
    ]


def make_detection_samples(source_images: list[PIL.Image.Image], coco: Path | None) -> list[tuple[Any, ...]]:
    """Return the annotated images in `coco`, or else `source_images` with synthetic instances."""
    if coco:
        coco_dataset = datasets.CocoDetection(coco, coco / "instances.json")
        wrapped = datasets.wrap_dataset_for_transforms_v2(coco_dataset, {"boxes", "labels", "masks"})
        return [(FORMS["interleaved"](image), target) for image, target in wrapped if "boxes" in target] * 3
    return [
        (FORMS["interleaved"](source_image), make_instances((source_image.height, source_image.width)))
        for source_image in source_images
    ]


def make_instances(size: tuple[int, int]) -> dict[str, Any]:
    """Return a target with seven synthetic instances, which is COCO's mean count."""
    boxes = (
        torch.rand(7, 2, 2, generator=torch.Generator().manual_seed(0)).sort(1).values * torch.tensor(size[::-1])
    ).flatten(1)
    masks = torch.zeros(7, *size, dtype=torch.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.int().tolist(), strict=True):
        mask[top:bottom, left:right] = 1
    labeled = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size)
    return {"boxes": labeled, "labels": torch.arange(7), "masks": tv_tensors.Mask(masks)}


def build_large_scale_jitter(library: Any) -> Any:
    """Return the detection workload, built from `library`."""
    crop = library.RandomCrop(1024, pad_if_needed=True)
    return compose_with_normalization(
        library,
        [library.ScaleJitter((1024, 1024)), crop, library.RandomHorizontalFlip(), library.SanitizeBoundingBoxes()],
    )


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory of photographs; synthetic images by default")
    parser.add_argument("--coco", type=Path, help="a directory of images with their instances.json")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    use_one_thread()
    source_images = load_images(options.data, 64)

    dense, sparse = (
        make_flow_samples(source_images, (436, 1024), sparse=False),
        make_flow_samples(source_images, (375, 1242), sparse=True),
    )
    candidates = {
        "peer": make_candidate(run_opencv_raft_recipe, dense),
        "sintel": make_candidate(T.presets.raft_train("sintel"), dense),
        "kitti": make_candidate(T.presets.raft_train("kitti"), sparse),
    }
    flow = measure_per_sample(candidates, len(dense), options.rounds)
    instances = make_detection_samples(source_images[:32], options.coco)
    candidates = {
        "peer": make_candidate(build_large_scale_jitter(v2), instances),
        "package": make_candidate(build_large_scale_jitter(T), instances),
    }
    detection = measure_per_sample(candidates, len(instances), options.rounds)

    print("| Workload | Against | This package | Speed-up (target) |\n|---|---|---|---|")
    for name, peer_name, peer_time, package_time, target in (
        ("flow", "OpenCV + augrs", flow["peer"], flow["sintel"], 8),
        ("flow, KITTI preset", "the Sintel preset", flow["sintel"], flow["kitti"], 1),
        ("detection", "torchvision", detection["peer"], detection["package"], 25),
    ):
        print(f"| {name} | {peer_name} {peer_time:.0f} | {format_comparison(peer_time, package_time, target)} |")


if __name__ == "__main__":
    main()
