"""Remaps against OpenCV and torchvision, and their targets against the pixels."""

import cv2
import numpy as np
import pytest
import torch
from common import assert_near, assert_same, make_noise, make_smooth_image, measure_differences, use_torch_backend
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchaug_ext as T
from torchaug_ext._ir.ops import Border, Filter

HEIGHT, WIDTH = 70, 93
BILINEAR = v2.InterpolationMode.BILINEAR
POSITIONS = torch.stack(torch.meshgrid(torch.arange(WIDTH), torch.arange(HEIGHT), indexing="xy")).float()
DISTORTIONS = [
    T.ElasticTransform(60.0, 8.0),
    T.GridDistortion(4, 0.4, p=1),
    T.OpticalDistortion((0.4, 0.4), p=1),
    T.OpticalDistortion((-0.2, -0.2), p=1),
]


class SeededTorchvisionElastic(T.Transform, v2.ElasticTransform):
    pass


class Remap(T.Transform):
    def __init__(self, field, filter=Filter.BILINEAR, border=Border.BLEND, row_spacing=1):
        super().__init__()
        self._arguments = field, filter, 77
        self._options = {"border": border, "row_spacing": row_spacing}

    def draw(self, draw):
        draw.remap(*self._arguments, **self._options)


@pytest.mark.parametrize("row_spacing", [1, 3, 8, 100])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("border", "mode"), [(Border.BLEND, cv2.BORDER_CONSTANT), (Border.REFLECT, cv2.BORDER_REFLECT_101)]
)
def test_remap_matches_opencv(kernel_backend, row_spacing, channels, border, mode):
    rows = np.arange(0, HEIGHT - 1 + row_spacing, row_spacing)
    # OpenCV may round positions to 1/32 pixel, which these already are if the spacing is a power of two.
    field = np.random.default_rng(0).integers(-40, 40, (2, len(rows), WIDTH)) * 0.75 / (3 if row_spacing != 3 else 1)
    field = field if row_spacing < 100 else np.repeat(field[:, :1], 2, 1)
    dense = np.apply_along_axis(lambda column: np.interp(np.arange(HEIGHT), rows, column), 1, field)
    maps, image = (dense + POSITIONS.numpy()).astype(np.float32), make_noise(channels, HEIGHT, WIDTH)
    planes = [cv2.remap(plane, *maps, cv2.INTER_LINEAR, None, mode, 77) for plane in image.float().numpy()]
    transform, expected = Remap(field, border=border, row_spacing=row_spacing), torch.from_numpy(np.stack(planes))
    assert_near(transform(image), expected / 255, 0.55)
    assert_near(use_torch_backend(transform)(image), expected / 255, 0.55)
    assert_near(transform(image.float()) / 255, expected / 255, 0.02)
    video = T.Batched(T.Compose([T.CenterCrop((HEIGHT, WIDTH)), transform, T.CenterCrop(9)]))([image[None]] * 3)
    assert measure_differences(video[2, 0], T.CenterCrop(9)(transform(image))).max() == 0


def test_remap_rejects_a_field_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"70x93 and row_spacing=2 >= 1, got \(2, 35, 93\)"):
        Remap(np.zeros((2, 35, WIDTH)), row_spacing=2)(POSITIONS)


@pytest.mark.parametrize("arguments", [(), ([90.0, 20.0], [3.0, 6.0], BILINEAR, 0.5), (4.0, 0.0, BILINEAR, None)])
def test_elastic_transform_matches_torchvision(kernel_backend, arguments):
    sample = tv_tensors.Image(make_smooth_image(HEIGHT, WIDTH) / 255), tv_tensors.Mask(make_noise(HEIGHT, WIDTH))
    expected = SeededTorchvisionElastic(*arguments)(sample, seed=3)
    image, mask = T.ElasticTransform(*arguments)(sample, seed=3)
    assert_near(image, expected[0], 0.05)
    assert (mask != expected[1]).float().mean() < 0.001
    assert "remap" in str(T.ElasticTransform(*arguments).plan(sample))


