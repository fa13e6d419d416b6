"""Runs calls: segments, the program cache, the eager fallback and the executor."""
