"""Classification by Bayes' rule on class densities, with rejection of the unknown."""

from hipjax.classify.classifier import (
    Classifier,
    Prediction,
    class_log_prob,
    density,
    evidence,
    log_proba,
    membership,
    predict,
    threshold,
)
from hipjax.classify.detection import Detections, detect
from hipjax.classify.training import calibrate, fit

Verdict = Prediction  # Its released name.

__all__ = [
    "Classifier",
    "Detections",
    "Prediction",
    "Verdict",
    "calibrate",
    "class_log_prob",
    "density",
    "detect",
    "evidence",
    "fit",
    "log_proba",
    "membership",
    "predict",
    "threshold",
]
