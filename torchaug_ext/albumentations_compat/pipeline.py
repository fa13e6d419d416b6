"""Builds the pipeline for an Albumentations `Compose`, or for its dict."""

import copy
import functools
import threading
from collections.abc import Mapping
from typing import Any, override

import torch

from torchaug_ext._runtime.eager import get_sample
from torchaug_ext._runtime.keys import Seed
from torchaug_ext._trace.draw import Draw
from torchaug_ext.albumentations_compat.converters import DrawFunction, UnsupportedTransformError, convert_transform
from torchaug_ext.albumentations_compat.samples import BOX_FORMATS, SampleFormat
from torchaug_ext.transforms.base import Transform
from torchaug_ext.transforms.containers import Compose, RandomApply, RandomChoice, SomeOf

_CONTAINER_NAMES = ("Compose", "Sequential", "OneOf", "SomeOf")
_PARAMETER_NAMES = {"coord_format": "format", "clip_bboxes_on_input": "clip"}  # AlbumentationsX renames these
# Albumentations moves the instances itself unless these parameters have these values.
_FUSED_PARAMETERS = {
    "bbox_type": "hbb",
    "check_each_transform": True,
    "clip_after_transform": True,
    "filter_invalid_bboxes": False,
    "label_mapping": {},
}
_original_lock = threading.Lock()  # an original transform keeps its random state in itself


class _Step(Transform):
    """One transform of the original pipeline."""

    def __init__(self, name: str, function: DrawFunction, *, needs_open_sample: bool = True) -> None:
        super().__init__()
        self._name, self._function, self._needs_open_sample = name, function, needs_open_sample

    @override
    def reads_images(self) -> bool:
        return self._needs_open_sample

    @override
    def labels_sample(self) -> bool:
        return not self._needs_open_sample

    @override
    def draw(self, draw: Draw) -> None:
        self._function(draw)

    def __repr__(self) -> str:
        return self._name


class AlbumentationsPipeline(Compose):
    """A `Compose` that takes Albumentations' keywords, or a dict of them, and returns its dict."""

    @override
    def forward(self, *inputs: Any, seed: Seed = None, **data: Any) -> Any:
        return super().forward(*inputs, seed=seed, **data) if inputs else super().forward(data, seed=seed)


def _label_sample(sample_format: SampleFormat, draw: Draw) -> None:
    sample = get_sample(draw)
    sample.edit(functools.partial(sample_format.label_sample, draw))
    sample.open()
    if sample_format.bbox_params or sample_format.keypoint_params:
        sample_format.validate_boxes(draw)
        sample_format.filter_instances(draw)


def _restore_data(sample_format: SampleFormat, to_tensor: Mapping[str, Any] | None, draw: Draw) -> None:
    draw.call(functools.partial(sample_format.restore_data, to_tensor=to_tensor), "to_albumentations")


def _move_and_filter(function: DrawFunction, sample_format: SampleFormat, draw: Draw) -> None:
    function(draw)
    sample_format.filter_instances(draw)


def _call_original(compose: Any, sample_format: SampleFormat, draw: Draw) -> None:
    seed = draw.seed()

    def call(sample: Any) -> Any:
        with _original_lock:
            compose.set_random_seed(seed)
            data = compose(**sample_format.restore_data(sample))
        return sample_format.label_sample(draw, data)

    draw.call(call, type(compose.transforms[0]).__name__)


def _describe(transform: Any) -> Mapping[str, Any]:
    """Return a transform's node of `to_dict()`. That of a container holds its children as they are."""
    if isinstance(transform, Mapping):
        return transform
    name = type(transform).__name__
    if name in _CONTAINER_NAMES and type(transform).__module__.startswith("albumentations."):
        empty = copy.copy(transform)
        empty.transforms = []
        return empty.to_dict_private() | {"transforms": list(transform.transforms)}
    try:
        return transform.to_dict_private()
    except (AttributeError, NotImplementedError, ValueError):  # it cannot be serialized, as a Lambda without a name
        return {"__class_fullname__": f"custom {name}", "p": getattr(transform, "p", 1)}


