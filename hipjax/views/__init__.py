"""Densities of centred objects: a pyramid whose means and stds depend on position and view."""

from hipjax.views.density import log_prob, pixel_log_prob
from hipjax.views.model import Views
from hipjax.views.sampling import sample

__all__ = ["Views", "log_prob", "pixel_log_prob", "sample"]
