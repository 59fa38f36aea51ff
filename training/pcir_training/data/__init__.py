"""Training data: loaders and augmentations."""
