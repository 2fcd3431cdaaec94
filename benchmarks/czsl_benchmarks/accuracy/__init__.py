"""Accuracy: the evaluation protocol, per-class scores, and tables over methods and seeds."""
