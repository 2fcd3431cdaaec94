"""Trains a method on labelled photos and stores the result as a run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from czsl_core.data import load_dataset
from czsl_core.data.splitting import Holdout
from czsl_core.errors import require_training
from czsl_core.types import StrPath
from czsl_train.config import TrainConfig
from czsl_train.run import Epoch, Run

__all__ = ["Epoch", "TrainConfig", "distill", "train"]


def train(
    data: StrPath,
    out: StrPath,
    config: TrainConfig | None = None,
    *,
    holdout: Holdout | None = None,
    resume: bool = False,
    force: bool = False,
) -> Epoch:
    """Train on the data set `data`, write the run to `out`, and return its best epoch.

    Data without validation photos is split, by holding out `pairs` or `photos`, and that split is saved beside it.
    `resume` continues the run in `out` with its own settings, and `force` replaces it.
    """
    require_training()
    from czsl_train.training.main import train_run

    return train_run(data, out, config, holdout, resume, force)


def distill(
    teacher: StrPath,
    data: StrPath,
    out: StrPath,
    settings: Mapping[str, Any] | None = None,
    *,
    unlabelled: Sequence[StrPath] = (),
    resume: bool = False,
    force: bool = False,
) -> Epoch:
    """Train a student of the run `teacher`, write it as the run `out`, and return its last epoch.

    `settings` say how the student differs, such as its `backbone` and `image_size`. `unlabelled` are folders of photos.
    """
    require_training()
    from czsl_train.training.distillation import Teacher, distill_run

    return distill_run(
        Teacher(Run.open(teacher), load_dataset(data), unlabelled), Path(out), settings or {}, resume, force
    )
