"""Renders the outputs of a pipeline as a labeled grid of images."""

from torchaug_ext.previews.sheet import preview

__all__ = ["preview"]
