"""The training loop, with its features, losses, checkpoints and distributed processes."""
