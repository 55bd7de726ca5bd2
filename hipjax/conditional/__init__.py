"""Conditional modelling: give a feature a chosen law, and change a null distribution no more."""

from hipjax.conditional.laws import Correlation, Histogram, Law, Normal, Smoothed
from hipjax.conditional.perturbation import (
    feature_log_ratio,
    log_ratio,
    mixture_log_ratio,
    mixture_posterior,
    resample,
)

__all__ = [
    "Correlation",
    "Histogram",
    "Law",
    "Normal",
    "Smoothed",
    "feature_log_ratio",
    "log_ratio",
    "mixture_log_ratio",
    "mixture_posterior",
    "resample",
]
