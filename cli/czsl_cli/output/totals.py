"""Totals the objects that `predict --count` has answered for."""

import contextlib
import sys
from collections import Counter

from czsl_cli.output import print_json, print_table
from czsl_core.types import NamedPair
from czsl_runtime import Answer


class Totals:
    """Counts by state and object. An unsure object goes to a manual check, so it counts for neither."""

    def __init__(self) -> None:
        self._pairs = Counter[NamedPair]()
        self._unsure = 0

    def add(self, answer: Answer) -> None:
        """Count one object."""
        if answer.unsure:
            self._unsure += 1
        else:
            self._pairs[answer.pair] += 1

    def print(self, as_csv: bool, as_json: bool) -> None:
        """Print the totals. Beside CSV, they go to standard error."""
        count = self._pairs.total() + self._unsure
        states, objects = Counter[str](), Counter[str]()
        for (state, obj), number in self._pairs.most_common():
            states[state] += number
            objects[obj] += number
        if as_json:
            pairs = [{"state": state, "object": obj, "count": n} for (state, obj), n in sorted(self._pairs.items())]
            totals = {"count": count, "unsure": self._unsure, "states": states, "objects": objects, "pairs": pairs}
            print_json({"totals": totals})
            return
        with contextlib.redirect_stdout(sys.stderr if as_csv else sys.stdout):
            print(f"Objects: {count}, of which {self._unsure} unsure")
            if self._pairs:
                rows = [(obj, *(self._pairs[state, obj] for state in states), n) for obj, n in objects.items()]
                print_table(("", *states, "All"), [*rows, ("All", *states.values(), self._pairs.total())])
