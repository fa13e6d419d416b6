"""Which leaves of a sample are images, which move, which are filtered, and which are errors."""

import numpy as np
import PIL.Image
import pytest
import torch
from common import assert_same, encode_image, make_noise, to_pil
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import torchaug_ext as T

SIZE = (40, 60)
IMAGE = make_noise(3, *SIZE)
ARRAY = IMAGE.permute(1, 2, 0).numpy()
FLIP = T.RandomHorizontalFlip(1)


def call_repeatedly(transform, *inputs):
    """Yields results from eager mode, and then from a cached program."""
    for _ in range(4):
        yield transform(*inputs)


@pytest.mark.parametrize(
    "extra",
    [np.ones((2, 4, 4)), np.ones((5, 17, 3)), np.ones((9, 30, 30)), torch.eye(4)[None], torch.eye(3), np.eye(7)],
)
def test_matrices_before_a_tensor_image_pass_through(extra):
    for result, image in call_repeatedly(FLIP, extra, IMAGE):
        assert result is extra
        assert_same(image, IMAGE.flip(-1))


@pytest.mark.parametrize("extra", [torch.ones(2, 4, 4), torch.ones(17, 16, 12), torch.ones(2, 17, 3)])
def test_an_array_image_is_not_displaced_by_a_later_tensor(extra):
    if extra.shape == (2, 17, 3):  # both have a usual channel count
        with pytest.raises(TypeError, match=r"either value 0, an array, or value 1, a tensor, may be the image"):
            FLIP(ARRAY, extra)
        result = FLIP({"image": ARRAY, "points": extra})["image"]
    else:
        result = FLIP(ARRAY, extra)[0]
    assert_same(result, IMAGE.flip(-1))


def test_the_key_selects_the_image():
    result = FLIP({"heatmap": make_noise(1, 10, 15), "img": IMAGE})
    assert_same(result, {"heatmap": make_noise(1, 10, 15), "img": IMAGE.flip(-1)})


UNLABELED_TARGETS = [
    {"boxes": torch.tensor([[1.0, 2, 9, 8]])},
    {"gt_bboxes": np.array([[1, 2, 9, 8]])},
    {"bbox": torch.tensor([1.0, 2, 9, 8])},
    {"boxes": [[1, 2, 9, 8]]},
    {"keypoints": torch.ones(2, 17, 3)},
    {"Landmarks": np.ones((5, 2))},
    {"masks": torch.ones(2, 28, 28)},
    {"annotations": [{"bbox": [1, 2, 9, 8], "category_id": 3}]},
    {"annotation": {"object": [{"bndbox": {"xmin": "1", "ymin": "2", "xmax": "9", "ymax": "8"}}]}},
    {"objects": [{"polygon": [[1, 2], [9, 8], [3, 3]]}]},
]
GEOMETRIC_STEPS = [FLIP, T.Resize(20), T.RandomRotation(9), T.FiveCrop(8), T.Views([FLIP]), T.ElasticTransform()]


@pytest.mark.parametrize("fields", UNLABELED_TARGETS, ids=lambda fields: next(iter(fields)))
def test_unlabeled_annotations_are_errors_only_under_geometric_steps(fields):
    message = r"field '\w+' is unlabeled, so it cannot move with the image; wrap"
    for transform in GEOMETRIC_STEPS:
        with pytest.raises(TypeError, match=message):
            transform(IMAGE, fields)
        with pytest.raises(TypeError, match=message):
            T.Batched(transform)([IMAGE] * 3, [fields] * 3)
    image, result = T.RandomInvert(1)(IMAGE, fields)
    assert_same(image, 255 - IMAGE)
    assert str(result) == str(fields)


def test_empty_annotations_and_other_fields_pass_a_geometric_step():
    target = {"boxes": torch.empty(0, 4), "keypoints": [], "original_boxes": torch.ones(1, 4), "mask": torch.ones(77)}
    assert_same(FLIP(IMAGE, target), (IMAGE.flip(-1), target))


