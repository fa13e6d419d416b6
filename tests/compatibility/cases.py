"""The recorded pipelines, written with the public API of 0.2.0, and the calls that are made on each."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

import torchaug_ext as T
from compatibility.samples import make_samples

SEEDS = [1, 22, 2**40 + 3]


class Case(NamedTuple):
    make_pipeline: Callable
    sample_type: str
    arguments: dict | None = None  # keywords of each call
    is_batch_only: bool = False
    uses_loader: bool = False


def make_preset_case(name, sample_type, *args, uses_loader=False, **kwargs):
    return Case(lambda: getattr(T.presets, name)(*args, **kwargs), sample_type, uses_loader=uses_loader)


def make_case(sample_type, make_steps, **options):
    return Case(lambda: T.Compose(make_steps()), sample_type, **options)


def make_flow_case(sample_type, make_steps):
    return Case(lambda: T.flow.Compose(make_steps()), sample_type)


def make_custom_policy():
    sub_policies = [[("Rotate", 0.7, 8), ("Color", 1.0, 2)], [("Invert", 0.5, None), ("ShearX", 0.9, 5)]]
    return T.Policy("custom", 11, sub_policies)


MXNET_OPTIONS = {"rand_crop": True, "rand_mirror": True, "max_rotate_angle": 15, "brightness": 0.3, "pca_noise": 0.1}
PRESET_CASES = {
    "cifar_train": make_preset_case("cifar_train", "classification"),
    "cifar_train-policy": make_preset_case("cifar_train", "classification", auto_augment_policy="cifar10"),
    "classification_train": make_preset_case("classification_train", "pil", 32),
    **{
        f"classification_train-{policy}": make_preset_case(
            "classification_train", "image", 32, auto_augment_policy=policy, random_erase_prob=0.5
        )
        for policy in ("ra", "ta_wide", "augmix", "imagenet")
    },
    "deit_train": make_preset_case("deit_train", "image", 32),
    "deit_train-mixing": make_preset_case("deit_train", "classification", 32, num_classes=4, uses_loader=True)._replace(
        is_batch_only=True
    ),
    **{
        f"detection_train-{policy}": make_preset_case("detection_train", "detection", policy, size=64)
        for policy in ("hflip", "multiscale", "lsj", "ssd", "ssdlite")
    },
    "detr_train": make_preset_case("detr_train", "plain_detection"),
    "dino_multicrop": make_preset_case("dino_multicrop", "image", 32, 16, local_crops=2),
    "imagenet_eval": make_preset_case("imagenet_eval", "image", 32),
    "mae_train": make_preset_case("mae_train", "image", 32),
    "maskrcnn_mlperf_eval": make_preset_case(
        "maskrcnn_mlperf_eval", "detection", 64, 96, mask_size=12, max_instances=4
    ),
    "maskrcnn_mlperf_train": make_preset_case(
        "maskrcnn_mlperf_train", "plain_detection", 64, 96, mask_size=12, max_instances=4
    ),
    "moco_train": make_preset_case("moco_train", "image", 32),
    "mxnet_augmenter": make_preset_case("mxnet_augmenter", "image", (3, 32, 32), **MXNET_OPTIONS),
    "raft_eval": make_preset_case("raft_eval", "dense_flow"),
    "raft_eval-kitti": make_preset_case("raft_eval", "sparse_flow", padding="kitti"),
    "raft_train-chairs": make_preset_case("raft_train", "dense_flow", "chairs", crop_size=(48, 64)),
    "raft_train-sintel": make_preset_case("raft_train", "dense_flow", crop_size=(48, 64), uses_loader=True),
    "raft_train-kitti": make_preset_case("raft_train", "sparse_flow", "kitti", crop_size=(48, 64)),
    "resnet_train": make_preset_case("resnet_train", "image", 32),
    "resnet_train-defaults": make_preset_case("resnet_train", "array"),
    "resnet_train-jpeg": make_preset_case("resnet_train", "jpeg", 32, uses_loader=True),
    "retinanet_eval": make_preset_case("retinanet_eval", "detection", 64, max_instances=4),
    "retinanet_train": make_preset_case(
        "retinanet_train", "plain_detection", 64, scale_range=(0.6, 1.5), max_instances=4, uses_loader=True
    ),
    "segmentation_train": make_preset_case("segmentation_train", "segmentation", 52, 48),
    "segmentation_train-instances": make_preset_case("segmentation_train", "detection", 52, 48),
    "simclr_train": make_preset_case("simclr_train", "image", 32),
}

# The class name, the sample type and the positional arguments, for a pipeline of that one transform.
SINGLE_TRANSFORMS = [
    ("AugMix", "image"),
    ("AutoAugment", "image"),
    ("CenterCrop", "keypoints", 30),
    ("ColorJitter", "image", 0.4, 0.4, 0.4, 0.1),
    ("ConvertBoundingBoxFormat", "detection", "CXCYWH"),
    ("ConvertImageDtype", "image", torch.float16),
    ("ElasticTransform", "image", 150.0),
    ("FiveCrop", "image", 20),
    ("GaussianBlur", "image", 5, (0.3, 1.5)),
    ("GaussianNoise", "float", 0.0, 0.3),
    ("Grayscale", "image"),
    ("Identity", "image"),
    ("JPEG", "image", (5, 60)),
    ("Lambda", "image", functools.partial(torch.flip, dims=[-2])),
    ("Normalize", "float", (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)),
    ("PCALighting", "image", 0.5),
    ("PILToTensor", "pil"),
    ("Pad", "keypoints", (1, 2, 6, 9), 0, "reflect"),
    ("PillowBlur", "image"),
    ("RGB", "gray"),
    ("RandAugment", "detection", 3, 15),
    ("RandomAdjustSharpness", "image", 3),
    ("RandomAffine", "keypoints", 30, (0.1, 0.2), (0.8, 1.2), (-10, 10, -5, 5), "bilinear"),
    ("RandomAutocontrast", "image"),
    ("RandomChannelPermutation", "image"),
    ("RandomCrop", "keypoints", 50, 2, True),
    ("RandomEqualize", "image"),
    ("RandomErasing", "float", 0.8, (0.1, 0.3), (0.3, 3.3), "random"),
    ("RandomGrayscale", "image", 0.5),
    ("RandomHorizontalFlip", "keypoints"),
    ("RandomInvert", "image"),
    ("RandomPerspective", "keypoints", 0.5, 0.8),
    ("RandomPhotometricDistort", "image"),
    ("RandomPosterize", "image", 3),
    ("RandomResize", "detection", 20, 70),
    ("RandomResizedCrop", "keypoints", (24, 32)),
    ("RandomRotation", "keypoints", 40, "nearest", True),
    ("RandomShortestSize", "detection", [24, 32, 56], 70),
    ("RandomSolarize", "image", 128),
    ("RandomVerticalFlip", "keypoints"),
    ("RandomZoomOut", "detection", 0, (1.0, 2.0), 0.8),
    ("Resize", "pil", 24, ["nearest", "bilinear", "bicubic", "lanczos"]),
    ("ScaleJitter", "detection", (50, 50), (0.5, 1.5)),
    ("SetClampingMode", "detection", "hard"),
    ("TenCrop", "gray", 20),
    ("ToDtype", "image", torch.bfloat16, True),
    ("ToImage", "array"),
    ("ToPILImage", "image"),
    ("ToPureTensor", "detection"),
    ("ToTensor", "pil"),
    ("TrivialAugmentWide", "image"),
    ("UniformTemporalSubsample", "video", 2),
]
TRANSFORM_CASES = {
    name: make_case(sample_type, lambda name=name, args=args: [getattr(T, name)(*args)])
    for name, sample_type, *args in SINGLE_TRANSFORMS
}

COMPOSITE_CASES = {
    "RandomApply": make_case("image", lambda: [T.RandomApply([T.RandomRotation(30), T.ColorJitter(0.5)], 0.6)]),
    "RandomChoice": make_case(
        "image", lambda: [T.RandomChoice([T.RandomCrop(20), T.ColorJitter(hue=0.4), T.Pad(5)], [3, 2, 1])]
    ),
    "RandomOrder": make_case("image", lambda: [T.RandomOrder([T.RandomCrop(30), T.RandomInvert(1), T.Pad(4)])]),
    "Views": make_case("detection", lambda: [T.ColorJitter(0.4), T.Views([T.RandomResizedCrop(20)] * 2)]),
    "nested": make_case(
        "video",
        lambda: [
            T.Compose([T.RandomCrop(20), T.Compose([T.ColorJitter(0.5)])]),
            T.Lambda(torch.clone),
            T.RandomInvert(),
        ],
    ),
    "MixUp": make_case("classification", lambda: [T.MixUp(num_classes=4)], is_batch_only=True),
    "CutMix": make_case("classification", lambda: [T.CutMix(num_classes=4)], is_batch_only=True),
    "mixing-per_sample": make_case(
        "classification",
        lambda: [T.CutMix(num_classes=4, per_sample=True, label_smoothing=0.1)],
        is_batch_only=True,
    ),
    "LinearTransformation": make_case(
        "tiny_float", lambda: [T.LinearTransformation(torch.eye(48).roll(5, 0), torch.full((48,), 0.5))]
    ),
    "RandomIoUCrop": make_case("detection", lambda: [T.RandomIoUCrop(), T.SanitizeBoundingBoxes()]),
    "clamping": make_case("keypoints", lambda: [T.RandomCrop(30), T.ClampBoundingBoxes(), T.ClampKeyPoints()]),
    "SanitizeKeyPoints": make_case("keypoints", lambda: [T.RandomCrop(42), T.SanitizeKeyPoints("default")]),
    "distributions": make_case(
        "image",
        lambda: [
            T.RandomResizedCrop(T.Choice([20, 28], [1, 2])),
            T.RandomRotation(T.Normal(0, 20), "bilinear"),
            T.ColorJitter(T.LogUniform(0.5, 1.5), T.Uniform(0.5, 1.5), T.Arg("saturation")),
        ],
        arguments={"saturation": 0.3},
    ),
    "Policy": make_case("image", lambda: [T.AutoAugment(make_custom_policy())]),
    "RandAugment-dali": make_case("image", lambda: [T.RandAugment(2, 15, fill=128, convention="dali")]),
    **{
        f"from_timm-{config}": make_case("image", lambda config=config: [T.from_timm(config)])
        for config in ("rand-m9-mstd0.5-inc1", "augmix-m5-w2", "v0", "originalr", "3a")
    },
    "detection-canvas": make_case(
        "plain_detection",
        lambda: [
            T.detection.LabelTarget(),
            T.detection.DropCrowds(),
            T.detection.ReportGeometry([T.detection.ResizeToFit(56, scale_range=(0.7, 1.4))]),
            T.detection.PadToCanvas((64, 64)),
            T.detection.CropInstanceMasks(12),
            T.detection.PadInstances(4),
        ],
    ),
    "detection-crops": make_case(
        "detection",
        lambda: [
            T.detection.RandomSizeCrop(30, 44),
            T.detection.FixedSizeCrop((36, 36)),
            T.detection.PadToStride(16),
            T.detection.NormalizeBoxes(),
        ],
    ),
    "detection-class_map": make_case("segmentation", lambda: [T.detection.LabelClassMap(), T.RandomRotation(20)]),
    "flow-dense": make_flow_case(
        "dense_flow",
        lambda: [
            T.flow.AsymmetricColorJitter(0.4, 0.4, 0.4, 0.1, p=0.5),
            T.flow.RandomErasing(0.8, sides=(10, 30)),
            T.flow.RandomResizeAndCrop((42, 60)),
            T.ToDtype(torch.float32, scale=True),
            T.flow.PadToMultiple(),
            T.flow.MakeValidFlowMask(),
            T.flow.ValidateModelInput(),
        ],
    ),
    "flow-scatter": make_flow_case("sparse_flow", lambda: [T.flow.RandomResizeAndCrop((42, 60), scatter=True)]),
    "flow-Asymmetric": make_flow_case(
        "sparse_flow", lambda: [T.Asymmetric(T.RandomAffine(10, (0.1, 0.1), interpolation="bilinear"), 0.7)]
    ),
    "Batched": Case(
        lambda: T.Batched(T.presets.resnet_train(32), memory_format=torch.channels_last), "image", is_batch_only=True
    ),
}

CASES = PRESET_CASES | TRANSFORM_CASES | COMPOSITE_CASES


def run_calls(case, pipeline):
    """Call `pipeline` in every way that `case` allows. Returns each call's output by the call's name."""
    samples, arguments = make_samples(case.sample_type), case.arguments or {}
    columns = [list(column) for column in zip(*samples, strict=True)]
    batched = pipeline if isinstance(pipeline, T.Batched) else T.Batched(pipeline)
    outputs = {}
    if not case.is_batch_only:
        for sample, seed in zip(samples, SEEDS, strict=True):
            outputs[f"single, seed={seed}"] = pipeline(*sample, seed=seed, **arguments)
        torch.manual_seed(5)
        outputs["single, torch.manual_seed(5)"] = pipeline(*samples[0], **arguments)
    outputs["batch, one seed per sample"] = batched(*columns, seed=SEEDS, **arguments)
    outputs["batch, seed=4"] = batched(*columns, seed=4, **arguments)
    if case.uses_loader:
        loader = T.Loader(samples, pipeline, batch_size=len(samples), shuffle=True, seed=6)
        for epoch in range(2):
            outputs[f"loader, epoch {epoch}"] = list(loader)
    return outputs
