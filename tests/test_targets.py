"""Boxes, masks and keypoints through the general transforms."""

import numpy as np
import pytest
import strategies
import torch
from common import assert_same, get_step_arguments, make_noise, to_pil, use_torch_backend
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision import tv_tensors
from torchvision.ops import box_iou, masks_to_boxes
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F
from torchvision.tv_tensors import BoundingBoxes, KeyPoints, Mask

import torchaug_ext as T

SIZE = (48, 64)
FORMATS = ["XYXY", "XYWH", "CXCYWH", "XYWHR", "CXCYWHR", "XYXYXYXY"]


def make_boxes(format, clamping_mode="soft"):
    if format in FORMATS[:3]:
        rows, source_format = [[4, 6, 30, 20], [40, 2.5, 63, 47], [0, 30, 9, 48]], "XYXY"
    else:
        rows, source_format = [[20, 20, 18, 9, 30], [45, 25, 10, 24, -70], [9, 38, 12, 7, 10]], "CXCYWHR"
    boxes = BoundingBoxes(
        torch.tensor(rows).float(), format=source_format, canvas_size=SIZE, clamping_mode=clamping_mode
    )
    return F.convert_bounding_box_format(boxes, new_format=format)


def make_instances(rows, size=SIZE):
    masks = torch.zeros(len(rows), *size, dtype=torch.uint8)
    for index, (mask, (left, top, right, bottom)) in enumerate(zip(masks, rows, strict=True)):
        mask[top:bottom, left:right] = index + 1
    boxes = BoundingBoxes(torch.tensor(rows).float().view(-1, 4), format="XYXY", canvas_size=size)
    return {"boxes": boxes, "masks": Mask(masks), "labels": torch.arange(len(rows)) + 1}


BOX_ROWS = [[4, 6, 30, 20], [40, 2, 63, 47], [0, 30, 9, 48], [28, 22, 36, 30]]
SAME_PARAMETERS = [
    (T.RandomHorizontalFlip(1), F.horizontal_flip),
    (T.RandomVerticalFlip(1), F.vertical_flip),
    (T.Resize((30, 90)), lambda value: F.resize(value, [30, 90])),
    (T.CenterCrop((30, 40)), lambda value: F.center_crop(value, [30, 40])),
    (T.Pad((1, 2, 3, 4)), lambda value: F.pad(value, [1, 2, 3, 4])),
    (T.RandomRotation((25, 25)), lambda value: F.rotate(value, 25)),
    (T.RandomAffine((10, 10), None, (1.2, 1.2), (5, 5)), lambda value: F.affine(value, 10, [0, 0], 1.2, [5, 0])),
]


@pytest.mark.parametrize(("transform", "functional"), SAME_PARAMETERS, ids=lambda parameter: type(parameter).__name__)
@pytest.mark.parametrize("mode", ["soft", "hard", None])
@pytest.mark.parametrize("format", FORMATS)
def test_boxes_and_keypoints_match_torchvision(transform, functional, format, mode):
    input_target = make_boxes(format, mode), KeyPoints(torch.rand(3, 5, 2) * 48, canvas_size=SIZE)
    # Only torchvision's flips take an integer keypoint as a pixel's center.
    offset = 0 if functional in (F.horizontal_flip, F.vertical_flip) else 0.5
    points = functional(KeyPoints(input_target[1] + offset, canvas_size=SIZE))
    expected_targets = functional(input_target[0]), KeyPoints(points - offset, canvas_size=points.canvas_size)
    for result, expected in zip(transform(make_noise(3, *SIZE), *input_target)[1:], expected_targets, strict=True):
        torch.testing.assert_close(result, expected, rtol=0, atol=2e-3)
        assert (type(result), vars(result)) == (type(expected), vars(expected))


@pytest.mark.parametrize("format", FORMATS)
def test_perspective_boxes_match_torchvision(format):
    transform, image = T.RandomPerspective(p=1), make_noise(3, *SIZE)
    *_, matrix = np.split(list(get_step_arguments(transform, image, T.Op.WARP, 3).values())[:-1], [4])
    expected = F.perspective(make_boxes(format), None, None, coefficients=(matrix[:8] / matrix[8]).tolist())
    torch.testing.assert_close(transform(image, make_boxes(format), seed=3)[1], expected, rtol=0, atol=2e-3)


