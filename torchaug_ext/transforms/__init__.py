"""The transforms, by theme."""
