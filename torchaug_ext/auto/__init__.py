"""Automatic augmentation: the published policies, and the parts to write your own."""

from torchaug_ext.auto.conventions import operations
from torchaug_ext.auto.operation import Augmentation, Style, augmentation
from torchaug_ext.auto.policy import Policy
from torchaug_ext.auto.timm_strings import from_timm
from torchaug_ext.auto.transforms import AugMix, AutoAugment, RandAugment, TrivialAugmentWide

__all__ = [
    "AugMix",
    "Augmentation",
    "AutoAugment",
    "Policy",
    "RandAugment",
    "Style",
    "TrivialAugmentWide",
    "augmentation",
    "from_timm",
    "operations",
]
