"""Trains a method on labelled photos and stores the result as a run.

Importing this package does not import torch. `train` and `distill` do so when they are called.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from czsl_core.data.splitting import Holdout
from czsl_core.errors import require_training
from czsl_core.images.checksum import memoize_photo_checksums
from czsl_core.io.locking import exclusive
from czsl_core.options import ReadOptions
from czsl_core.options.deployment import check_decide
from czsl_core.types import Decide, StrPath
from czsl_train.config import TrainConfig
from czsl_train.run import Epoch

__all__ = ["Epoch", "TrainConfig", "distill", "train"]

# By default, torch's threads spin for milliseconds while they wait for each other. If another process has taken one's
# core, that makes training many times slower. OpenMP reads this when torch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def train(
    data: StrPath | Sequence[StrPath],
    out: StrPath,
    config: TrainConfig | Mapping[str, Any] | None = None,
    *,
    holdout: Holdout | None = None,
    skip_unreadable: bool = False,
    resume: bool = False,
    force: bool = False,
    pairs: StrPath | None = None,
    background: StrPath | None = None,
    unlabelled: Sequence[StrPath] = (),
    decide: Decide | None = None,
    **reading: Any,
) -> Epoch:
    """Train a model on a data set and write it as a run.

    Data that names no validation photos is cross-validated, and the final model trains on all photos but a test split
    that the data names. With `holdout`, it is split instead, and that split is saved beside it.

    Args:
        data: A CSV file or a folder of photos, or a list of them to use as one.
        out: The run's folder, which is rewritten after every epoch.
        config: All settings, or a dict of those that differ from the defaults. When resuming, the
            defaults are the run's own settings.
        holdout: Train on a split, which holds out whole "pairs", or "photos" of every pair.
        skip_unreadable: Whether to leave out the photos that are missing or damaged, instead of stopping.
        resume: Continue the run in `out`, or start one if there is none.
        force: Replace the run in `out`.
        pairs: A CSV of `state,object`: the pairs that can exist, which the model will choose among.
        background: A folder of photos of nothing relevant, which the model will reject.
        unlabelled: Folders of further photos, for the setting `losses` to use without labels.
        decide: Whether the "pair", the "state" or the "object" is acted on. Its bundles inherit this.
        reading: The fields of `ReadOptions`: `object_first` and `image_root`.

    Returns:
        The epoch that did best on validation or out of fold, whose weights the run keeps.

    Raises:
        CzslError: If the data, the settings or `out` cannot be used, or if the loss stops being finite.
        KeyboardInterrupt: After Ctrl-C or SIGTERM. The message says what was saved.
    """
    require_training()
    from czsl_train.training.main import train_run

    check_decide(decide)
    options = ReadOptions(**reading)
    with exclusive(Path(out)), memoize_photo_checksums():
        return train_run(
            data,
            Path(out),
            config,
            holdout,
            options,
            skip_unreadable,
            resume,
            force,
            pairs,
            background,
            unlabelled,
            decide=decide,
        )


def distill(
    teacher: StrPath,
    data: StrPath,
    out: StrPath,
    settings: Mapping[str, Any] | None = None,
    *,
    unlabelled: Sequence[StrPath] = (),
    minutes: float | None = None,
    resume: bool = False,
    force: bool = False,
) -> Epoch:
    """Distill a run into a student that has a cheaper image encoder and, by default, the same text embeddings.

    An image-text model that keeps its backbone is self-distilled: its own encoder learns from the full one, and
    from any labels.

    Args:
        teacher: The folder of the run to learn from.
        data: A data set with training and validation splits, or a plain folder of photos without labels.
        out: The folder of the student's run.
        settings: How the student differs from the teacher, such as its `backbone`, `image_size` or `mlp_share`.
        unlabelled: Folders of further photos, on which the student learns from the teacher alone.
        minutes: A time limit, to which a fine-tuned encoder's schedule is shortened.
        resume: Continue the run in `out`, or start one if there is none.
        force: Replace the run in `out`.

    Returns:
        The epoch whose weights the run keeps.

    Raises:
        CzslError: If the teacher, the data or `out` cannot be used, or if the text embeddings do not fit `settings`.
        KeyboardInterrupt: After Ctrl-C or SIGTERM. The message says what was saved.
    """
    require_training()
    from czsl_train.training.distillation import Teacher, distill_run

    with exclusive(Path(out)), memoize_photo_checksums():
        source = Teacher.open(teacher, data, unlabelled)
        return distill_run(source, Path(out), settings or {}, resume, force, minutes)
