"""The detector beside PatchCore: `python -m benchmarks.defects DATA [--only METHOD...]`.

Settings were chosen on every other test image, and the rest are scored here.
"""

import argparse
import csv
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from scipy import ndimage
from sklearn.metrics import roc_auc_score

import hipjax as hj
from benchmarks.timing import describe_machine, in_fresh_process, peak_gib
from hipjax.data.batch import Planes
from hipjax.features import backbones, resnet

KEY, SIDE = jax.random.key(0), 256


def tiles(data):
    """Training images, test images, which of those are defective, and their masks."""
    with ((folder := data / "magnetic_tile") / "index.csv").open() as file:
        rows = list(csv.DictReader(file))
    good, bad = ([r for r in rows if (r["class"] == "free") == kind] for kind in (True, False))
    asked = good[3::4] + bad[1::2]
    train, test = ([hj.io.read(folder / r["file"]) for r in own] for own in (good[::2], asked))
    masks = [
        hj.io.read(folder / r["mask"]) > 0 if r["mask"] else x < 0
        for r, x in zip(asked, test, strict=True)
    ]
    return train, test, np.array([r["class"] != "free" for r in asked]), masks


def small_tiles(data):
    """The same at PatchCore's size."""
    train, test, truth, masks = tiles(data)
    masks = [resized(np.float32(x), (SIDE, SIDE)) > 0.5 for x in masks]
    return (
        *(np.stack([resized(x, (SIDE, SIDE)) for x in own]) for own in (train, test)),
        truth,
        masks,
    )


def cells(data):
    with np.load(data / "solar_cells" / "mono256.npz") as file:
        test = np.concatenate([file["test_good"][1::2], file["test_defective"][1::2]])
        return file["train"], test, np.arange(len(test)) >= len(test) / 2, None


def resized(image, shape):
    return np.asarray(Image.fromarray(image).resize(shape[::-1], Image.Resampling.BILINEAR))


@jax.jit
def stages(weights, images):
    """ResNet-18's second and third, with ImageNet's own normalisation."""
    mean, std = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, None, :, None, None]
    return [x**2 for x in resnet.local(weights, Planes((images[:, None] / 255 - mean) / std))]


@jax.jit
def patches(second, third):
    def averaged(x):
        return jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 3, 3, 1), (1,) * 4, "SAME") / 9

    third = jax.image.resize(averaged(third), (*second.shape[:3], third.shape[3]), "linear")
    return jnp.concatenate([averaged(second), third], -1)


@jax.jit
def coreset(points):
    """The numbers of a tenth of them, by greedy k-centres in a random projection."""
    points = points @ jax.random.normal(KEY, (points.shape[1], 128))
    norms = (points**2).sum(1)

    def take(distances, _):
        far = distances.argmax()
        return jnp.minimum(distances, norms - 2 * points @ points[far] + norms[far]), far

    return jax.lax.scan(take, jnp.full_like(norms, jnp.inf), length=len(points) // 10)[1]


@jax.jit
def nearest(bank, x):
    return jnp.sqrt(((bank**2).sum(1) - 2 * x @ bank.T).min(-1) + (x**2).sum(-1))


def timed(function):
    start = time.perf_counter()
    return jax.block_until_ready(function()), time.perf_counter() - start


def backbone(images):
    """The maps of four images at a time, and the seconds for them once compiled."""
    weights, parts = (
        backbones.load("resnet18").weights,
        np.split(np.float32(images), range(4, len(images), 4)),
    )
    jax.block_until_ready([stages(weights, parts[0]), stages(weights, parts[-1])])
    return timed(lambda: [stages(weights, x) for x in parts])


def patchcore(train, test):
    """Roth and others, 2022. Returns maps, a threshold, seconds to fit and to score, and bytes."""

    def fit():
        points = jnp.concatenate([patches(*x) for x in known]).reshape(-1, 384)
        return points[coreset(points)]

    (known, _), (new, _) = backbone(train), backbone(test)
    bank, fitting = timed(fit)
    nearest(bank, patches(*new[0])[0]).block_until_ready()
    maps, scoring = timed(lambda: [nearest(bank, x) for own in new for x in patches(*own)])
    return (
        [ndimage.gaussian_filter(resized(np.array(x), (SIDE, SIDE)), 4) for x in maps],
        np.nan,
        fitting,
        scoring,
        bank.nbytes,
    )


def ours(features, train, test):
    det, fitting = timed(lambda: hj.anomaly.fit(KEY, train, features=features, progress=False))
    maps, scoring = timed(lambda: hj.anomaly.score_map(det, test))
    if isinstance(test, np.ndarray) and features != "dinov2":
        scoring = timed(lambda: hj.anomaly.score_map(det, test))[1]
        if features:
            fitting, scoring = fitting - backbone(train)[1], scoring - backbone(test)[1]
    with tempfile.TemporaryDirectory() as folder:
        hj.save(path := Path(folder, "detector.npz"), det)
        return (
            list(map(np.asarray, maps)),
            hj.anomaly.threshold(det),
            fitting,
            scoring,
            path.stat().st_size,
        )


def measured(read, data, method):
    train, test, truth, masks = read(data)
    if method == "patchcore":
        maps, limit, fitting, scoring, size = patchcore(train, test)
    else:
        maps, limit, fitting, scoring, size = ours(
            None if method == "default" else method, train, test
        )
    scores = np.array([x.max() for x in maps])
    pixels = masks and roc_auc_score(
        *(np.concatenate([x.ravel()[::7] for x in own]) for own in (masks, maps))
    )
    alarms = [np.nan if np.isnan(limit) else np.mean(scores[x] > limit) for x in (~truth, truth)]
    shares = " | ".join(
        f"{x:.3f}" for x in (roc_auc_score(truth, scores), pixels or np.nan, *alarms)
    )
    costs = f"{fitting:.0f} | {scoring / len(test) * 1e3:.0f} | {size / 1e6:.1f} | {peak_gib():.1f}"
    return f"{shares} | {costs}"


if __name__ == "__main__":
    methods, sets = (
        ["default", "resnet18", "dinov2", "patchcore"],
        {f.__name__: f for f in (cells, small_tiles, tiles)},
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="laid out as docs/benchmarks.md says")
    parser.add_argument("--only", nargs="+", choices=methods, default=methods)
    parser.add_argument("--sets", nargs="+", choices=sets, default=list(sets))
    arguments = parser.parse_args()
    print(describe_machine())
    print(
        "| set | method | image AUROC | pixel AUROC | false alarms | found "
        "| fit, s | score, ms | MB | GiB |"
    )
    for name in arguments.sets:
        for method in arguments.only:
            if (name, method) != ("tiles", "patchcore"):  # It needs one size.
                figures = in_fresh_process(measured, sets[name], arguments.data, method)
                print(f"| {name} | {method} | {figures} |", flush=True)
