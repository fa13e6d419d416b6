"""Keypoints: their coordinate convention, their visibility and the swapping of left and right."""

import pytest
import torch
from common import assert_same, make_noise
from torchvision import tv_tensors

import torchaug_ext as T

SIZE = (40, 60)
COCO_NAMES = ["nose"] + [
    f"{side}_{part}"
    for part in ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
    for side in ("left", "right")
]


@pytest.mark.parametrize(
    "step",
    [
        T.Resize((160, 240)),
        T.RandomRotation(180, "bilinear", expand=True),
        T.RandomAffine(30, (0.1, 0.1), (2, 2), 10, "bilinear"),
        T.Compose([T.Resize((160, 240)), T.RandomPerspective(0.2, 1)]),
        T.Compose([T.Pad((3, 1)), T.RandomVerticalFlip(1), T.RandomResizedCrop(200, (0.9, 1))]),
    ],
    ids=lambda step: type(step).__name__,
)
@pytest.mark.parametrize("seed", range(3))
def test_a_keypoint_stays_on_its_pixel(step, seed):
    image = torch.zeros(1, *SIZE)
    image[0, 17, 26] = 1
    pipeline = T.Compose([T.RandomHorizontalFlip(1), step])
    result, points = pipeline(image, tv_tensors.KeyPoints([[26.0, 17]], canvas_size=SIZE), seed=seed)
    weights = result[0] / result.sum()
    centroid = [(weights.sum(axis) * torch.arange(weights.shape[1 - axis])).sum() for axis in (0, 1)]
    torch.testing.assert_close(points[0], torch.stack(centroid), rtol=0, atol=0.1)


def make_target(count=17, columns=3):
    keypoints = torch.cat([make_noise(3, count, 2) / 8, make_noise(3, count, 1, seed=1) % 3], -1)[..., :columns]
    boxes = torch.tensor([[5.0, 5, 5, 9], [1, 2, 20, 30], [30, 10, 50, 30]])  # the first is degenerate
    return {"boxes": boxes, "labels": torch.tensor([1, 2, 3]), "keypoints": keypoints}


def mirror_keypoints(keypoints, order):
    mirrored = keypoints[:, order].clone()
    mirrored[..., 0] = SIZE[1] - 1 - mirrored[..., 0]
    return mirrored * (mirrored[..., 2:] > 0) if keypoints.shape[-1] == 3 else mirrored


@pytest.mark.parametrize("columns", [2, 3])
def test_a_flip_swaps_cocos_sides(columns):
    target = make_target(columns=columns)
    opposites = [name.replace("left", "?").replace("right", "left").replace("?", "right") for name in COCO_NAMES]
    expected = mirror_keypoints(target["keypoints"][1:], list(map(COCO_NAMES.index, opposites)))
    preset = T.presets.detection_train(hflip_prob=1)
    interrupted = T.Compose([preset.transforms[0], lambda *sample: sample, *preset.transforms[1:]])
    for pipeline in (preset, interrupted):
        assert_same(pipeline(make_noise(3, *SIZE), target)[1]["keypoints"], expected)
    _, targets = T.Batched(preset)([make_noise(3, *SIZE)] * 2, [target] * 2)
    assert_same(targets[1]["keypoints"], expected)
    if columns == 3:
        rows = target | {"keypoints": target["keypoints"].flatten(1).tolist()}  # as in COCO's files
        assert_same(preset(make_noise(3, *SIZE), rows)[1]["keypoints"], expected)


def test_other_skeletons_need_pairs():
    image, target = make_noise(3, *SIZE), make_target(4)
    with pytest.raises(ValueError, match=r"known only for COCO's 17, got 4; pass keypoint_pairs"):
        T.presets.detection_train(hflip_prob=1)(image, target)
    for pairs, order in (([], [0, 1, 2, 3]), ([(3, 1)], [0, 3, 2, 1])):
        _, result = T.presets.detection_train(hflip_prob=1, keypoint_pairs=pairs)(image, target)
        assert_same(result["keypoints"], mirror_keypoints(target["keypoints"][1:], order))
    with pytest.raises(ValueError, match=r"indices below the 4 keypoints, got \(1, 4\)"):
        T.presets.detection_train(hflip_prob=1, keypoint_pairs=[(1, 4)])(image, target)
    with pytest.raises(ValueError, match="keypoint_pairs must not contain an index twice"):
        T.RandomHorizontalFlip(keypoint_pairs=[(1, 2), (2, 3)])


def test_torchvision_keypoints_swap_only_the_listed_pairs():
    points = tv_tensors.KeyPoints(make_target(columns=2)["keypoints"], canvas_size=SIZE)
    assert_same(T.RandomHorizontalFlip(1)(points), mirror_keypoints(points, list(range(17))))
    assert_same(
        T.RandomHorizontalFlip(1, keypoint_pairs=[(0, 1)])(points), mirror_keypoints(points, [1, 0, *range(2, 17)])
    )


@pytest.mark.parametrize("name", ["retinanet_train", "maskrcnn_mlperf_eval", "detr_train", "segmentation_train"])
def test_every_preset_moves_poses_and_keeps_their_visibility(name):
    target = make_target()
    target["keypoints"][:, 0] = torch.cat([target["boxes"].view(3, 2, 2).mean(1) - 0.5, torch.ones(3, 1)], 1)
    preset = getattr(T.presets, name)(**{"base_size": 20, "crop_size": 64} if "segm" in name else {})
    preset.transforms = [step for step in preset.transforms if not isinstance(step, T.RandomChoice)]  # DETR's crop
    image, result = preset(make_noise(3, *SIZE), target, seed=3)
    count = (result["labels"] > 0).sum()
    keypoints, boxes = result["keypoints"][:count], result["boxes"][:count]
    centers = boxes[:, :2] * torch.tensor(image.shape[:0:-1]) if "detr" in name else boxes.view(-1, 2, 2).mean(1)
    torch.testing.assert_close(keypoints[:, 0, :2] + 0.5, centers, rtol=0, atol=0.01)
    assert_same(keypoints[..., 2].sort().values, target["keypoints"][-count:, :, 2].sort().values)
    assert not keypoints[keypoints[..., 2] == 0].any()
