"""The methods that `--method` names."""

from czsl_core.errors import CzslError
from czsl_train.methods.base import Method
from czsl_train.methods.hgrl import HGRL

_METHODS: dict[str, type[Method]] = {"hgrl": HGRL}


def find_method(name: str) -> type[Method]:
    if name not in _METHODS:
        raise CzslError(f"There is no method '{name}'. Use one of {', '.join(_METHODS)}.")
    return _METHODS[name]
