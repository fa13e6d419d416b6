"""Random pipelines with fixed parameters, on random sample structures, through this package and torchvision."""

import collections

import torch
from common import make_smooth_image
from hypothesis import assume, given, note
from hypothesis import strategies as st
from torch.utils._pytree import tree_flatten
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchaug_ext as T

Pair = collections.namedtuple("Pair", ["first", "second"])
sides = st.integers(12, 40)
factors = st.floats(0.5, 1.5).map(lambda factor: (factor, factor))
filters = st.sampled_from([v2.InterpolationMode.BILINEAR, v2.InterpolationMode.NEAREST_EXACT])


def make_step_strategy(name, *arguments):
    return st.tuples(
        st.just(name),
        st.tuples(
            *(argument if isinstance(argument, st.SearchStrategy) else st.just(argument) for argument in arguments)
        ),
    )


exact_steps = st.one_of(
    make_step_strategy("RandomHorizontalFlip", st.sampled_from([0, 1])),
    make_step_strategy("RandomVerticalFlip", 1),
    make_step_strategy("CenterCrop", 12),
    make_step_strategy("Pad", st.lists(st.integers(0, 5), min_size=4, max_size=4), st.sampled_from([0, 1])),
    make_step_strategy("RandomInvert", 1),
    make_step_strategy("Grayscale", 3),
    make_step_strategy("ColorJitter", factors),
    make_step_strategy("ColorJitter", None, factors),
    make_step_strategy("ColorJitter", None, None, factors),
    make_step_strategy("RandomAdjustSharpness", st.floats(0, 2), 1),
    make_step_strategy("GaussianBlur", st.sampled_from([3, 5]), st.floats(0.5, 2)),
    make_step_strategy("ConvertBoundingBoxFormat", st.sampled_from(["XYXY", "XYWH", "CXCYWH"])),
    make_step_strategy("ClampBoundingBoxes"),
    make_step_strategy("ToDtype", torch.float32, True),
)
# torchvision samples masks and keypoints half a pixel off in these, and gives flattened boxes an area in warps.
resizes = make_step_strategy("Resize", sides | st.tuples(sides, sides), filters, None, st.booleans())
warps = make_step_strategy(
    "RandomAffine",
    st.floats(-40, 40).map(lambda angle: (angle, angle)),
    None,
    factors,
    None,
    filters.filter(lambda mode: mode.value == "bilinear"),
)
# If it pads by an odd amount, torchvision moves boxes and keypoints one pixel further than the image.
padding_crops = make_step_strategy("CenterCrop", st.tuples(sides, sides))


@st.composite
def nested_pipelines(draw, steps):
    """Returns a function that builds the pipeline from a library."""
    groups = draw(
        st.lists(
            st.tuples(st.sampled_from(["Compose", "RandomApply", "callable"]), st.lists(steps, min_size=1, max_size=2)),
            min_size=1,
            max_size=3,
        )
    )

    def build_pipeline(lib):
        members = []
        for container, specs in groups:
            transforms = [getattr(lib, name)(*arguments) for name, arguments in specs]
            if container == "callable":
                members += [v2.Identity(), *transforms]
            else:
                members.append(lib.Compose(transforms) if container == "Compose" else lib.RandomApply(transforms, 1))
        return lib.Compose(members)

    return build_pipeline


@st.composite
def sample_structures(draw, target_names):
    size = draw(sides), draw(sides)
    pixels = make_smooth_image(*size) / 255
    images = draw(
        st.sampled_from(
            [
                [pixels],
                [torch.stack([pixels, 1 - pixels])],
                [tv_tensors.Image(pixels), tv_tensors.Image(1 - pixels)],
                [tv_tensors.Video(pixels[None])],
            ]
        )
    )
    boxes = torch.tensor([[1.5, 2, 9, 11], [0, 0, size[1], size[0]]])
    extras = {
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size),
        "mask": tv_tensors.Mask((pixels[0] * 9).long()),
        "keypoints": tv_tensors.KeyPoints(boxes.view(2, 2, 2), canvas_size=size),
        "labels": torch.tensor([3, 4]),
        "K": torch.eye(3),
        "name": "text",
        "nothing": None,
    }
    names = draw(st.lists(st.sampled_from([*target_names, "labels", "K", "name", "nothing"]), unique=True))
    fields = {name: extras[name] for name in names}
    return draw(
        st.sampled_from(
            [
                (*images, *fields.values()),
                (images, fields),
                ({"image": images, **fields},),
                (Pair(images[0], collections.OrderedDict(fields=fields)),),
            ]
        )
    )


def assert_agrees(build_pipeline, sample):
    description = repr(build_pipeline(T))
    note(description)
    has_video = any(isinstance(leaf, tv_tensors.Video) for leaf in tree_flatten(sample)[0])
    assume(not (has_video and "Grayscale" in description))  # torchvision skips a Video
    expected, expected_structure = tree_flatten(build_pipeline(v2)(*sample))
    pipeline = build_pipeline(T)
    # The last call uses a cached program, if the sample allows one.
    for transform in (T.from_torchvision(build_pipeline(v2)), pipeline, pipeline, pipeline):
        actual, structure = tree_flatten(transform(*sample))
        assert structure == expected_structure
        for leaf, expected_leaf in zip(actual, expected, strict=True):
            assert type(leaf) is type(expected_leaf)
            if isinstance(leaf, torch.Tensor):
                torch.testing.assert_close(leaf, expected_leaf, rtol=0, atol=1 / 255)
                assert vars(leaf) == vars(expected_leaf)
            else:
                assert leaf == expected_leaf


@given(nested_pipelines(exact_steps), sample_structures(["boxes", "mask", "keypoints"]))
def test_all_targets_agree_without_resampling(build_pipeline, sample):
    assert_agrees(build_pipeline, sample)


@given(nested_pipelines(exact_steps | resizes), sample_structures(["boxes"]))
def test_boxes_agree_under_resizes(build_pipeline, sample):
    assert_agrees(build_pipeline, sample)


@given(nested_pipelines(exact_steps | resizes | warps | padding_crops), sample_structures([]))
def test_images_agree_under_warps(build_pipeline, sample):
    assert_agrees(build_pipeline, sample)
