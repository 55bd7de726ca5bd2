"""Find faces, with their eyes, noses and mouths. The first run trains a model and keeps it."""

import sys

import jax
import numpy as np
from PIL import Image, ImageOps

from hipjax import compose
from hipjax.compose import Child, Composition, Focus, Mark, Perturbation

if __package__:
    from . import finding
else:
    import finding

EYES = 16
"""The distance between the eyes, in the templates' pixels."""

# For each terminal: its templates' shape, and the part's box within that.
SHAPES = {
    "glance": ((24, 24), (22, 22)),
    "head": ((36, 36), (36, 36)),
    "left": ((16, 16), (7, 10)),
    "right": ((16, 16), (7, 10)),
    "nose": ((16, 20), (7, 9)),
    "mouth": ((16, 24), (6, 14)),
}
LANDMARKS = ["left", "right", "nose", "mouth"]
SIZE = {"size": (0.88, 1.13)}
COMPOSITIONS = {
    "eyes": Composition(
        [["left", Child("right", down=(-10, 10), across=(8, 24), **SIZE)]],
        [Perturbation("down"), Perturbation("across")],
    ),
    "face": Composition(
        [
            [
                "head",
                Child("eyes", down=(-16, 2), across=(-16, 0), **SIZE),
                Child("nose", down=(-6, 12), across=(-10, 10), beside=0, **SIZE),
                Child("mouth", down=(2, 20), across=(-10, 10), beside=0, **SIZE),
            ]
        ],
        [Perturbation(kind, (0, n)) for n in (1, 2, 3) for kind in ("down", "across")]
        + [Perturbation("alignment", (1, 3, 2))],
    ),
}
SEARCH = {"count": 32, "windows": 48, "candidates": 16}


def places_of(points):
    """The centre (x, y) and the height of every terminal, given the four landmarks."""
    eyes, mouth = points[:2].mean(0), points[3]
    # The eyes of a turned head come closer together, but stay as far from its mouth.
    unit = (np.linalg.norm(points[1] - points[0]) + np.linalg.norm(mouth - eyes) / 1.1) / 2 / EYES
    middle = 0.62 * eyes + 0.38 * mouth
    centres = dict(zip(LANDMARKS, points, strict=True)) | {"head": middle, "glance": middle}
    heights = {part: box[0] * unit for part, (_, box) in SHAPES.items()} | {"glance": 36 * unit}
    return {part: Mark(y, x, heights[part]) for part, (x, y) in centres.items()}


def examples(rng, data, copies):
    """Faces of 64 x 64, flipped, turned, unevenly lit and worn, with their places."""
    with np.load(data / "faces" / "landmarks96.npz") as faces:
        points = np.concatenate([faces["eyes"], faces["nose"][:, None], faces["mouth"][:, None]], 1)
        usable = ~faces["is_test"]
        sources = list(zip(faces["images"][usable], points[usable] + 0.5, strict=True))
    for image, own in sources * copies:
        picture = Image.fromarray(np.pad(image, 24, "symmetric"))
        flip, stretch = rng.choice([-1, 1]), np.exp(rng.normal(0, 0.05))
        matrix = finding.turn(rng.normal(0, 6)) * [flip * stretch, 1 / stretch] * 0.66
        picture, moved = finding.warped(picture, matrix, own.mean(0) + 24, (64, 64))
        light = np.exp(np.indices((64, 64)).T @ rng.normal(0, 0.012, 2))
        lit = np.asarray(picture) * light
        picture = ImageOps.autocontrast(Image.fromarray((255 * lit / lit.max()).astype(np.uint8)))
        own = moved(own + 24)[[0, 1, 2, 3] if flip > 0 else [1, 0, 2, 3]]
        yield finding.worn(rng, picture, rng.uniform(1, 1.8), rng.uniform(0, 7)), places_of(own)


def tight_examples(rng, data):
    """CBCL's faces reach from brow to mouth, so they show eyes and noses but no whole head."""
    with np.load(data / "faces" / "cbcl19.npz") as faces:
        images = faces["train_faces"]
    points = np.array([[4.8, 4.2], [14.2, 4.2], [9.5, 10.3], [9.5, 15.0]])
    for image in images:
        picture = Image.fromarray(image[:, :: rng.choice([-1, 1])])
        yield np.asarray(picture.resize((38, 38), Image.Resampling.BICUBIC)), places_of(2 * points)


def train(key, data, copies=16, **options):
    rng, (upright, inverted) = np.random.default_rng(0), finding.backgrounds(data)
    faces, tight = list(examples(rng, data, copies)), list(tight_examples(rng, data))
    parts = {}
    for number, (part, (shape, box)) in enumerate(SHAPES.items()):
        own, is_whole = faces + tight * (part == "nose"), part not in LANDMARKS
        sizes = (
            {"count": 8, "rivals": 24, "rounds": 5, "tiles": 4000} if is_whole else {"rounds": 3}
        )
        parts[part] = compose.fit_terminal(
            jax.random.fold_in(key, number),
            [image for image, _ in own],
            [[places[part]] for _, places in own],
            upright + inverted[1::2],
            shape=shape,
            box=box,
            overlap=1.0 if is_whole else 0.5,
            **sizes | options,
        )
    focus = Focus("glance", size=(0.52, 0.72), reach=(16, 14))
    hierarchy = compose.declare(
        parts | COMPOSITIONS,
        rates=dict.fromkeys([*parts, "eyes"], 1e-7),
        scales=(1.25, np.inf),
        step=1.1,
        focus=focus,
    )

    def tree(places):
        own = {part: compose.place(hierarchy, part, *mark[:3]) for part, mark in places.items()}
        eyes = compose.join(hierarchy, "eyes", [own["left"], own["right"]])
        return compose.join(hierarchy, "face", [own["head"], eyes, own["nose"], own["mouth"]])

    hierarchy = compose.learn(key, hierarchy, [tree(places) for _, places in faces[:3000]])
    return compose.calibrate(hierarchy, inverted[::2], 0.15, **SEARCH)


def find(hierarchy, image, **options):
    parse = compose.parse(hierarchy, image, **SEARCH | options)
    for face, odds in zip(compose.objects(hierarchy, parse), parse.log_odds, strict=False):
        boxes = {brick.part: brick.box for brick in face.walk()}
        row = finding.corner_and_size(*boxes.get("head", face.box)) | {
            "log_odds": round(float(odds), 1)
        }
        for part in set(LANDMARKS) & set(boxes):
            row[f"{part}_y"], row[f"{part}_x"] = map(round, boxes[part][:2])
        yield row


COLUMNS = [], ["log_odds", *(f"{part}_{axis}" for part in LANDMARKS for axis in "xy")]

if __name__ == "__main__":
    sys.exit(finding.main("faces", __doc__, train, find, COLUMNS))
