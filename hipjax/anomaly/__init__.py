"""Finding defects, having seen only normal images."""

from hipjax.anomaly.detector import Detector, score, score_map, threshold
from hipjax.anomaly.training import fit

__all__ = ["Detector", "fit", "score", "score_map", "threshold"]
