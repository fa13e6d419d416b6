"""The pipelines and batches of the GPU benchmark."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image
import torch
from torchvision import tv_tensors

import torchaug_ext as T
from benchmarks import workloads
from benchmarks.images import FORMS, load_images
from torchaug_ext import presets

BATCH_SIZE = 256
IMAGE_SIZE = (375, 500)
INSTANCE_COUNT = 7  # COCO's mean

type MakeArguments = Callable[[torch.Tensor], tuple[Any, ...]]


class Case(NamedTuple):
    """A pipeline, its target as a multiple of a device copy of its output, and its arguments for a batch of images."""

    pipeline: Callable[..., Any]
    copy_target: float = 6
    make_arguments: MakeArguments = lambda images: (images,)


def load_batch(directory: Path | None) -> list[PIL.Image.Image]:
    """Return a batch of photographs at their original sizes."""
    return load_images(directory, BATCH_SIZE)


def stack_images(images: list[PIL.Image.Image]) -> torch.Tensor:
    """Return the images at `IMAGE_SIZE`, as one planar tensor."""
    return torch.stack([FORMS["planar"](image.resize(IMAGE_SIZE[::-1])) for image in images])


def _interleave(images: torch.Tensor) -> tuple[Any, ...]:
    return (images.contiguous(memory_format=torch.channels_last),)


def _add_labels(images: torch.Tensor) -> tuple[Any, ...]:
    return images, torch.arange(len(images), device=images.device)


def _add_class_maps(images: torch.Tensor) -> tuple[Any, ...]:
    return images, [tv_tensors.Mask(image[0] // 16) for image in images]


def _add_instances(images: torch.Tensor) -> tuple[Any, ...]:
    """Boxes and labels stay on the host, where their parameters are sampled."""
    corners = torch.rand(INSTANCE_COUNT, 2, 2, generator=torch.Generator().manual_seed(0)).sort(1).values
    boxes = tv_tensors.BoundingBoxes(
        (corners * torch.tensor(IMAGE_SIZE[::-1])).flatten(1), format="XYXY", canvas_size=IMAGE_SIZE
    )
    thresholds = torch.linspace(60, 200, INSTANCE_COUNT, device=images.device).view(-1, 1, 1)
    masks = [tv_tensors.Mask((image[0] > thresholds).byte()) for image in images]
    return images, [{"boxes": boxes, "labels": torch.arange(INSTANCE_COUNT), "masks": mask} for mask in masks]


def _add_boxes(images: torch.Tensor) -> tuple[Any, ...]:
    return images, [{key: target[key] for key in ("boxes", "labels")} for target in _add_instances(images)[1]]


def _add_flow(images: torch.Tensor) -> tuple[Any, ...]:
    return images, images.roll(1, 0), images[:, :2] / 16 - 8


def _add_disparity(images: torch.Tensor) -> tuple[Any, ...]:
    return images, images.roll(1, 0), images[:, :1] / 16


_CROP = workloads.build_pipeline(workloads.WORKLOADS["crop"])
_MXNET_OPTIONS = {"random_resized_crop": True, "min_random_area": 0.08, "min_aspect_ratio": 0.75, "rand_mirror": True}
_MXNET_OPTIONS |= {"max_aspect_ratio": 4 / 3, "brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "pca_noise": 0.1}

CASES = {
    "crop": Case(_CROP, 2),
    "crop, interleaved input": Case(_CROP, 2, _interleave),
    "resnet_train": Case(presets.resnet_train(), 3),
    "resnet_train, interleaved input": Case(presets.resnet_train(), 3, _interleave),
    "resnet_train, float input": Case(presets.resnet_train(), 6, lambda images: (images / 255,)),
    "resnet_train, bfloat16 channels-last output": Case(
        T.Compose([presets.resnet_train(dtype=torch.bfloat16)], memory_format=torch.channels_last)
    ),
    "imagenet_eval": Case(presets.imagenet_eval()),
    **{
        f"classification_train, {policy}": Case(presets.classification_train(auto_augment_policy=policy))
        for policy in ("imagenet", "ra", "ta_wide", "augmix")
    },
    "deit_train": Case(presets.deit_train()),
    "deit_train, with mixing": Case(presets.deit_train(num_classes=1000), 6, _add_labels),
    "cifar_train": Case(presets.cifar_train()),
    "mxnet_augmenter": Case(presets.mxnet_augmenter((3, 224, 224), **_MXNET_OPTIONS)),
    "mae_train": Case(presets.mae_train()),
    "simclr_train": Case(presets.simclr_train()),
    "moco_train": Case(presets.moco_train()),
    "dino_multicrop": Case(presets.dino_multicrop()),
    "raft_train": Case(presets.raft_train(), 6, _add_flow),
    "raft_train, kitti": Case(presets.raft_train("kitti"), 6, _add_flow),
    "raft_eval": Case(presets.raft_eval(padding="sintel"), 6, _add_flow),
    "stereo_train": Case(presets.stereo_train((320, 448)), 6, _add_disparity),
    "yolo_train": Case(presets.yolo_train(), 6, _add_boxes),
    "yolo_eval": Case(presets.yolo_eval(), 6, _add_boxes),
    "segmentation_train": Case(presets.segmentation_train(), 6, _add_class_maps),
    **{
        f"detection_train, {policy}": Case(presets.detection_train(policy), 6, _add_instances)
        for policy in ("hflip", "multiscale", "lsj", "ssd", "ssdlite")
    },
    "detr_train": Case(presets.detr_train(), 6, _add_instances),
    "retinanet_train": Case(presets.retinanet_train(), 6, _add_boxes),
    "retinanet_eval": Case(presets.retinanet_eval(), 6, _add_boxes),
    "maskrcnn_mlperf_train": Case(presets.maskrcnn_mlperf_train(), 6, _add_instances),
    "maskrcnn_mlperf_eval": Case(presets.maskrcnn_mlperf_eval(), 6, _add_instances),
}
