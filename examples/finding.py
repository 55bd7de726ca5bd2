"""What the face detector and the plate reader share: the command line, and making examples."""

import argparse
import csv
import io
import sys
from pathlib import Path

import jax
import numpy as np
import platformdirs
from PIL import Image, ImageFilter

import hipjax as hj


def grey(path):
    """A file's luma, with any transparent pixels at the mean of the rest."""
    image = hj.io.read(path)
    if hj.io.read_header(path).frames > 1:
        raise ValueError(f"{path} holds several images, and one is expected")
    image = hj.io.Preparation(grey=True)(image)
    return np.ma.filled(image.astype(np.float32), image.mean())


def backgrounds(data):
    """Each photograph upright, and upside down, where it has other clutter and no faces."""
    upright = [grey(path) for path in hj.io.find(data / "bsds500" / "train")]
    return upright, [image[::-1] for image in upright]


def warped(picture, matrix, centre, size):
    """`picture` mapped by `matrix` on (x, y), with `centre` in the middle; and that map."""
    back, middle = np.linalg.inv(matrix), np.array(size) / 2
    coefficients = np.column_stack([back, centre - back @ middle]).ravel()
    result = picture.transform(size, Image.Transform.AFFINE, coefficients, Image.Resampling.BICUBIC)
    return result, lambda points: (np.asarray(points) - centre) @ matrix.T + middle


def turn(degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cos, -sin], [sin, cos]])


def worn(rng, picture, shrink, noise):
    """As a camera might give it: smaller, with some blur, noise and JPEG, and enlarged again."""
    size = [max(round(n / shrink), 1) for n in picture.size]
    small = picture.filter(ImageFilter.GaussianBlur(shrink * rng.uniform(0, 0.7)))
    pixels = np.asarray(small.resize(size, Image.Resampling.LANCZOS), float) / 255
    pixels = 255 * pixels ** np.exp(rng.normal(0, 0.25)) + rng.normal(0, noise, pixels.shape)
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
        file, "JPEG", quality=int(rng.integers(50, 98))
    )
    return np.asarray(Image.open(file).resize(picture.size, Image.Resampling.BICUBIC))


def main(name, description, train, find, columns, arguments=None, narrow=None):
    """Train unless a model is kept, print a row of CSV for each object, and return the status."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGE")
    parser.add_argument("--data", type=Path, help="the training data; see docs/composition.md")
    kept = platformdirs.user_cache_path("hipjax", appauthor=False) / f"{name}.npz"
    parser.add_argument("--model", type=Path, default=kept, help="where the model is kept")
    parser.add_argument("--parts", action="store_true", help="add the columns of the parts")
    if narrow is not None:
        parser.add_argument("--format", help=narrow.__doc__)
    options, status = parser.parse_args(arguments), 0
    try:
        if not options.model.exists():
            if options.data is None:
                parser.error(f"there is no model at {options.model} yet, so --data is needed")
            options.model.parent.mkdir(parents=True, exist_ok=True)
            print(f"training {options.model}, which takes some minutes", file=sys.stderr)
            hj.save(options.model, train(jax.random.key(0), options.data))
        hierarchy = hj.load(options.model)
        if narrow is not None and options.format:
            hierarchy = narrow(hierarchy, options.format)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    columns = ["file", "x", "y", "width", "height", *columns[0], *(columns[1] * options.parts)]
    table = csv.DictWriter(sys.stdout, columns, extrasaction="ignore", lineterminator="\n")
    table.writeheader()
    for path in options.images:
        try:
            image = grey(path)
        except (OSError, ValueError) as error:
            print(f"error: {error}", file=sys.stderr)
            status = 1
            continue
        # A spreadsheet would run a name that starts like a formula.
        file = f"./{path}" if str(path)[0] in "=+-@\t\r" else path
        table.writerows({"file": file, **row} for row in find(hierarchy, image))
    return status


def corner_and_size(row, column, height, width):
    values = column - width / 2, row - height / 2, width, height
    return dict(zip(["x", "y", "width", "height"], map(round, values), strict=True))
