"""Stereo matching: transforms of (left, right, disparity, valid)."""

from torchaug_ext._sample.flow_tensors import Disparity
from torchaug_ext.stereo.transforms import LabelViews, RandomRowOffset

__all__ = ["Disparity", "LabelViews", "RandomRowOffset"]
