"""Renders a transform's input and results on a generated scene."""

import ast
import doctest
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

import torchaug_ext as T
from apidocs.catalog import Export
from references.common.scenes import CLASSES, make_scene
from torchaug_ext.cli.samples import create_class_map, create_stereo_pair

_WIDTH, _HEIGHT = 168, 126
_MAX_ROW_WIDTH = 720
_RESULT_COUNT = 3
_CANDIDATE_SEEDS = range(24)

# The arguments for a figure. A transform that is not listed gets its defaults, or else those of its example.
_ARGUMENTS = {
    "Asymmetric": "T.RandomRotation(20), p=1",
    "AugMix": "severity=10, alpha=10",
    "CenterCrop": "80",
    "CoarseDropout": "count=(3, 6)",
    "ColorJitter": "0.5, 0.5, 0.5, 0.1",
    "Compose": "[T.RandomResizedCrop(112), T.RandomHorizontalFlip(), T.ColorJitter(hue=0.2)]",
    "CutMix": "num_classes=4",
    "ElasticTransform": "alpha=120.0",
    "FiveCrop": "64",
    "GaussianBlur": "15, sigma=(1.0, 4.0)",
    "GridDistortion": "distortion=0.6",
    "JPEG": "(2, 20)",
    "Lambda": "lambda image: image.roll(60, -1)",
    "MedianBlur": "(3, 11)",
    "MixUp": "num_classes=4",
    "MotionBlur": "(9, 15)",
    "OpticalDistortion": "0.9",
    "PCALighting": "2.0",
    "Pad": '30, padding_mode="reflect"',
    "PillowBlur": "(1.0, 4.0)",
    "RandAugment": "magnitude=15",
    "RandomAdjustSharpness": "6",
    "RandomAffine": "20, translate=(0.1, 0.1), scale=(0.7, 1.1), shear=15",
    "RandomApply": "[T.Grayscale(3), T.RandomRotation(30)]",
    "RandomBrightnessContrast": "0.4, 0.5",
    "RandomChoice": "[T.Grayscale(3), T.RandomInvert(1), T.RandomVerticalFlip(1)]",
    "RandomCrop": "96, padding=16",
    "RandomGamma": "(0.3, 3.0)",
    "RandomOrder": "[T.RandomInvert(1), T.Pad(20)]",
    "RandomPosterize": "2",
    "RandomResize": "32, 128",
    "RandomResizedCrop": "128",
    "RandomRotation": "45",
    "RandomShortestSize": "[32, 64, 96]",
    "RandomSolarize": "192",
    "Resize": "(64, 128)",
    "ScaleJitter": "(126, 168), scale_range=(0.4, 1.2)",
    "SomeOf": "[T.Grayscale(3), T.RandomInvert(1), T.RandomVerticalFlip(1)], count=2",
    "TenCrop": "64",
    "Views": "[T.RandomResizedCrop(128), T.RandomResizedCrop(60), T.RandomResizedCrop(60)]",
    "detection.CopyPaste": "fraction=1, p=1",
    "detection.CropInstanceMasks": "4",
    "detection.FixedSizeCrop": "(160, 120)",
    "detection.Letterbox": "160",
    "detection.MixUp": "p=1",
    "detection.Mosaic": "160",
    "detection.PadToCanvas": "(160, 200)",
    "detection.PadToStride": "100",
    "detection.RandomSizeCrop": "80, 126",
    "detection.ResizeToFit": "128, scale_range=(0.5, 2.0)",
    "flow.AsymmetricColorJitter": "0.4, 0.4, 0.4, 0.16, p=1",
    "flow.Compose": "[T.RandomHorizontalFlip(1), T.RandomRotation(20)]",
    "flow.MakeValidFlowMask": "6",
    "flow.PadToMultiple": "100",
    "flow.RandomErasing": "p=1, sides=(40, 70), max_erase=4",
    "flow.RandomResizeAndCrop": "(96, 128)",
    "presets.classification_train": 'auto_augment_policy="ta_wide", random_erase_prob=0.25',
    "presets.detection_train": '"ssdlite"',
    "presets.dino_multicrop": "local_crops=4",
    "presets.maskrcnn_mlperf_eval": "150, 250",
    "presets.maskrcnn_mlperf_train": "150, 250, scale_range=(0.5, 2.0)",
    "presets.mxnet_augmenter": "(3, 112, 112), rand_crop=True, max_rotate_angle=30",
    "presets.raft_train": "crop_size=(96, 128)",
    "presets.retinanet_eval": "160",
    "presets.retinanet_train": "160, scale_range=(0.5, 2.0)",
    "presets.segmentation_train": "160, 150",
    "presets.stereo_train": "(96, 128)",
    "presets.yolo_eval": "160",
    "presets.yolo_train": "160",
    "stereo.RandomRowOffset": "16",
}
# These change only dtypes, classes or metadata, or need an input that a figure of one image cannot show.
_WITHOUT_FIGURE = {
    *("Batched", "Collate", "Identity", "LinearTransformation", "RGB", "Transform", "UniformTemporalSubsample"),
    *("ClampKeyPoints", "ConvertBoundingBoxFormat", "SanitizeKeyPoints", "SetClampingMode"),
    *("detection.LabelClassMap", "detection.LabelTarget", "detection.NormalizeBoxes", "detection.PadInstances"),
    *("detection.ReportGeometry", "flow.ValidateModelInput", "presets.raft_eval", "stereo.LabelViews"),
}
# The transforms that combine samples, with the number of results to show.
_BATCH_TRANSFORMS = {
    **dict.fromkeys(("CutMix", "MixUp", "detection.Mosaic", "presets.yolo_train"), _RESULT_COUNT),
    **dict.fromkeys(("detection.CopyPaste", "detection.MixUp"), 1),
}


