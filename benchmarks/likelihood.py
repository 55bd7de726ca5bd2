"""Code lengths, in bits per value on whole images, beside real JPEG XL files.

`python -m benchmarks.likelihood BSDS [paper] [default] [pretrained] [ablation] [few]`
"""

import argparse
import dataclasses
import functools
import time
from pathlib import Path

import imagecodecs
import jax
import numpy as np
from PIL import Image
from skimage import data

import hipjax as hj
from benchmarks.timing import describe_machine, race

KEY = jax.random.key(0)

# The photographs that scikit-image ships as PNG files, of at least 256 pixels each way.
GREY = ["brick", "camera", "cell", "clock", "coins", "grass", "gravel", "moon"]
COLOUR = ["astronaut", "chelsea", "coffee", "immunohistochemistry", "stereo_motorcycle"]

STEPS = {
    "the paper's model": {},
    "+ 6 neighbours": {"neighbours": 6},
    "+ 4 labels over 12 components": {"labels": 4, "components": 12},
    "+ gates": {"gates": (48, 32)},
    "+ gated means, bounds and the coarsest image: the default": {
        "gated_means": True,
        "bounded": True,
        "coarsest_neighbours": 10,
    },
    "+ blocks, which `fit` chooses here": {"blocks": True},
}


def read(folder, mode="L"):
    return [np.asarray(Image.open(path).convert(mode)) for path in sorted(folder.glob("*.jpg"))]


def jpeg_xl(images):
    streams = (imagecodecs.jpegxl_encode(image, lossless=True, effort=7) for image in images)
    return np.array([8 * len(stream) / x.size for stream, x in zip(streams, images, strict=True)])


def bits(model, images):
    return np.asarray(hj.bits_per_dim(KEY, model, images))


def fit_and_score(config, bsds):
    train, val, start = read(bsds / "train"), read(bsds / "val"), time.perf_counter()
    model, _ = hj.fit(KEY, train, config)
    print(f"fit in {time.perf_counter() - start:.0f} s: {bits(model, val).mean():.3f} on val")


def pretrained(bsds):
    def photograph(name):
        image = getattr(data, name)()
        return image[0] if isinstance(image, tuple) else image

    grey = {
        name: np.asarray(Image.fromarray(photograph(name)).convert("L")) for name in GREY + COLOUR
    }
    colour = {name: photograph(name) for name in COLOUR}
    print("| model | images | hipjax | JPEG XL | change |\n|---|---|---|---|---|")
    for name, mode, images in [("natural-grey", "L", grey), ("natural-colour", "RGB", colour)]:
        model, val = hj.pretrained(name), read(bsds / "val", mode)
        pairs = np.stack([bits(model, list(images.values())), jpeg_xl(list(images.values()))], 1)
        rows = {
            "BSDS val": (bits(model, val).mean(), jpeg_xl(val).mean()),
            "PNG mean": pairs.mean(0),
        }
        for label, (ours, theirs) in (rows | dict(zip(images, pairs, strict=True))).items():
            print(f"| {name} | {label} | {ours:.3f} | {theirs:.3f} | {ours / theirs - 1:+.1%} |")


def ablation(bsds):
    """Every row gets the same short training, on 150 `train` images; the other 50 score it."""
    images, configs, config = read(bsds / "train"), {}, hj.Config.paper(levels=4)
    for name, change in STEPS.items():
        configs[name] = config = dataclasses.replace(config, **change)
    phases = [hj.EarlyStopping(shifts=False, steps=4, updates=500)]
    models = {name: hj.fit(KEY, images[:150], c, phases=phases)[0] for name, c in configs.items()}
    batch = hj.dequantise(KEY, np.stack([image[:256, :256] for image in images[:32]]))
    _, times = race({name: functools.partial(hj.log_prob, m, batch) for name, m in models.items()})
    print("| model | bits per pixel | without the tree | log_prob's time over the paper's |")
    print("|---|---|---|---|")
    for name, model in models.items():
        flat = dataclasses.replace(configs[name], labels=1, components=model.active.shape[-1])
        both = model, hj.fit(KEY, images[:150], flat, phases=phases)[0]
        scores = " | ".join(f"{bits(x, images[150:]).mean():.3f}" for x in both)
        print(f"| {name} | {scores} | {times[name] / times["the paper's model"]:.1f} |")


def few(bsds):
    """Crops of ten `train` images teach; crops of 50 others score."""
    crops = np.stack([image[100:228, 100:228] for image in read(bsds / "train")])
    print("| ten of | Config.paper() | Config() |\n|---|---|---|")
    for side in (32, 64, 128):
        paper, _ = hj.fit(KEY, crops[:10, :side, :side], hj.Config.paper())
        model, _ = hj.fit(KEY, crops[:10, :side, :side])
        scores = " | ".join(f"{bits(m, crops[150:]).mean():.3f}" for m in (paper, model))
        print(f"| {side} x {side} | {scores} |")


PARTS = {
    "default": functools.partial(fit_and_score, hj.Config()),
    "paper": functools.partial(fit_and_score, hj.Config.paper(levels=5, labels=16)),
    "pretrained": pretrained,
    "ablation": ablation,
    "few": few,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bsds", type=Path, help="a folder that holds train/ and val/")
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    arguments = parser.parse_args()
    for part in arguments.parts:
        print(f"\n{part}: {describe_machine()}\n")
        PARTS[part](arguments.bsds)
