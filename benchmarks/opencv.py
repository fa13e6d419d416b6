"""Time the Albumentations and YOLO workloads, and single operations, beside their peers, in microseconds a sample."""

import argparse
import importlib
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

import torchaug_ext as T
from benchmarks.images import FORMS, load_images
from benchmarks.targets import make_instances
from benchmarks.timing import format_comparison, make_candidate, measure_per_sample, use_one_thread

_SIZE = 640
_LEVELS = np.arange(256)


def jitter_hsv(image: np.ndarray) -> np.ndarray:
    """Apply YOLO's HSV jitter with OpenCV."""
    hue, saturation, value = np.random.uniform(-1, 1, 3) * (0.015, 0.7, 0.4)
    tables = (_LEVELS + 180 * hue) % 180, _LEVELS * (1 + saturation), _LEVELS * (1 + value)
    table = np.stack(tables, -1).clip(0, 255).astype(np.uint8)[None]
    return cv2.cvtColor(cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), table), cv2.COLOR_HSV2RGB)


def run_yolo_with_opencv(samples: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
    """Apply YOLO's steps to a batch of (image, boxes). Each image is fitted once, as YOLO's cache has it."""
    fitted = []
    for image, boxes in samples:
        factor = _SIZE / max(image.shape)
        fitted.append((cv2.resize(image, None, fx=factor, fy=factor), boxes * factor))
    for sample in fitted:
        canvas, parts = np.full((2 * _SIZE, 2 * _SIZE, 3), 114, np.uint8), []
        corner_x, corner_y = (random.randint(_SIZE // 2, 3 * _SIZE // 2) for _ in "xy")
        for quadrant, (image, boxes) in enumerate([sample, *random.choices(fitted, k=3)]):
            top, left = corner_y - len(image) * (quadrant < 2), corner_x - image.shape[1] * (1 - quadrant % 2)
            visible = image[max(-top, 0) : 2 * _SIZE - top, max(-left, 0) : 2 * _SIZE - left]
            canvas[max(top, 0) :, max(left, 0) :][: len(visible), : visible.shape[1]] = visible
            parts.append(boxes + np.array((left, top, left, top)))
        zoom = random.uniform(0.5, 1.5)
        shift = (np.random.uniform(0.4, 0.6, 2) - zoom) * _SIZE
        image = cv2.warpAffine(canvas, np.c_[zoom * np.eye(2), shift], (_SIZE, _SIZE), borderValue=(114, 114, 114))
        boxes = (np.concatenate(parts) * zoom + np.tile(shift, 2)).clip(0, _SIZE)
        image, boxes = jitter_hsv(image), boxes[(boxes[:, 2:] - boxes[:, :2] > 2).all(1)]
        image = cv2.flip(image, 1) if random.random() < 0.5 else image
        np.multiply(image, np.float32(1 / 255))


def build_segmentation_pipeline() -> Any:
    """Return the Albumentations workload."""
    lib = importlib.import_module("albumentations")
    return lib.Compose(
        [
            lib.RandomResizedCrop((512, 512)),
            lib.D4(),
            lib.Affine(scale=(0.9, 1.1), rotate=(-15, 15)),
            lib.OneOf([lib.ElasticTransform(), lib.GridDistortion()]),
            lib.RandomBrightnessContrast(),
            lib.HueSaturationValue(),
            lib.RandomGamma(),
            lib.CoarseDropout(),
            lib.Normalize(),
        ],
        seed=0,
    )


def _rotate_with_reflection(image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), 25, 1)
    return cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REFLECT_101)


def _apply_gamma(image: np.ndarray) -> np.ndarray:
    return cv2.LUT(image, (255 * (_LEVELS / 255) ** random.uniform(0.8, 1.2)).astype(np.uint8))


def _apply_clahe(image: np.ndarray) -> np.ndarray:
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2Lab)
    lab[..., 0] = cv2.createCLAHE(2).apply(lab[..., 0])
    return cv2.cvtColor(lab, cv2.COLOR_Lab2RGB)