class _Builder:
    """Converts the transforms of one pipeline. `original` is its Compose, or None if there is only a dict."""

    def __init__(self, root: Mapping[str, Any], original: Any, is_x: bool) -> None:
        self._original, self._is_x = original, is_x
        box_params, keypoint_params = (
            params and {_PARAMETER_NAMES.get(name, name): value for name, value in params.items()}
            for params in (root.get("bbox_params"), root.get("keypoint_params"))
        )
        if box_params and (box_params["format"] not in BOX_FORMATS or box_params.get("bbox_type", "hbb") != "hbb"):
            raise ValueError(f"from_albumentations: boxes must be upright and in one of {list(BOX_FORMATS)}")
        self.sample_format = SampleFormat(box_params, keypoint_params, root.get("additional_targets") or {}, is_x)
        params = [each for each in (box_params, keypoint_params) if each]
        self._has_instances = bool(params)
        self._can_move_instances = (
            all(each.get(name, value) == value for each in params for name, value in _FUSED_PARAMETERS.items())
            and (keypoint_params or {}).get("format", "xy") in ("xy", "yx", "xyz")
            and root.get("mask_interpolation") in (None, 0, 6)
            and not any(root.get(name) for name in ("instance_binding", "semantic_mask_label_mappings"))
        )

    def convert(self, transform: Any, *, is_forced: bool = False) -> Transform:
        """Return the step for a transform or its node. With `is_forced`, its probability does not apply."""
        node = _describe(transform)
        try:
            step = self._convert_node(node)
        except UnsupportedTransformError as error:
            if self._original is None:
                raise ValueError(
                    f"from_albumentations: {error}; pass the pipeline itself to keep it in place"
                ) from None
            step = _Step(f"{node['__class_fullname__']} (unfused)", self._keep_in_place(transform))
        probability = node.get("p", 1)
        return step if is_forced or probability >= 1 else RandomApply([step], probability)

    def _convert_node(self, node: Mapping[str, Any]) -> Transform:
        name, children = node["__class_fullname__"], node.get("transforms")
        if name in ("Compose", "Sequential") or (name == "OneOf" and not children):
            return Compose(list(map(self.convert, children or ())))
        if name == "OneOf" and children:
            weights = [_describe(child).get("p", 1) for child in children]
            return RandomChoice([self.convert(child, is_forced=True) for child in children], weights)
        if name == "SomeOf" and not node.get("replace"):
            return SomeOf(list(map(self.convert, children or ())), node["n"])
        function, is_geometric = convert_transform(
            node, is_x=self._is_x, has_instances=self._has_instances, can_move_instances=self._can_move_instances
        )
        is_filtered = is_geometric and self._has_instances
        return _Step(
            name, functools.partial(_move_and_filter, function, self.sample_format) if is_filtered else function
        )

    def _keep_in_place(self, transform: Any) -> DrawFunction:
        forced, root = copy.deepcopy(transform), _describe(self._original)
        forced.p = 1
        options = {
            name: root[name]
            for name in ("mask_interpolation", "instance_binding", "semantic_mask_label_mappings")
            if root.get(name) is not None
        }
        for name, key in (("bbox_params", "bboxes"), ("keypoint_params", "keypoints")):
            options[name] = getattr(self._original.processors.get(key), "params", None)
        compose = type(self._original)(
            [forced], additional_targets=dict(self.sample_format.additional_targets), **options
        )
        return functools.partial(_call_original, compose, self.sample_format)


def from_albumentations(pipeline: Any) -> AlbumentationsPipeline:
    """Return the fused equivalent of a pipeline of Albumentations 2.0.8 or of AlbumentationsX.

    It takes the same keywords and returns the same dict. `Batched` and `Loader` take samples that are such dicts.

    Args:
        pipeline: A `Compose`, or the result of its `to_dict()`, which needs no Albumentations. A transform without a
            fused form stays in place and is called once a sample. In a dict it is an error.

    Example:
        >>> import numpy as np
        >>> nodes = [{"__class_fullname__": "HorizontalFlip", "p": 1}]
        >>> root = {"__class_fullname__": "Compose", "p": 1, "transforms": nodes}
        >>> flip = T.from_albumentations({"__version__": "2.0.8", "transform": root})
        >>> flip(image=np.array([[1, 2]], np.uint8))["image"].tolist()
        [[2, 1]]
    """
    original = None if isinstance(pipeline, Mapping) else pipeline
    try:
        version = (pipeline if original is None else type(pipeline)([]).to_dict())["__version__"]
        root = _describe(pipeline["transform"] if original is None else pipeline)
        is_x, transforms = tuple(map(int, version.split(".")[:3])) > (2, 0, 8), list(root["transforms"])
        is_compose = root["__class_fullname__"] == "Compose" and int(version.split(".")[0]) >= 2
    except (AttributeError, KeyError, TypeError, ValueError):
        is_compose = False
    if not is_compose:
        message = "pipeline must be a Compose of Albumentations 2 or of AlbumentationsX, or its to_dict()"
        raise TypeError(f"from_albumentations: {message}, got {pipeline!r:.80}")
    builder, to_tensor = _Builder(root, original, is_x), None
    if transforms and _describe(transforms[-1])["__class_fullname__"] == "ToTensorV2":
        to_tensor = dict(_describe(transforms.pop()))
    steps = [builder.convert(transform) for transform in transforms]
    return AlbumentationsPipeline(
        [
            _Step("Input", functools.partial(_label_sample, builder.sample_format), needs_open_sample=False),
            *(steps if root.get("p", 1) >= 1 else [RandomApply(steps, root["p"])]),
            _Step(
                "Output", functools.partial(_restore_data, builder.sample_format, to_tensor), needs_open_sample=False
            ),
        ],
        memory_format=torch.channels_last if to_tensor is None else None,
    )
