"""from_torchvision, against the pipelines that it converts."""

import inspect
import pickle
import warnings

import pytest
import torch
from common import MEAN, STD, assert_near, assert_same, make_noise, make_smooth_image, measure_differences, to_pil
from torch import nn
from torchvision import models, tv_tensors
from torchvision import transforms as v1
from torchvision.models import detection, optical_flow, segmentation, video
from torchvision.transforms import _presets, v2

import torchaug_ext as T

BILINEAR, BICUBIC = T.InterpolationMode.BILINEAR, T.InterpolationMode.BICUBIC


def get_batch_labels(batch):
    return batch[1]


# Arguments that make each transform deterministic, so that pixels can be compared.
DETERMINISTIC_ARGUMENTS = {
    "CenterCrop": ((20, 70),),
    "ColorJitter": ((1.2, 1.2), 0, 0, 0),
    "ConvertImageDtype": (torch.float64,),
    "FiveCrop": (9,),
    "GaussianBlur": ((3, 5), 1.5),
    "Grayscale": (3,),
    "Normalize": (MEAN, STD),
    "Pad": ((1, 2, 3, 4), 0, "reflect"),
    "RandomAdjustSharpness": (1.5, 1),
    "RandomAffine": ((10, 10), None, (1.1, 1.1), (5, 5, 2, 2), BILINEAR),
    "RandomAutocontrast": (1,),
    "RandomCrop": ((54, 68), (1, 2, 3, 4), False, 1),
    "RandomEqualize": (1,),
    "RandomGrayscale": (1,),
    "RandomHorizontalFlip": (1,),
    "RandomInvert": (1,),
    "RandomPosterize": (3, 1),
    "RandomResizedCrop": ((20, 30), (1, 1), (4 / 3, 4 / 3), BICUBIC, False),
    "RandomRotation": ((20, 20), BILINEAR, True),
    "RandomSolarize": (0.5, 1),
    "RandomVerticalFlip": (1,),
    "Resize": (30, BICUBIC, 35),
    "TenCrop": (9, True),
}
OTHER_ARGUMENTS = {
    "AugMix": (5, 2, 2, 0.5, False, BILINEAR, 9),
    "AutoAugment": (T.AutoAugmentPolicy.SVHN, BILINEAR, 9),
    "ClampBoundingBoxes": ("hard",),
    "ConvertBoundingBoxFormat": ("CXCYWH",),
    "ElasticTransform": ([9.0, 9.0], [2.0, 2.0], BILINEAR, [1.0]),
    "GaussianNoise": (0.1, 0.2, False),
    "JPEG": ((5, 9),),
    "LinearTransformation": (torch.eye(3), torch.zeros(3)),
    "RandAugment": (3, 4, 11, BILINEAR, 9),
    "RandomErasing": (0.9, (0.1, 0.2), (1, 2), "random"),
    "RandomIoUCrop": (0.4, 0.9, 0.6, 1.5, [0.2, 0.3], 7),
    "RandomPerspective": (0.2, 0.9, BILINEAR, 9),
    "RandomResize": (10, 20, BICUBIC, False),
    "RandomShortestSize": ([10, 20], 40, BICUBIC),
    "RandomZoomOut": ({tv_tensors.Image: 9, "others": 0}, (1.0, 2.0), 0.9),
    "SanitizeBoundingBoxes": (2.0, 3.0, get_batch_labels),
    "ScaleJitter": ((30, 40), (0.5, 1.5), BICUBIC),
    "SetClampingMode": ("hard",),
    "ToDtype": ({tv_tensors.Image: torch.float32, "others": None}, True),
    "TrivialAugmentWide": (11, BILINEAR, 9),
    "UniformTemporalSubsample": (2,),
}
CONTAINERS = ("Compose", "RandomApply", "RandomChoice", "RandomOrder")


