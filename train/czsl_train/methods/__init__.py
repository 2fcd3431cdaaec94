"""The methods that `--method` names, and what a method of your own builds on (docs/own-method.md)."""

from czsl_runtime.scoring.scorer import Fusion
from czsl_train.backbones.base import Features
from czsl_train.methods.base import Labels, Method, Setup
from czsl_train.methods.layers import unit
from czsl_train.methods.prompted import PromptedMethod
from czsl_train.methods.prompts import learned, lookup

__all__ = ["Features", "Fusion", "Labels", "Method", "PromptedMethod", "Setup", "learned", "lookup", "unit"]
