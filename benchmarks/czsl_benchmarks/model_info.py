"""Describes a run or a bundle as plain data."""

from dataclasses import asdict
from typing import Any

from czsl_core.types import StrPath
from czsl_core.vocabulary import Vocabulary
from czsl_export.inference.load_model import open_run_or_bundle
from czsl_runtime.bundle import Bundle
from czsl_train.run import RUN_FORMAT, Run


def describe(model: StrPath) -> dict[str, Any]:
    """Describe what a run or a bundle contains.

    Args:
        model: The folder of a run or a bundle.

    Returns:
        The fields of its run.json or manifest.json, with its `kind`, its numbers of `pairs` and `seen_pairs`, the
        `bytes` of each file, and a few values that are derived from those fields.

    Raises:
        CzslError: If the folder is neither a run nor a bundle, or is damaged.
    """
    stored = open_run_or_bundle(model)
    info = _describe_bundle(stored) if isinstance(stored, Bundle) else _describe_run(stored)
    files = [path for path in sorted(stored.folder.iterdir()) if path.is_file()]
    info["bytes"] = {path.name: path.stat().st_size for path in files}
    return info


def _describe_bundle(bundle: Bundle) -> dict[str, Any]:
    scorer = bundle.scorer
    manifest = bundle.manifest
    words_in_use = None
    if manifest.relabelled:  # its vocabulary may keep words that none of its pairs has
        named_pairs = [scorer.vocabulary.name(pair) for pair in scorer.pairs.tolist()]
        words_in_use = asdict(Vocabulary.of(named_pairs))
    return {
        "kind": "bundle",
        "model": bundle.id,
        "pairs": len(scorer.pairs),
        "seen_pairs": int(scorer.seen.sum()),
        "width": scorer.width,
        **asdict(manifest),
        "in_use": words_in_use,
        "dropped": scorer.dropped(),
        "new_words": asdict(scorer.vocabulary.beyond(manifest.trained_vocabulary)),
    }


def _describe_run(run: Run) -> dict[str, Any]:
    task = run.task()
    return {
        "kind": "run",
        "model": RUN_FORMAT.identify(run.folder),
        "pairs": len(task.known_pairs),
        "listed_pairs": len(task.listed_pairs),
        "background_photos": len(task.background) + len(task.background_photos),
        "seen_pairs": len(task.seen_pairs),
        "finished": run.record.finished,
        "best": asdict(run.record.best),
        **asdict(run.record),
    }
