"""Experiments, which are not installed. In a checkout, run one as `python -m benchmarks.scripts.NAME`."""

import os
from pathlib import Path

# Their child processes import nothing from the current folder, and must find them too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
