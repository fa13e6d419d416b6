"""The tensor classes that label optical flow, disparity and depth."""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import torch
from torchvision import tv_tensors

from torchaug_ext import _compat


class _FlowTensor(tv_tensors.TVTensor):
    def __new__(
        cls,
        data: object,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        requires_grad: bool | None = None,
    ) -> Self:
        return _compat.create_tv_tensor(cls, data, dtype=dtype, device=device, requires_grad=requires_grad)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: tuple[type, ...],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        # torchvision rejects operands of different TVTensor classes, as in `flow * valid`.
        is_mix = all(issubclass(tensor_class, tv_tensors.TVTensor) for tensor_class in types)
        return super().__torch_function__(func, (cls,) if is_mix else types, args, kwargs)

    def __repr__(self, *, tensor_contents: object = None) -> str:
        return _compat.format_tv_tensor(self)


class Flow(_FlowTensor):
    """Optical flow from a sample's first frame to its second.

    Args:
        data: The vectors, of shape (2, H, W), in pixels: rightwards, and then downwards.
        dtype: The dtype to convert to. None keeps that of `data`.
        device: The device to move to. None keeps that of `data`.
        requires_grad: Whether autograd records operations on it. None follows `data`.

    Example:
        >>> flow = T.Flow(torch.tensor([3.0, 0.0]).view(2, 1, 1))
        >>> T.Compose([T.RandomHorizontalFlip(1), T.Resize((2, 2))])(flow)[:, 0, 0].tolist()
        [-6.0, 0.0]
    """


class Disparity(_FlowTensor):
    """The disparity d of a rectified stereo pair: the left view's column x matches the right view's x - d.

    A sample's first `Disparity` belongs to its first image, the left view, and a second one to the right view.

    Args:
        data: The disparities, of shape (H, W) or (1, H, W), in pixels.
        dtype: The dtype to convert to. None keeps that of `data`.
        device: The device to move to. None keeps that of `data`.
        requires_grad: Whether autograd records operations on it. None follows `data`.

    Example:
        >>> T.Resize((1, 6))(T.Disparity(torch.ones(2, 2)))[0, 0].item()
        3.0
    """


class Depth(_FlowTensor):
    """A depth map. It keeps its values, is never interpolated, and is padded with 0.

    Args:
        data: The depths, of shape (..., H, W), in any unit and dtype.
        dtype: The dtype to convert to. None keeps that of `data`.
        device: The device to move to. None keeps that of `data`.
        requires_grad: Whether autograd records operations on it. None follows `data`.

    Example:
        >>> T.Resize((1, 4))(T.Depth([[1.0, 5.0]])).tolist()
        [[1.0, 1.0, 5.0, 5.0]]
    """


class ValidMask(_FlowTensor):
    """Marks the pixels at which a sample's `Flow`, `Disparity` or `Depth` is known. It is returned as bool.

    Args:
        data: A mask of shape (H, W), which is nonzero at the known pixels.
        dtype: The dtype to convert to. None keeps that of `data`.
        device: The device to move to. None keeps that of `data`.
        requires_grad: Whether autograd records operations on it. None follows `data`.

    Example:
        >>> _, valid = T.Pad((1, 0))(T.Flow(torch.ones(2, 1, 2)), T.ValidMask([[1, 0]]))
        >>> valid.tolist()
        [[False, True, False, False]]
    """


FLOW_CLASSES = (Flow, Disparity, Depth, ValidMask)  # those that torchvision cannot move