def test_known_cases(kernel_backend):
    assert T.Resize((1, 3))(Mask(torch.arange(9)[None])).tolist() == [[1, 4, 7]]
    assert T.RandomHorizontalFlip(1)(BoundingBoxes([[0, 0, 2, 2]], format="XYXY", canvas_size=(2, 3))).tolist() == [
        [1, 0, 3, 2]
    ]

    classes = Mask((make_noise(*SIZE) > 128).long() * 3)
    rotation = T.RandomRotation((30, 30), "bilinear", fill={Mask: 255, "others": 7})
    nested = T.Compose([T.RandomApply([T.RandomChoice([T.RandomOrder([rotation])])], 1)])
    assert nested(make_noise(3, *SIZE), classes)[1].unique().tolist() == [0, 3, 255]

    crop = T.Compose([T.Pad((-4, -4, 0, 0)), T.SanitizeBoundingBoxes()])
    _, output_target = crop(make_noise(3, 8, 8), make_instances([[0, 0, 2, 2], [5, 5, 7, 7]], (8, 8)))
    assert (
        output_target["boxes"].tolist(),
        output_target["labels"].tolist(),
        output_target["masks"].unique().tolist(),
    ) == (
        [[1, 1, 3, 3]],
        [2],
        [0, 2],
    )
    for rows in ([], [[0, 0, 2, 2]]):
        _, empty_target = crop(make_noise(3, 8, 8), make_instances(rows, (8, 8)))
        assert [value.shape for value in empty_target.values()] == [(0, 4), (0, 4, 4), (0,)]


@pytest.mark.parametrize("middle_step", [T.Identity(), lambda *sample: sample])
def test_box_covers_only_the_visible_region(middle_step):
    shift = T.Compose([T.Pad((-200, 0, 200, 0)), middle_step, T.RandomRotation((30, 30)), T.SanitizeBoundingBoxes()])
    _, output_target = shift(
        make_noise(3, 400, 400), make_instances([[100, 100, 300, 300], [20, 50, 90, 300]], (400, 400))
    )
    torch.testing.assert_close(output_target["boxes"], masks_to_boxes(output_target["masks"]), rtol=0, atol=2)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float64]
)
@pytest.mark.parametrize("shape", [(37, 53), (2, 37, 53), (2, 1, 37, 53)])
def test_masks_of_any_dtype_are_exact_and_native(dtype, shape, kernel_backend):
    values = (make_noise(*shape).long() - 100) * (2**54 + 1 if dtype is torch.int64 else 1)
    mask = Mask(values.to(dtype) if dtype is not torch.bool else values > 0)
    pipeline = T.Compose([T.Resize((50, 91)), T.RandomHorizontalFlip(1), T.Pad(3, {Mask: 1, "others": 9})])
    indices = torch.nn.functional.interpolate(
        torch.arange(37 * 53.0).view(1, 1, 37, 53), (50, 91), mode="nearest-exact"
    )
    expected = torch.nn.functional.pad(mask.flatten(-2)[..., indices[0, 0].long().flip(-1)], [3] * 4, value=1)
    assert pipeline.plan(make_noise(), mask).backend == "cpu"
    for backend_pipeline in (pipeline, use_torch_backend(pipeline)):
        assert_same(backend_pipeline(make_noise(), mask)[1], Mask(expected))


def test_mask_fill_selection():
    image, mask = make_noise(3, *SIZE), Mask(torch.ones(SIZE, dtype=torch.uint8))
    get_corner_value = lambda fill, *others: T.Pad(1, fill)(image, mask, *others)[1][0, 0]  # noqa: E731
    assert [
        get_corner_value(9),
        get_corner_value((9, 8, 7)),
        get_corner_value({Mask: 5}),
        get_corner_value({"others": 4}),
        T.Pad(1, 9)(image, make_instances(BOX_ROWS))[1]["masks"][0, 0, 0],
    ] == [
        9,
        0,
        5,
        4,
        0,
    ]
    assert T.RandAugment(operations=["Rotate"], fill=128)(image, mask)[1].unique().tolist() == [0, 1]
    to_int64 = T.Compose([T.ToDtype({Mask: torch.int64, "others": None}), T.Pad(1, {Mask: -100})])
    assert to_int64(image, mask)[1].unique().tolist() == [-100, 1]
    with pytest.raises(ValueError, match="cannot hold the fill -100"):
        get_corner_value({Mask: -100})


def assert_instances_aligned(target, tolerance):
    """Each mask has its label's value, and lies within its box."""
    assert len(target["boxes"]) == len(target["labels"]) == len(target["masks"])
    for box, label, mask in zip(target["boxes"], target["labels"], target["masks"], strict=True):
        assert set(mask.unique().tolist()) <= {0, label.item()}
        ys, xs = mask.nonzero().T + 0.5
        assert (
            (xs >= box[0] - tolerance)
            & (xs <= box[2] + tolerance)
            & (ys >= box[1] - tolerance)
            & (ys <= box[3] + tolerance)
        ).all()


