"""Converts pipelines to and from plain JSON data. Loading only looks names up in tables of this package's objects."""

import dataclasses
import enum
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors
from torchvision.transforms import AutoAugmentPolicy, InterpolationMode

from torchaug_ext import _compat, distributions, torchvision_compat
from torchaug_ext._ir.ops import Op
from torchaug_ext._ir.plan import DTYPE_CODES
from torchaug_ext._sample.flow_tensors import FLOW_CLASSES
from torchaug_ext.auto import Augmentation, Policy, conventions
from torchaug_ext.transforms.base import Transform
from torchaug_ext.transforms.containers import Batched
from torchaug_ext.transforms.extension_points import is_builtin
from torchaug_ext.transforms.views import Asymmetric

__all__ = ["from_config", "to_config"]

type Json = bool | int | float | str | list[Json] | dict[str, Json] | None

FORMAT_VERSION = 1


def _walk_subclasses(base: type) -> Iterator[type]:
    subclass: type
    for subclass in base.__subclasses__():
        yield subclass
        yield from _walk_subclasses(subclass)


@functools.cache
def _get_constructors() -> dict[str, Callable[..., Any]]:
    """Return what an object {"type": name, **arguments} calls."""
    constructors: dict[str, Callable[..., Any]] = {
        "Augmentation": Augmentation,
        "Policy": Policy,
        "dict": lambda items: dict(items),
        "partial": _create_partial,
        "tensor": lambda values, dtype: torch.tensor(values, dtype=dtype, device="cpu"),
        **{name: getattr(distributions, name) for name in ("Arg", "Choice", "LogUniform", "Normal", "Uniform")},
    }
    for transform_class in filter(is_builtin, _walk_subclasses(Transform)):
        package, name = transform_class.__module__.split(".")[1], transform_class.__name__
        if package in ("flow", "detection", "stereo", "presets"):
            constructors[f"{package}.{name.lstrip('_')}"] = transform_class
        elif not name.startswith("_") and package != "albumentations_compat":
            constructors[name] = transform_class
    return constructors


@functools.cache
def _get_operation_functions() -> dict[str, Callable[..., Any]]:
    """Return the functions of which the built-in policy operations consist."""
    functions = {}
    for convention, family, monotonic in itertools.product(conventions.BORDERS, conventions.FAMILIES, (False, True)):
        for operation in conventions.operations(convention, family, monotonic=monotonic).values():
            for function in filter(None, (operation.function, operation.mag_to_param)):
                function = function.func if isinstance(function, functools.partial) else function
                functions[f"operation.{function.__name__.lstrip('_')}"] = function
    return functions


@functools.cache
def _get_constants() -> dict[str, object]:
    """Return what an object {"constant": name} stands for."""
    enums: tuple[type[enum.Enum], ...] = (InterpolationMode, AutoAugmentPolicy, tv_tensors.BoundingBoxFormat, Op)
    tensor_classes = (
        tv_tensors.Image,
        tv_tensors.Video,
        tv_tensors.Mask,
        tv_tensors.BoundingBoxes,
        tv_tensors.KeyPoints,
    )
    functions = (torchvision_compat.channels_before_time, torchvision_compat.label_frames)
    return {
        **{str(value): value for value in (math.inf, -math.inf, math.nan)},
        "PIL.Image": PIL.Image.Image,
        **{str(value): value for value in (*DTYPE_CODES, torch.channels_last, torch.contiguous_format)},
        **{f"{type(member).__name__}.{member.name}": member for members in enums for member in members},
        **{each.__name__: each for each in (*tensor_classes, *FLOW_CLASSES, torch.Tensor, *functions)},
        **_get_operation_functions(),
    }


def _create_partial(function: Callable[..., Any], arguments: list[Any]) -> Callable[..., Any]:
    if function not in _get_operation_functions().values():
        raise ValueError(f"function must be that of a built-in operation, got {function!r}")
    return functools.partial(function, *arguments)


def _get_transform_arguments(transform: Transform) -> dict[str, Any]:
    """Return the keywords with which the class's constructor reproduces `transform`."""
    arguments = transform.get_attributes()
    parameters = inspect.signature(type(transform)).parameters
    if isinstance(transform, Batched):
        arguments.pop("pipeline", None)  # a module is no attribute, but a child
        arguments = {next(iter(parameters)): transform.pipeline, **arguments}
    if isinstance(transform, Asymmetric) and len(transform.transforms) == 1:
        (arguments["transform"],) = arguments.pop("transforms")
    if "sampler_options" in parameters:
        arguments["sampler_options"] = arguments.pop("options")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    fixed = {name: arguments.pop(name) for name in list(arguments) if name not in parameters}
    if fixed and not fixed.items() <= type(transform)(**arguments).get_attributes().items():
        raise TypeError(f"to_config: no argument of {type(transform).__name__} sets the attributes {fixed}")
    return arguments


