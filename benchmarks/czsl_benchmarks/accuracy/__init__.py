"""Accuracy: the evaluation protocol, per-class figures, and tables over methods and seeds."""
