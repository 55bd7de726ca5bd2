"""What the default model learns of one texture, and of aligned objects.

`python -m benchmarks.samples textures BRODATZ.npz`, or `fashion FOLDER [--picture OUT.png]`
"""

import argparse
import gzip
import time
from pathlib import Path

import jax
import numpy as np
from PIL import Image

import hipjax as hj
from benchmarks.timing import describe_machine

KEY = jax.random.key(0)


def timed_fit(images):
    start = time.perf_counter()
    model = jax.block_until_ready(hj.fit(KEY, images, progress=False)[0])
    return model, time.perf_counter() - start


def textures(path):
    """The top 224 rows of each teach, and the other 32 score. Returns textures over samples."""
    print("| texture | fit, s | held-out bits | a sample's deviation over the data's |")
    print("|---|---|---|---|")
    columns = []
    for number in (9, 68, 75, 77, 95):
        texture = np.load(path)["images"][number - 1]
        model, seconds = timed_fit([texture[:224]])
        sample = np.asarray(hj.sample(KEY, model, (1024, 1024)))
        bits, ratio = hj.bits_per_dim(KEY, model, texture[224:]), sample.std() / texture[:224].std()
        print(f"| D{number} | {seconds:.0f} | {bits:.3f} | {ratio:.2f} |")
        columns.append(np.vstack([texture, sample[:256, :256]]))
    return np.hstack(columns)


def fashion(folder):
    """Returns a row of training images over four rows of samples."""

    def read(name):
        with gzip.open(folder / f"{name}-images-idx3-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 28, 28)

    model, seconds = timed_fit(train := read("train"))
    print(f"fit in {seconds:.0f} s: {hj.bits_per_dim(KEY, model, read('t10k')).mean():.3f} on test")
    drawn = [hj.sample(KEY, model, (2, 16, 28, 28), temperature=t) for t in (1.0, 0.7)]
    sheet = np.hstack(np.hstack(np.concatenate([train[None, :16], *drawn])))
    return sheet.repeat(2, 0).repeat(2, 1)


if __name__ == "__main__":
    parts = {"textures": textures, "fashion": fashion}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("--picture", type=Path)
    arguments = parser.parse_args()
    print(describe_machine())
    picture = parts[arguments.part](arguments.data)
    if arguments.picture:
        Image.fromarray(picture.clip(0, 255).astype(np.uint8)).save(arguments.picture)