class Figure(NamedTuple):
    """A rendered grid, and the expression that created its transform."""

    image: PIL.Image.Image
    code: str


def has_figure(export: Export) -> bool:
    """Return whether `export` creates a transform whose effect is visible."""
    if export.name in _WITHOUT_FIGURE or export.find_page().name == "conversion":
        return False
    is_transform = inspect.isclass(export.definition) and issubclass(export.definition, T.Transform)
    return is_transform or export.name.startswith("presets.")


def _get_code(export: Export) -> str:
    callee = f"T.{export.name}"
    parameters = inspect.signature(export.definition).parameters.values()
    is_required = (each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)
    if export.name in _ARGUMENTS or not any(is_required):
        return f"{callee}({_ARGUMENTS.get(export.name, '')})"
    for example in doctest.DocTestParser().get_examples(export.definition.__doc__ or ""):
        for node in ast.walk(ast.parse(example.source)):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == callee:
                return ast.unparse(node)
    raise LookupError(f"{callee} has required arguments; add an example that calls it, or an entry to _ARGUMENTS")


@functools.cache
def _create_detection_sample(seed: int = 5, labels: tuple[int, ...] = (1, 2)) -> tuple[torch.Tensor, dict[str, Any]]:
    scene = make_scene(seed, (_WIDTH, _HEIGHT), labels)
    target = {
        "boxes": tv_tensors.BoundingBoxes(scene.boxes, format="XYXY", canvas_size=(_HEIGHT, _WIDTH)),
        "labels": torch.from_numpy(scene.labels),
        "masks": tv_tensors.Mask(scene.masks.astype(np.uint8)),
    }
    return F.pil_to_tensor(scene.image), target


@functools.cache
def _create_flow_sample() -> tuple[torch.Tensor, ...]:
    scene = make_scene(7, (_WIDTH, _HEIGHT), [1, 2])
    frames = (tv_tensors.Image(frame) for frame in (scene.image, scene.second))
    return *frames, T.Flow(scene.flow), T.ValidMask(torch.ones(_HEIGHT, _WIDTH, dtype=torch.bool))


