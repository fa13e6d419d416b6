"""Loads batches from a dataset, and applies a pipeline to them."""

from torchaug_ext.loading.collate import Collate
from torchaug_ext.loading.loader import Loader

__all__ = ["Collate", "Loader"]