@pytest.mark.parametrize("transform", DISTORTIONS, ids=repr)
def test_targets_follow_the_pixels(kernel_backend, transform):
    mask = torch.zeros(HEIGHT, WIDTH, dtype=torch.int64)
    mask[15:55, 20:70] = 1000
    points = torch.tensor([[20.0, 15.0], [46.3, 30.8], [70.0, 52.0]])
    sample = {
        "image": tv_tensors.Image(POSITIONS),
        "mask": tv_tensors.Mask(mask),
        "boxes": tv_tensors.BoundingBoxes([[20.0, 15, 70, 55]], format="XYXY", canvas_size=(HEIGHT, WIDTH)),
        "rotated": tv_tensors.BoundingBoxes([[46.8, 31.3, 9, 5, 30]], format="CXCYWHR", canvas_size=(HEIGHT, WIDTH)),
        "points": tv_tensors.KeyPoints(points, canvas_size=(HEIGHT, WIDTH)),
    }
    result = transform(sample, seed=1)
    sources = result["image"].as_subclass(torch.Tensor)
    assert (sources - POSITIONS)[:, 10:-10, 10:-10].abs().max() > 1
    grid = result["points"].as_subclass(torch.Tensor) / torch.tensor([WIDTH - 1, HEIGHT - 1]) * 2 - 1
    shown = torch.nn.functional.grid_sample(sources[None], grid[None, None], align_corners=True)
    torch.testing.assert_close(shown[0, :, 0].T, points, atol=0.02, rtol=0)
    x, y = sources.round().long()
    assert (result["mask"] != mask[y, x])[5:-5, 5:-5].float().mean() < 0.005  # ties
    rows, columns = result["mask"].nonzero().T
    bounds = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(result["boxes"][0], bounds, atol=0.7)
    np.testing.assert_allclose(result["rotated"][0], [*(result["points"][1] + 0.5), 9, 5, 30], atol=0.01)


@pytest.mark.parametrize("transform", DISTORTIONS, ids=repr)
def test_flow_follows_both_frames(kernel_backend, transform):
    shift = torch.tensor([3.0, -2.0]).view(2, 1, 1)
    valid = torch.ones(HEIGHT, WIDTH, dtype=torch.bool)
    valid[30:40, 30:40] = False
    pipeline = T.flow.Compose([T.RandomHorizontalFlip(1), transform, T.CenterCrop((40, 60))])
    first, second, flow, valid = pipeline(POSITIONS, POSITIONS - shift, shift.expand_as(POSITIONS), valid, seed=2)
    ends = (POSITIONS[:, :40, :60] + flow).movedim(0, -1) / torch.tensor([59, 39]) * 2 - 1
    matches = torch.nn.functional.grid_sample(second[None], ends[None], align_corners=True)[0]
    is_checked = valid & (ends.abs() < 1).all(-1)
    assert is_checked.sum() > 1500
    assert (flow - flow[:, 20:21, 5:6])[:, valid].abs().max() > 0.05
    assert (matches - first)[:, is_checked].abs().max() < 0.05
    assert_same(valid, ~((first.round() >= 30) & (first.round() < 40)).all(0))


def test_unsupported_uses_are_rejected():
    distortion, sample = T.GridDistortion(p=1), (POSITIONS, POSITIONS, torch.zeros_like(POSITIONS), None)
    with pytest.raises(TypeError, match="must distort both frames of a flow alike"):
        T.flow.Compose([T.Asymmetric(distortion, p=1)])(*sample)
    with pytest.raises(ValueError, match="the plan has a distortion"):
        distortion.plan(POSITIONS).invert(POSITIONS)


def test_small_instance_masks_are_cut_after_a_distortion():
    masks = torch.zeros(1, HEIGHT, WIDTH, dtype=torch.uint8)
    masks[0, 15:55, 20:70] = 1
    boxes = tv_tensors.BoundingBoxes([[20.0, 15, 70, 55]], format="XYXY", canvas_size=(HEIGHT, WIDTH))
    pipeline = T.Compose([T.GridDistortion(4, 0.5, p=1), T.detection.CropInstanceMasks(8, 0)])
    _, result = pipeline(make_noise(3, HEIGHT, WIDTH), {"boxes": boxes, "masks": tv_tensors.Mask(masks)}, seed=1)
    assert_same(result["masks"], torch.ones(1, 8, 8))
