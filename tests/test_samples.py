"""Image types, the structure of samples and batches, and containers."""

import collections
import copy
import inspect
import pickle

import numpy as np
import PIL.Image
import pytest
import torch
from common import MEAN, STD, assert_near, assert_same, make_noise, to_pil, to_unit_range, use_torch_backend
from torch import nn
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchaug_ext as T

GEOMETRY = T.Compose([T.RandomResizedCrop((20, 24)), T.RandomHorizontalFlip()])
Pair = collections.namedtuple("Pair", "image label")


def to_hwc_array(image):
    return image.permute(1, 2, 0).contiguous().numpy()


def test_each_image_type_gives_the_same_pixels_and_keeps_its_class():
    image = make_noise()
    expected, array = GEOMETRY(image, seed=1), to_hwc_array(image)
    read_only = array.copy()
    read_only.flags.writeable = False
    negative_strides = array[::-1, :, ::-1].copy()[::-1, :, ::-1]
    from_batch = torch.stack([image, image]).contiguous(memory_format=torch.channels_last)[1]
    for source, expected_class in [
        (array, torch.Tensor),
        (read_only, torch.Tensor),
        (negative_strides, torch.Tensor),
        (from_batch, torch.Tensor),
        (to_pil(image), PIL.Image.Image),
        (tv_tensors.Image(image), tv_tensors.Image),
    ]:
        result = GEOMETRY(source, seed=1)
        assert type(result) is expected_class
        assert_near(result, expected, 0)


def test_gray_images_without_a_channel_dimension():
    gray = make_noise(1, 37, 53)
    assert_same(GEOMETRY(gray[0], seed=1), GEOMETRY(gray, seed=1)[0])
    assert_same(GEOMETRY(gray[0].numpy(), seed=1), GEOMETRY(gray, seed=1))
    assert_same(T.RGB()(gray[0]), gray.expand(3, -1, -1))


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "CMYK", "P", "1", "I", "F", "I;16", "YCbCr"])
def test_pil_modes_are_preserved(mode):
    source_image = to_pil(make_noise()).convert("L" if mode == "I;16" else "RGB").convert(mode)
    result = T.RandomHorizontalFlip(1)(source_image)
    expected = source_image.transpose(PIL.Image.FLIP_LEFT_RIGHT)
    assert (result.mode, result.tobytes(), result.getpalette()) == (mode, expected.tobytes(), expected.getpalette())
    if mode != "I;16":
        assert T.RGB()(source_image).tobytes() == source_image.convert("RGB").tobytes()


def test_palette_indices_are_never_interpolated():
    labels = PIL.Image.fromarray(np.kron(np.eye(4, dtype=np.uint8) * 9, np.ones((5, 5), np.uint8))).convert("P")
    result = T.Compose([T.Resize(33), T.RandomRotation(30, "bilinear"), T.PILToTensor()])(labels)
    assert result.unique().tolist() == [0, 9]


def test_pil_images_whose_memory_cannot_be_borrowed():
    large = PIL.Image.effect_noise((2200, 2100), 60).convert("RGB")
    mapped = PIL.Image.frombuffer("L", (53, 37), make_noise(1, 37, 53).numpy().tobytes(), "raw", "L", 0, 1)
    for source_image in (large, mapped):
        assert_near(T.PILToTensor()(source_image), source_image, 0)


def test_converting_steps():
    image, source_image = make_noise(), to_pil(make_noise())
    assert (
        type(T.ToImage()(source_image))
        is type(T.ToImage()(to_hwc_array(image)))
        is type(T.ToImage()(image))
        is tv_tensors.Image
    )
    assert type(T.ToPureTensor()(tv_tensors.Image(image))) is torch.Tensor
    assert_same(T.PILToTensor()(source_image), image)
    for source in (source_image, to_hwc_array(image)):
        torch.testing.assert_close(T.ToTensor()(source), image / 255)
    assert T.ToTensor()(image) is image
    for source in (image, image / 255, to_hwc_array(image)):
        assert T.ToPILImage()(source).tobytes() == source_image.tobytes()
    assert T.ToPILImage("F")(image[:1] / 255).mode == "F"
    torch.testing.assert_close(T.Normalize(MEAN, STD)(source_image), v2.Normalize(MEAN, STD)(image / 255))
    assert T.ToDtype({tv_tensors.Image: torch.float16, "others": None})(tv_tensors.Image(image)).dtype is torch.float16


