"""Figures. Each function returns a matplotlib `Figure`, to be shown or saved with `savefig`.

Those that take an image take one: `[H, W]`, or `[H, W, C]` for a model with channels. Three
channels are drawn as colour, and any other number as their mean.
"""

from hipjax.plot.composition import parse
from hipjax.plot.density import labels, learning_curve, overview, pyramid, samples, surprise
from hipjax.plot.panels import sheet
from hipjax.plot.recognition import class_samples, confusion, detections, heat_map, regions, roc
from hipjax.plot.templates import best_patches, finds, template_steps

__all__ = [
    "best_patches",
    "class_samples",
    "confusion",
    "detections",
    "finds",
    "heat_map",
    "labels",
    "learning_curve",
    "overview",
    "parse",
    "pyramid",
    "regions",
    "roc",
    "samples",
    "sheet",
    "surprise",
    "template_steps",
]
