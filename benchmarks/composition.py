"""Faces and plates, with the Markov ablation. Run it as `python -m benchmarks.composition`."""

import argparse
import collections
import csv
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from scipy import ndimage
from skimage import data as samples

import hipjax as hj
from benchmarks.timing import describe_machine, race
from examples import faces, finding, plates, rendering
from hipjax import compose


def scenes_of(folder, left, top):
    """For each photograph, its true objects as rows like those that the examples find."""
    truth = collections.defaultdict(list)
    with (folder / "boxes.csv").open() as file:
        for row in csv.DictReader(file):
            sizes = (float(row[name]) for name in (left, top, "width", "height"))
            truth[row["file"]].append(
                row | dict(zip(("x", "y", "width", "height"), sizes, strict=True))
            )
    return {name: (finding.grey(folder / name), rows) for name, rows in truth.items()}


def overlap(a, b, of=None):
    sides = [
        min(a[x] + a[n], b[x] + b[n]) - max(a[x], b[x])
        for x, n in (("x", "width"), ("y", "height"))
    ]
    shared, areas = np.prod(np.maximum(sides, 0)), [x["width"] * x["height"] for x in (a, b)]
    return shared / (areas[0] if of else sum(areas) - shared)


def same(a, b):
    return a.replace("O", "0") == b.replace("O", "0")


def matched(found, truth, least=0.3, inside=False):
    """Each find with the true object that it is the first to overlap, or None."""
    left = list(truth)
    for row in found:
        hit = next((x for x in left if overlap(row, x, inside) > least), None)
        if hit is not None:
            left.remove(hit)
        if hit is not None or not (inside and any(overlap(row, x, True) > least for x in truth)):
            yield row, hit


def ablation(example, hierarchy, scenes, part):
    """False alarms at equal recall. A lone part counts as a hit if it lies in a true object."""
    least = hierarchy.structure.scales[0] * hierarchy.structure.focus.size[0]
    lone = compose.declare({part: hierarchy.terminals[part]}, scales=(least, np.inf))

    def boxes(hierarchy, image):
        parse = compose.parse(
            hierarchy, image, threshold=-np.inf, **example.SEARCH | {"candidates": 64}
        )
        for brick, odds in zip(compose.objects(hierarchy, parse), parse.log_odds, strict=False):
            yield finding.corner_and_size(*brick.box) | {"log_odds": float(odds)}

    total = sum(len(truth) for _, truth in scenes)
    for name, own in {
        "parts alone": lone,
        "backbone": compose.backbone(hierarchy),
        "perturbed": hierarchy,
    }.items():
        pairs = [x for image, truth in scenes for x in matched(boxes(own, image), truth, 0.5, True)]
        hits = np.array(
            [hit is not None for _, hit in sorted(pairs, key=lambda x: -x[0]["log_odds"])]
        )
        reached = (
            np.flatnonzero(np.cumsum(hits) >= recall * total) for recall in (0.7, 0.85, 0.95)
        )
        print(
            f"| {name} |",
            " | ".join(str((~hits[: x[0]]).sum()) if len(x) else "never" for x in reached),
            "|",
            flush=True,
        )


def timed(example, hierarchy, image):
    image = np.asarray(Image.fromarray(image).resize((640, 480)))
    first, times = race({"": lambda: list(example.find(hierarchy, image))}, rounds=3)
    print(f"640 x 480: {times['']:.2f} s; the first call {first['']:.1f} s")


def face_scenes(data, models):
    hierarchy, scenes = (
        hj.load(models / "faces.npz"),
        scenes_of(data / "faces" / "scenes", "left", "top"),
    )
    timed(faces, hierarchy, next(iter(scenes.values()))[0])
    pairs = [
        x for image, truth in scenes.values() for x in matched(faces.find(hierarchy, image), truth)
    ]
    hits = [(row, hit) for row, hit in pairs if hit]
    print(f"faces: {len(hits)} of 43, {len(pairs) - len(hits)} false")
    points = {"left": range(36, 42), "right": range(42, 48), "nose": [30], "mouth": range(48, 68)}
    for part, numbers in points.items():
        errors = [
            np.hypot(
                *(
                    row[f"{part}_{a}"] - np.mean([float(hit[f"{a}{n}"]) for n in numbers])
                    for a in "xy"
                )
            )
            / hit["width"]
            for row, hit in hits
        ]
        print(f"{part}: median error {np.median(errors):.3f} of the face's width")
    ablation(faces, hierarchy, list(scenes.values()), "left")


