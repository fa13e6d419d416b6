"""Code shared by the training scripts."""
