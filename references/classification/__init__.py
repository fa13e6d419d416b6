"""Image classification on an ImageFolder."""