constant_border_transforms = strategies.any_transform.filter(
    lambda transform: (
        not any(f"padding_mode='{mode}'" in repr(transform) for mode in ("edge", "reflect", "symmetric"))
        and "'edge'" not in repr(transform)
    )
)
box_transforms = st.sampled_from(
    [
        T.RandomIoUCrop(),
        T.RandomZoomOut(),
        T.ScaleJitter(50),
        T.RandomResize(20, 60),
        T.RandomShortestSize([30, 40], 50),
    ]
)


@given(st.lists(constant_border_transforms | box_transforms, min_size=1, max_size=3), strategies.seeds)
def test_instances_stay_aligned_through_any_pipeline(kernel_backend, steps, seed):
    pipeline, inputs = T.Compose([*steps, T.SanitizeBoundingBoxes()]), (make_noise(3, *SIZE), make_instances(BOX_ROWS))
    image, output_target = pipeline(*inputs, seed=seed)
    assert output_target["masks"].shape[1:] == image.shape[1:] == output_target["boxes"].canvas_size
    # Upscaling a small intermediate magnifies its rounding error.
    sides = [
        min(step.parameters[:2])
        for step in pipeline.plan(*inputs, seed=seed).steps()
        if step.op in (T.Op.RESIZE, T.Op.WARP)
    ]
    crops = [min(step.parameters[2:]) for step in pipeline.plan(*inputs, seed=seed).steps() if step.op is T.Op.CROP]
    remap_count = sum(step.op is T.Op.REMAP for step in pipeline.plan(*inputs, seed=seed).steps())  # two for each
    assert_instances_aligned(
        output_target, 1e-3 if len(sides) < 2 and remap_count <= 2 else 4 * max(image.shape) / min(sides + crops + [48])
    )
    expected = use_torch_backend(pipeline)(*inputs, seed=seed)[1]
    assert_same(output_target["boxes"], expected["boxes"])
    assert (output_target["masks"] != expected["masks"]).sum() <= 0.02 * output_target["masks"].numel()


@pytest.mark.parametrize("policy", [T.AutoAugment(), T.RandAugment(magnitude=20), T.TrivialAugmentWide(), T.AugMix()])
def test_policies_move_masks_with_the_image(policy):
    input_target = make_instances([[20, 14, 44, 34]])
    image = input_target["masks"].expand(3, -1, -1) * 200
    geometric = (T.Op.WARP, T.Op.SHIFT)
    geometric_count = 0
    for seed in range(30):
        steps = [step for step in policy.plan(image, input_target, seed=seed).steps() if step.op in geometric]
        geometric_count += bool(steps)
        assert len(steps) % 2 == 0
        assert_instances_aligned(policy(image, input_target, seed=seed)[1], 1.5)
    assert (geometric_count > 0) != isinstance(policy, T.AugMix)  # no label matches a blend of displaced copies


def test_one_keep_mask_filters_every_field():
    input_target = make_instances([[0, 0, 2, 2], [5, 5, 7, 7]], (8, 8))
    input_target |= {
        "area": np.array([1.0, 2.0]),
        "iscrowd": [0, 1],
        "track_ids": torch.tensor([7, 8]),
        "track": torch.tensor([7, 8]),
        "segmentation": [[[1]], [[2], [3]]],
    }
    input_target |= {
        "keypoints": KeyPoints(torch.ones(2, 3, 2), canvas_size=(8, 8)),
        "semantic": Mask(make_noise(8, 8)),
    }
    input_target |= {"orig_size": torch.tensor([8, 8]), "image_id": 2**60 + 1}
    crop = T.Pad((-4, -4, 0, 0))
    _, output_target = T.Compose([crop, T.SanitizeBoundingBoxes()])(make_noise(3, 8, 8), input_target)
    assert (
        output_target["area"].tolist(),
        output_target["iscrowd"],
        output_target["track_ids"].tolist(),
        output_target["segmentation"],
    ) == (
        [2],
        [1],
        [8],
        [[[2], [3]]],
    )
    assert (
        output_target["keypoints"].shape,
        output_target["semantic"].shape,
        len(output_target["orig_size"]),
        output_target["image_id"],
    ) == (
        (1, 3, 2),
        (4, 4),
        2,
        2**60 + 1,
    )
    assert output_target["track"].tolist() == [7, 8]  # not a known instance field
    assert len(input_target["iscrowd"]) == len(input_target["boxes"]) == 2

    for labels_getter, lengths in ((lambda sample: sample[1]["track"], (1, 2)), (None, (2, 2))):
        _, output_target = T.Compose([crop, T.SanitizeBoundingBoxes(labels_getter=labels_getter)])(
            make_noise(3, 8, 8), input_target
        )
        assert (len(output_target["masks"]), len(output_target["track"]), len(output_target["labels"])) == (1, *lengths)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.int64, torch.float32])
