"""The methods that `--method` names, and what a method of your own builds on (docs/own-method.md)."""

from czsl_runtime.scoring import Fusion
from czsl_train.layers import unit
from czsl_train.methods.base import Labels, Method, Setup
from czsl_train.methods.prompted import PromptedMethod
from czsl_train.prompts import learned, lookup
from czsl_train.towers.base import Features

__all__ = ["Features", "Fusion", "Labels", "Method", "PromptedMethod", "Setup", "learned", "lookup", "unit"]
