"""to_config and from_config."""

import json
import sys

import pytest
import strategies
import torch
from common import assert_same, make_noise
from compatibility.cases import CASES
from hypothesis import given
from hypothesis import strategies as st
from test_compatibility import assert_reproduces_outputs
from torchvision import models, tv_tensors

import torchaug_ext as T

pytestmark = pytest.mark.filterwarnings("ignore:The image decoding and encoding:DeprecationWarning")

CASES_WITH_CALLABLES = {"Lambda", "nested"}


def round_trip_config(pipeline):
    config = json.loads(json.dumps(T.to_config(pipeline), allow_nan=False))
    assert config == T.to_config(pipeline)
    return T.from_config(config)


@pytest.mark.parametrize("name", sorted(CASES.keys() - CASES_WITH_CALLABLES))
def test_round_trip_reproduces_recorded_outputs(name):
    pipeline = CASES[name].make_pipeline()
    restored = round_trip_config(pipeline)
    assert T.to_config(restored) == T.to_config(pipeline)
    assert_reproduces_outputs(name, restored)


@given(strategies.pipelines, strategies.seeds)
def test_round_trip_keeps_random_pipelines(steps, seed):
    pipeline = T.Compose(steps)
    assert_same(round_trip_config(pipeline)(make_noise(), seed=seed), pipeline(make_noise(), seed=seed))


@pytest.mark.parametrize(
    "pipeline",
    [
        T.Pad(2, fill={tv_tensors.Mask: 255, "others": (1, 2, 3)}),
        T.Compose([T.ConvertImageDtype(torch.float16)], device="cpu", backend="torch"),
        T.RandAugment(operations={"Rotate": 2, T.auto.operations("timm")["Posterize"]: 1}, magnitude_std=float("inf")),
        T.from_torchvision(models.ResNet18_Weights.DEFAULT.transforms()),
        T.Collate(T.RandomCrop(T.Uniform(3, 9)), memory_format=torch.channels_last),
    ],
)
def test_round_trip_keeps_uncommon_arguments(pipeline):
    inputs = [make_noise()] if isinstance(pipeline, T.Collate) else make_noise()
    assert repr(round_trip_config(pipeline)) == repr(pipeline)
    assert_same(round_trip_config(pipeline)(inputs, seed=1), pipeline(inputs, seed=1))


def test_config_has_edited_attributes():
    crop = T.CenterCrop(8)
    crop.size = 5
    assert round_trip_config(crop).size == (5, 5)


class CustomCrop(T.CenterCrop):
    pass


def create_edited(transform, name, value):
    setattr(transform, name, value)
    return transform


def create_hooked():
    (crop := T.CenterCrop(8)).register_forward_hook(print)
    return crop


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (abs, "must be a torchaug_ext transform"),
        (T.Compose([abs]), "built-in function abs"),
        (T.Lambda(abs), "built-in function abs"),
        (CustomCrop(8), "CustomCrop"),
        (T.RandAugment(operations=[T.augmentation(max)]), "built-in function max"),
        (create_edited(T.ConvertImageDtype(), "scale", False), "attributes {'scale': False}"),
        (create_hooked(), "hooks of CenterCrop"),
    ],
)
def test_to_config_rejects_what_it_cannot_restore(pipeline, message):
    with pytest.raises(TypeError, match=message):
        T.to_config(pipeline)


def wrap_config(pipeline):
    return {"version": 1, "pipeline": pipeline}


def make_nested_list(depth):
    data = []
    for _ in range(depth):
        data = [data]
    return data


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([], "must be a dict"),
        ({"version": 2, "pipeline": None}, "reads version 1, got 2"),
        (wrap_config(3), "must describe a transform"),
        (wrap_config({"type": "this.s"}), "pipeline.type must be one of .*got 'this.s'"),
        (wrap_config({"type": "CustomCrop", "size": 8}), "got 'CustomCrop'"),
        (wrap_config({"type": "Compose", "transforms": [{"constant": "this"}]}), r"pipeline.transforms\[0\].constant"),
        (wrap_config({"type": "partial", "function": {"constant": "Tensor"}, "arguments": []}), "built-in operation"),
        (wrap_config({"type": "CenterCrop", "size": -1}), "no valid CenterCrop: .*size must be"),
        (wrap_config({"type": "CenterCrop", "side": 1}), "unexpected keyword argument 'side'"),
        (wrap_config(make_nested_list(100_000)), "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_from_config_rejects_invalid_data_and_imports_nothing(config, message):
    modules = set(sys.modules)
    with pytest.raises(ValueError, match=message):
        T.from_config(config)
    assert set(sys.modules) == modules


JSON = st.recursive(st.none() | st.integers(-3, 300) | st.floats() | st.text(max_size=3), st.lists, max_leaves=4)


@given(st.sampled_from(sorted(CASES.keys() - CASES_WITH_CALLABLES)), JSON, st.data())
def test_corrupted_config_loads_or_raises_value_error(name, replacement, data):
    config = T.to_config(CASES[name].make_pipeline())
    parent, key = config, "pipeline"
    while isinstance(child := parent[key], dict | list) and child and data.draw(st.integers(0, 5)):
        parent, key = child, data.draw(st.sampled_from(list(child) if isinstance(child, dict) else range(len(child))))
    parent[key] = replacement
    try:
        assert isinstance(T.from_config(config), T.Transform)
    except ValueError as error:
        assert str(error).startswith("from_config: ")
