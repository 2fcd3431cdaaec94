"""Finds labels that are probably mistakes: blanks, two spellings of one word, strays, and swapped names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator

from czsl_core.data.dataset import Fault
from czsl_core.types import NamedPair
from czsl_core.vocabulary import Vocabulary, label_key, pair_key

# How labelling tools write several choices in one cell: as a JSON or Python list, or a table that holds one.
_SEVERAL_LABELS = re.compile(r"""[\[{]\s*["'{].*[\]}]""", re.DOTALL)
# What spreadsheets, pandas and databases write for an empty cell. "None" and "NA" are also real grades.
_BLANK = re.compile(r"#(N/A|NULL!|REF!|VALUE!|NAME\?|NUM!|DIV/0!)|[Nn]/[Aa]|nan|NaN|<NA>|NULL|null|\\N")
# Words that name a state far more often than an object.
_STATE_WORDS = re.compile(
    "(un|over)?ripe|raw|rotten|fresh|stale|healthy|diseased|good|bad|ok|defective|damaged|broken|cracked|scratched|"
    "dented|rusty|clean|dirty|wet|dry|old|new|open|closed|empty|full|red|green|blue|yellow|black|white|brown|gr[ae]y"
)
# Applied in turn, these give two spellings of a word one key. Short codes such as "AA" and "XXL" are spared.
_SPELLINGS = (
    (re.compile(r"[\u0300-\u036f]"), ""),  # accents
    (re.compile(r"(?<=[a-z])[ _-]+(?=[a-z])"), ""),
    (re.compile(r"_"), " "),
    (re.compile(r"gray"), "grey"),
    (re.compile(r"(?<=[a-z]{3})our|(?<=m)oul(?=d)"), lambda match: match[0].replace("u", "")),
    (re.compile(r"(?<=[a-z]{3}[^s])s$"), ""),
    (re.compile(r"(?<=[a-z]{2})([a-z])\1(?=[a-z])"), r"\1"),
)
# Among words that typically have this many photos, one with a single photo is likelier a slip than a class.
_TYPICAL_PHOTOS = 5


def cell_fault(where: str, pair: NamedPair) -> Fault | None:
    """Find why a row's state or object is no label, if one is not. `where` names the file and the line."""
    for label in pair:
        if _SEVERAL_LABELS.fullmatch(label):
            return Fault("several labels", f"{where} has {label} for a label. Give it one state and one object.")
        if _BLANK.fullmatch(label):
            return Fault("blank label", f"{where} has {label} for a label. Fill it in, or remove the row.")
    return None


def looks_swapped(pairs: Collection[NamedPair]) -> bool:
    """Tell whether more of the objects than of the states are everyday words for a state."""
    states, objects = ({pair_key(pair)[side] for pair in pairs} for side in (0, 1))
    return len(list(filter(_STATE_WORDS.fullmatch, objects))) > len(list(filter(_STATE_WORDS.fullmatch, states)))


def describe_similar_labels(vocabulary: Vocabulary) -> list[str]:
    """Describe each set of labels that are probably spellings of one word."""
    sentences = []
    for names in (vocabulary.states, vocabulary.objects):
        spellings: dict[str, list[str]] = {}
        for name in names:
            key = unicodedata.normalize("NFKD", label_key(name)).strip(".,;_")
            for pattern, replacement in _SPELLINGS:
                key = pattern.sub(replacement, key)
            spellings.setdefault(key, []).append(repr(name))
        sentences += [f"{' and '.join(alike)} count as different labels." for alike in spellings.values() if alike[1:]]
    return sentences


def stray_labels(labels: Collection[NamedPair]) -> Iterator[Fault]:
    """Find, from each photo's pair in one spelling, words with one photo and pairs that share no word with the rest."""
    for side, kind in enumerate(("state", "object")):
        photos = Counter(pair[side] for pair in labels)
        if len(labels) >= _TYPICAL_PHOTOS * len(photos):
            for name in (name for name, count in photos.items() if count == 1):
                yield Fault("word with one photo", f"Only one photo has the {kind} '{name}'.")

    pairs = sorted(set(labels))
    states, objects = (Counter(pair[side] for pair in pairs) for side in (0, 1))
    isolated = [(state, obj) for state, obj in pairs if states[state] == objects[obj] == 1]
    if 2 * len(isolated) < len(pairs):
        for state, obj in isolated:
            yield Fault("pair apart", f"No other pair has the state '{state}' or the object '{obj}'. Is it a label?")
