"""torchvision's ways to extend a transform: kernels, tensor subclasses, hooks and overridden methods."""

import collections
import copy
import importlib
import inspect
import pickle
import threading

import pytest
import torch
from common import assert_near, assert_same, make_noise, make_smooth_image
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import torchaug_ext as T

IMAGE = make_noise(3, 40, 60)


class Intrinsics(tv_tensors.TVTensor):
    pass


class Depth(tv_tensors.Image):
    pass


class Unregistered(tv_tensors.TVTensor):
    pass


@F.register_kernel("horizontal_flip", Intrinsics)
def flip_intrinsics(intrinsics):
    return tv_tensors.wrap(-intrinsics, like=intrinsics)


@F.register_kernel(F.invert, Depth)
def keep_depth(depth):
    return depth


def test_registered_kernels_run_as_in_torchvision():
    sample = tv_tensors.Image(IMAGE), Depth(IMAGE[:1]), torch.eye(3).as_subclass(Intrinsics)
    actual, expected = (
        library.Compose(
            [
                library.RandomHorizontalFlip(1),
                library.CenterCrop(20),
                library.RandomInvert(1),
                library.RandomPosterize(3, 1),
            ]
        )
        for library in (T, v2)
    )
    for _ in range(4):
        assert_same(actual(*sample), expected(*sample))
        assert list(map(type, actual(*sample))) == list(map(type, sample))
        assert_same(actual(sample[1]), expected(sample[1]))
    assert_same(actual.transforms[0](sample[2]), -torch.eye(3))
    plan = str(actual.plan(sample[1]))
    assert "call RandomInvert, unfused: Depth has registered kernels" in plan
    assert "flip(" in plan
    assert "posterize(" in plan


def test_a_class_without_kernels_is_an_error_only_under_geometric_steps():
    value = torch.eye(3).as_subclass(Unregistered)
    assert T.RandomInvert(1)(IMAGE, value)[1] is value
    with pytest.raises(TypeError, match="Resize: cannot move the TVTensor subclass Unregistered"):
        T.Resize(8)(IMAGE, value)


class CopiesSource:
    @classmethod
    def wrap(cls, tensor, like, **options):
        result = super().wrap(tensor, like, **options)
        result.source = like.source
        return result


class SourcedImage(CopiesSource, tv_tensors.Image):
    pass


class SourcedMask(CopiesSource, tv_tensors.Mask):
    pass


class SourcedBoxes(CopiesSource, tv_tensors.BoundingBoxes):
    pass


@pytest.mark.skipif(not hasattr(tv_tensors.TVTensor, "wrap"), reason="this torchvision has no wrap to override")
def test_subclasses_keep_their_metadata():
    def make_sample(source):
        boxes = SourcedBoxes([[1.0, 2, 30, 20]], format="XYXY", canvas_size=(40, 60))
        sample = SourcedImage(IMAGE), SourcedMask(IMAGE[0]), boxes
        for value in sample:
            value.source = source
        return sample

    actual, expected = (library.Compose([library.RandomVerticalFlip(1), library.Pad(2)]) for library in (T, v2))
    for _ in range(4):
        results = actual(*make_sample("a"))
        assert_same(results, expected(*make_sample("a")))
        assert list(map(vars, results)) == list(map(vars, expected(*make_sample("a"))))
    columns = T.Batched(actual)(*map(list, zip(*map(make_sample, "abc"), strict=True)))
    assert [[value.source for value in column] for column in columns] == [["a", "b", "c"]] * 3


@pytest.mark.parametrize("container", [T.Compose, lambda steps: T.RandomApply(steps, 1), T.Views])
def test_hooks_are_called_and_change_no_random_value(container):
    crop = T.RandomResizedCrop(T.Arg("size"))
    pipeline = T.Compose([T.RandomHorizontalFlip(), container([crop]), T.ColorJitter(0.4)])
    batched, calls = T.Batched(pipeline), []
    expected = batched([IMAGE] * 3, seed=[1, 2, 3], size=8)
    expected_sample = pipeline(IMAGE, seed=5, size=8)
    handles = [
        crop.register_forward_pre_hook(lambda module, inputs: calls.append(inputs[0].shape)),
        crop.register_forward_hook(lambda module, inputs, output: calls.append(output.shape)),
    ]
    assert_same(batched([IMAGE] * 3, seed=[1, 2, 3], size=8), expected)
    assert_same(pipeline(IMAGE, seed=5, size=8), expected_sample)
    assert calls == [(3, 40, 60), (3, 8, 8)] * 4
    assert "call RandomResizedCrop, unfused: it has a forward hook" in str(pipeline.plan(IMAGE, size=8))
    for handle in handles:
        handle.remove()
    assert "unfused" not in str(pipeline.plan(IMAGE, size=8))


