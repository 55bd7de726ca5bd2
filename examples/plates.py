"""Find and read licence plates. The first run trains a model and keeps it."""

import dataclasses
import itertools
import re
import sys

import jax
import numpy as np
from PIL import Image, ImageOps

from hipjax import compose
from hipjax.compose import Child, Composition, Focus, Mark, Perturbation

if __package__:
    from . import finding, rendering
else:
    import finding
    import rendering

CANVAS = (240, 80)
NEXT = Child("character", down=(-4, 4), across=(6, 34), size=(0.88, 1.13))
PLATE = Composition(
    [["character", *[NEXT] * (length - 1)] for length in range(4, 9)],
    [Perturbation(kind) for kind in ("across", "down", "size", "alignment", "spacing")],
)
SEARCH = {"windows": 10, "candidates": 64}


def placed(rng, scenes, picture, text, centres, height, stretch=1.0):
    """A plate on a background, tilted and worn, with its characters' marks."""
    scale, is_light = rng.uniform(22, 27) / height, rng.random() < 0.08
    shear = np.array([[stretch * np.exp(rng.normal(0, 0.09)), rng.normal(0, 0.07)], [0, 1]])
    matrix = finding.turn(rng.normal(0, 3.5)) @ shear * scale
    picture = ImageOps.invert(picture) if is_light else picture
    whole, _ = finding.warped(Image.new("L", picture.size, 255), matrix, centres.mean(0), CANVAS)
    picture, moved = finding.warped(picture, matrix, centres.mean(0), CANVAS)
    scene = Image.fromarray(scenes[rng.integers(len(scenes))] * rng.uniform(0.2, 1))
    left, top = map(int, rng.uniform(0, np.subtract(scene.size, CANVAS).clip(1)))
    behind = scene.crop((left, top, left + CANVAS[0], top + CANVAS[1])).convert("L")
    image = Image.composite(picture, behind, whole)
    shadow = np.where(np.arange(CANVAS[1])[:, None] < rng.uniform(-60, 50), rng.uniform(0.4, 1), 1)
    image = Image.fromarray((np.asarray(image) * shadow).astype(np.uint8))
    marks = [Mark(y, x, scale * height, c) for (x, y), c in zip(moved(centres), text, strict=True)]
    return finding.worn(rng, image, rng.uniform(1, 2.3), rng.uniform(0, 8)), marks


def fitted(key, examples, scenes, before=None, **options):
    """The hierarchy of these examples, going on from the terminals of one `before`."""
    images, marks = zip(*examples, strict=True)
    wholes = [[Mark(*np.mean([mark[:3] for mark in own], 0))] for own in marks]
    starts = before.terminals if before else {}
    sizes = {"count": 8, "rivals": 64, "rounds": 3, "tiles": 4000, "updates": 2000, "jitter": 0.07}
    character = compose.fit_terminal(
        key,
        images,
        marks,
        scenes,
        shape=(24, 16),
        box=(18, 8),
        overlap=0.3,
        start=starts.get("character"),
        **sizes | options,
    )
    glance = compose.fit_terminal(
        key,
        images,
        wholes,
        scenes,
        shape=(16, 56),
        box=(9, 40),
        start=starts.get("glance"),
        **{"rounds": 3} | options,
    )
    # On real plates that were held out, this balances characters missed and characters made up.
    character = dataclasses.replace(character, offset=character.offset + 1)
    hierarchy = compose.declare(
        {"glance": glance, "character": character, "plate": PLATE},
        rates={"character": 1e-8},
        scales=(1.15, np.inf),
        step=1.1,
        focus=Focus("glance", size=(0.4, 0.63), reach=(8, 74)),
    )
    strings = [
        [compose.place(hierarchy, "character", *mark[:3]) for mark in own] for own in marks[-3000:]
    ]
    return compose.learn(key, hierarchy, [compose.join(hierarchy, "plate", own) for own in strings])


def aligned(hierarchy, images, texts):
    """The real plates that are read nearly enough to say where their characters are."""
    for image, text in zip(images, texts, strict=True):
        text, wide = text.replace("O", "0"), np.pad(image, [(8, 8), (48, 48)], "edge")
        parse = compose.parse(hierarchy, wide, **SEARCH | {"windows": 3}, threshold=-np.inf)
        trials = [
            (sum(x.label != letter for x, letter in zip(kept, text, strict=True)), kept)
            for plate in compose.objects(hierarchy, parse)
            for kept in itertools.combinations(plate.children, len(text))
        ]
        wrong, kept = min(trials, default=(np.inf, ()), key=lambda trial: trial[0])
        if len(text) >= 4 and wrong <= len(text) // 3:
            boxes = np.array([character.box for character in kept])
            yield Image.fromarray(image), text, boxes[:, 1::-1] - (48, 8), boxes[:, 2].mean()


