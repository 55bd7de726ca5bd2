"""Mixtures of correlation templates over shift, scale and rotation (Geman and others)."""

from hipjax._core.poses import Poses
from hipjax.templates import nulls
from hipjax.templates.contrasting import Contrast, contrast
from hipjax.templates.density import correlations, log_ratio, posterior
from hipjax.templates.em import em_step
from hipjax.templates.finding import Detections, find
from hipjax.templates.mixture import Design, Mixture
from hipjax.templates.sampling import sample
from hipjax.templates.scanning import Scan, scan
from hipjax.templates.start import init
from hipjax.templates.training import fit

Finds = Detections  # Its released name.

__all__ = [
    "Contrast",
    "Design",
    "Detections",
    "Finds",
    "Mixture",
    "Poses",
    "Scan",
    "contrast",
    "correlations",
    "em_step",
    "find",
    "fit",
    "init",
    "log_ratio",
    "nulls",
    "posterior",
    "sample",
    "scan",
]
