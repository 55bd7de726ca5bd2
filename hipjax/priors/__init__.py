"""The models that ship inside the package.

Their files are `NAME.EDITION.npz`. Retraining adds an edition. The older editions of the natural
priors stay, since compressed streams name the one that made them.
"""

import functools
from pathlib import Path
from typing import Any

import jax

from hipjax._core import records
from hipjax._core.limits import MAX_MODEL_BYTES
from hipjax.hip.model import Model
from hipjax.priors.schema import HIP

NAMES = ("natural-grey", "natural-colour")
FOLDER = Path(__file__).parent


def pretrained(name: str) -> Model:
    """A model of photographs with values 0..255: "natural-grey", or "natural-colour" for RGB.

    For other units, see `rescale`.
    """
    if name not in NAMES:
        raise ValueError(f"name: expected one of {NAMES}, got {name!r}")
    return jax.device_put(read(editions(name)[-1]))


def editions(name: str) -> list[Path]:
    """Oldest first."""
    return sorted(FOLDER.glob(f"{name}.*.npz"), key=lambda path: int(path.suffixes[0][1:]))


@functools.cache
def read(path: Path) -> Any:
    """A packaged file, with NumPy arrays, which belong to no trace and no device."""
    return records.read(path, HIP, MAX_MODEL_BYTES, as_numpy=True)
