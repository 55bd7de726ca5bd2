"""Generative image models with exact log-probabilities, in JAX."""

import importlib
from types import ModuleType

from hipjax import emissions, pyramid, tree
from hipjax.batch import Batch
from hipjax.collate import pad
from hipjax.fitting.phases import EM, Gradient, Growth, StepwiseEM
from hipjax.fitting.plan import fit
from hipjax.hip.config import Config
from hipjax.hip.density import (
    bits_per_dim,
    log_prob,
    most_probable_labels,
    pixel_log_prob,
    posterior,
    site_log_prob,
)
from hipjax.hip.em import e_step, em_step, m_step
from hipjax.hip.free import constrain, unconstrain
from hipjax.hip.model import Model, rescale
from hipjax.hip.sampling import sample
from hipjax.hip.start import init
from hipjax.hip.statistics import Statistics
from hipjax.io import load, pretrained, save
from hipjax.noise import dequantise
from hipjax.status import Info, Status
from hipjax.training.loop import History


def __getattr__(name: str) -> ModuleType:
    if name == "plot":  # On first use, since it needs matplotlib.
        return importlib.import_module("hipjax.plot")
    raise AttributeError(f"module 'hipjax' has no attribute {name!r}")


__version__ = "0.1.0.dev0"

__all__ = [
    "EM",
    "Batch",
    "Config",
    "Gradient",
    "Growth",
    "History",
    "Info",
    "Model",
    "Statistics",
    "Status",
    "StepwiseEM",
    "bits_per_dim",
    "constrain",
    "dequantise",
    "e_step",
    "em_step",
    "emissions",
    "fit",
    "init",
    "load",
    "log_prob",
    "m_step",
    "most_probable_labels",
    "pad",
    "pixel_log_prob",
    "posterior",
    "pretrained",
    "pyramid",
    "rescale",
    "sample",
    "save",
    "site_log_prob",
    "tree",
    "unconstrain",
]
