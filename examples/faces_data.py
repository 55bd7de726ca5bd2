"""Patches of faces, from a folder laid out as docs/benchmarks.md describes."""

import numpy as np


class Faces:
    """The training or the test people of `faces/landmarks96.npz`."""

    def __init__(self, data, test=False):
        with np.load(data / "faces" / "landmarks96.npz") as faces:
            chosen = faces["is_test"] == test
            self.images, self.person = faces["images"][chosen], faces["person"][chosen]
            eyes, nose, mouth = (faces[name][chosen] for name in ("eyes", "nose", "mouth"))
        middle = np.full_like(nose, 48)
        self.places = {"left": eyes[:, 0], "right": eyes[:, 1], "nose": nose, "mouth": mouth}
        self.places["face"] = middle

    def patches(self, rng, part, shape, jitter=0):
        """One patch a face, centred on a part to within `jitter` pixels each way."""
        padded = np.pad(self.images, [(0, 0), (32, 32), (32, 32)], mode="edge")
        corners = np.round(self.places[part][:, ::-1] + 32 - (np.array(shape) - 1) / 2).astype(int)
        corners += rng.integers(-jitter, jitter + 1, corners.shape)
        pairs = zip(padded, corners, strict=True)
        return np.stack([image[y : y + shape[0], x : x + shape[1]] for image, (y, x) in pairs])
