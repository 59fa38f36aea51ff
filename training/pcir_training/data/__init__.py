"""Training data: splits, loaders and augmentations."""
