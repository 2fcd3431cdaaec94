"""Homogeneous Group Representation Learning (HGRL). Start reading at `method.py`."""

from czsl_train.methods.hgrl.method import HGRL

__all__ = ["HGRL"]
