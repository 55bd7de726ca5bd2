"""Classification by Bayes' rule on class densities, with rejection of the unknown."""

from hipjax.classify.classifier import (
    Classifier,
    Verdict,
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

__all__ = [
    "Classifier",
    "Detections",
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