def _create_sample(export: Export) -> tuple[Any, ...]:
    """Return an input that shows the effect of `export`."""
    name, module_name = export.name, export.definition.__module__
    image, target = _create_detection_sample()
    if name == "Asymmetric" or "flow" in module_name:
        return _create_flow_sample()
    if "stereo" in module_name:
        right, disparity = create_stereo_pair(image)
        return tv_tensors.Image(image), tv_tensors.Image(right), T.Disparity(disparity)
    if name == "presets.segmentation_train":
        return image, create_class_map(target)
    if name == "presets.cifar_train":
        return (F.resize(F.center_crop(image, [_HEIGHT]), [32]),)
    if name == "RandomAutocontrast":
        return (F.adjust_contrast(image, 0.4),)
    if name in ("ClampBoundingBoxes", "SanitizeBoundingBoxes"):
        boxes = tv_tensors.wrap(target["boxes"] + torch.tensor([[0, 0, 0, 0], [0, 0, 0, 80]]), like=target["boxes"])
        return image, {"boxes": boxes, "labels": target["labels"]}
    if name == "detection.DropCrowds":
        return image, target | {"iscrowd": torch.tensor([0, 1])}
    if any(word in module_name for word in ("boxes", "detection", "yolo")):
        return image, target
    return (image,)


def _apply_in_batch(transform: T.Transform) -> Callable[..., Any]:
    """Return a function that transforms a sample in a batch with three other scenes, and returns its result."""
    images, targets = zip(*(_create_detection_sample(seed, (3,)) for seed in (11, 12, 13)), strict=True)

    def transform_first(image: torch.Tensor, target: dict[str, Any] | None = None) -> Any:
        if target is None:
            return T.Batched(transform)([image, *images], torch.arange(4))[0][0]
        batch, batch_targets = T.Batched(transform)([image, *images], [target, *targets])
        boxes = batch_targets[0]["boxes"]
        if not isinstance(boxes, tv_tensors.BoundingBoxes):  # YOLO's are centers and sides in [0, 1]
            size = batch.shape[-2:]
            boxes = tv_tensors.BoundingBoxes(boxes * size[0], format="CXCYWH", canvas_size=size)
        return batch[0], batch_targets[0] | {"boxes": boxes}

    return transform_first


def _iterate_bytes(value: object) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        yield value.numpy().tobytes()
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_bytes(item)


def _compute_digest(sample: object) -> bytes:
    return hashlib.sha256(b"".join(_iterate_bytes(sample))).digest()


def _select_seeds(transform: T.Transform, sample: tuple[Any, ...], count: int) -> list[int]:
    """Return up to `count` seeds whose results differ from the input and from each other."""
    digests = {_compute_digest(sample)}
    seeds: list[int] = []
    for seed in _CANDIDATE_SEEDS:
        if len(seeds) < count and (digest := _compute_digest(transform(*sample, seed=seed))) not in digests:
            digests.add(digest)
            seeds.append(seed)
    return seeds


def render_figure(export: Export) -> Figure | None:
    """Return the figure for `export`, or None if its transform leaves the scene unchanged."""
    code, sample = _get_code(export), _create_sample(export)
    transform = eval(code, {"T": T, "torch": torch})
    if export.name in _BATCH_TRANSFORMS:
        transform, seeds, panel_count = _apply_in_batch(transform), list(range(_BATCH_TRANSFORMS[export.name])), 1
    else:
        result = transform(*sample, seed=0)
        has_views = len(sample) == 1 and isinstance(result, list | tuple)
        panel_count = len(result) if has_views else 3 if len(sample) > 2 else 1  # two frames and their flow
        seeds = _select_seeds(transform, sample, _RESULT_COUNT if panel_count == 1 else 1)
    if not seeds:
        return None
    columns = 1 if panel_count > 2 else len(seeds) + 1
    size = min(round((_WIDTH * _HEIGHT) ** 0.5), _MAX_ROW_WIDTH // panel_count)
    return Figure(T.preview(transform, *sample, seeds=seeds, columns=columns, size=size, class_names=CLASSES), code)
