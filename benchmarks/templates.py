"""Template mixtures: accuracy and speed. Run it as `python -m benchmarks.templates`."""

import argparse
import functools
import time
from pathlib import Path

import cv2
import jax
import numpy as np
from scipy import ndimage, signal
from sklearn.metrics import roc_auc_score
from sklearn.svm import SVC

import hipjax as hj
from benchmarks.timing import describe_machine, race
from examples.faces_data import Faces
from hipjax.templates import Poses, log_ratio, nulls

KEY = jax.random.key(0)
fit = functools.partial(hj.templates.fit, KEY, progress=False)


def photos(data):
    return hj.io.read_folder(data / "bsds500" / "train", grey=True)


def unit(patches):
    flat = patches.reshape(len(patches), -1).astype(float)
    flat -= flat.mean(1, keepdims=True)
    return flat / (np.linalg.norm(flat, axis=1, keepdims=True) + 1e-9)


def speed(data, rng):
    images = photos(data)
    patches, start = nulls.natural(KEY, images, (15, 15), 500), time.perf_counter()
    mix = jax.block_until_ready(fit(patches)[0])
    print(f"first fit, {len(mix.poses)} poses: {time.perf_counter() - start:.1f} s")
    for size, poses in [(10, Poses()), (10, mix.poses), (24, Poses())]:
        some = nulls.natural(KEY, images, (size + 5, size + 5), 100)
        mix = fit(some, shape=(size, size), poses=poses, steps=1)[0]
        image = np.tile(images[0], (2, 2))[:480, :640].astype(np.float32)
        kernels = [
            cv2.resize(np.asarray(kernel), None, fx=scale, fy=scale)
            for scale in poses.scales
            for kernel in mix.filters
        ]

        def opencv(image=image, kernels=kernels):
            return [cv2.matchTemplate(image, k, cv2.TM_CCOEFF_NORMED) for k in kernels]

        ours = functools.partial(hj.templates.scan, mix, image)
        first, times = race({"hipjax": ours, "OpenCV": opencv})
        print(
            f"scan 480 x 640, 16 templates of {size}, {len(poses.scales)} scales: "
            f"{1e3 * times['hipjax']:.0f} ms, {times['OpenCV'] / times['hipjax']:.1f}x OpenCV; "
            f"first call {first['hipjax']:.1f} s"
        )


def planted(data, rng):
    """Four random patterns, each pasted over or added to 15 x 15 natural patches."""
    clutter = nulls.natural(KEY, photos(data), (15, 15), 500).astype(np.float32)
    for how in ("pasted", "added"):
        found = []
        for blur in (0.7, 1.0, 1.5):
            truth = ndimage.gaussian_filter(rng.normal(size=(4, 10, 10)), (0, blur, blur))
            truth, patches = unit(truth).reshape(4, 10, 10), clutter.copy()
            for patch, (y, x) in zip(patches, rng.integers(6, size=(500, 2)), strict=True):
                window = patch[y : y + 10, x : x + 10]
                under = window if how == "added" else rng.normal(window.mean(), 6, (10, 10))
                window[...] = under + rng.uniform(200, 400) * rng.choice(truth)
            mix = fit(patches, count=4)[0]
            found += [
                [
                    max(signal.correlate2d(t, x).max() for x in kind)
                    for kind in (mix.templates, mix.filters)
                ]
                for t in truth
            ]
        for name, values in zip(("templates", "filters"), np.transpose(found), strict=True):
            print(f"{how}, {name}: least {values.min():.3f}, {(values >= 0.95).sum()} of 12 pass")


def eyes(data, rng):
    train, test = Faces(data), Faces(data, test=True)
    for side, coarse in [(24, 1), (32, 2), (48, 2)]:
        given, asked = (
            [
                np.concatenate([faces.patches(rng, eye, (side, side), 3) for _ in range(times)])
                for eye in ("left", "right")
            ]
            for faces, times in [(train, 2), (test, 4)]
        )
        shape = ((side - 6) // coarse,) * 2
        left, right = (fit(patches, 16, shape, coarse=coarse)[0] for patches in given)
        truth, asked = np.repeat([False, True], len(asked[0])), np.concatenate(asked)
        ours = np.mean((log_ratio(right, asked) > log_ratio(left, asked)) == truth)
        svm = SVC(C=10).fit(unit(np.concatenate(given)), np.repeat([False, True], len(given[0])))
        print(
            f"left or right, {side} x {side}: {ours:.3f}; SVM {svm.score(unit(asked), truth):.3f}"
        )


def scanning(data, rng):
    """A mixture for each eye, learned against the rest of faces; its best place is the answer."""
    train, test, errors = Faces(data), Faces(data, test=True), []
    poses = Poses(range(-1, 2), range(-1, 2), (0.8, 0.9, 1, 1.1, 1.2), (-12, 0, 12))
    null = nulls.natural(KEY, list(train.images), (52, 52))
    for eye in ("left", "right"):
        mix = fit(train.patches(rng, eye, (52, 52)), 6, (24, 24), null, poses=poses, coarse=2)[0]
        for image, place in zip(test.images, test.places[eye], strict=True):
            side = rng.choice([77, 86, 96, 106, 115])
            kept, scale = int(0.8 * side), side / 96
            x, y = corner = rng.integers(side - kept + 1, size=2)
            moved = cv2.resize(image, (side, side))[y : y + kept, x : x + kept]
            found, place = hj.templates.find(mix, moved, 1), scale * (place + 0.5) - 0.5 - corner
            gap = np.hypot(found.column[0] - place[0], found.row[0] - place[1])
            errors.append(gap / (32 * scale))
    for limit in (0.1, 0.25):
        print(f"eyes found within {limit} of their distance: {np.less(errors, limit).mean():.3f}")


def cbcl(data, rng):
    with np.load(data / "faces" / "cbcl19.npz") as archive:
        sets = dict(archive)
    asked = np.concatenate([sets["test_faces"], sets["test_nonfaces"]])
    truth, images = np.arange(len(asked)) < len(sets["test_faces"]), photos(data)
    backgrounds = {
        "default": None,
        "white": "white",
        "natural": nulls.natural(KEY, images, (19, 19)),
        "smooth": nulls.smooth(KEY, images, (19, 19)),
        "HIP": hj.pretrained("natural-grey"),
        "non-faces": rng.permutation(sets["train_nonfaces"])[:1024],
    }
    for name, background in backgrounds.items():
        mix = fit(sets["train_faces"], 16, (15, 15), background)[0]
        print(f"{name} {roc_auc_score(truth, log_ratio(mix, asked)):.3f}")
    usual = fit(sets["train_faces"])[0]
    print(f"all defaults, so 10 x 10 {roc_auc_score(truth, log_ratio(usual, asked)):.3f}")
    # The data's description says that its test faces are cropped more tightly.
    larger = Poses(range(-2, 3), range(-2, 3), (1, 1.15, 1.3), (-10, 0, 10))
    mix = fit(sets["train_faces"], 16, (15, 15), backgrounds["natural"], poses=larger)[0]
    print(f"natural, scales 1 to 1.3 {roc_auc_score(truth, log_ratio(mix, asked)):.3f}")
    naive = fit(sets["train_faces"], 16, (15, 15), law="naive")[0]
    print(f"no null term {roc_auc_score(truth, log_ratio(naive, asked)):.3f}")


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (speed, planted, eyes, scanning, cbcl)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds faces/ and bsds500/")
    parser.add_argument("tasks", nargs="+", choices=tasks)
    arguments = parser.parse_args()
    print(describe_machine())
    for name in arguments.tasks:
        tasks[name](arguments.data, np.random.default_rng(0))
