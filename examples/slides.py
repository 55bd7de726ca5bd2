"""The experiments of Geman's slides, as figures: python -m examples.slides DATA FOLDER."""

import argparse
import functools
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import hipjax as hj
from examples.faces_data import Faces
from hipjax.templates import Poses, nulls

KEY, SHIFTS = jax.random.key(0), range(-2, 3)
fit = functools.partial(hj.templates.fit, KEY, progress=False)


def panels(*heights):
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    return figure, figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights).ravel()


def eyes(faces, rng, photos):
    """Eye templates over position and scale; the same with no null term; samples."""
    patches = faces.patches(rng, "right", (20, 28), jitter=2)[:500]
    poses, steps = Poses(SHIFTS, SHIFTS, (0.85, 1.0, 1.15)), []
    null = nulls.natural(KEY, photos, patches.shape[1:])
    mix, _ = fit(patches, 8, (16, 24), null, poses=poses, callback=lambda m, _: steps.append(m))
    naive, _ = fit(patches, 8, (16, 24), null, poses=poses, law="naive", steps=40)
    figure, (learned, right, wrong) = panels(2.6, 1.05, 1.05)
    hj.plot.template_steps([steps[0], steps[len(steps) // 3], mix], figure=learned)
    hj.plot.sheet(mix.filters[None], "their filters", figure=right)
    hj.plot.sheet(
        naive.filters[None], "filters learned with the null's term left out", figure=wrong
    )
    yield "eyes", figure

    white, _ = fit(patches, 8, (16, 24), "white", poses=poses)
    smooth = nulls.smooth(KEY, photos, patches.shape[1:])
    backgrounds = {"white noise": "white", "natural patches": null, "smooth patches": smooth}
    figure, rows = panels(1.4, 1.4, 1.4)
    for row, (name, background) in zip(rows, backgrounds.items(), strict=True):
        samples = hj.templates.sample(KEY, white, 24, background)
        hj.plot.sheet(samples.reshape(2, 12, 20, 28), f"samples over {name}", figure=row)
    yield "samples", figure


def parts(faces, rng, photos):
    """Noses with rotations; noses and mouths together; whole faces."""
    noses, mouths = (faces.patches(rng, part, (24, 28), jitter=1) for part in ("nose", "mouth"))
    turning = Poses(SHIFTS[1:-1], SHIFTS[1:-1], (0.9, 1.0, 1.1), (-15, 0, 15))
    figure, (first, second) = panels(0.8, 1.3)
    mix, _ = fit(noses, 16, (20, 24), poses=turning)
    hj.plot.sheet(mix.templates[None], "16 nose templates, over rotations", figure=first)
    mix, _ = fit(both := np.concatenate([noses, mouths]), 32, (20, 24), poses=turning)
    shares = np.asarray(hj.templates.posterior(mix, both)).sum(-1)
    nose_share = shares[: len(noses)].sum(0) / shares.sum(0)
    purity = np.average(np.maximum(nose_share, 1 - nose_share), weights=shares.sum(0))
    title = (
        f"32 templates of noses and mouths, sorted; {purity:.0%} of patches go to their own kind"
    )
    hj.plot.sheet(
        mix.templates[np.argsort(-nose_share)].reshape(2, 16, 20, 24), title, figure=second
    )
    yield "parts", figure

    whole = faces.patches(rng, "face", (72, 64))[::10][:58]
    mix, _ = fit(whole, 6, (32, 28), coarse=2, background="white")
    yield (
        "faces",
        hj.plot.best_patches(mix, whole, 3, figure=Figure((6, 4.8), layout="constrained")),
    )


def natural(faces, rng, photos):
    """A sparse code of photographs; coarse and super-resolved templates."""
    figure, (first, second, third) = panels(1.8, 1.4, 1.4)
    mix, _ = fit(nulls.natural(KEY, photos, (15, 15), 500), 24, (10, 10), "white")
    hj.plot.sheet(
        mix.templates.reshape(2, 12, 10, 10), "24 templates of natural patches", figure=first
    )
    whole = faces.patches(rng, "face", (72, 72))
    mix, _ = fit(whole, 8, (10, 10), "white", coarse=6)
    hj.plot.sheet(mix.templates[None], "coarse: 10 x 10 templates of 72 x 72 faces", figure=second)
    small = faces.patches(rng, "face", (72, 72), 3).reshape(-1, 12, 6, 12, 6).mean((2, 4))
    halves = (-0.5, 0, 0.5)
    mix, _ = fit(small, 8, (20, 20), "white", fine=2, poses=Poses(halves, halves, (0.9, 1, 1.1)))
    hj.plot.sheet(mix.templates[None], "super-resolved: 20 x 20 from 12 x 12 faces", figure=third)
    yield "natural", figure


def main(data, folder, experiments=(eyes, parts, natural)):
    faces, rng = Faces(data), np.random.default_rng(0)
    photos = hj.io.read_folder(data / "bsds500" / "train", grey=True)
    for experiment in experiments:
        for name, figure in experiment(faces, rng, photos):
            figure.savefig(folder / f"slides-{name}.png", dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds faces/ and bsds500/")
    parser.add_argument("folder", type=Path, help="where to write the figures")
    main(**vars(parser.parse_args()))
