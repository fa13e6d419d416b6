"""The detection transforms and presets."""

import warnings

import numpy as np
import PIL.Image
import pytest
import scipy.ndimage
import torch
from common import MEAN, STD, assert_near, assert_same, make_noise, make_smooth_image, to_pil, use_torch_backend
from test_targets import BOX_ROWS, SIZE, assert_instances_aligned, make_instances
from torchvision import datasets, tv_tensors
from torchvision.transforms.v2 import functional as F

import torchaug_ext as T

POLICIES = ["hflip", "multiscale", "lsj", "ssd", "ssdlite"]
PADDING_PRESETS = ["retinanet_train", "retinanet_eval", "maskrcnn_mlperf_train", "maskrcnn_mlperf_eval"]
ALL_PRESETS = [
    *(getattr(T.presets, name)() for name in [*PADDING_PRESETS, "detr_train", "segmentation_train"]),
    *map(T.presets.detection_train, POLICIES),
]


@pytest.fixture(scope="module")
def coco(data_directory):
    """The samples of torchvision's wrapper, with each instance's 1-based index as its label and mask value."""
    plain = datasets.CocoDetection(data_directory / "coco", data_directory / "coco" / "instances.json")
    keys = {"boxes", "labels", "masks", "image_id", "iscrowd", "area"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # pycocotools' use of NumPy
        samples = list(datasets.wrap_dataset_for_transforms_v2(plain, keys))
    for _, target in samples:
        if "boxes" in target:
            target["labels"] = torch.arange(len(target["boxes"])) + 1
            target["masks"].mul_(target["labels"].view(-1, 1, 1).byte())
    return samples


@pytest.mark.parametrize(
    "preset",
    [
        *map(T.presets.detection_train, POLICIES),
        T.presets.detr_train(),
        T.presets.segmentation_train(),
        T.presets.retinanet_train(scale_range=(0.5, 2)),
    ],
)
def test_coco_boxes_masks_and_labels_stay_aligned(coco, preset):
    for seed, (source_image, input_target) in enumerate(coco):
        image, target = preset(source_image, input_target, seed=seed)
        assert target["image_id"] == input_target["image_id"]
        assert target["masks"].shape[1:] == image.shape[1:] if "masks" in target else "boxes" not in input_target
        is_real = target["labels"] > 0
        if "boxes" not in input_target:
            assert not is_real.any()
            continue
        boxes = target["boxes"][is_real]
        if isinstance(preset.transforms[-1], T.detection.NormalizeBoxes):
            boxes = F.convert_bounding_box_format(boxes, "CXCYWH", "XYXY") * torch.tensor(image.shape[:0:-1] * 2)
        # COCO's own masks exceed their boxes by about a pixel.
        assert_instances_aligned(
            {"boxes": boxes, "labels": target["labels"][is_real], "masks": target["masks"][is_real]}, 12
        )
        areas = torch.tensor(input_target["area"])[target["labels"][is_real] - 1]
        assert_same(torch.as_tensor(target["area"])[is_real].float(), areas)


@pytest.mark.parametrize("name", PADDING_PRESETS)
def test_mapping_back_returns_the_original_boxes(coco, name):
    for seed, (source_image, input_target) in enumerate(coco):
        image, target = getattr(T.presets, name)()(source_image, input_target, seed=seed)
        canvas = (
            (640, 640) if "retina" in name else (832, 1344) if source_image.width > source_image.height else (1344, 832)
        )
        assert (image.shape, target["boxes"].shape, target["labels"].shape) == ((3, *canvas), (100, 4), (100,))
        assert target["original_size"].tolist() == [source_image.height, source_image.width]
        restored, count = T.detection.restore_boxes(target["boxes"], target), int((target["labels"] > 0).sum())
        assert (restored[count:] == -1).all()
        assert count == sum("eval" in name or not flag for flag in input_target.get("iscrowd", ()))
        if count:
            torch.testing.assert_close(
                restored[:count], input_target["boxes"][target["labels"][:count] - 1], rtol=0, atol=0.02
            )
            assert not target["iscrowd"][count:].any()


def test_mapping_back_undoes_jitter_and_offset():
    input_target, preset = make_instances([[30, 22, 34, 26]]), T.presets.retinanet_train(64, scale_range=(1.3, 1.6))
    _, targets = T.Batched(preset)([make_noise(3, *SIZE)] * 8, [input_target] * 8, seed=0)
    stacked = torch.utils.data.default_collate(targets)
    assert len(stacked["offset"].unique()) > 4
    torch.testing.assert_close(
        T.detection.restore_boxes(stacked["boxes"], stacked)[:, 0], input_target["boxes"].expand(8, 4)
    )


def test_the_image_is_fitted_normalized_and_then_padded(kernel_backend):
    source_image = make_smooth_image(30, 50)
    image, _ = T.presets.retinanet_eval(100)(source_image, {})
    assert_near(
        image[:, :60] * torch.tensor(STD).view(3, 1, 1) + torch.tensor(MEAN).view(3, 1, 1),
        F.resize(source_image / 255, [60, 100]),
        1,
    )
    assert not image[:, 60:].any()
    assert T.detection.PadToStride(32)(source_image).shape == (3, 32, 64)


def test_the_long_side_never_loses_a_pixel():
    images = [torch.zeros(1).expand(1, 100, side) for side in range(200, 2000)]
    assert {output.shape[-1] for output in T.Batched(T.detection.ResizeToFit(640)).plan(images).outputs} == {640}
    assert T.detection.ResizeToFit(1333, 800)(make_noise(3, 480, 640)).shape == (3, 800, 1067)
    assert T.detection.ResizeToFit(1333, 800)(make_noise(3, 640, 200)).shape == (3, 1333, 417)


def test_fixed_crops_reach_every_offset():
    image = torch.arange(25, dtype=torch.uint8).view(1, 5, 5)
    assert T.Batched(T.detection.FixedSizeCrop(4))([image] * 50)[:, 0, 0, 0].unique().tolist() == [0, 1, 5, 6]
    assert T.detection.FixedSizeCrop((6, 2), 9)(image)[0, 5].tolist() == [9, 9]


@pytest.mark.parametrize("align_corners", [False, True])
def test_masks_are_cropped_on_the_documented_grid(align_corners, kernel_backend):
    input_target = make_instances(BOX_ROWS)
    input_target["masks"].copy_(make_noise(4, *SIZE) > 128)
    crop_masks = T.Compose(
        [T.Resize(100), T.detection.CropInstanceMasks(14, align_corners=align_corners), T.CenterCrop(5)]
    )
    for pipeline in (crop_masks, use_torch_backend(crop_masks)):
        masks = pipeline(make_noise(3, *SIZE), input_target)[1]["masks"]
        assert masks.shape == (4, 18, 18)
        for mask, source, (x1, y1, x2, y2) in zip(masks, input_target["masks"], BOX_ROWS, strict=True):
            if align_corners:
                axes = np.linspace(y1, y2, 14) * 47 / 48, np.linspace(x1, x2, 14) * 63 / 64
            else:
                axes = (low + (np.arange(14) + 0.5) * (high - low) / 14 - 0.5 for low, high in ((y1, y2), (x1, x2)))
            expected = scipy.ndimage.map_coordinates(
                source.float(), np.meshgrid(*axes, indexing="ij"), order=1, mode="nearest"
            )
            np.testing.assert_allclose(mask, np.pad(expected, 2), atol=1e-4)


def test_cropped_masks_follow_flips_and_dropped_instances(coco):
    source_image, input_target = max(coco, key=lambda sample: sum(sample[1].get("iscrowd", ())))
    plain = T.presets.maskrcnn_mlperf_eval()(source_image, input_target)[1]
    flipped = T.presets.maskrcnn_mlperf_train(hflip_prob=1)(source_image, input_target)[1]
    count = int((flipped["labels"] > 0).sum())
    assert 0 < count < len(input_target["boxes"])
    assert flipped["masks"].shape == (100, 116, 116)
    assert (flipped["masks"][count:] == -1).all()
    torch.testing.assert_close(
        flipped["masks"][:count].flip(-1), plain["masks"][flipped["labels"][:count] - 1], rtol=0, atol=0.02
    )


@pytest.mark.parametrize("preset", ALL_PRESETS)
def test_presets_take_plain_and_empty_targets(preset, kernel_backend):
    image, labeled = make_noise(3, *SIZE), make_instances(BOX_ROWS) | {"image_id": torch.tensor([2**53 + 1])}
    plain = {key: value.numpy() for key, value in labeled.items()} | {"image_id": labeled["image_id"]}
    expected = preset(image, labeled, seed=1)
    assert_same(preset(image.permute(1, 2, 0).numpy(), plain, seed=1)[1]["boxes"], expected[1]["boxes"])
    assert expected[1]["image_id"].item() == 2**53 + 1
    _, targets = T.Batched(preset)([image] * 3, [{"image_id": 5}, make_instances([]), labeled], seed=[0, 0, 1])
    assert [int((sample_target["labels"] > 0).sum()) for sample_target in targets[:2]] == [0, 0]
    assert_same(targets[2], expected[1])


def test_too_many_instances_are_an_error():
    with pytest.raises(ValueError, match="4 instances, and at most 3 fit"):
        T.presets.retinanet_train(max_instances=3)(make_noise(3, *SIZE), make_instances(BOX_ROWS))


def test_the_target_must_be_a_dict():
    with pytest.raises(TypeError, match="wrap_dataset_for_transforms_v2"):
        T.presets.detection_train()(make_noise(), [{"bbox": [0, 0, 1, 1]}])


@pytest.mark.parametrize("step", [T.detection.DropCrowds(), T.SanitizeBoundingBoxes(), T.detection.PadInstances()])
def test_plain_boxes_are_not_silently_skipped(step):
    with pytest.raises(TypeError, match="LabelTarget"):
        step(make_noise(), {"boxes": torch.ones(1, 4), "iscrowd": [1]})


def test_only_axis_aligned_steps_are_reported():
    for step in (T.RandomRotation(9), lambda image, target: (image[:, 1:], target)):
        with pytest.raises(ValueError, match="can report only"):
            T.detection.ReportGeometry([step])(make_noise(), {})
    with_callable = T.detection.ReportGeometry([T.Resize((74, 53)), lambda *sample: sample, T.Pad(3)])(
        make_noise(), {}
    )[1]
    assert (with_callable["scale"].tolist(), with_callable["offset"].tolist()) == ([1, 2], [-3, -3])


@pytest.mark.parametrize("convert_mask", [np.array, PIL.Image.fromarray, torch.from_numpy, tv_tensors.Mask])
def test_segmentation_preset_keeps_image_and_mask_aligned(convert_mask):
    class_ids = np.kron(make_noise(3, 4).numpy() // 64, np.ones((16, 16), np.uint8))
    source_image = to_pil(torch.from_numpy(class_ids * 60).expand(3, -1, -1))
    seen_class_ids = set()
    for seed in range(10):
        image, mask = T.presets.segmentation_train(40, 48, mean=[0], std=[60 / 255])(
            source_image, convert_mask(class_ids), seed=seed
        )
        assert (image.shape, mask.shape, mask.dtype) == ((3, 48, 48), (48, 48), torch.int64)
        assert (image[0].round() == mask * (mask != 255)).float().mean() > 0.8
        seen_class_ids |= set(mask.unique().tolist())
    assert seen_class_ids == {0, 1, 2, 3, 255}
