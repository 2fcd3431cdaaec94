"""Builds TensorRT engines and keeps them on disk."""
