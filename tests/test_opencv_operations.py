"""The operations that users of Albumentations and YOLO expect, against OpenCV and NumPy."""

import collections
import itertools

import cv2
import numpy as np
import pytest
import torch
from common import (
    assert_near,
    assert_same,
    make_noise,
    make_smooth_image,
    measure_differences,
    sample_steps,
    to_pil,
    use_torch_backend,
)
from torchvision import tv_tensors

import torchaug_ext as T

SIZE = (37, 53)


def to_array(image):
    return image.permute(1, 2, 0).contiguous().numpy()


def to_tensor(array):
    return torch.from_numpy(np.atleast_3d(array).copy()).permute(2, 0, 1)


def run_everywhere(transform, image):
    """Yields the results of eager mode, of a traced program, and of the torch back end."""
    yield transform(image, seed=0)
    yield T.Batched(transform)([image] * 3, seed=0)[2]
    yield use_torch_backend(transform)(image, seed=0)


@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize("is_shared", [False, True])
def test_lookup_tables_are_exact(kernel_backend, channels, is_shared):
    image, tables = make_noise(channels, *SIZE), make_noise(1 if is_shared else channels, 256, seed=1)
    expected = tables.expand(channels, -1).gather(1, image.flatten(1).long()).view_as(image)
    for result in run_everywhere(T.LookupTable(tables), image):
        assert_same(result, expected)
    for result in run_everywhere(T.LookupTable(tables), image / 255):
        assert_near(result, expected, 0.02)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_curves_match_their_formulas(kernel_backend, dtype):
    image = make_noise() if dtype is torch.uint8 else torch.rand(3, *SIZE)
    unit = image / 255 if dtype is torch.uint8 else image
    for transform, expected in (
        (T.RandomGamma((0.8, 0.8), 1), unit**0.8),
        (T.RandomGamma((2.2, 2.2), 1), unit**2.2),
        (T.RandomBrightnessContrast((-0.3, -0.3), (1.7, 1.7), 1), (1.7 * unit - 0.3).clamp(0, 1)),
    ):
        for result in run_everywhere(transform, image):
            assert_near(result, expected, 0.51)


@pytest.mark.parametrize("parameters", [(0.1, 1.6, 0.7, 0, 0), (-0.3, 1, 1, 0.2, -0.1), (0, 0.4, 1.4, -0.1, 0.1)])
def test_hsv_matches_opencvs_float_conversion(kernel_backend, parameters):
    hue, saturation_gain, value_gain, saturation_shift, value_shift = parameters
    image = make_noise(dtype=torch.float32)
    image[:, :3] = image[:1, :3]  # gray
    h, s, v = cv2.split(cv2.cvtColor(to_array(image), cv2.COLOR_RGB2HSV))
    s = np.where(s > 0, (s * saturation_gain + saturation_shift).clip(0, 1), 0)
    hsv = cv2.merge([(h + 360 * hue) % 360, s, (v * value_gain + value_shift).clip(0, 1)])
    expected = to_tensor(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))
    transform = T.RandomHSV(*((value, value) for value in parameters))
    for result in run_everywhere(transform, image):
        assert_near(result, expected, 0.05)
    for result in run_everywhere(transform, (image * 255).round().byte()):
        assert measure_differences(result, expected).mean() < 0.4
    assert_near(transform(image[:1]), (image[:1] * value_gain + value_shift).clamp(0, 1))


