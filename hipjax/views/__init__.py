"""Densities of centred objects: a pyramid whose means and spreads depend on position and view."""

from hipjax.views.model import Views, log_prob, pixel_log_prob, sample

__all__ = ["Views", "log_prob", "pixel_log_prob", "sample"]
