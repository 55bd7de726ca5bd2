"""Bits per pixel on grey BSDS `val`, for the paper's model trained on `train`."""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
from PIL import Image

import hipjax as hj


def read(folder):
    return [np.asarray(Image.open(path).convert("L")) for path in sorted(folder.glob("*.jpg"))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bsds", type=Path, help="a folder that holds train/ and val/")
    bsds, key = parser.parse_args().bsds, jax.random.key(0)
    train, start = read(bsds / "train"), time.perf_counter()
    model, history = hj.fit(key, train, hj.Config.paper(levels=5, labels=16))
    print(f"{len(history.objective)} steps in {time.perf_counter() - start:.0f} s")
    print(f"{hj.bits_per_dim(key, model, read(bsds / 'val')).mean():.3f} bits per pixel")
