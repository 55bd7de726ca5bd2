"""The models that ship inside the package."""

from importlib import resources

from hipjax.hip.model import Model
from hipjax.io.models import load

NAMES = ("natural-grey", "natural-colour")


def pretrained(name: str) -> Model:
    """A model of photographs with values 0..255: "natural-grey", or "natural-colour" for RGB.

    For other units, see `rescale`.
    """
    if name not in NAMES:
        raise ValueError(f"name: expected one of {NAMES}, got {name!r}")
    with resources.as_file(resources.files("hipjax") / "priors" / f"{name}.npz") as path:
        return load(path)