def test_structure_and_labels_pass_through():
    label, ids = torch.tensor([3, 4]), np.arange(6).reshape(3, 2)
    sample = {"pair": Pair(make_noise(), label), "meta": [None, "text", 2**60, ids], "empty": {}}
    result = GEOMETRY(sample, seed=1)
    assert_same(result["pair"].image, GEOMETRY(make_noise(), seed=1))
    assert result["pair"].label is label
    assert result["meta"][:3] == [None, "text", 2**60]
    assert result["meta"][3] is ids
    assert GEOMETRY(make_noise(), 5)[1] == 5


def test_labeled_images_of_a_sample_share_their_parameters():
    first, second = GEOMETRY(tv_tensors.Image(make_noise()), to_pil(make_noise()))
    assert_near(second, first, 0)
    small, large = T.Resize(10)(tv_tensors.Image(make_noise(3, 20, 40)), tv_tensors.Video(make_noise(2, 3, 60, 30)))
    assert (small.shape, large.shape, type(large)) == ((3, 10, 20), (2, 3, 20, 10), tv_tensors.Video)


def test_batches_are_stacked_if_sizes_match_and_lists_otherwise():
    images, labels = [make_noise(3, 20, 30), make_noise(3, 40, 30)], torch.tensor([1, 2])
    batch, same_labels = T.Batched(GEOMETRY)(images, labels)
    assert batch.shape == (2, 3, 20, 24)
    assert same_labels is labels
    assert [image.shape for image in T.Batched(T.Resize(10))(images)] == [(3, 10, 15), (3, 13, 10)]
    assert T.Batched(T.Identity())([make_noise(), make_noise()]).shape == (2, 3, 37, 53)
    assert [source_image.size for source_image in T.Batched(GEOMETRY)([to_pil(image) for image in images])] == [
        (24, 20)
    ] * 2
    assert_same(
        T.Batched(GEOMETRY)(np.stack([to_hwc_array(make_noise())] * 2), seed=[1, 2])[1], GEOMETRY(make_noise(), seed=2)
    )


@pytest.mark.parametrize("middle_step", [T.Identity(), T.Lambda(lambda x: x), T.RandomApply([T.Lambda(lambda x: x)])])
def test_batch_nesting_is_preserved(middle_step):
    batched, images, labels = (
        T.Batched(T.Compose([GEOMETRY, middle_step, T.ColorJitter(0.5)])),
        make_noise(4, 3, 30, 30),
        torch.arange(4),
    )
    expected = T.Batched(
        T.Compose(
            [GEOMETRY, T.ColorJitter(0.5)]
            if not isinstance(middle_step, T.RandomApply)
            else batched.pipeline.transforms
        )
    )(images, seed=1)
    assert_same(
        batched({"image": images, "label": labels, "epoch": 7}, seed=1),
        {"image": expected, "label": labels, "epoch": 7},
    )
    assert_same(batched([images, labels], seed=1), [expected, labels])
    assert_same(batched(list(zip(images, range(4), strict=True)), seed=1), list(zip(expected, range(4), strict=True)))
    targets = [{"ids": list(range(count))} for count in range(4)]
    batch, same_targets = batched(images, targets, seed=1)
    assert_same(batch, expected)
    assert same_targets == targets


