"""The training loop, with its guards, checkpoints and distributed runs."""