def test_hooks_can_replace_values_on_containers_and_batch_steps():
    inner, mixup = T.Compose([T.CenterCrop(8)]), T.MixUp(num_classes=3)
    pipeline = T.Batched(T.Compose([inner, mixup]))
    expected_images, expected_labels = pipeline([255 - IMAGE, IMAGE], [0, 2], seed=1)
    inner.register_forward_pre_hook(lambda module, inputs: (255 - inputs[0], inputs[1]))
    mixup.register_forward_hook(lambda module, inputs, output: (output[0], output[1] * 2))
    assert_same(pipeline([IMAGE, 255 - IMAGE], [0, 2], seed=1), (expected_images, expected_labels * 2))


class InvertingCall(T.RandomCrop):
    def __call__(self, image):
        return 255 - super().__call__(image)


class NoisyForward(T.RandomCrop):
    def forward(self, image):
        return super().forward(image) + torch.rand(1)


class ForwardOnly(T.Transform):
    def forward(self, image):
        return torch.nn.functional.dropout(image + torch.randn_like(image), 0.5) * torch.randperm(9)[0].exp()


class RandomParameters(T.Transform):
    def make_params(self, flat_inputs):
        return {"values": [torch.rand(1) + torch.randint(9, (1,)) + torch.empty(1).normal_() for _ in range(20)]}

    def transform(self, inpt, params):
        return inpt + sum(params["values"]) + torch.distributions.Beta(1.0, 2.0).sample()


def test_an_overridden_call_is_called():
    assert_same(T.Compose([InvertingCall(8)])(IMAGE, seed=1), 255 - T.RandomCrop(8)(IMAGE, seed=1))


@pytest.mark.parametrize("transform", [NoisyForward(8), ForwardOnly(), RandomParameters()], ids=type)
def test_seed_controls_overrides_without_advancing_the_default_generator(transform):
    image, state = IMAGE / 255, torch.get_rng_state()
    expected = transform(image, seed=2)
    assert not torch.equal(expected, transform(image, seed=3))
    assert_same(T.Compose([transform])(image, seed=2), expected)
    assert_same(T.Batched(transform)([image] * 3, seed=[1, 2, 3])[1], expected)
    assert_same(pickle.loads(pickle.dumps(transform))(image, seed=2), expected)
    assert_same(torch.get_rng_state(), state)


@pytest.mark.parametrize("transform", [NoisyForward(8), RandomParameters()], ids=type)
def test_seed_is_reproducible_while_another_thread_uses_the_generator(transform):
    image, stop = IMAGE / 255, threading.Event()
    expected = transform(image, seed=2)

    def sample_until_stopped():
        while not stop.is_set():
            torch.rand(64)

    thread = threading.Thread(target=sample_until_stopped)
    thread.start()
    try:
        results = [transform(image, seed=2) for _ in range(20)]
    finally:
        stop.set()
        thread.join()
    assert_same(results, [expected] * 20)


def build_subclassed_pipeline(library):
    class TopLeftCrop(library.RandomCrop):
        def make_params(self, flat_inputs):
            return super().make_params(flat_inputs) | {"top": 0, "left": 1}

    class CountingPad(library.Pad):
        def transform(self, inpt, params):
            return super().transform(inpt, params) + self._fill["others"]

    return library.Compose([TopLeftCrop(20, 2), library.RandomVerticalFlip(1), CountingPad(1, 3)])


def test_overridden_make_params_and_transform_run_as_in_torchvision():
    pipeline, expected = build_subclassed_pipeline(T), build_subclassed_pipeline(v2)(IMAGE)
    assert_same([pipeline(IMAGE) for _ in range(4)], [expected] * 4)
    assert_same(T.Batched(pipeline)([IMAGE.permute(1, 2, 0).numpy()] * 3)[2], expected)
    assert "call TopLeftCrop, unfused: it overrides make_params" in str(pipeline.plan(IMAGE))
    pipeline.transforms[0].size = T.Uniform(8, 9)
    with pytest.raises(TypeError, match="needs torchvision's RandomCrop to run unfused, but it takes no distribution"):
        pipeline(IMAGE)


def test_a_method_that_is_assigned_later_takes_effect():
    rotation = T.RandomRotation(0)
    pipeline = T.Compose([rotation])
    assert_same(pipeline(IMAGE), IMAGE)
    rotation.make_params = lambda flat_inputs: {"angle": 180}
    assert_same(pipeline(IMAGE), IMAGE.flip(-2, -1))


