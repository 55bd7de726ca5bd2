"""Finding copies among images, so that they can be held out together."""

import hashlib
from collections.abc import Sequence

import numpy as np

SIDE, LEAST_SIGNS = 48, 400
LIKENESS = 0.5, 0.7, 0.9
"""Images are near-duplicates above the first of these correlations that leaves groups small."""


def groups_of(images: Sequence[np.ndarray]) -> np.ndarray:
    """For each image, a number that it shares with its copies and near copies.

    Near copies have the same grain, whatever their exposure or compression. Where most images do,
    as in rendered pictures of one object, new ones will too, and only exact copies are grouped.
    """
    digests = [
        hashlib.blake2b(np.ma.filled(x, 0).tobytes()).digest() + bytes(str(x.shape), "ascii")
        for x in images
    ]
    _, first, exact = np.unique(np.array(digests), return_index=True, return_inverse=True)
    signs = grain([images[n] for n in first.tolist()])
    pairs, values = [], []
    for start in range(0, len(signs), 1024):
        block = signs[start : start + 1024] @ signs.T
        pairs.append(np.argwhere(block > LIKENESS[0]) + np.array([start, 0]))
        values.append(block[block > LIKENESS[0]])
    links, likeness = np.concatenate(pairs), np.concatenate(values)
    for least in LIKENESS:
        near = _components(len(first), links[likeness > least])
        if np.bincount(near).max() <= max(min(len(first) // 2, 3), len(first) // 4, 1):
            return np.unique(near, return_inverse=True)[1][exact]
    return exact


def grain(images: Sequence[np.ndarray]) -> np.ndarray:
    """Unit vectors of the signs of the Laplacian at each centre; zero where they are too few."""
    signs = np.zeros((len(images), SIDE, SIDE), np.float32)
    for own, image in zip(signs, images, strict=True):
        centre = (slice(max((n - SIDE) // 2 - 1, 0), None) for n in image.shape[:2])
        x = np.atleast_3d(np.ma.filled(image[*centre][: SIDE + 2, : SIDE + 2], 0)).sum(-1, float)
        bend = 4 * x[1:-1, 1:-1] - x[2:, 1:-1] - x[:-2, 1:-1] - x[1:-1, 2:] - x[1:-1, :-2]
        own[: len(bend), : bend.shape[1]] = np.sign(bend)
    flat = signs.reshape(len(images), -1)
    counts = np.count_nonzero(flat, axis=1, keepdims=True).astype(np.float32)
    return np.where(counts >= LEAST_SIGNS, flat / np.sqrt(np.maximum(counts, 1)), 0)


def folds_of(random: np.random.Generator, groups: np.ndarray, count: int) -> np.ndarray:
    """A fold for each item, of at most `count`, with each group whole in one."""
    numbers, places = np.unique(groups, return_inverse=True)
    return random.permutation(len(numbers))[places] % count


def halves_of(groups: np.ndarray) -> np.ndarray:
    """0 for the items of the groups that come first, and 1 for the rest.

    Neighbours in a set are often from one place or sitting, as new images will not be.
    """
    _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
    return (2 * np.argsort(np.argsort(firsts)) // len(firsts))[places]


def _components(count: int, links: np.ndarray) -> np.ndarray:
    """The lowest node that each is joined to, through links that are listed both ways."""
    lowest = np.arange(count)
    while True:
        before = lowest.copy()
        np.minimum.at(lowest, links[:, 0], lowest[links[:, 1]])
        if ((lowest := lowest[lowest]) == before).all():
            return lowest
