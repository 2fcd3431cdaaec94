"""Loads a trained run for inference in PyTorch, behind the same interface as an exported bundle."""
