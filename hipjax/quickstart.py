"""Learn three textures from photographs, classify unseen patches, and draw what was learned.

Run it with `python -m hipjax.quickstart [FIGURE]`.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import hipjax as hj
from hipjax.extras import needs
from hipjax.io.atomic import replacing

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
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    rows = figure.subplots(len(fits), 4)
    for axes, name, photograph, (model, history) in zip(
        rows, TEXTURES, photographs, fits, strict=True
    ):
        patch = photograph[-128:, :128]
        calm_to_busy = np.argsort(np.argsort(model.emissions.log_spread[0].sum(-1)))
        labels = calm_to_busy[hj.most_probable_labels(model, patch)[0]]
        grey = {"cmap": "gray", "vmin": patch.min(), "vmax": patch.max()}
        panels = [
            (f"{name}, held out", patch, grey),
            (
                "finest labels, calm to busy",
                labels,
                {"cmap": "viridis", "interpolation": "nearest"},
            ),
            ("a sample", hj.sample(key, model, patch.shape), grey),
        ]
        for axis, (title, picture, style) in zip(axes, panels, strict=False):
            axis.imshow(picture, **style)
            axis.set(title=title, xticks=[], yticks=[])
        axes[-1].plot(history.objective)
        axes[-1].set(title="learning curve", xlabel="EM step", ylabel="nats per pixel")
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", nargs="?", type=Path, default=Path("quickstart.png"))
    main(parser.parse_args().figure)