REQUIRED_ARGUMENTS = {
    "size": 16, "padding": (1, 2, 3, 4), "degrees": 20, "kernel_size": (3, 5), "mean": [0.5], "std": [0.2], "bits": 4,
    "threshold": 0.5, "sharpness_factor": 2, "dtype": torch.float64, "target_size": (30, 30), "min_size": 20,
    "max_size": 30, "format": "XYWH",
}  # fmt: skip
OPTIONAL_ARGUMENTS = {
    "ColorJitter": {"brightness": 0.3, "hue": 0.1},
    "RandomAffine": {"shear": (0, 9, -5, 5), "translate": (0.1, 0.2)},
    "RandomCrop": {"padding": (1, 2, 3, 4)},
    "RandomErasing": {"value": "random", "p": 1},
    "MixUp": {"num_classes": 3},
    "CutMix": {"num_classes": 3},
}
FUSED_COUNTERPART_NAMES = [name for name in T.__all__ if getattr(getattr(T, name), "_counterpart_class", None)]


@pytest.mark.filterwarnings("ignore:.*ToTensor.* is deprecated", "ignore:.*currently passing through")
@pytest.mark.parametrize("name", FUSED_COUNTERPART_NAMES)
def test_every_counterpart_has_torchvisions_methods(name):
    parameters = inspect.signature(getattr(v2, name)).parameters
    arguments = {
        key: REQUIRED_ARGUMENTS[key] for key, parameter in parameters.items() if parameter.default is parameter.empty
    }
    arguments |= OPTIONAL_ARGUMENTS.get(name, {})
    boxes = tv_tensors.BoundingBoxes([[5.0, 5, 40, 30]], format="XYXY", canvas_size=(40, 60))
    sample = (
        make_smooth_image(40, 60) / 255,
        *([{"boxes": boxes, "labels": torch.ones(1)}] if "Box" in name or "IoU" in name else []),
    )
    sample = (torch.rand(2, 3, 9, 9), torch.tensor([0, 2])) if "Mix" in name and name != "AugMix" else sample
    results = []
    for library in (T, v2):
        subclass = type("Subclass", (getattr(library, name),), {"check_inputs": lambda self, inputs: None})
        transform = subclass(**arguments)
        if library is T:
            copy.deepcopy(transform)
            transform.get_pipeline()
        torch.manual_seed(0)
        results.append(transform(*sample))
    if name == "ToPILImage":
        assert_near(*results, levels=0)
    else:
        assert_same(*results)
    assert getattr(getattr(T, name), "get_params", None) is getattr(getattr(v2, name), "get_params", None)


def test_every_fused_transform_of_torchvision_has_a_counterpart():
    classes = [name for name, value in vars(v2).items() if isinstance(value, type) and issubclass(value, v2.Transform)]
    unfused = [name for name in classes if issubclass(getattr(T, name), getattr(v2, name))]
    assert set(classes) - {*unfused, *FUSED_COUNTERPART_NAMES} == {
        "Compose",
        "RandomApply",
        "RandomChoice",
        "RandomOrder",
    }


def test_make_params_and_transform_can_be_called():
    crop = T.RandomResizedCrop(16)
    params = crop.make_params([IMAGE])
    assert_same(crop.transform(IMAGE, params), F.resized_crop(IMAGE, **params, size=[16, 16]))


def test_the_functional_module_is_torchvisions():
    assert importlib.import_module("torchaug_ext.functional") is F is T.functional


def test_a_converted_scale_jitter_has_torchvisions_size():
    jitter = v2.ScaleJitter((20, 90), (1, 1))
    assert T.from_torchvision(jitter)(IMAGE).shape == jitter(IMAGE).shape == (3, 13, 20)


def test_any_sequence_is_accepted_as_a_list():
    def build(wrap):
        policy = T.Policy("custom", 11, wrap([wrap([wrap(["Rotate", 1, 5])])]))
        return T.Compose(
            wrap(
                [
                    T.RandomResizedCrop(wrap([16, 20]), wrap([0.5, 1]), interpolation=wrap(["bilinear", "bicubic"])),
                    T.RandAugment(operations=wrap(["Rotate", "Color"]), excluded=wrap(["Color"]), fill=wrap([1, 2, 3])),
                    T.AutoAugment(policy),
                    T.RandomAffine(wrap([0, 9]), wrap([0.1, 0.1]), shear=wrap([wrap([0, 1]), wrap([2, 3])])),
                    T.RandomChoice(wrap([T.Pad(wrap([1, 2])), T.RandomErasing(value=wrap([1, 2, 3]))]), wrap([1, 2])),
                    T.RandomHorizontalFlip(keypoint_pairs=wrap([wrap([0, 1])])),
                    T.RandomShortestSize(wrap([30, 31])),
                    T.ElasticTransform(wrap([5.0, 6.0]), fill=wrap([1, 2, 3])),
                    T.presets.dino_multicrop(8, 8, local_crops=0, blur_p=wrap([0, 0, 0]), mean=wrap([0.5] * 3)),
                ]
            )
        )

    assert_same(build(collections.UserList)(IMAGE, seed=1), build(list)(IMAGE, seed=1))
