"""Label maps: which texture each pixel belongs to."""

from hipjax.segment.clustering import unsupervised
from hipjax.segment.labelling import label_map
from hipjax.segment.regions import from_scribbles

__all__ = ["from_scribbles", "label_map", "unsupervised"]
