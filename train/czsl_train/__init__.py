"""Trains a method on labelled photos and stores the result as a run."""

from czsl_core.errors import require_training
from czsl_core.files import StrPath
from czsl_train.config import TrainConfig
from czsl_train.run import Epoch

__all__ = ["Epoch", "TrainConfig", "train"]


def train(
    data: StrPath,
    out: StrPath,
    config: TrainConfig | None = None,
    *,
    resume: bool = False,
    force: bool = False,
) -> Epoch:
    """Train on the data set `data`, write the run to `out`, and return its best epoch.

    `resume` continues the run in `out` with its own settings, and `force` replaces it.
    """
    require_training()
    from czsl_train.training import train_run

    return train_run(data, out, config, resume, force)
