"""Prints the oldest release that pyproject.toml allows of each requirement of some extras, as pip's constraints."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

import tomllib

_FLOOR = re.compile(r"([\w.-]+)>=([\d.]+)")


def floors(extras: Iterable[str]) -> list[str]:
    """Pin each floor of `extras`, among which `base` stands for the dependencies. 1.2 allows 1.2.0 and its patches."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    requirements = {"base": project["dependencies"], **project["optional-dependencies"]}
    matches = [_FLOOR.match(requirement) for extra in extras for requirement in requirements[extra]]
    return sorted({f"{match[1]}=={match[2] if '.' in match[2] else match[2] + '.0'}.*" for match in matches if match})


if __name__ == "__main__":
    print("\n".join(floors(sys.argv[1:])))
