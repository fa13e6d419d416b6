"""Traced programs for samples with targets, against eager mode."""

import pytest
import strategies as some
import torch
from common import assert_same, assert_same_sample, make_eager, make_noise, record_plans, to_pil
from hypothesis import given
from torchvision import tv_tensors

import torchaug_ext as T
from torchaug_ext import _backends
from torchaug_ext._runtime.call import Executor
from torchaug_ext._runtime.symbolic import EAGER_SAMPLE_COUNT


def make_detection_sample(height=37, width=53):
    fractions = torch.tensor([[0.1, 0.2, 0.6, 0.9], [0.5, 0, 1, 0.4], [0, 0.8, 0.1, 1]])
    corners = fractions * torch.tensor([width, height] * 2)
    return make_noise(3, height, width), {
        "boxes": tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(height, width)),
        "keypoints": tv_tensors.KeyPoints(corners.view(3, 2, 2), canvas_size=(height, width)),
        "masks": tv_tensors.Mask(make_noise(3, height, width, seed=1) // 128),
        "labels": torch.arange(3),
    }


def make_flow_sample(component_count=2):
    vectors = make_noise(component_count, 60, 80, seed=2) / 32
    return make_noise(3, 60, 80), make_noise(3, 60, 80, seed=1), vectors, make_noise(60, 80, seed=3) > 30


def assert_replay_equals_eager(pipeline, sample, seeds, **arguments):
    for _ in range(EAGER_SAMPLE_COUNT):
        pipeline(*sample, **arguments)
    for seed in seeds:
        expected = make_eager(pipeline)(*sample, seed=seed, **arguments)
        assert_same_sample(pipeline(*sample, seed=seed, **arguments), expected)


@given(some.sizes, some.pipelines, some.seeds)
def test_replay_equals_eager_mode_for_random_pipelines(size, steps, seed):
    pipeline = T.Compose([T.Pad(0), *steps, T.SanitizeBoundingBoxes(), T.RandomVerticalFlip()])
    assert_replay_equals_eager(pipeline, make_detection_sample(*size), [seed])


PRESETS = {
    "lsj": (T.presets.detection_train("lsj", size=40), make_detection_sample()),
    "ssd": (T.presets.detection_train("ssd"), make_detection_sample()),
    "segmentation": (T.presets.segmentation_train(40, 32), (make_noise(), make_noise(37, 53) // 64)),
    "segmentation of PIL": (T.presets.segmentation_train(40, 32), (to_pil(make_noise()), make_noise(37, 53) // 64)),
    "sintel": (T.presets.raft_train(crop_size=(40, 56)), make_flow_sample()),
    "kitti": (T.presets.raft_train("kitti", crop_size=(40, 56)), make_flow_sample()),
    "augmix": (T.Compose([T.RandomCrop(30), T.AugMix(), T.RandomRotate90()]), make_detection_sample()),
}


@pytest.mark.parametrize("name", PRESETS)
def test_replay_equals_eager_mode(name):
    pipeline, sample = PRESETS[name]
    assert_replay_equals_eager(pipeline, sample, range(20))
    if name != "ssd":  # RandomIoUCrop reads the boxes
        assert not pipeline.plan(*sample).is_eager
    assert make_eager(pipeline).plan(*sample).is_eager


def test_replay_equals_eager_mode_for_stereo_and_with_arguments():
    assert_replay_equals_eager(T.presets.stereo_train((40, 56)), make_flow_sample(1), range(20))
    pipeline = T.Compose([T.RandomResizedCrop(T.Arg("size")), T.RandomRotation(T.Arg("angle"))])
    for size in (8, (5, 9)):
        assert_replay_equals_eager(pipeline, make_detection_sample(), range(3), size=size, angle=20)


def test_steps_around_a_step_that_reads_boxes_are_traced_once():
    draw_counts = []

    class CountedFlip(T.Transform):
        cacheable = True

        def draw(self, draw):
            draw_counts.append(None)
            draw.flip(vertical=True)

    pipeline = T.Compose([CountedFlip(), T.RandomIoUCrop(), T.SanitizeBoundingBoxes(), CountedFlip()])
    for _ in range(EAGER_SAMPLE_COUNT + 1):
        pipeline(*make_detection_sample())
    draw_counts.clear()
    for size in ((37, 53), (20, 90)):
        pipeline(*make_detection_sample(*size))
    assert not draw_counts


def test_replay_raises_the_errors_of_eager_mode():
    def warm_up(pipeline, *sample):
        for _ in range(EAGER_SAMPLE_COUNT + 1):
            pipeline(*sample)
        return pipeline

    crop = warm_up(T.Compose([T.Pad(1), T.RandomCrop(20)]), *make_detection_sample())
    with pytest.raises(ValueError, match="RandomCrop: cannot crop 20x20 from an image of 11x32"):
        crop(*make_detection_sample(9, 30))
    image, target = make_detection_sample()
    jitter = warm_up(T.Compose([T.Pad(1), T.ColorJitter(0.4)]), image / 255, target)
    with pytest.raises(ValueError, match=r"ColorJitter: floats must be in the range \[0, 1\], got \[0, 255\]"):
        jitter(image.float(), target)
    flip = warm_up(T.Compose([T.RandomHorizontalFlip(1), T.Pad(1)]), image, target)
    with pytest.raises(TypeError, match="RandomHorizontalFlip: field 'bbox' is unlabeled"):
        flip(image, target | {"bbox": torch.ones(3, 4)})


def test_replayed_conversion_lets_workers_send_uint8():
    pipeline, sample = PRESETS["segmentation"]
    batch = tuple([value] * 8 for value in sample)
    expected, _ = T.Batched(make_eager(pipeline))(*batch, seed=range(8))
    with record_plans() as plans:
        actual, _ = pipeline.get_pipeline().run_batch(batch, range(8), {}, Executor(run_tail=_backends.run))
    head, tail = plans
    assert (head.outputs[0].dtype, tail.outputs[0].dtype) == (torch.uint8, torch.float32)
    assert_same(actual, expected)
