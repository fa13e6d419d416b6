"""Pipelines as transforms of Hugging Face datasets."""

import subprocess
import sys

import datasets
import pytest
import torch
from common import assert_same, make_smooth_image, to_pil
from datasets.fingerprint import Hasher
from torchvision.transforms import v2

import torchaug_ext as T

IMAGES = [to_pil(make_smooth_image(40 + index, 50, seed=index)) for index in range(4)]
EVALUATE = T.presets.imagenet_eval(8)
EXPECTED = T.Batched(EVALUATE)(IMAGES)


@pytest.fixture
def dataset():
    return datasets.Dataset.from_dict({"image": IMAGES, "label": [0, 1, 2, 3], "name": list("abcd")})


def test_with_transform_supports_rows_slices_and_loaders(dataset):
    transformed = dataset.with_transform(T.Batched(EVALUATE))
    assert (transformed[1]["label"], transformed[1]["name"]) == (1, "b")
    assert_same(transformed[1]["image"], EXPECTED[1])
    assert_same(transformed[1:3]["image"], EXPECTED[1:3])
    (batch,) = torch.utils.data.DataLoader(transformed, batch_size=4)
    assert_same([batch["image"], batch["label"]], [EXPECTED, torch.arange(4)])


def test_set_transform_resamples_parameters_for_every_row_and_access(dataset):
    dataset.set_transform(T.Batched(T.presets.resnet_train(8)))
    images = torch.cat([dataset[[0, 0]]["image"] for _ in range(2)])
    assert len(images.unique(dim=0)) == 4


@pytest.mark.parametrize("batched", [False, True])
def test_map_takes_a_pipeline_and_fingerprints_it(dataset, batched):
    def map_dataset(side):
        crop = T.Compose([T.CenterCrop(side), T.RandomHorizontalFlip(1)])
        return dataset.map(T.Batched(crop) if batched else crop, batched=batched)

    assert [row["image"].tobytes() for row in map_dataset(8)] == [
        v2.functional.hflip(v2.functional.center_crop(image, 8)).tobytes() for image in IMAGES
    ]
    assert map_dataset(8)._fingerprint == map_dataset(8)._fingerprint != map_dataset(9)._fingerprint


def test_map_stores_tensors_in_a_new_column(dataset):
    batched = T.Batched(EVALUATE)
    result = dataset.map(lambda rows: {"pixels": batched(rows["image"])}, batched=True)
    assert_same(result.with_format("torch")[:]["pixels"], EXPECTED)


@pytest.mark.parametrize("name", ["resnet_train", "deit_train", "dino_multicrop"])
def test_use_does_not_change_a_fingerprint(name):
    pipeline = getattr(T.presets, name)()
    before = Hasher.hash(pipeline)
    for seed in range(4):
        pipeline(IMAGES[0], seed=seed)
    T.Batched(pipeline).eval().train()(IMAGES)
    assert Hasher.hash(pipeline) == before


def test_fingerprint_reflects_attribute_edits():
    edited, built = T.RandAugment(magnitude=3), T.RandAugment(magnitude=5)
    assert Hasher.hash(edited) != Hasher.hash(built)
    edited.magnitude = 5
    before = Hasher.hash(edited)
    edited(IMAGES[0])
    assert Hasher.hash(edited) == before == Hasher.hash(built)


def test_fingerprint_is_process_independent():
    script = """
import torchaug_ext as T
from datasets.fingerprint import Hasher
print(*(Hasher.hash(getattr(T.presets, name)()) for name in T.presets.__all__))
"""
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert output.split() == [Hasher.hash(getattr(T.presets, name)()) for name in T.presets.__all__]
