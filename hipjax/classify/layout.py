"""Whether images show centred objects, judged by eye where held-out accuracy cannot tell."""

import numpy as np
from jax import Array

from hipjax.data.noise import generator

CELLS = 8
LEAST_AGREEMENT = 0.06
"""Images are of objects if their layouts correlate by more than this, and more than by chance."""


def have_layout(
    key: Array, images: list[np.ndarray], labels: np.ndarray, any_orientation: bool
) -> bool:
    """Whether images of a class agree on where they are bright or busy, apart from any shading."""
    usable = [i for i, image in enumerate(images) if min(image.shape[:2]) >= CELLS]
    if len(usable) < len(images):
        return len({image.shape for image in images}) == 1
    usable = generator(key, 4).permutation(usable)[:1024].tolist()
    maps, labels = np.array([_layout(images[i]) for i in usable]), labels[usable]
    pairs = ~np.eye(len(maps), dtype=bool)
    within = pairs & (labels[:, None] == labels[None])
    groups = [within if within.any() else pairs]
    if any_orientation:  # One class may be of objects and the other of clutter.
        groups += [within & (labels == label) for label in np.unique(labels)[:4]]
    likeness = np.einsum("ikd,jkd->kij", maps, maps)
    return any(
        likeness[:, group].mean(1).max()
        > np.clip(1.3 / np.sqrt(group.sum() / 2), LEAST_AGREEMENT, 0.5)
        for group in groups
        if group.any()
    )


def _layout(image: np.ndarray) -> np.ndarray:
    """Unit vectors `[2, cells]` of brightness and of busyness, with any plane taken out."""
    grey = np.ma.filled(image, np.ma.mean(image)).reshape(*image.shape[:2], -1).mean(-1, float)
    # One-sided differences on the border would make every grainy image look busiest there.
    busyness = np.pad(np.hypot(*np.gradient(grey))[1:-1, 1:-1], 1, "edge")
    maps = np.stack([grey, busyness])
    for axis in (1, 2):
        edges = np.linspace(0, maps.shape[axis], CELLS + 1).astype(int)
        maps = np.add.reduceat(maps, edges[:-1], axis) / np.expand_dims(
            np.diff(edges), (0, 3 - axis)
        )
    rows, columns = np.indices((CELLS, CELLS)).reshape(2, -1)
    planes = np.linalg.qr(np.column_stack([np.ones(CELLS**2), rows, columns]))[0]
    maps = maps.reshape(2, -1)
    maps -= maps @ planes @ planes.T
    return maps / (np.linalg.norm(maps, axis=1, keepdims=True) + 1e-30)
