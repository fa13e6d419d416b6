"""Turns pipelines that were built with Albumentations 2.0.8 or AlbumentationsX into fused ones."""

from torchaug_ext.albumentations_compat.pipeline import from_albumentations

__all__ = ["from_albumentations"]
