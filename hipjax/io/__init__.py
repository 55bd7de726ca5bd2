"""Files."""

from hipjax.io.models import load, save

__all__ = ["load", "save"]
