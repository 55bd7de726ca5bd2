"""Pretrained networks, from the Hugging Face hub or from a folder."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from hipjax._core.extras import needs
from hipjax.features import dinov2, resnet

NETWORKS = {"resnet18": resnet, "dinov2": dinov2}
FILE = "model.safetensors"


class Backbone(NamedTuple):
    """A network's name, the SHA-256 of its file, and its weights."""

    name: str
    digest: str
    weights: PyTree


def load(source: str | os.PathLike[str]) -> Backbone:
    """A name's weights from the hub, which keeps a copy, or whichever are in a folder."""
    if source not in NETWORKS and not Path(source, FILE).is_file():
        raise ValueError(
            f"features: expected a function, one of {list(NETWORKS)}, or a folder that holds "
            f"{FILE}, got {os.fspath(source)!r}"
        )
    with needs("features"):
        import huggingface_hub
        import safetensors.numpy
    if source in NETWORKS:
        # A copy at hand needs no network, and does not change when the hub's does.
        at = NETWORKS[str(source)].REPOSITORY, FILE
        kept = huggingface_hub.try_to_load_from_cache(*at)
        path = Path(kept if isinstance(kept, str) else huggingface_hub.hf_hub_download(*at))
    else:
        path = Path(source, FILE)
    content = path.read_bytes()
    try:
        stored = {k: x.astype(np.float32) for k, x in safetensors.numpy.load(content).items()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"features: {path} is damaged: {error}") from None
    for name, network in NETWORKS.items():
        if network.matches(stored):
            weights = jax.device_put(network.converted(stored))
            return Backbone(name, hashlib.sha256(content).hexdigest(), weights)
    known = " or ".join(network.REPOSITORY for network in NETWORKS.values())
    raise ValueError(f"features: {path} does not hold the layers of {known}")
