"""Files."""

from hipjax.io.models import load, save
from hipjax.io.packaged import pretrained

__all__ = ["load", "pretrained", "save"]
