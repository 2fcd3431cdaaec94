"""Fits what `scoring` applies, in numpy, so that `pick` can do it on the device.

`calibrate` is the way in: it sets a scorer's operating point for a `Goal` on `HeldOut` photos. Those come from a
run's or a bundle's `held_out`, which hides whether the model had a validation split or folds.
"""

from czsl_runtime.calibration.feasibility import keep_feasible
from czsl_runtime.calibration.held_out import FOLDS, Folds, HeldOut
from czsl_runtime.calibration.operating_point import Calibration, calibrate, warn_of_weak_points
from czsl_runtime.calibration.stored_model import PHOTOS, StoredModel

__all__ = [
    "FOLDS",
    "PHOTOS",
    "Calibration",
    "Folds",
    "HeldOut",
    "StoredModel",
    "calibrate",
    "keep_feasible",
    "warn_of_weak_points",
]
