"""Compositional hierarchies (Geman and others): reusable parts under a content-sensitive prior."""

from hipjax.compose.attributes import Perturbation
from hipjax.compose.bricks import Brick, at_pose, join, log_prior, place, score
from hipjax.compose.hierarchy import Child, Composition, Focus, Hierarchy, backbone, declare
from hipjax.compose.learning import calibrate, learn
from hipjax.compose.parsing import Parse, objects, parse
from hipjax.compose.sampling import sample, sample_scenes
from hipjax.compose.terminals import Terminal
from hipjax.compose.training import Mark, fit_terminal

__all__ = [
    "Brick",
    "Child",
    "Composition",
    "Focus",
    "Hierarchy",
    "Mark",
    "Parse",
    "Perturbation",
    "Terminal",
    "at_pose",
    "backbone",
    "calibrate",
    "declare",
    "fit_terminal",
    "join",
    "learn",
    "log_prior",
    "objects",
    "parse",
    "place",
    "sample",
    "sample_scenes",
    "score",
]