def test_remaining_masks_equal_those_of_a_sample_without_the_dropped_instances(kernel_backend, dtype):
    target = make_instances(BOX_ROWS)
    target["masks"] = Mask(target["masks"].to(dtype))
    geometry = T.Compose([T.Resize(96), T.CenterCrop(20), T.RandomRotation((20, 20)), T.GridDistortion(p=1)])
    _, moved = geometry(make_noise(3, *SIZE), target, seed=0)
    pipeline = T.Compose([geometry, T.SanitizeBoundingBoxes()])
    for each in (pipeline, use_torch_backend(pipeline)):
        _, results = T.Batched(each)([make_noise(3, *SIZE)] * 2, [target] * 2, seed=[0, 0])
        for result in results:
            assert 0 < len(result["labels"]) < len(BOX_ROWS)
            assert_same(result["masks"], moved["masks"][result["labels"] - 1])


def test_dropped_masks_are_never_resampled():
    plan = T.Compose([T.Resize(96), T.CenterCrop(20), T.SanitizeBoundingBoxes()]).plan(
        make_noise(3, *SIZE), make_instances(BOX_ROWS)
    )
    assert [len(tensor) for tensor in plan.inputs] == [3, 1, 1]  # the image, and the two remaining masks


def test_sanitizing_matches_torchvision():
    corners = torch.rand(200, 2) * 70 - 5
    boxes = BoundingBoxes(
        torch.cat([corners, corners + torch.rand(200, 2) * 9 - 1], 1), format="XYXY", canvas_size=SIZE
    )
    input_target = {"boxes": boxes, "labels": torch.arange(200)}
    assert_same(T.SanitizeBoundingBoxes(2, 9)(input_target), v2.SanitizeBoundingBoxes(2, 9)(input_target))
    assert_same(T.ClampBoundingBoxes()(input_target), v2.ClampBoundingBoxes()(input_target))


@pytest.mark.parametrize("old_format", FORMATS)
def test_formats_convert(old_format):
    for new_format in FORMATS[:3] if old_format in FORMATS[:3] else FORMATS[3:]:
        result = T.ConvertBoundingBoxFormat(new_format)(make_boxes(old_format))
        torch.testing.assert_close(result, make_boxes(new_format), rtol=0, atol=1e-4)
        assert result.format.name == new_format
    with pytest.raises(ValueError, match="between upright and rotated"):
        T.ConvertBoundingBoxFormat("XYWHR" if old_format in FORMATS[:3] else "XYXY")(make_boxes(old_format))
    cropped = T.Compose([T.RandomIoUCrop(sampler_options=[0]), T.SanitizeBoundingBoxes()])(
        make_noise(3, *SIZE), make_boxes(old_format), seed=1
    )
    assert 1 <= len(cropped[1]) <= 3


def test_the_iou_crop_meets_its_threshold():
    crop, image, input_target = T.RandomIoUCrop(sampler_options=[0.3]), make_noise(3, *SIZE), make_instances(BOX_ROWS)
    for seed in range(50):
        top, left, height, width = next(
            step for step in crop.plan(image, input_target, seed=seed).steps() if step.op is T.Op.CROP
        ).parameters
        window = torch.tensor([[left, top, left + width, top + height]])
        centers = input_target["boxes"].view(-1, 2, 2).mean(1)
        is_within = ((centers > window[:, :2]) & (centers < window[:, 2:])).all(1)
        assert 0.5 <= width / height <= 2
        assert box_iou(input_target["boxes"][is_within], window).max() >= 0.3
        assert_same(crop(image, input_target, seed=seed)[1]["boxes"].any(1), is_within)
    assert (
        T.RandomIoUCrop(sampler_options=[0.99])(image, make_instances([[0, 0, 1, 1]]))[0] is image
    )  # the retries are bounded
    assert crop(image, make_instances([]))[0] is image


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ScaleJitter", [(40, 40)]),
        ("RandomShortestSize", [[20, 30, 50], 60]),
        ("RandomResize", [10, 30]),
        ("RandomZoomOut", []),
        ("RandomIoUCrop", []),
    ],
)
def test_sizes_are_distributed_as_in_torchvision(name, arguments):
    inputs = make_noise(1, *SIZE), make_boxes("XYXY")
    actual, expected = (
        np.array([getattr(lib, name)(*arguments)(*inputs)[0].shape[1:] for _ in range(400)]) for lib in (T, v2)
    )
    assert ks_2samp(actual, expected, method="asymp").pvalue.min() > 1e-3


