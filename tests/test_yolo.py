"""Mosaic, MixUp and copy-paste for detection, and YOLO's presets."""

import cv2
import numpy as np
import pytest
import torch
from common import (
    assert_near,
    assert_same,
    encode_image,
    make_noise,
    make_smooth_image,
    measure_differences,
    to_pil,
    use_torch_backend,
)
from torchvision.ops import box_convert, masks_to_boxes

import torchaug_ext as T

SIZES = [(48, 64), (64, 40), (50, 50), (30, 90), (80, 70)]


def make_sample(index):
    """Each instance is a rectangle whose red level is 10 times its label, on black."""
    height, width = SIZES[index]
    boxes = torch.tensor([[2, 3, width // 2, height // 2], [width // 2 + 3, height // 2, width - 1, height - 2]])
    image, masks, labels = (
        torch.zeros(3, height, width).byte(),
        torch.zeros(2, height, width).byte(),
        [2 * index + 1, 2 * index + 2],
    )
    for mask, (left, top, right, bottom), label in zip(masks, boxes.tolist(), labels, strict=True):
        image[0, top:bottom, left:right], mask[top:bottom, left:right] = 10 * label, 1
    keypoints = torch.cat([boxes.view(2, 2, 2).float().mean(1, keepdim=True), torch.ones(2, 1, 1)], -1)
    return image, {
        "boxes": boxes,
        "labels": torch.tensor(labels),
        "masks": masks,
        "keypoints": keypoints,
        "image_id": index,
    }


def make_batch():
    return tuple(map(list, zip(*map(make_sample, range(len(SIZES))), strict=True)))


def label_first(*steps):
    return T.Compose([T.detection.LabelTarget(), *steps])


@pytest.mark.parametrize("p", [0, 1])
@pytest.mark.parametrize("seed", range(4))
def test_a_mosaics_targets_lie_on_their_pixels(kernel_backend, p, seed):
    pipeline = label_first(T.detection.Mosaic(96, p, interpolation="nearest-exact", min_visibility=0))
    images, targets = T.Batched(pipeline)(*make_batch(), seed=seed)
    assert_same(T.Batched(use_torch_backend(pipeline))(*make_batch(), seed=seed), (images, targets))
    for index, (image, result) in enumerate(zip(images, targets, strict=True)):
        assert result["image_id"] == index
        assert result["boxes"].canvas_size == (96, 96)
        masks = result["masks"].bool()
        torch.testing.assert_close(
            masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1]), result["boxes"], rtol=0, atol=0.51
        )
        for mask, label, ((x, y, visibility),) in zip(masks, result["labels"], result["keypoints"], strict=True):
            assert (image[0, mask] == 10 * label).all()
            assert mask[int(y + 0.5), int(x + 0.5)] if visibility else x == y == 0
        is_unlabeled = (image[0] > 0) & (image[1] == 0) & ~masks.any(0)
        assert is_unlabeled.sum() <= 2 * 2 * 96  # only slivers are dropped
    sources = [{(label - 1) // 2 for label in result["labels"].tolist()} for result in targets]
    assert max(map(len, sources)) > 1 if p else sources == [{index} for index in range(len(SIZES))]


def test_a_mosaic_of_one_image_matches_opencvs_steps():
    image = make_smooth_image(48, 96)
    result, _ = label_first(T.detection.Mosaic(64, 0, (0.75, 0.75), 0))(image, {})
    expected = np.full((64, 64, 3), 114, np.uint8)
    expected[20:44, 8:56] = cv2.resize(image.permute(1, 2, 0).contiguous().numpy(), (48, 24))
    assert_near(result, torch.from_numpy(expected).permute(2, 0, 1), 1)


def test_the_tiles_meet_where_yolos_do():
    images = [torch.full((1, 32, 32), level, dtype=torch.uint8) for level in range(200)]
    results, _ = T.Batched(label_first(T.detection.Mosaic(32, 1, (0.5, 0.5), 0, fill=255)))(images, [{}] * 200, seed=0)
    is_same_sample = results[:, 0] == torch.arange(200).view(-1, 1, 1)
    corners = torch.stack(
        [is_same_sample.any(dim).int().argmin(1) for dim in (1, 2)]
    )  # the zoomed canvas is the output
    corners = corners[corners > 0]
    assert (corners.min(), corners.float().quantile(0.95)) == (8, 16)  # a few images are their own partners
    assert 0.2 < (results == 255).float().mean() < 0.3


def test_boxes_that_are_mostly_cut_off_are_dropped():
    target = {"boxes": [[0, 20, 17, 30], [0, 20, 18, 30], [20, 20, 21, 40]], "labels": [1, 2, 3]}
    _, result = label_first(T.detection.Mosaic(64, 0, (2, 2), 0))(make_noise(3, 64, 64), target)
    assert (result["labels"], result["boxes"].tolist()) == ([2], [[0, 8, 4, 28]])


def test_mixup_blends_the_images_and_joins_the_instances(kernel_backend):
    resize = label_first(T.Resize((40, 40)))
    images, targets = T.Batched(resize)(*make_batch())
    results, joined = T.Batched(T.Compose([resize, T.detection.MixUp(1e6, 1)]))(*make_batch(), seed=0)
    assert_near(results, (images / 255 + images.roll(1, 0) / 255) / 2, 1)
    assert joined[0]["labels"].tolist() == [1, 2, 9, 10]
    assert_same(joined[2]["masks"], torch.cat([targets[2]["masks"], targets[1]["masks"]]))
    assert_same(T.Batched(T.Compose([resize, T.detection.MixUp(p=0)]))(*make_batch()), (images, targets))


@pytest.mark.parametrize("fraction", [0.5, 1])
def test_pasted_instances_occlude_the_others(fraction):
    steps = T.Resize((40, 40), "nearest-exact"), T.RandomD4(keypoint_pairs=[]), T.detection.CopyPaste(fraction, 1)
    images, targets = T.Batched(label_first(*steps))(*make_batch(), seed=1)
    assert max(len(result["boxes"]) for result in targets) > 2
    for image, result in zip(images, targets, strict=True):
        assert_same(image[0].long(), (result["masks"] * 10 * result["labels"].view(-1, 1, 1)).sum(0))
        boxes = masks_to_boxes(result["masks"]) + torch.tensor([0, 0, 1, 1])
        torch.testing.assert_close(boxes, result["boxes"], rtol=0, atol=0.51)


def test_the_training_preset_takes_every_source_and_an_arg():
    preset = T.presets.yolo_train(
        64, mosaic_prob=T.Arg("mosaic"), mixup_prob=0.3, copy_paste_prob=0.3, keypoint_pairs=[]
    )
    batched, (images, targets) = T.Batched(T.from_config(T.to_config(preset))), make_batch()
    targets[1] = {"image_id": 1}
    expected = batched(images, targets, seed=1, mosaic=1)
    assert (expected[0].shape, expected[0].dtype) == ((5, 3, 64, 64), torch.float32)
    assert all(((each["boxes"] > 0) & (each["boxes"] <= 1)).all() for each in expected[1])
    for sources in (list(map(to_pil, images)), [T.EncodedImage(encode_image(image, "PNG")) for image in images]):
        assert_same(batched(sources, targets, seed=1, mosaic=1), expected)
    assert (
        measure_differences(
            batched([image / 255 for image in images], targets, seed=1, mosaic=1)[0], expected[0]
        ).mean()
        < 1
    )
    assert not torch.equal(batched(images, targets, seed=1, mosaic=0)[0], expected[0])
    assert preset(*make_sample(0), mosaic=1)[0].shape == (3, 64, 64)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_threads": 2}])
def test_the_training_preset_runs_in_a_loader(options):
    preset, dataset = T.presets.yolo_train(64, keypoint_pairs=[]), list(zip(*make_batch(), strict=True))
    (expected,), (batch,) = (T.Loader(dataset, preset, batch_size=5, seed=1, **each) for each in ({}, options))
    assert len(batch[1]) == 5
    assert_same(batch, expected)


def test_the_letterbox_matches_opencv_and_can_be_undone():
    image, (_, target) = make_smooth_image(48, 64), make_sample(0)
    result, moved = T.presets.yolo_eval(100)(image, target)
    resized = cv2.resize(image.permute(1, 2, 0).contiguous().numpy(), (100, 75))
    expected = cv2.copyMakeBorder(resized, 12, 13, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3)
    assert_near(result, torch.from_numpy(expected).permute(2, 0, 1), 1)
    restored = T.detection.restore_boxes(box_convert(moved["boxes"] * 100, "cxcywh", "xyxy"), moved)
    torch.testing.assert_close(restored, target["boxes"].float())
    assert T.presets.yolo_eval(128, stride=32)(make_smooth_image(30, 90), {})[0].shape == (3, 64, 128)
    assert T.detection.Letterbox(100, enlarges=False)(image)[:, 26:74, 18:82].equal(image)


def test_unlabeled_targets_are_rejected():
    with pytest.raises(TypeError, match=r"Mosaic: takes images and a list of dicts .* put detection.LabelTarget"):
        T.Batched(T.detection.Mosaic())(*make_batch())
    with pytest.raises(ValueError, match="needs an NCHW batch of images of one size"):
        T.Batched(label_first(T.detection.MixUp()))(*make_batch())
