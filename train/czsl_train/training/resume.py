"""Finds the run that training continues, and checks that its code, data and settings are unchanged."""

import dataclasses
from pathlib import Path

from czsl_core.errors import CzslError
from czsl_train.config import TrainConfig
from czsl_train.methods.registry import read_code
from czsl_train.run import RUN_FORMAT, Run, RunRecord

# These settings affect where and how fast training runs, and not what is learned.
_MAY_CHANGE_ON_RESUME = ("device", "cache_gb", "text_chunk", "keep_photos")


def find_previous_run(folder: Path, resume: bool, force: bool) -> Run | None:
    """Open the run to resume, or else check that a new run may be written and return None."""
    previous = Run.to_resume(folder) if resume else None
    if previous is None:
        RUN_FORMAT.check_target(folder, force)
    return previous


def resumed_method_code(config: TrainConfig, previous: Run) -> str | None:
    """Take a custom method's source from the run, or None for a built-in method.

    The user's file, which `config.method` names as FILE:CLASS, may be gone, but may not have changed.
    """
    code = previous.record.method_code
    file_name, _, _ = config.method.rpartition(":")
    if code and Path(file_name).is_file() and read_code(config.method) != code:
        raise CzslError(
            f"{previous.folder} was started with other code for {config.method}. Restore it, or train a new run."
        )
    return code


def resumed_record(record: RunRecord, previous: Run) -> RunRecord:
    """Add the epochs of `previous` to a new run's record, after checking that it is the same experiment."""
    stored = previous.record
    if record.teacher != stored.teacher:
        command = "train" if stored.teacher is None else "distill, with the same teacher and unlabelled photos"
        raise CzslError(f"{previous.folder} was started in another way. Resume it with {command}.")
    if record.data_fingerprint != stored.data_fingerprint:
        raise CzslError(f"{previous.folder} was trained on other photos or labels. Resume it with those.")
    for name, value in vars(record.config).items():
        stored_value = getattr(stored.config, name)
        if value != stored_value and name not in _MAY_CHANGE_ON_RESUME:
            raise CzslError(
                f"{previous.folder} was started with {name} = {stored_value}, not {value}. "
                "Resume it with the same settings, or train a new run."
            )
    return dataclasses.replace(record, history=stored.history, untrained=stored.untrained)