def test_scale_jitter_takes_a_height_and_a_width():
    assert T.ScaleJitter((24, 640), (1, 1))(make_noise(3, *SIZE)).shape == (3, 24, 32)


def test_a_batch_with_different_numbers_of_instances(kernel_backend):
    pipeline = T.Compose([T.RandomIoUCrop(), T.Resize((20, 24)), T.RandAugment(), T.SanitizeBoundingBoxes()])
    images, targets = (
        [make_noise(3, *SIZE, seed=seed) for seed in range(4)],
        [make_instances(BOX_ROWS[:count]) for count in (3, 0, 4, 1)],
    )
    singles = [pipeline(*sample, seed=seed) for seed, sample in enumerate(zip(images, targets, strict=True))]
    assert_same(
        T.Batched(pipeline)(images, targets, seed=range(4)),
        (torch.stack([single_output[0] for single_output in singles]), [single_output[1] for single_output in singles]),
    )


@pytest.mark.parametrize("last_step", [T.Identity(), lambda *sample: sample])
def test_label_maps_are_stacked_and_instances_are_not(last_step):
    images, input_target = tv_tensors.Image(make_noise(2, 3, *SIZE)), make_instances(BOX_ROWS)
    batched = T.Batched(T.Compose([T.RandomResizedCrop(9), last_step]))
    for maps in (Mask(make_noise(2, *SIZE).long()), [Mask(make_noise(*SIZE))] * 2):
        result = batched(images, maps)[1]
        assert (type(result), result.shape) == (Mask, (2, 9, 9))
    _, boxes, masks = batched(images, [input_target["boxes"]] * 2, [input_target["masks"]] * 2)
    assert (type(boxes), type(masks), boxes[1].canvas_size) == (list, list, (9, 9))
    assert batched(images, KeyPoints(torch.ones(2, 5, 2), canvas_size=SIZE))[1].canvas_size == (9, 9)


def test_each_view_has_separate_targets():
    images, output_target = T.Views([T.RandomResizedCrop(30), T.RandomRotation(30)])(
        to_pil(make_noise(3, *SIZE)), make_instances(BOX_ROWS)
    )
    for image, boxes, masks in zip(images, output_target["boxes"], output_target["masks"], strict=True):
        assert boxes.canvas_size == image.size[::-1]
        assert_instances_aligned({"boxes": boxes, "masks": masks, "labels": output_target["labels"]}, 1e-3)
    for crops in (T.TenCrop(20, True), T.Compose([T.TenCrop(20, True)])):
        assert_same(crops(make_noise()), v2.TenCrop(20, True)(make_noise()))
    assert_same(T.TenCrop(3)(make_noise()), v2.TenCrop(3)(make_noise()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"boxes": BoundingBoxes(torch.ones(4, 4), format="XYXY", canvas_size=(64, 48))},
            r"'boxes' has the canvas_size \(64, 48\)",
        ),
        (
            {"boxes": BoundingBoxes(torch.ones(4, 4) / torch.arange(4), format="XYWH", canvas_size=SIZE)},
            "'boxes' must be finite",
        ),
        (
            {"boxes": BoundingBoxes(torch.ones(4, 5), format="XYXY", canvas_size=SIZE)},
            r"'boxes' must have shape \(N, 4\)",
        ),
        ({"masks": Mask(torch.ones(4, 48, 48))}, r"'masks' has the height and width \(48, 48\)"),
        ({"masks": Mask(torch.ones(3, *SIZE))}, "'masks' has 3 rows, but there are 4 boxes"),
        ({"labels": torch.ones(5)}, "'labels' has 5 rows"),
        ({"area": [1, 2]}, "'area' has 2 rows"),
    ],
)
def test_invalid_target_error_names_the_field(change, message):
    with pytest.raises(ValueError, match=message):
        T.SanitizeBoundingBoxes()(make_noise(3, *SIZE), make_instances(BOX_ROWS) | change)
    with pytest.raises(ValueError, match=r"\(sample 1\)"):
        T.Batched(T.SanitizeBoundingBoxes())(
            [make_noise(3, *SIZE)] * 2, [make_instances(BOX_ROWS), make_instances(BOX_ROWS) | change]
        )