@pytest.mark.parametrize("mask", [to_pil(IMAGE[:1] // 64), T.EncodedImage(encode_image(IMAGE[:1] // 64, "PNG"))])
def test_an_image_under_a_mask_key_is_not_blended_or_recolored(mask):
    sample = {"image": to_pil(IMAGE), "mask": mask}
    for transform in (T.Resize(20), T.ColorJitter(0.4), T.Normalize([0.5], [0.5])):
        with pytest.raises(TypeError, match=r"field 'mask' is an unlabeled image.*tv_tensors.Mask"):
            transform(sample)
    result = T.Compose([FLIP, T.Resize(80, "nearest"), T.PILToTensor()])(sample)
    assert result["mask"].unique().tolist() == [0, 1, 2, 3]


def make_boxes(count=3):
    rows = [[5, 5, 5, 9], [1, 2, 20, 30], [30, 10, 50, 30]][:count]  # the first is degenerate
    return tv_tensors.BoundingBoxes(torch.tensor(rows).float(), format="XYXY", canvas_size=SIZE)


def test_only_known_instance_fields_are_filtered():
    filtered = {"labels": torch.tensor([1, 2, 3]), "area": np.arange(3), "track_ids": [7, 8, 9]}
    kept = {
        "K": torch.eye(3),
        "gps": torch.ones(3),
        "words": ["a", "b", "c"],
        "drivable": tv_tensors.Mask(IMAGE),
        "corners": tv_tensors.KeyPoints(torch.ones(3, 2), canvas_size=SIZE),
    }
    _, result = T.SanitizeBoundingBoxes()(IMAGE, {"boxes": make_boxes(), **filtered, **kept})
    assert_same({key: result[key] for key in filtered}, {key: value[1:] for key, value in filtered.items()})
    assert result.pop("words") == kept.pop("words")
    assert_same({key: result[key] for key in kept}, kept)

    sanitize = T.SanitizeBoundingBoxes(labels_getter=lambda sample: (sample[1]["gps"], sample[1]["corners"]))
    _, result = sanitize(IMAGE, {"boxes": make_boxes(), **kept})
    assert [len(result[key]) for key in kept] == [3, 2, 3, 2]


def test_label_map_is_kept_when_the_only_box_is_removed():
    semantic = tv_tensors.Mask(IMAGE[:1])
    assert_same(T.SanitizeBoundingBoxes()({"boxes": make_boxes(1), "semantic": semantic})["semantic"], semantic)


def test_the_first_vector_of_a_tuple_holds_the_labels():
    *_, labels, matrix = T.SanitizeBoundingBoxes()(IMAGE, make_boxes(), torch.tensor([1, 2, 3]), torch.eye(3))
    assert_same((labels, matrix), (torch.tensor([2, 3]), torch.eye(3)))
    with pytest.raises(ValueError, match=r"value 3 has as many rows as there are boxes.*labels_getter"):
        T.SanitizeBoundingBoxes()(IMAGE, make_boxes(), torch.tensor([1, 2, 3]), torch.ones(3))


@pytest.mark.parametrize("conversion", [T.ToImage(), T.PILToTensor()])
def test_palette_indices_are_never_blended(conversion):
    image = PIL.Image.fromarray(np.array([0, 3, 7], np.uint8)[IMAGE[0] % 3]).convert("P")
    for step in (T.Resize(25), T.RandomRotation(30, "bilinear"), T.RandomResizedCrop(50, interpolation="bicubic")):
        for result in call_repeatedly(T.Compose([conversion, step]), image):
            assert result.unique().tolist() == [0, 3, 7]
    for step in (T.GaussianBlur(3), T.Normalize([0.5], [0.5]), T.RGB()):
        with pytest.raises(TypeError, match="indices of a palette image"):
            T.Compose([conversion, T.ToDtype(torch.float32, scale=True), step])(image)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Resize", [(17, 90)]),
        ("Resize", [25, v2.InterpolationMode.BICUBIC]),
        ("RandomRotation", [(30, 30), v2.InterpolationMode.BILINEAR]),
        ("ColorJitter", [(1.3, 1.3)]),
        ("RandomAdjustSharpness", [2, 1]),
    ],
)
def test_alpha_is_handled_as_by_pillow(mode, name, arguments):
    image = to_pil(make_noise(len(mode), *SIZE))
    expected = F.pil_to_tensor(getattr(v2, name)(*arguments)(image))
    transform = getattr(T, name)(*arguments)
    for result in (*call_repeatedly(transform, image), *T.Batched(transform)([image] * 3)):
        assert (F.pil_to_tensor(result) != expected).float().mean() < 0.001


def test_transparent_color_does_not_affect_its_neighbors():
    image = PIL.Image.fromarray(np.array([[[255, 0, 0, 255], [0, 255, 0, 0]]], np.uint8))
    boxes = tv_tensors.BoundingBoxes([[0.0, 0, 1, 1]], format="XYXY", canvas_size=(1, 2))
    result, boxes = T.Resize((1, 1))(image, boxes)
    assert (result.getpixel((0, 0)), boxes.tolist()) == ((255, 0, 0, 128), [[0, 0, 0.5, 1]])
    with pytest.raises(TypeError, match="would change the alpha channel"):
        T.RandomInvert(1)(image)


@pytest.mark.parametrize("marker", [torch.nan, 1e9, -torch.inf])
def test_unknown_flow_keeps_a_marker_without_a_mask(kernel_backend, marker):
    flow = torch.ones(2, *SIZE)
    flow[0, :10, :20] = marker
    steps = [FLIP, T.Pad(2), lambda *values: values, T.Resize((88, 128))]
    _, _, marked, no_mask = T.flow.Compose(steps)(IMAGE, IMAGE, flow, None)
    _, _, cleared, valid = T.flow.Compose([*steps, T.flow.MakeValidFlowMask()])(IMAGE, IMAGE, flow, None)
    assert no_mask is None
    assert valid.sum() == 4 * (40 * 60 - 10 * 20)
    assert_same(marked, torch.where(valid, cleared, 1e10))