def test_batch_can_mix_image_types_and_channel_counts():
    images = [
        to_pil(make_noise()),
        to_pil(make_noise(1, 30, 30)),
        make_noise(),
        to_hwc_array(make_noise()),
        make_noise(dtype=torch.float32),
        to_pil(make_noise()).convert("P"),
    ]
    train = T.presets.resnet_train(16)
    batch = T.Batched(train, memory_format=torch.channels_last)(images, seed=range(6))
    assert_same(batch, torch.stack([train(image, seed=seed) for seed, image in enumerate(images)]))
    assert batch.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("middle_step", [T.Lambda(lambda x: x), T.RandomApply([abs]), T.ClampKeyPoints()])
def test_to_tensor_scales_an_array_that_an_earlier_step_converted(middle_step):
    for steps in ([T.RandomInvert(0), middle_step], [T.ClampKeyPoints()]):
        batch = T.Batched(T.Compose([*steps, T.ToTensor()]))([to_hwc_array(make_noise())] * 4)
        torch.testing.assert_close(batch[3], make_noise() / 255)


def test_external_callables_run_once_per_selected_sample():
    calls = []

    def record_call(image, label):
        calls.append((label, type(image)))
        return image, label + 10

    source_images = [to_pil(make_noise())] * 40
    pipeline = T.Compose(
        [GEOMETRY, record_call, T.PILToTensor(), T.RandomApply([record_call]), T.RandomApply([T.Grayscale()])]
    )
    _, labels = T.Batched(pipeline)(source_images, [0] * 40, seed=1)
    assert calls[:40] == [(0, PIL.Image.Image)] * 40
    assert 10 < labels.count(20) == calls.count((10, torch.Tensor)) == len(calls) - 40 < 30


def test_callable_can_create_the_image_and_receives_arrays_unconverted():
    assert T.Compose([lambda side: make_noise(3, side, side), T.Pad(1)])(5).shape == (3, 7, 7)
    assert T.Compose([lambda array: array[::2].copy(), T.Pad(1)])(to_hwc_array(make_noise(3, 8, 8))).shape == (3, 6, 10)


class Darken(T.Transform):
    def make_params(self, flat_inputs):
        return {"gain": torch.rand(())}

    def transform(self, inpt, params):
        return inpt * params["gain"]


class DoublePad(T.Pad):
    def forward(self, image):
        return super().forward(super().forward(image))


def test_subclasses_written_for_torchvision_work():
    image, pipeline = make_noise(dtype=torch.float32), T.Compose([Darken(), DoublePad(1)])
    assert pipeline(image).shape == (3, 41, 57)
    assert_same(T.Batched(pipeline)([image, image], seed=[1, 2])[1], pipeline(image, seed=2))
    with pytest.raises(TypeError, match="Override draw"):
        type("Custom", (T.PCALighting,), {"make_params": lambda self, inputs: {}})


def test_edits_take_effect_on_the_next_call():
    inner = T.Compose([T.CenterCrop(8)])
    pipeline = T.Compose([inner])
    assert pipeline(make_noise()).shape == (3, 8, 8)
    inner.transforms[0].size = 6
    assert pipeline(make_noise()).shape == (3, 6, 6)
    inner.transforms.append(T.Pad(1))
    assert pipeline(make_noise()).shape == (3, 8, 8)
    pipeline.transforms[0] = T.Grayscale()
    assert pipeline(make_noise()).shape == (1, 37, 53)
    pipeline.transforms[0].num_output_channels = 3
    pipeline.backend = "torch"
    assert pipeline.plan(make_noise()).backend == "torch"


def test_modules_in_a_container_are_its_children():
    pipeline = T.Compose([T.ToDtype(torch.float32), lambda x: x])
    pipeline.transforms.append(T.RandomApply(nn.ModuleList([nn.Conv2d(3, 3, 1)]), 1))
    assert list(pipeline.state_dict()) == ["2.0.weight", "2.0.bias"]
    assert not pipeline.eval().transforms[2].transforms[0].training
    assert pipeline(make_noise()).requires_grad