@pytest.mark.parametrize("gains", [(1, 1), (0, 1), (1, 0), (0.3, 0.6), (1.7, 1.4), (2.8, 2.8), (0.2, 7.9), (30, 0.2)])
def test_hsv_gains_of_uint8_match_opencv_for_every_color(kernel_backend, gains):
    high, low = torch.meshgrid(*[torch.arange(256)] * 2, indexing="ij")
    image = torch.stack([high, (high + 2 * low) // 3, low]).byte()
    h, s, v = cv2.split(cv2.cvtColor(to_array(image / 255), cv2.COLOR_RGB2HSV))
    hsv = cv2.merge([h, (s * gains[0]).clip(0, 1), (v * gains[1]).clip(0, 1)])
    transform = T.RandomHSV((0, 0), *((gain, gain) for gain in gains))
    assert_near(transform(image), to_tensor(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)))


@pytest.mark.parametrize(
    ("mode", "border"),
    [
        ("edge", cv2.BORDER_REPLICATE),
        ("reflect", cv2.BORDER_REFLECT_101),
        ("symmetric", cv2.BORDER_REFLECT),
        ("wrap", cv2.BORDER_WRAP),
    ],
)
def test_warp_borders_match_opencv(kernel_backend, mode, border):
    image, mask = make_smooth_image(*SIZE), tv_tensors.Mask(make_noise(*SIZE) // 16)
    transform = T.RandomAffine((25, 25), scale=(0.3, 0.3), interpolation="bilinear", padding_mode=mode)
    matrix = cv2.getRotationMatrix2D((26, 18), -25, 0.3)
    expected = to_tensor(cv2.warpAffine(to_array(image), matrix, SIZE[::-1], borderMode=border))
    for result in run_everywhere(transform, image):
        assert (measure_differences(result, expected) > 1.5).float().mean() <= (0.06 if mode == "wrap" else 0)
    if mode != "edge":
        expected = cv2.warpAffine(mask.numpy(), matrix, SIZE[::-1], flags=cv2.INTER_NEAREST, borderMode=border)
        assert (transform(image, mask)[1].numpy() != expected).mean() < 0.01
    assert_same(transform(image[:, :1, :1]), image[:, :1, :1])


@pytest.mark.parametrize("size", [1, 3, 5, 7, 9, 15])
@pytest.mark.parametrize("shape", [(3, *SIZE), (1, 2, 70), (5, 40, 3)])
def test_median_matches_opencv(kernel_backend, size, shape):
    image = make_noise(*shape)
    expected = torch.from_numpy(np.stack([cv2.medianBlur(plane, size) for plane in image.numpy()]))
    for convert in (lambda levels: levels, lambda levels: levels / 7 - 9):
        for result in run_everywhere(T.MedianBlur(size, 1), convert(image)):
            assert_same(result, convert(expected))


class Filter2D(T.Transform):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def draw(self, draw):
        draw.filter_2d(self.kernel)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("size", [SIZE, (2, 3)])
def test_2d_filters_match_opencv(kernel_backend, dtype, size):
    image, sparse = make_noise(3, *size, dtype=dtype), np.random.default_rng(0).integers(0, 3, (3, 7)) / 25
    sharpening = np.full((3, 3), -0.25) + np.diag([0, 3.125, 0])
    for transform, kernel in (
        (Filter2D(sparse.tolist()), sparse),
        (T.Sharpen((0.25, 0.25), (0.5, 0.5), 1), sharpening),
        (T.MotionBlur(5, (45, 45), p=1), np.diag([0, 1, 1, 1, 0]) / 3),
        (T.MotionBlur(5, (90, 90), (1, 1), p=1), np.array([[0], [0], [1], [1], [1]]) / 3),
    ):
        unit = to_array(make_noise(3, *size) / 255)
        expected = to_tensor(cv2.filter2D(unit, -1, kernel)).clamp(0, 1)
        for result in run_everywhere(transform, image):
            assert_near(result, expected, 0.51 if dtype is torch.uint8 else 0.01)
    with pytest.raises(ValueError, match=r"odd number of rows of one odd length, got the lengths \[2\]"):
        Filter2D([[1, 2]])(image)


@pytest.mark.parametrize("clip_limit", [0, 1.5, 4, 40])
@pytest.mark.parametrize(("size", "grid"), [((96, 128), (8, 8)), ((96, 131), (4, 6)), ((5, 7), (8, 8)), (SIZE, (1, 1))])
def test_clahe_matches_opencv(kernel_backend, clip_limit, size, grid):
    image, clahe = make_smooth_image(*size), cv2.createCLAHE(clip_limit, grid[::-1])
    transform = T.CLAHE((clip_limit, clip_limit), grid, 1)
    for result in run_everywhere(transform, image[:1]):
        errors = measure_differences(result, to_tensor(clahe.apply(image[0].numpy())))
        assert errors.max() <= 1.001
        assert errors.mean() < 0.05
    lab = cv2.cvtColor(to_array(image), cv2.COLOR_RGB2Lab)
    lab[..., 0] = clahe.apply(lab[..., 0])
    for result in (
        *run_everywhere(transform, image),
        transform(image / 255),
        transform(image.expand(2, -1, -1, -1))[1],
    ):
        assert measure_differences(result, to_tensor(cv2.cvtColor(lab, cv2.COLOR_Lab2RGB))).mean() < 0.5


def test_box_blur_matches_opencv(kernel_backend):
    for side in (1, 3, 7):
        expected = to_tensor(cv2.blur(to_array(make_noise()), (side, side)))
        for result in run_everywhere(T.BoxBlur(side, 1), make_noise()):
            assert_near(result, expected, 1)
    assert {len(steps[0].parameters) for steps in sample_steps(T.BoxBlur(p=1), make_noise(), 50)} == {8, 12, 16}


@pytest.mark.parametrize(("transform", "count"), [(T.RandomD4(), 8), (T.RandomRotate90(), 4), (T.RandomTranspose(), 2)])
def test_symmetries_are_exact_for_every_target(kernel_backend, transform, count):
    image = make_noise()
    turns = [image.rot90(turn, (1, 2)) for turn in range(4)]
    symmetries = [image, image.mT] if count == 2 else turns + [each.flip(-1) for each in turns] * (count == 8)
    marked = torch.zeros(SIZE, dtype=torch.int64)
    marked[5, 9], marked[8, 20] = 1, 2
    targets = (
        tv_tensors.Mask(marked),
        tv_tensors.KeyPoints([[9.0, 5], [20, 8]], canvas_size=SIZE),
        tv_tensors.BoundingBoxes([[9.0, 5, 10, 6]], format="XYXY", canvas_size=SIZE),
        T.Flow(torch.tensor([11.0, 3]).view(2, 1, 1).expand(2, *SIZE)),
    )
    batch, seen = T.Batched(transform)([image] * 40, seed=range(40)), set()
    for seed in range(40):
        result, mask, points, boxes, flow = transform(image, *targets, seed=seed)
        seen.add([torch.equal(result, each) for each in symmetries].index(True))
        assert_same(batch[seed], result)
        assert_same(T.PILToTensor()(transform(to_pil(image), seed=seed)), result)
        assert [mask[y, x] for x, y in points.long()] == [1, 2]
        assert_same(boxes[0], torch.cat([points[0], points[0] + 1]))
        assert_same(flow, (points[1] - points[0]).view(2, 1, 1).expand_as(flow))
    assert len(seen) == count


def test_coarse_dropout_erases_rectangles_of_the_requested_sizes():
    samples = sample_steps(T.CoarseDropout((1, 3), (0.25, 0.5), (0.1, 0.2), p=1), make_noise(3, 40, 100), 300)
    assert set(map(len, samples)) == {1, 2, 3}
    top, left, height, width, _ = np.array([step.parameters for steps in samples for step in steps]).T
    assert (height.min(), height.max(), width.min(), width.max()) == (10, 19, 10, 19)
    assert (top.min(), (top + height).max(), (left + width).max()) == (0, 40, 100)


def test_some_of_draws_uniform_subsets_in_order():
    transform = T.SomeOf([T.RandomPosterize(bits, 1) for bits in range(4)], 2)
    counts = collections.Counter(
        tuple(step.parameters[0] for step in steps) for steps in sample_steps(transform, make_noise(), 3000)
    )
    assert set(counts) == set(itertools.combinations(range(4), 2))
    assert 420 < min(counts.values()) <= max(counts.values()) < 580


def test_min_visibility_accumulates_over_steps():
    boxes = tv_tensors.BoundingBoxes(
        [[0.0, 15, 40, 25], [15, 15, 25, 25], [0, 0, 1, 1]], format="XYXY", canvas_size=(40, 40)
    )
    steps = [T.CenterCrop(32), T.SanitizeBoundingBoxes(), lambda sample: sample, T.Resize(64), T.CenterCrop(32)]
    for threshold, expected in ((0.4, [1, 2]), (0.41, [2])):
        pipeline = T.Compose([*steps, T.SanitizeBoundingBoxes(min_visibility=threshold)])
        assert pipeline({"boxes": boxes, "labels": torch.tensor([1, 2, 3])})["labels"].tolist() == expected
