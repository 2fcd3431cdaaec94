"""Changes a pretrained image encoder: its size, its depth, its pruning, and which of its weights train."""