def plate_crops(data, models):
    hierarchy = hj.load(models / "plates.npz")
    for name in ("eu", "us"):
        with np.load(data / "plates" / f"{name}_scene_crops.npz") as crops:
            read = (
                [row["text"] for row in plates.find(hierarchy, x)] or [""] for x in crops["images"]
            )
            right = [same(own[0], text) for own, text in zip(read, crops["text"], strict=True)]
        print(f"{name} crops: {np.mean(right):.3f}", flush=True)


def _scored(name, hierarchy, scenes):
    pairs = [list(matched(plates.find(hierarchy, image), truth)) for image, truth in scenes]
    hits = [(row, hit) for own in pairs for row, hit in own if hit]
    read, total = (
        sum(same(row["text"], hit["text"]) for row, hit in hits),
        sum(len(x) for _, x in scenes),
    )
    false = sum(map(len, pairs)) - len(hits)
    print(
        f"{name}: {len(hits)} of {total} found, {read} read, {false} false in {len(scenes)} scenes",
        flush=True,
    )


def plate_scenes(data, models):
    hierarchy, scenes = (
        hj.load(models / "plates.npz"),
        scenes_of(data / "plates" / "scenes", "x", "y"),
    )
    timed(plates, hierarchy, next(iter(scenes.values()))[0])
    for name in ("eu", "us"):
        _scored(name, hierarchy, [x for file, x in scenes.items() if file.startswith(name)])
    ablation(
        plates, hierarchy, [x for file, x in scenes.items() if file[:2] == "us"][::2], "character"
    )


def rendered_scene(rng, background, has_plate):
    """Three letters and four digits in DejaVu Sans Bold, 16 to 32 pixels high, and tilted."""
    scene, truth = Image.fromarray(background.astype(np.uint8)), []
    if has_plate:
        text = "".join(
            [*rng.choice(list(rendering.ALPHABET[10:]), 3), *rng.choice(list("0123456789"), 4)]
        )
        picture, _, centres = rendering.plate(rng, text, "DejaVuSans-Bold")
        matrix = finding.turn(rng.uniform(-6, 6)) * rng.uniform(16, 32) / rendering.HEIGHT
        shift = rng.uniform(-1, 1, 2) * np.maximum(np.array(scene.size) / 2 - (135, 45), 0)
        centre = centres.mean(0) - np.linalg.solve(matrix, shift)
        mask, _ = finding.warped(Image.new("L", picture.size, 255), matrix, centre, scene.size)
        scene = Image.composite(finding.warped(picture, matrix, centre, scene.size)[0], scene, mask)
        left, top, right, bottom = mask.getbbox()
        truth = [{"x": left, "y": top, "width": right - left, "height": bottom - top, "text": text}]
    blurred = ndimage.gaussian_filter(np.asarray(scene, np.float32), 0.8)
    return blurred + rng.normal(0, 5, background.shape).astype(np.float32), truth


def rendered_plates(data, models):
    rng, paths = np.random.default_rng(0), hj.io.find(data / "bsds500" / "val")
    scenes = [rendered_scene(rng, finding.grey(paths[n % 100]), n % 3 > 0) for n in range(150)]
    _scored("rendered", hierarchy := hj.load(models / "plates.npz"), scenes)
    _scored("rendered, with the format", plates.of_format(hierarchy, "LLLDDDD"), scenes)


def pictures(data, models):
    figure = Figure(figsize=(10, 4), layout="constrained")
    rng, panels = np.random.default_rng(1), figure.subfigures(1, 2, width_ratios=(1, 1.5))

    images = {
        faces: samples.astronaut()[:256, 100:356].mean(-1),
        plates: rendered_scene(rng, samples.coffee().mean(-1), True)[0],
    }
    for panel, (example, image) in zip(panels, images.items(), strict=True):
        hierarchy = hj.load(models / f"{example.__name__.split('.')[-1]}.npz")
        hj.plot.parse(
            hierarchy, image, compose.parse(hierarchy, image, **example.SEARCH), figure=panel
        )
    figure.savefig(
        Path(__file__).parents[1] / "docs" / "parses.jpg", dpi=100, pil_kwargs={"quality": 90}
    )


PARTS = {f.__name__: f for f in (face_scenes, plate_crops, plate_scenes, rendered_plates, pictures)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "models", type=Path, help="a folder with the examples' faces.npz and plates.npz"
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    print(describe_machine())
    for name in arguments.only:
        PARTS[name](arguments.data, arguments.models)