def _get_arguments(value: Any) -> dict[str, Any]:
    if isinstance(value, Transform):
        if _compat.get_forward_hooks(value):
            raise TypeError(f"to_config: cannot store the hooks of {type(value).__name__}")
        return _get_transform_arguments(value)
    if isinstance(value, Policy):
        return {name: getattr(value, name) for name in ("name", "num_magnitude_bins", "sub_policies", "convention")}
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if field.init and not field.kw_only
    }


def _encode(value: Any) -> Json:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, tuple | list):
        return list(map(_encode, value))
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, Mapping):
        return {"type": "dict", "items": _encode(list(value.items()))}
    if isinstance(value, torch.Tensor):
        return {"type": "tensor", "values": _encode(value.tolist()), "dtype": _encode(value.dtype)}
    if isinstance(value, functools.partial) and not value.keywords:
        return {"type": "partial", "function": _encode(value.func), "arguments": _encode(value.args)}
    for name, constant in _get_constants().items():
        if constant is value or (type(value) is type(constant) is float and str(value) == name):
            return {"constant": name}
    for name, constructor in _get_constructors().items():
        if constructor is type(value):
            return {"type": name, **{key: _encode(argument) for key, argument in _get_arguments(value).items()}}
    raise TypeError(f"to_config: can store only torchaug_ext's own transforms and operations, got {value!r}")


def _look_up[Entry](table: Mapping[str, Entry], name: object, path: str) -> Entry:
    if not isinstance(name, str) or name not in table:
        raise ValueError(f"from_config: {path} must be one of {sorted(table)}, got {name!r}")
    return table[name]


def _decode(data: object, path: str, operations: dict[str, Augmentation]) -> Any:
    """Return the object for `data`. Equal operations become one object, which `operations` holds."""
    if data is None or isinstance(data, bool | int | float | str):
        return data
    if isinstance(data, list | tuple):
        return [_decode(item, f"{path}[{index}]", operations) for index, item in enumerate(data)]
    if not isinstance(data, Mapping):
        raise TypeError(f"from_config: {path} must be JSON data, got a {type(data).__name__}")
    if data.keys() == {"constant"}:
        return _look_up(_get_constants(), data["constant"], f"{path}.constant")
    constructor = _look_up(_get_constructors(), data.get("type"), f"{path}.type")
    arguments = {key: _decode(value, f"{path}.{key}", operations) for key, value in data.items() if key != "type"}
    try:
        result = constructor(**arguments)
    except (TypeError, ValueError, AttributeError, LookupError, OverflowError, RuntimeError) as error:
        raise ValueError(f"from_config: {path} is no valid {data['type']}: {error}") from None
    return operations.setdefault(repr(data), result) if isinstance(result, Augmentation) else result


def to_config(pipeline: Transform) -> dict[str, Json]:
    """Return `pipeline` as plain data for JSON, YAML or a checkpoint, with a format version.

    Args:
        pipeline: A transform of this package. A member from outside it, such as a lambda, raises TypeError.

    Example:
        >>> T.to_config(T.RandomInvert(0.25))
        {'version': 1, 'pipeline': {'type': 'RandomInvert', 'p': 0.25}}
    """
    if not isinstance(pipeline, Transform):
        raise TypeError(f"to_config: pipeline must be a torchaug_ext transform, got {pipeline!r}")
    return {"version": FORMAT_VERSION, "pipeline": _encode(pipeline)}


def from_config(config: Mapping[str, Any]) -> Transform:
    """Return the pipeline that `to_config` stored. It imports nothing, and runs only this package's constructors.

    Args:
        config: The result of `to_config`. Arguments that have defaults may be omitted.

    Example:
        >>> T.from_config({"version": 1, "pipeline": {"type": "CenterCrop", "size": 8}})
        CenterCrop(size=(8, 8))
    """
    if not isinstance(config, Mapping) or config.keys() != {"version", "pipeline"}:
        found = list(config) if isinstance(config, Mapping) else type(config).__name__
        raise ValueError(f"from_config: config must be a dict with the keys 'version' and 'pipeline', got {found}")
    if type(config["version"]) is not int or config["version"] != FORMAT_VERSION:
        raise ValueError(f"from_config: this release reads version {FORMAT_VERSION}, got {config['version']!r}")
    try:
        pipeline = _decode(config["pipeline"], "pipeline", {})
    except RecursionError:
        raise ValueError("from_config: pipeline is nested too deeply") from None
    if not isinstance(pipeline, Transform):
        raise ValueError(f"from_config: pipeline must describe a transform, got {pipeline!r}")
    return pipeline
