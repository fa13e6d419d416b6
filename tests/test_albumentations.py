"""`from_albumentations` against the installed Albumentations, which may be 2.0.8 or AlbumentationsX."""

import json
import os
import pickle
import warnings

import numpy as np
import pytest
import torch
from common import assert_same, encode_image, make_smooth_image

import torchaug_ext as T

os.environ.update(ALBUMENTATIONS_NO_TELEMETRY="1", ALBUMENTATIONS_OFFLINE="1", NO_ALBUMENTATIONS_UPDATE="1")
with warnings.catch_warnings(action="ignore"):
    A = pytest.importorskip("albumentations")

pytestmark = pytest.mark.filterwarnings("ignore:::albumentations", "ignore:.*ShiftScaleRotate is a special case")

IS_X = A.__version__ != "2.0.8"
FORMAT = "coord_format" if IS_X else "format"
IMAGE = make_smooth_image(60, 80).permute(1, 2, 0).contiguous().numpy()
MASK = (np.arange(60)[:, None] // 20 * 4 + np.arange(80) // 20).astype(np.uint8)
CORNERS = np.array([[4, 6, 30, 25], [40, 20, 78, 58], [1, 1, 6, 5]], float)
POINTS = [[40.0, 30.0], [2.0, 3.0], [70.0, 50.0]]


def fixed(*values):
    return [(value, value) for value in values]


EXACT_TRANSFORMS = [
    lambda: A.HorizontalFlip(p=1),
    lambda: A.VerticalFlip(p=1),
    lambda: A.Transpose(p=1),
    lambda: A.CenterCrop(33, 45),
    lambda: A.CenterCrop(67, 45, pad_if_needed=True, fill=9, fill_mask=255),
    lambda: A.RandomCrop(60, 80),
    lambda: A.PadIfNeeded(67, 93, fill=(1, 2, 3), fill_mask=99),
    lambda: A.PadIfNeeded(67, 93, position="bottom_left", border_mode=1),
    lambda: A.PadIfNeeded(67, 93, position="top_right", border_mode=4),
    lambda: A.PadIfNeeded(None, None, 32, 32, border_mode=2),
    lambda: A.NoOp(p=1),
]
RESAMPLING_TRANSFORMS = [
    lambda: A.Resize(45, 100),
    lambda: A.Resize(90, 50, interpolation=2),
    lambda: A.LongestMaxSize(101),
    lambda: A.SmallestMaxSize([37]),
    lambda: A.RandomResizedCrop((50, 50), scale=(1, 1), ratio=(4 / 3, 4 / 3)),
    lambda: A.Rotate((25, 25), fill=50, fill_mask=77, p=1),
    lambda: A.Affine(
        scale={"x": (1.2, 1.2), "y": (0.8, 0.8)},
        keep_ratio=False,
        translate_percent={"x": (0.11, 0.11), "y": (-0.07, -0.07)},
        rotate=(20, 20),
        shear={"x": (10, 10), "y": (-5, -5)},
        p=1,
    ),
    lambda: A.Affine(scale=(0.6, 0.6), translate_px=(5, 5), border_mode=4, p=1),
    lambda: A.ShiftScaleRotate(*fixed(0.06, 0.1, -30), p=1),
]
DISTORTIONS = [
    lambda: A.OpticalDistortion((0.3, 0.3), fill=(50, 60, 70), fill_mask=77, p=1),
    lambda: A.OpticalDistortion((-0.2, -0.2), mode="fisheye", p=1),
    lambda: A.GridDistortion(7, (-0.2, -0.2), normalized=False, p=1),
    lambda: A.GridDistortion(7, (0.2, 0.2), p=1),
]
PIXEL_TRANSFORMS = [
    lambda: A.CLAHE((3, 3), (4, 2), p=1),
    lambda: A.MedianBlur((5, 5), p=1),
    lambda: A.MotionBlur((9, 9), False, *fixed(200, 0.4), p=1),
    lambda: A.Sharpen(*fixed(0.4, 0.7), p=1),
    lambda: A.ImageCompression("jpeg", (20, 20), p=1),
    lambda: A.ImageCompression("webp", (20, 20), p=1),
    lambda: A.RandomBrightnessContrast(*fixed(0.1, -0.15), p=1),
    lambda: A.RandomBrightnessContrast(*fixed(-0.1, 0.3), brightness_by_max=True, p=1),
    lambda: A.HueSaturationValue(*fixed(15, 20, -10), p=1),
    lambda: A.HueSaturationValue(*fixed(-8, -25, 18), p=1),
    lambda: A.RGBShift(*fixed(15, -9, 0.1), p=1),
    lambda: A.RandomGamma((80, 80), p=1),
    lambda: A.ColorJitter(*fixed(1, 1.3, 1, 0), p=1),
    lambda: A.ColorJitter(*fixed(1, 1, 1, 0.2), p=1),
    lambda: A.ToGray(p=1),
    lambda: A.Blur((5, 5), p=1),
    lambda: A.GaussianBlur(*fixed(0, 1.5), p=1),
    lambda: A.GaussianBlur(*fixed(7, 2), p=1),
    lambda: A.GaussNoise(*fixed(0, 0.1), per_channel=True, p=1),
    lambda: A.CoarseDropout(*fixed(1, 60, 80), fill=7, p=1),
    lambda: A.Downscale(p=1),
    lambda: A.Normalize(),
]


def get_name(create_transform):
    with warnings.catch_warnings(action="ignore"):
        return type(create_transform()).__name__


def convert_both_forms(original):
    """The dict form can only be fused."""
    return T.from_albumentations(original), T.from_albumentations(json.loads(json.dumps(original.to_dict())))


@pytest.mark.parametrize(
    "create_transform", EXACT_TRANSFORMS + RESAMPLING_TRANSFORMS + DISTORTIONS + PIXEL_TRANSFORMS, ids=get_name
)
def test_pixels_match_the_original(create_transform):
    original = A.Compose([create_transform()], additional_targets={"right": "image"})
    data = {"image": IMAGE, "right": IMAGE[::-1].copy(), "mask": MASK, "name": "text", "pose": np.eye(60, 80)}
    expected = original(**data)
    is_exact, level = create_transform in EXACT_TRANSFORMS, 1 / 58 if expected["image"].dtype == np.float32 else 1
    for pipeline in convert_both_forms(original):
        result = pipeline(**data)
        assert list(result) == list(data)
        assert result["pose"] is data["pose"]
        for key in ("image", "right", "mask"):
            assert (result[key].shape, result[key].dtype) == (expected[key].shape, expected[key].dtype)
        for key in ("image", "right"):
            assert np.abs(result[key].astype(float) - expected[key]).mean() <= (0 if is_exact else 1.5 * level)
        # Albumentations' resized masks are half a pixel off.
        tolerance = 0.07 if create_transform in RESAMPLING_TRANSFORMS else 0.01 * (create_transform in DISTORTIONS)
        assert (result["mask"] != expected["mask"]).mean() <= tolerance


@pytest.mark.parametrize(
    "create_transform",
    [
        lambda: A.GridDistortion(border_mode=1, p=1),
        lambda: A.MotionBlur(p=1),
        *[lambda: A.ElasticTransform(border_mode=1, p=1)] * IS_X,
        *[
            lambda: A.ElasticTransform(60, 8, border_mode=1, p=1),
            lambda: A.ElasticTransform(20, 3, approximate=True, noise_distribution="uniform", border_mode=1, p=1),
        ]
        * (not IS_X),
    ],
    ids=get_name,
)
def test_random_displacements_have_the_originals_spread(create_transform):
    positions = np.stack(np.meshgrid(np.arange(80), np.arange(70)), -1).astype(np.float32) / 100
    original = A.Compose([create_transform()], seed=0)
    pipeline = T.from_albumentations(original.to_dict())
    actual = np.array([pipeline(image=positions, seed=seed)["image"] for seed in range(400)]) - positions
    expected = np.array([original(image=positions)["image"] for _ in range(400)]) - positions
    for measure in (lambda offsets: offsets[:, 8::13, 8::16], lambda offsets: np.diff(offsets[:, 35, 20:61:5], axis=1)):
        np.testing.assert_allclose(measure(actual).std(0), measure(expected).std(0), rtol=0.25, atol=1e-5)


def test_noise_may_be_shared_by_the_channels():
    pipeline = T.from_albumentations(A.Compose([A.GaussNoise((0.1, 0.1), per_channel=False, p=1)]).to_dict())
    result = pipeline(image=np.full((60, 80, 3), 128, np.uint8), seed=0)["image"]
    assert np.ptp(result, axis=-1).max() == 0
    assert result.std() == pytest.approx(25.5, rel=0.05)


BOXES_BY_FORMAT = {
    "pascal_voc": CORNERS,
    "coco": np.c_[CORNERS[:, :2], CORNERS[:, 2:] - CORNERS[:, :2]],
    "albumentations": CORNERS / [80, 60, 80, 60],
    "yolo": np.c_[(CORNERS[:, :2] + CORNERS[:, 2:]) / 2, CORNERS[:, 2:] - CORNERS[:, :2]] / [80, 60, 80, 60],
}


@pytest.mark.parametrize("box_format", BOXES_BY_FORMAT)
@pytest.mark.parametrize("create_transform", EXACT_TRANSFORMS + RESAMPLING_TRANSFORMS, ids=get_name)
def test_boxes_keypoints_and_labels_match_the_original(create_transform, box_format):
    original = A.Compose(
        [A.CenterCrop(60, 80), create_transform(), A.CenterCrop(32, 40)],
        bbox_params=A.BboxParams(**{FORMAT: box_format}, label_fields=["names"], min_visibility=0.2, min_area=10),
        keypoint_params=A.KeypointParams(**{FORMAT: "yx" if box_format == "coco" else "xy"}, label_fields=["ids"]),
    )
    points = [point[::-1] for point in POINTS] if box_format == "coco" else POINTS
    boxes = np.c_[BOXES_BY_FORMAT[box_format], [7, 8, 9]]
    takes_arrays = IS_X or box_format == "yolo"
    data = {"image": IMAGE, "bboxes": boxes if takes_arrays else boxes.tolist()}
    data["keypoints"] = np.array(points) if takes_arrays else points
    data |= {"names": ["a", "b", "c"], "ids": [1, 2, 3]}
    expected, result = original(**data), T.from_albumentations(original)(**data)
    assert (list(result["names"]), list(result["ids"])) == (list(expected["names"]), list(expected["ids"]))
    # Albumentations turns boxes about a center that is half a pixel off, and 2.0.8 scales keypoints from the corner.
    pixels = 0.5 if create_transform in RESAMPLING_TRANSFORMS else 1e-3
    unit = 1 / 32 if box_format in ("yolo", "albumentations") else 1
    for key, tolerance in (("bboxes", pixels * unit), ("keypoints", pixels)):
        np.testing.assert_allclose(np.ravel(result[key]), np.ravel(expected[key]), rtol=0, atol=tolerance)


@pytest.mark.parametrize("transpose_mask", [False, True])
@pytest.mark.parametrize(
    "image", [IMAGE, IMAGE[..., 0].copy(), IMAGE.astype(np.float32) / 255], ids=["rgb", "gray", "float"]
)
def test_layouts_match_the_original(image, transpose_mask):
    data = {"image": image, "mask": np.stack([MASK, MASK + 1], -1), "masks": np.stack([MASK, 2 * MASK])}
    for ending in ([], [A.ToTensorV2(transpose_mask)]):
        original = A.Compose([A.HorizontalFlip(p=1), *ending])
        results = T.from_albumentations(original)(**data), original(**data)
        assert [type(value) for value in results[0].values()] == [type(value) for value in results[1].values()]
        assert_same(*({key: np.array(np.asarray(value)) for key, value in each.items()} for each in results))


def test_list_of_masks_stays_a_list():
    masks = T.from_albumentations(A.Compose([A.HorizontalFlip(p=1)]))(image=IMAGE, masks=[MASK, 2 * MASK])["masks"]
    assert isinstance(masks, list)
    np.testing.assert_array_equal(masks, [MASK[:, ::-1], 2 * MASK[:, ::-1]])


def test_containers_have_the_originals_distribution():
    def shift(level, p):
        return A.RGBShift(*fixed(level, 0, 0), p=p)

    members = [
        A.OneOf([shift(2, 0.1), shift(4, 0.3)], p=0.8),
        A.SomeOf([shift(8, 1), shift(16, 0.5), shift(32, 1)], n=2),
        A.Sequential([shift(64, 0.5)]),
    ]
    original, image = A.Compose(members, p=0.9, seed=0), np.zeros((1, 1, 3), np.uint8)
    pipeline = T.from_albumentations(original.to_dict())
    frequencies = [
        np.unpackbits(np.array([each(image=image)["image"][0, 0, :1] for _ in range(1500)]), 1).mean(0)
        for each in (pipeline, original)
    ]
    np.testing.assert_allclose(*frequencies, atol=0.06)


def test_other_transforms_stay_in_place_and_are_seeded():
    members = [A.HorizontalFlip(p=1), A.InvertImg(p=1), A.CenterCrop(40, 40), A.Equalize(p=1)]
    original = A.Compose(members, bbox_params=A.BboxParams(**{FORMAT: "pascal_voc"}, label_fields=["labels"]))
    data = {"image": IMAGE, "bboxes": CORNERS, "labels": np.arange(3)}
    result, expected = T.from_albumentations(original)(**data), original(**data)
    for key in data:
        np.testing.assert_allclose(result[key], expected[key], atol=1e-4)
    with pytest.raises(ValueError, match=r"Invert(Img)? has no fused form; pass the pipeline itself"):
        T.from_albumentations(original.to_dict())
    with pytest.raises(ValueError, match="Rotate has no fused form for crop_border=True"):
        T.from_albumentations(A.Compose([A.Rotate(crop_border=True)]).to_dict())

    pipeline = T.from_albumentations(A.Compose([A.OneOf([A.Perspective(p=0.1)], p=1)]))
    first, same, other = (pipeline(image=IMAGE, seed=seed)["image"] for seed in (1, 1, 2))
    assert np.array_equal(first, same)
    assert not np.array_equal(first, other)


def test_batches_and_loaders_equal_single_calls():
    members = [A.RandomResizedCrop((32, 32)), A.D4(), A.GridDistortion(), A.Equalize(), A.Normalize(), A.ToTensorV2()]
    pipeline = pickle.loads(pickle.dumps(T.from_albumentations(A.Compose(members))))
    expected = pipeline(image=IMAGE, mask=MASK, label=3, seed=2)
    batch = T.Batched(pipeline)({"image": [IMAGE] * 3, "mask": [MASK] * 3, "label": [3] * 3}, seed=[1, 2, 3])
    assert_same({key: column[1] for key, column in batch.items()}, expected)
    file = T.EncodedImage(encode_image(torch.from_numpy(IMAGE).permute(2, 0, 1), "PNG"))
    assert_same(pipeline(image=file, mask=MASK, label=3, seed=2), expected)
    (loaded,) = T.Loader([{"image": IMAGE, "mask": MASK, "label": 3}] * 3, pipeline, batch_size=3)
    assert [loaded[key].shape for key in expected] == [(3, 3, 32, 32), (3, 32, 32), (3,)]


def test_invalid_input_is_rejected():
    pipeline = T.from_albumentations(A.Compose([A.NoOp()], bbox_params=A.BboxParams(**{FORMAT: "yolo"})))
    with pytest.raises(ValueError, match=r"box 0 must have an area inside the image of \(60, 80\)"):
        pipeline(image=IMAGE, bboxes=CORNERS)
    with pytest.raises(ValueError, match="keypoints needs the pipeline to have keypoint_params"):
        pipeline(image=IMAGE, keypoints=POINTS)
    with pytest.raises(TypeError, match="takes keywords or a dict with an image"):
        pipeline(IMAGE)
    with pytest.raises(TypeError, match="must be a Compose of Albumentations 2"):
        T.from_albumentations(A.HorizontalFlip())