def list_transform_classes(predicate):
    return [
        pytest.param(transform_class, id=f"{version}.{name}")
        for version, library in (("v1", v1), ("v2", v2))
        for name, transform_class in vars(library).items()
        if inspect.isclass(transform_class) and "__call__" in dir(transform_class) and predicate(name)
    ]


def create_transform(transform_class):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ToTensor.* is deprecated")
        return transform_class(*(DETERMINISTIC_ARGUMENTS | OTHER_ARGUMENTS).get(transform_class.__name__, ()))


@pytest.mark.parametrize(
    "transform_class", list_transform_classes(lambda name: name not in (*CONTAINERS, "Lambda", "Transform"))
)
def test_every_transform_converts_to_the_same_name_and_arguments(transform_class):
    converted, expected = (
        T.from_torchvision(create_transform(transform_class)),
        create_transform(getattr(T, transform_class.__name__)),
    )
    if transform_class is v2.ScaleJitter:
        expected.target_size = expected.target_size[::-1]
    assert type(converted) is type(expected)
    assert repr(converted) == repr(expected)


@pytest.mark.parametrize("transform_class", list_transform_classes(DETERMINISTIC_ARGUMENTS.__contains__))
def test_pixels_match(transform_class):
    image = (
        make_smooth_image()
        if transform_class.__name__ in ("RandomEqualize", "RandomPosterize")
        else make_smooth_image() / 255
    )
    torch.testing.assert_close(
        T.from_torchvision(create_transform(transform_class))(image),
        create_transform(transform_class)(image),
        rtol=0,
        atol=0.1 / 255,
    )


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_mixing_keeps_its_labels_getter(name):
    options = {"alpha": 0.3, "num_classes": 3, "labels_getter": get_batch_labels}
    assert repr(T.from_torchvision(getattr(v2, name)(**options))) == repr(getattr(T, name)(**options))


@pytest.mark.parametrize("library", [v1, v2])
def test_nested_containers_fuse_into_one_run(library):
    def build(library, sequential):
        flips = library.RandomOrder([library.RandomHorizontalFlip(), library.RandomVerticalFlip()])
        choice = library.RandomChoice([flips, library.RandomInvert()], [0.25, 0.75])
        blur = library.RandomApply(nn.ModuleList([library.GaussianBlur(3)]), 0.3)
        return library.Compose([sequential(library.Resize(20), blur), choice])

    original = build(library, nn.Sequential)
    before, converted = repr(original), T.from_torchvision(original)
    assert repr(converted) == repr(build(T, lambda *steps: T.Compose(steps)))
    assert not converted.plan(make_smooth_image()).earlier
    assert repr(original) == before


def test_native_containers_are_converted_recursively_and_keep_their_options():
    def build(library):
        return T.Batched(T.Compose([T.Views([library.Resize(4)]), T.PCALighting()], backend="torch"))

    assert repr(T.from_torchvision(build(v2))) == repr(build(T))


def test_container_of_one_transform_is_converted_recursively(monkeypatch):
    class SingleRandomApply(T.RandomApply):
        def __init__(self, transform, p):
            super().__init__([transform], p)

    monkeypatch.setattr(T, "SingleRandomApply", SingleRandomApply, raising=False)
    assert repr(T.from_torchvision(SingleRandomApply(v2.Resize(4), 0.2))) == repr(SingleRandomApply(T.Resize(4), 0.2))


def create_unconvertible_steps():
    class Resize(v2.Resize):
        def forward(self, image):
            return super().forward(image).flip(-1)

    class FlippingSequential(nn.Sequential):
        def forward(self, image):
            return super().forward(image).flip(-1)

    hooked, patched, edited_policy = v2.CenterCrop(9), v1.CenterCrop(9), v1.AutoAugment()
    hooked.register_forward_hook(lambda module, inputs, output: output.flip(-1))
    patched.forward = torch.flipud
    edited_policy.policies = [(("Invert", 1.0, None),)]
    rejected_arguments = v1.Normalize(torch.zeros(3, 1, 1), torch.ones(3, 1, 1))
    lambdas = [torch.flipud, v1.Lambda(torch.flipud), v2.Lambda(torch.flipud)]
    return [
        Resize(9),
        FlippingSequential(v2.Resize(9)),
        hooked,
        patched,
        edited_policy,
        rejected_arguments,
        nn.AvgPool2d(2),
        *lambdas,
    ]