def test_views_share_earlier_steps_and_have_independent_parameters():
    views = T.Compose([T.Resize(30), T.Views([GEOMETRY, GEOMETRY, T.Identity()]), T.RandomInvert(1)])
    (first, second, global_view), label = views(make_noise(), 4, seed=1)
    assert label == 4
    assert not torch.equal(first, second)
    assert_same(global_view, 255 - T.Resize(30)(make_noise()))
    assert [step.op for step in views.plan(make_noise()).steps()].count(T.Op.LOAD) == 1
    batches = T.Batched(views)([make_noise(seed=1), make_noise()], seed=[0, 1])
    assert_same([batch[1] for batch in batches], [first, second, global_view])


def test_view_may_contain_an_external_callable():
    fused = T.Views([T.Compose([GEOMETRY, T.RandomInvert(1), T.ColorJitter(0.5)]), GEOMETRY])
    mixed = T.Views([T.Compose([GEOMETRY, lambda image: 255 - image, T.RandomInvert(0), T.ColorJitter(0.5)]), GEOMETRY])
    assert_same(T.Batched(mixed)([make_noise()] * 3, seed=1), T.Batched(fused)([make_noise()] * 3, seed=1))


def test_plans_list_their_steps_and_back_end():
    train = T.presets.resnet_train()
    text = str(train.plan(make_noise(), seed=1))
    assert all(name in text for name in ("crop(", "resize(height=224", "contrast(", "normalize(", "3x224x224 float32"))
    assert train.plan(make_noise()).backend == "cpu"
    assert use_torch_backend(train).plan(make_noise()).backend == train.plan(make_noise().to("meta")).backend == "torch"
    assert "call Lambda" in str(T.Compose([GEOMETRY, T.Lambda(abs), T.Pad(1)]).plan(make_noise()))


def test_gradients_flow_through_the_torch_back_end():
    image = make_noise(3, 6, 7, dtype=torch.float64).mul(0.4).add(0.3).requires_grad_()
    pipeline = T.Compose(
        [
            T.RandomResizedCrop(4),
            T.RandomHorizontalFlip(),
            T.ColorJitter(0.1, 0.1, 0.1),
            T.Pad(1),
            T.Normalize(MEAN, STD),
        ]
    )
    assert torch.autograd.gradcheck(lambda x: pipeline(x, seed=2), image)
    assert T.Batched(pipeline)(image.float()[None]).requires_grad
    with torch.no_grad():
        assert pipeline.plan(image.detach().float().requires_grad_()).backend == "cpu"


def test_device_option_moves_the_inputs():
    pipeline = T.Compose(
        [GEOMETRY, T.Compose([T.ColorJitter(0.4, 0.4), T.ToDtype(torch.float16, scale=True)], device="meta")]
    )
    image, label = pipeline(to_pil(make_noise()), torch.tensor(1))
    assert (image.device.type, label.device.type, image.shape, image.dtype) == (
        "meta",
        "meta",
        (3, 20, 24),
        torch.float16,
    )
    assert T.Batched(pipeline)([make_noise(), make_noise()]).is_meta


@pytest.mark.parametrize("dtype", [torch.float64, torch.int16, torch.uint16, torch.int32])
def test_other_dtypes_match_the_float_result(dtype):
    pipeline = T.Compose([GEOMETRY, T.Pad(2, padding_mode="reflect"), T.ColorJitter(0.3, 0.3, 0.3, 0.1)])
    result = pipeline(T.ToDtype(dtype, scale=True)(make_noise(dtype=torch.float32)), seed=1)
    assert result.dtype is dtype
    assert_near(T.ToDtype(torch.float32, scale=True)(result), pipeline(to_unit_range(make_noise()), seed=1), 0.1)


