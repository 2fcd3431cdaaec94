"""The methods that `--method` names, and what a custom method builds on (docs/own-method.md).

`base.py` defines the interface, and `registry.py` lists the built-in methods, each of which has its own module.
"""

from czsl_runtime.scoring.scorer import Fusion
from czsl_train.backbones.base import Features
from czsl_train.methods.base import Labels, Method, Setup
from czsl_train.methods.layers import unit
from czsl_train.methods.prompted import PromptedMethod
from czsl_train.methods.prompts import learned, lookup

__all__ = ["Features", "Fusion", "Labels", "Method", "PromptedMethod", "Setup", "learned", "lookup", "unit"]
