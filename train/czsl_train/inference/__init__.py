"""Loads a trained run for inference in PyTorch."""