REQUIRED_ARGUMENTS = {
    "size": 8,
    "padding": 1,
    "bits": 3,
    "threshold": 0.5,
    "sharpness_factor": 2,
    "degrees": 9,
    "kernel_size": 3,
    "mean": MEAN,
    "std": STD,
    "dtype": torch.float32,
    "transforms": [T.Pad(1)],
    "transform": T.Pad(1),
    "min_size": 8,
    "max_size": 12,
    "target_size": 8,
    "format": "XYWH",
    "table": range(256),
}
FUSED_CLASSES = [
    transform_class
    for transform_class in map(T.__dict__.get, T.__all__)
    if inspect.isclass(transform_class)
    and issubclass(transform_class, T.Transform)
    and transform_class.draw is not T.Transform.draw
    and transform_class is not T.Collate
]


@pytest.mark.parametrize("transform_class", FUSED_CLASSES)
def test_every_transform_prints_pickles_and_keeps_torchvisions_signature(transform_class):
    parameters = inspect.signature(transform_class).parameters
    transform = transform_class(
        **{
            name: REQUIRED_ARGUMENTS[name]
            for name, parameter in parameters.items()
            if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        }
    )
    assert isinstance(transform, nn.Module)
    assert all(
        f"{name}=" in repr(transform)
        for name in parameters
        if name
        not in ("transform", "transforms", "options", "device", "backend", "memory_format", "p", "sampler_options")
    )
    image = make_noise(2, 3, 12, 12, dtype=torch.float32)[
        0 if transform_class in (T.ToPILImage, T.Asymmetric) else slice(None)
    ]
    sample = (image, torch.eye(2))
    expected = transform(*sample, seed=1)
    for transform_copy in (pickle.loads(pickle.dumps(transform)), copy.deepcopy(transform)):
        assert repr(transform_copy) == repr(transform)
        assert_same(
            *(
                to_unit_range(result[0][0] if transform_class in (T.Views, T.FiveCrop, T.TenCrop) else result[0])
                for result in (transform_copy(*sample, seed=1), expected)
            )
        )
    if hasattr(v2, transform_class.__name__):
        reference_parameters = inspect.signature(getattr(v2, transform_class.__name__)).parameters
        assert [name for name in parameters if name in reference_parameters] == list(reference_parameters)
        assert all(
            parameters[name].default == getattr(parameter.default, "value", parameter.default)
            or parameters[name].default == parameter.default
            for name, parameter in reference_parameters.items()
        )


def test_every_public_name_of_torchvision_is_exported():
    assert [name for name in dir(v2) if not name.startswith("_") and name not in T.__all__] == []


@pytest.mark.parametrize(
    "transform",
    [
        T.ElasticTransform(9.0, 2.0),
        T.ScaleJitter((20, 20), (0.5, 2)),
        T.RandomZoomOut(p=1),
        T.RandomResize(9, 30),
        T.RandomShortestSize([9, 12, 20]),
    ],
)
def test_torchvisions_other_transforms_are_seeded_and_batched(transform):
    pipeline, state = (T.Compose([T.RandomHorizontalFlip(), transform, T.CenterCrop(20)]), torch.get_rng_state())
    batch = T.Batched(pipeline)([make_noise()] * 6, seed=range(6))
    assert_same(batch[4], pickle.loads(pickle.dumps(pipeline))(make_noise(), seed=4))
    assert len(batch.unique(dim=0)) > 2
    assert_same(transform(to_hwc_array(make_noise()), seed=1), transform(make_noise(), seed=1))
    assert_same(torch.get_rng_state(), state)


def test_five_crop_returns_five_batches():
    crops = T.Batched(T.Compose([T.Resize(20), T.FiveCrop(8)]))(make_noise(2, 3, 30, 30))
    assert [crop.shape for crop in crops] == [(2, 3, 8, 8)] * 5


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_a_pil_image_in_several_blocks(mode):
    image = make_noise(len(mode), 4500 if mode == "L" else 1100, 4000)
    crop = T.RandomResizedCrop(50, interpolation="nearest-exact" if mode == "RGBA" else "bilinear")
    for transform in (crop, T.RandomVerticalFlip(1)):
        result = transform(to_pil(image).copy(), seed=1)
        assert result.mode == mode
        assert_same(T.PILToTensor()(result), transform(image, seed=1))