@pytest.mark.parametrize("step", create_unconvertible_steps(), ids=lambda step: type(step).__name__)
def test_unconvertible_step_is_kept(step):
    original = v1.Compose([v1.CenterCrop(30), step, v1.RandomVerticalFlip(1)])
    converted = T.from_torchvision(original)
    assert [type(converted.transforms[0]), converted.transforms[1]] == [T.CenterCrop, step]
    assert T.from_torchvision(step) is step
    assert_same(converted(make_smooth_image() / 255), original(make_smooth_image() / 255))


def test_ten_crop_followed_by_a_stacking_lambda_matches():
    stack = v1.Lambda(lambda crops: torch.stack([v1.PILToTensor()(crop) for crop in crops]))
    original = v1.Compose([v1.CenterCrop(30), v1.TenCrop(9), stack])
    assert_same(T.from_torchvision(original)(to_pil(make_smooth_image())), original(to_pil(make_smooth_image())))


def test_list_is_rejected():
    with pytest.raises(TypeError, match="from_torchvision: pipeline must be callable"):
        T.from_torchvision([v2.Resize(4)])


def assert_near_when_unnormalized(actual, expected, preset):
    assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
    assert measure_differences(actual, expected).max() * min(getattr(preset, "std", [1])) <= 1.01


@pytest.mark.filterwarnings("ignore:Anti-alias option is always applied")
@pytest.mark.parametrize("convert_image", [to_pil, torch.clone, lambda image: image / 255, lambda image: image[None]])
@pytest.mark.parametrize(
    "preset",
    [
        models.ResNet50_Weights.IMAGENET1K_V2.transforms(),
        models.Swin_T_Weights.IMAGENET1K_V1.transforms(),
        models.ResNet18_Weights.IMAGENET1K_V1.transforms(antialias=False),
        segmentation.FCN_ResNet50_Weights.DEFAULT.transforms(),
        _presets.SemanticSegmentation(resize_size=None),
        detection.FasterRCNN_ResNet50_FPN_Weights.DEFAULT.transforms(),
    ],
    ids=lambda preset: type(preset).__name__,
)
def test_image_weights(preset, convert_image):
    image, converted = convert_image(make_smooth_image(300, 410)), T.from_torchvision(preset)
    assert (converted.plan(image).backend, converted.plan(image).earlier) == ("cpu", [])
    assert_near_when_unnormalized(converted(image), preset(image), preset)


@pytest.mark.parametrize("weights", [video.R3D_18_Weights.DEFAULT, video.MViT_V1_B_Weights.DEFAULT])
def test_video_weights(weights):
    preset, clips = weights.transforms(), make_noise(2, 4, 3, 270, 300)
    converted = pickle.loads(pickle.dumps(T.from_torchvision(preset)))
    assert_near_when_unnormalized(converted(clips), preset(clips), preset)
    assert_near_when_unnormalized(converted(clips[0]), preset(clips[0]), preset)
    assert_same(T.Batched(converted)(clips), converted(clips))


@pytest.mark.parametrize("convert_image", [to_pil, torch.clone, lambda image: image[None]])
def test_optical_flow_weights(convert_image):
    preset, frames = (
        optical_flow.Raft_Small_Weights.DEFAULT.transforms(),
        [convert_image(make_smooth_image(seed=seed)) for seed in (0, 1)],
    )
    converted = pickle.loads(pickle.dumps(T.from_torchvision(preset)))
    for actual, expected in zip(converted(*frames), preset(*frames), strict=True):
        assert type(actual) is torch.Tensor
        assert actual.is_contiguous()
        assert_near(actual, expected)
