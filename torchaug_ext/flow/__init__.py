"""Optical flow: transforms of (img1, img2, flow, valid)."""

from torchaug_ext._sample.flow_tensors import Flow, ValidMask
from torchaug_ext.flow import torchvision_kernels
from torchaug_ext.flow.samples import Compose, MakeValidFlowMask, ValidateModelInput
from torchaug_ext.flow.transforms import AsymmetricColorJitter, PadToMultiple, RandomErasing, RandomResizeAndCrop

torchvision_kernels.register_kernels()

__all__ = [
    "AsymmetricColorJitter",
    "Compose",
    "Flow",
    "MakeValidFlowMask",
    "PadToMultiple",
    "RandomErasing",
    "RandomResizeAndCrop",
    "ValidMask",
    "ValidateModelInput",
]
