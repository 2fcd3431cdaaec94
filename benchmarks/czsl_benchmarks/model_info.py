"""What a run or a bundle holds."""

from dataclasses import asdict
from typing import Any

from czsl_core.types import StrPath
from czsl_core.vocabulary import Vocabulary
from czsl_runtime.bundle import Bundle
from czsl_train.inference.load_model import open_run_or_bundle


def describe(model: StrPath) -> dict[str, Any]:
    """The model's index as plain data, with its kind, its counts of pairs and its files' sizes."""
    stored = open_run_or_bundle(model)
    sizes = {path.name: path.stat().st_size for path in sorted(stored.folder.iterdir()) if path.is_file()}
    if isinstance(stored, Bundle):
        scorer, relabelled = stored.scorer, stored.manifest.relabelled
        counts = {"pairs": len(scorer.pairs), "seen_pairs": int(scorer.seen.sum()), "width": scorer.width}
        new_words = asdict(scorer.vocabulary.beyond(stored.manifest.trained_vocabulary))
        in_use = asdict(Vocabulary.of(map(scorer.vocabulary.name, scorer.pairs.tolist()))) if relabelled else None
        derived = {"in_use": in_use, "dropped": scorer.dropped(), "new_words": new_words, "bytes": sizes}
        return {"kind": "bundle", **counts, **asdict(stored.manifest), **derived}
    task, record = stored.task(), stored.record
    counts = {"pairs": len(task.known_pairs), "seen_pairs": len(task.seen_pairs)}
    progress = {"finished": record.finished, "best": asdict(record.best)}
    return {"kind": "run", **counts, **progress, **asdict(record), "bytes": sizes}
