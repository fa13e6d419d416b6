"""Users' subclasses of TVTensor, which may have metadata and kernels of their own."""

from torch import Tensor
from torchvision import tv_tensors

from torchaug_ext._sample.flow_tensors import FLOW_CLASSES

_BUILTIN_CLASSES = frozenset(
    {
        tv_tensors.Image,
        tv_tensors.Video,
        tv_tensors.BoundingBoxes,
        tv_tensors.Mask,
        tv_tensors.KeyPoints,
        *FLOW_CLASSES,
    }
)


def is_custom_class(value_class: type) -> bool:
    """Return whether it is a subclass of TVTensor that neither torchvision nor this package defines."""
    return value_class not in _BUILTIN_CLASSES and issubclass(value_class, tv_tensors.TVTensor)


def get_custom_bases(value_class: type) -> list[type]:
    """Return the classes for which a user may have registered the kernels of `value_class`."""
    return [base for base in value_class.__mro__ if base is not tv_tensors.TVTensor and is_custom_class(base)]


def unwrap_tensor(tensor: Tensor) -> Tensor:
    """Return `tensor` without its subclass, which would make each later use several times as slow."""
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)


def wrap_result(result: Tensor, output_class: type, original: object, **metadata: object) -> Tensor:
    """Return `result` as an `output_class` with `metadata`. A custom class copies its own from `original`."""
    if output_class is Tensor:
        return result
    if type(original) is output_class and output_class not in _BUILTIN_CLASSES:
        changed = {name: value for name, value in metadata.items() if getattr(original, name) != value}
        return tv_tensors.wrap(result.as_subclass(Tensor), like=original, **changed)
    wrapped: Tensor = result.as_subclass(output_class)
    vars(wrapped).update(metadata)
    return wrapped