def train(key, data, count=7000, **options):
    """From fonts first, and then also from real plates that are labelled with their text alone."""
    rng, (scenes, inverted) = np.random.default_rng(0), finding.backgrounds(data)
    made = [placed(rng, scenes, *rendering.plate(rng), rendering.HEIGHT) for _ in range(count)]
    with np.load(data / "plates" / "us_crops.npz") as real:
        images, texts = real["images"], real["text"].tolist()
    hierarchy = fitted(key, made, scenes, **{"rounds": 2} | options)
    for number in range(2):
        found = list(aligned(hierarchy, images, texts))
        # Stretched, American characters look much like European ones.
        seen = [placed(rng, scenes, *plate, x) for plate in found for x in [1, 1, 1.3, 1.5] * 3]
        mixed = sorted(made + seen, key=lambda _: rng.random())
        hierarchy = fitted(
            jax.random.fold_in(key, number),
            mixed,
            scenes,
            hierarchy,
            **{"rounds": 2 + number} | options,
        )
    hierarchy = compose.calibrate(hierarchy, inverted[::2], 0.01, **SEARCH)
    return strictest(hierarchy, [placed(rng, scenes, *plate)[0] for plate in found[::3]])


def strictest(hierarchy, images, missed=0.15):
    """The backgrounds have no lettering, as streets have. So be as strict as real plates allow."""
    search = SEARCH | {"windows": 3, "threshold": -np.inf}
    odds = [float(compose.parse(hierarchy, image, **search).log_odds[0]) for image in images]
    rate = hierarchy.log_rates["plate"] - max(np.quantile(odds or [0], missed, method="lower"), 0)
    return hierarchy._replace(log_rates=hierarchy.log_rates | {"plate": rate})


def of_format(hierarchy, pattern):
    """A reader of one format, such as LLLDDDD: L is a letter, D a digit and X either."""
    if not re.fullmatch("[LDX]{4,8}", pattern):
        raise ValueError(f"--format: expected four to eight of L, D and X, got {pattern!r}")
    either, structure = hierarchy.terminals["character"], hierarchy.structure
    allowed = {"L": "[A-Z0]", "D": "[0-9]", "X": "."}

    def terminal(kind):
        kept = [bool(re.match(allowed[kind], label)) for label in either.labels]
        templates = np.repeat(kept, len(either.mixture.filters) // len(kept))
        mixture = jax.tree.map(lambda x: x[templates], either.mixture)
        labels = tuple(itertools.compress(either.labels, kept))
        labels = tuple(x.replace("0", "O") if kind == "L" else x for x in labels)
        return dataclasses.replace(either, mixture=mixture, labels=labels)

    parts = {kind: terminal(kind) for kind in set(pattern)}
    plate = Composition([[NEXT._replace(part=kind) for kind in pattern]], PLATE.perturbations)
    parts |= {"glance": hierarchy.terminals["glance"], "plate": plate}
    own = compose.declare(
        parts, scales=structure.scales, step=structure.lattice.step, focus=structure.focus
    )
    return own._replace(
        log_rates={x: hierarchy.log_rates.get(x, hierarchy.log_rates["character"]) for x in parts},
        laws=hierarchy.laws,
        log_masses={"plate": hierarchy.log_masses["plate"][len(pattern) - 4, None]},
    )


def find(hierarchy, image, **options):
    parse = compose.parse(hierarchy, image, **SEARCH | options)
    strings = compose.objects(hierarchy, parse)
    for plate, odds in zip(strings, parse.log_odds, strict=False):
        (row, column, height, width), tall = plate.box, plate.children[0].box[2]
        if any(
            h > 1.3 * height and abs(y - row) < 1.1 * h and abs(x - column) < w / 2
            for y, x, h, w in (other.box for other in strings)
        ):
            continue  # The small print above or below a plate's number.
        # Narrow characters mean the American shape, which has more room above and below them.
        pitch = np.median(np.diff([child.box[1] for child in plate.children])) / tall
        box = row, column, height + tall * (0.9 if pitch < 0.56 else 0.4), width + 0.7 * tall
        # O and 0 are one template, so a letter beside it and no digit decides.
        guess = re.sub(r"(?<=[A-Z])0(?!\d)|(?<!\d)0(?=[A-Z])", "O", plate.text)
        text = "".join(
            "0" if x.part == "D" and c == "O" else c
            for x, c in zip(plate.children, guess, strict=True)
        )
        yield finding.corner_and_size(*box) | {"text": text, "log_odds": round(float(odds), 1)}


COLUMNS = ["text"], ["log_odds"]

if __name__ == "__main__":
    sys.exit(finding.main("plates", __doc__, train, find, COLUMNS, narrow=of_format))
