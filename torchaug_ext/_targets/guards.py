"""Observers that stand for values that cannot move, so that a geometric operation raises an error."""

from collections.abc import Iterable
from typing import override

from torchvision import tv_tensors

from torchaug_ext import _compat
from torchaug_ext._ir.geometry import GeometricOp, GeometryObserver, TargetError
from torchaug_ext._sample.custom_tensors import get_custom_bases
from torchaug_ext._sample.leaf_roles import TARGET_TYPES


class UnmovableField(GeometryObserver):
    """A value that looks like an annotation, but has no class that says how it moves."""

    def __init__(self, message: str) -> None:
        self._message = message

    @override
    def follow(self, move: GeometricOp) -> None:
        raise TargetError(self._message, TypeError)


def get_custom_functionals(tensor_class: type) -> set[str]:
    """Return the names of torchvision's functionals for which the user registered a kernel for `tensor_class`."""
    return {name for base in get_custom_bases(tensor_class) for name in _compat.get_registered_functionals(base)}


def is_unknown_class(tensor_class: type) -> bool:
    """Return whether a subclass of TVTensor is neither an image nor a target."""
    return not issubclass(tensor_class, (tv_tensors.Image, tv_tensors.Video, *TARGET_TYPES))


def create_custom_tensor_guards(tensor_classes: Iterable[type]) -> list[UnmovableField]:
    """Return a guard for each class that only torchvision's kernels could move."""
    return [
        UnmovableField(
            f"cannot move the TVTensor subclass {tensor_class.__name__}; derive it from Image, Video, BoundingBoxes, "
            "Mask, KeyPoints or Flow, or give it kernels with register_kernel and use torchvision's steps"
        )
        for tensor_class in tensor_classes
        if is_unknown_class(tensor_class)
    ]
