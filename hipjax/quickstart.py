"""Learn three textures from photographs, classify unseen patches, and draw what was learned.

Run it with `python -m hipjax.quickstart [FIGURE]`.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import hipjax as hj
from hipjax._core.atomic import replacing
from hipjax._core.extras import needs

with needs("quickstart"):
    from matplotlib.figure import Figure
    from skimage import data

TEXTURES = ("brick", "grass", "gravel")


def patches(image: np.ndarray, side: int) -> np.ndarray:
    rows, columns = image.shape[0] // side, image.shape[1] // side
    return image.reshape(rows, side, columns, side).swapaxes(1, 2).reshape(-1, side, side)


def main(path: Path) -> None:
    key = jax.random.key(0)
    photographs = [getattr(data, name)() for name in TEXTURES]

    # The top half of each photograph trains one model.
    config = hj.Config.paper(levels=4, labels=8)
    fits = [hj.fit(key, patches(photograph[:256], 128), config) for photograph in photographs]

    # Bayes' rule, with equal priors, on patches of the bottom halves.
    unseen = np.stack([patches(photograph[256:], 64) for photograph in photographs])
    log_likelihoods = jnp.stack([hj.log_prob(model, unseen) for model, _ in fits], axis=-1)
    guesses = np.argmax(jax.nn.softmax(log_likelihoods), axis=-1)
    for truth, name in enumerate(TEXTURES):
        right = guesses[truth] == truth
        print(f"{name}: {right.sum()} of {right.size} held-out patches classified correctly")

    with replacing(path) as file:
        draw(key, photographs, fits).savefig(file, format=path.suffix[1:] or "png")
    print(f"Saved {path}")


def draw(
    key: jax.Array, photographs: list[np.ndarray], fits: list[tuple[hj.Model, hj.History]]
) -> Figure:
    figure = Figure(figsize=(15, 6.3), layout="constrained")
    rows = figure.subfigures(len(fits), 3, squeeze=False, width_ratios=(5, 1, 1.5))
    for parts, photograph, (model, history) in zip(rows, photographs, fits, strict=True):
        hj.plot.labels(model, photograph[-128:, :128], figure=parts[0])
        hj.plot.samples(key, model, count=1, figure=parts[1])
        hj.plot.learning_curve(history, figure=parts[2])
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", nargs="?", type=Path, default=Path("quickstart.png"))
    main(parser.parse_args().figure)