def _distort_lens(image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    camera = np.array([[width, 0, width / 2], [0, height, height / 2], [0, 0, 1]])
    coefficients = np.array([0.2, 0.2, 0, 0])
    maps = cv2.initUndistortRectifyMap(camera, coefficients, np.eye(3), camera, (width, height), cv2.CV_32FC1)
    return cv2.remap(image, *maps, cv2.INTER_LINEAR)


_LINE_KERNEL = np.diag([0, 0.2, 0.2, 0.2, 0.2, 0.2, 0]).astype(np.float32)
_SHARPENING_KERNEL = np.diag([0, 3.7, 0]).astype(np.float32) - 0.3
_OPERATIONS: dict[str, tuple[T.Transform, Callable[[np.ndarray], np.ndarray]]] = {
    "transpose": (T.RandomTranspose(1), cv2.transpose),
    "gamma": (T.RandomGamma(p=1), _apply_gamma),
    "HSV jitter": (T.RandomHSV(), jitter_hsv),
    "box blur of 5": (T.BoxBlur(5, 1), lambda image: cv2.blur(image, (5, 5))),
    "median of 3": (T.MedianBlur(3, 1), lambda image: cv2.medianBlur(image, 3)),
    "median of 5": (T.MedianBlur(5, 1), lambda image: cv2.medianBlur(image, 5)),
    "median of 7": (T.MedianBlur(7, 1), lambda image: cv2.medianBlur(image, 7)),
    "motion blur of 7": (T.MotionBlur(7, (45, 45), p=1), lambda image: cv2.filter2D(image, -1, _LINE_KERNEL)),
    "sharpen": (T.Sharpen(p=1), lambda image: cv2.filter2D(image, -1, _SHARPENING_KERNEL)),
    "CLAHE": (T.CLAHE((2, 2), p=1), _apply_clahe),
    "optical distortion": (T.OpticalDistortion((0.2, 0.2), p=1), _distort_lens),
    "reflected rotation": (T.RandomRotation((25, 25), "bilinear", padding_mode="reflect"), _rotate_with_reflection),
}


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory of photographs; generated images by default")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    use_one_thread()
    source_images = load_images(options.data, 64)
    arrays, tensors = (
        [FORMS[form](source_image) for source_image in source_images] for form in ("numpy", "interleaved")
    )

    boxes = [make_instances(array.shape[:2])["boxes"].as_subclass(torch.Tensor) for array in arrays]
    targets = [{"boxes": rows, "labels": torch.arange(len(rows))} for rows in boxes]
    samples = [(array, rows.numpy()) for array, rows in zip(arrays, boxes, strict=True)]
    batches = [slice(start, start + 16) for start in range(0, len(arrays), 16)]
    original = build_segmentation_pipeline()
    converted, masks = T.from_albumentations(original), [array[..., 0] // 64 for array in arrays]

    def run_original() -> None:
        original.set_random_seed(0)
        make_candidate(lambda image, mask: original(image=image, mask=mask), zip(arrays, masks, strict=True))()

    rows = {
        ("albumentations", "AlbumentationsX", 3): (
            run_original,
            make_candidate(lambda image, mask: converted(image=image, mask=mask), zip(arrays, masks, strict=True)),
        ),
        ("yolo", "OpenCV", 4): (
            make_candidate(run_yolo_with_opencv, [(samples[batch],) for batch in batches]),
            make_candidate(
                T.Batched(T.presets.yolo_train(_SIZE)), [(tensors[batch], targets[batch]) for batch in batches]
            ),
        ),
    }
    for name, (transform, peer) in _OPERATIONS.items():
        rows[name, "OpenCV", 1] = make_candidate(peer, zip(arrays)), make_candidate(transform, zip(tensors))
    print("| Workload | Against | This package | Speed-up (target) |\n|---|---|---|---|")
    for (name, peer_name, target), (run_peer, run_package) in rows.items():
        times = measure_per_sample({"peer": run_peer, "package": run_package}, len(arrays), options.rounds)
        comparison = format_comparison(times["peer"], times["package"], target)
        print(f"| {name} | {peer_name} {times['peer']:.0f} | {comparison} |")


if __name__ == "__main__":
    main()
