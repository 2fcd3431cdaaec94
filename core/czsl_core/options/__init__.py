"""The groups of options that several commands and functions share, each declared once.

A field that is annotated with a `Flag` is both a keyword of the library and a flag of the command line. This package
imports no numpy, so that the command line can read it before `--threads` takes effect.
"""

from czsl_core.options.budget import Budget
from czsl_core.options.deployment import Deployment, Goal
from czsl_core.options.engine import EngineOptions
from czsl_core.options.flags import flags_of, split_options
from czsl_core.options.reading import ReadOptions

__all__ = ["Budget", "Deployment", "EngineOptions", "Goal", "ReadOptions", "flags_of", "split_options"]
