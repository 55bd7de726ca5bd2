"""The Markov dilemma: cartoon faces in clutter that is made of the same dots and bars."""

import argparse
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import hipjax as hj
from hipjax import compose
from hipjax.compose import Child, Composition, Perturbation, Terminal

SIDE, NOISE = 72, 0.25
_Y, _X = abs(np.indices((7, 7)) - 3)
INK = {"dot": _Y**2 + _X**2 <= 4, "post": (_X < 1), "bar": (_Y < 1)}
BOXES = {"dot": (5, 5), "post": (7, 3), "bar": (3, 7)}
COMPOSITIONS = {
    "eyes": Composition([["dot", Child("dot", (-6, 6), (6, 24))]], [Perturbation("down")]),
    "face": Composition(
        [["eyes", Child("post", (0, 18), (-2, 18)), Child("bar", (2, 18), (-9, 9))]],
        # Where the nose is under the middle of both eyes is what no choice of poses can say.
        [
            Perturbation("across", (0, 1)),
            Perturbation("down", (0, 1)),
            Perturbation("across", (1, 2)),
            Perturbation("down", (1, 2)),
        ],
    ),
}


def true_face(rng, hierarchy, row, column):
    half, drop = rng.integers(4, 11), rng.integers(6, 10)
    places = [("dot", 0, -half), ("dot", 0, half), ("post", drop, 0), ("bar", drop + 8, 0)]
    left, right, nose, mouth = (
        compose.at_pose(hierarchy, part, (0, *np.rint(rng.normal((row + y, column + x), 0.4))))
        for part, y, x in places
    )
    eyes = compose.join(hierarchy, "eyes", [left, right])
    return compose.join(hierarchy, "face", [eyes, nose, mouth])


def drawn(roots, shift=(0, 0)):
    image = np.zeros((SIDE + 64, SIDE + 64), np.float32)
    for brick in (brick for root in roots for brick in root.walk() if not brick.children):
        y, x = np.add(brick.pose[1:], shift) + 29
        image[y : y + 7, x : x + 7] = np.maximum(image[y : y + 7, x : x + 7], INK[brick.part])
    return image[32:-32, 32:-32]


def hierarchies(key, rng):
    parts = {}
    for name, ink in INK.items():
        patches = (ink + rng.normal(0, NOISE, (200, 7, 7))).astype(np.float32)
        options = {"poses": hj.templates.Poses(), "steps": 5, "progress": False}
        mix, _ = hj.templates.fit(key, patches, 1, (7, 7), "white", **options)
        parts[name] = Terminal(mix, box=BOXES[name])
    options = {"rates": dict.fromkeys(INK, 0.0015), "scales": (1, 1)}
    whole = compose.declare(parts | COMPOSITIONS, **options)
    whole = compose.learn(key, whole, [true_face(rng, whole, 0, 0) for _ in range(400)])
    alone = compose.declare(parts, **options)
    return {"parts alone": alone, "backbone": compose.backbone(whole), "perturbed": whole}


def main(figure_path=None, scenes=400):
    """The share of empty scenes that raise an alarm, where 90% of those with a face do."""
    key, rng = jax.random.key(0), np.random.default_rng(0)
    models = hierarchies(key, rng)
    clutter = compose.sample_scenes(key, models["parts alone"], (SIDE, SIDE), scenes)
    has_face = np.arange(scenes) % 2 == 1
    for roots in clutter[1::2]:
        face = true_face(rng, models["perturbed"], *rng.integers([6, 14], [50, 58]))
        # A face hides what is right behind its parts.
        own = np.array([brick.pose for brick in face.walk()])
        roots[:] = [face, *(x for x in roots if abs(own - x.pose).max(1).min() > 5)]
    images = np.stack([drawn(roots) for roots in clutter])
    images += rng.normal(0, NOISE, images.shape).astype(np.float32)

    figure, alarms = Figure(figsize=(11, 4.2), layout="constrained"), {}
    left, right = figure.subfigures(1, 2, width_ratios=(1.7, 1))
    rows, roc = left.subplots(3, 5), right.subplots()
    for axes, (name, model) in zip(rows, models.items(), strict=True):
        parses = [compose.parse(model, x, threshold=-np.inf, candidates=48) for x in images]
        odds = np.array([parse.log_odds[0] for parse in parses])
        levels = np.sort(odds)[:, None]
        false, recall = ((odds[own][None] >= levels).mean(1) for own in (~has_face, has_face))
        alarms[name] = float(false[recall >= 0.9].min())
        roc.plot(false, recall, label=name)
        if name == "parts alone":
            samples = [drawn(roots)[:44, :44] for roots in clutter[:8:2]]
        else:
            faces = compose.sample(key, model, "face", 4)
            samples = [drawn([face], (8, 12))[:44, :44] for face in faces]
        for axis, image in zip(axes, [*samples, images[1 + 2 * len(alarms)]], strict=True):
            axis.imshow(image, cmap="gray_r")
            axis.set(xticks=[], yticks=[])
        axes[0].set_ylabel(name)
    rows[0, 1].set_title("samples", loc="right")
    rows[0, 4].set_title("test scenes")
    roc.set(xlabel="false alarms", ylabel="recall")
    roc.legend()
    if figure_path is not None:
        figure.savefig(figure_path, dpi=90)
    return alarms


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", type=Path, help="where to draw the samples and the curves")
    for name, share in main(parser.parse_args().figure).items():
        print(f"{name}: {share:.1%} false alarms at 90% recall")
