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
    photographs = [getattr(data, name)()[::2, ::2] for name in TEXTURES]

    # The top three quarters of each photograph train one model.
    models = [hj.fit(key, [photograph[:192]])[0] for photograph in photographs]

    # Bayes' rule, with equal priors, on patches of the rest.
    unseen = np.stack([patches(photograph[192:], 32) for photograph in photographs])
    log_likelihoods = jnp.stack([hj.log_prob(model, unseen) for model in models], axis=-1)
    guesses = np.argmax(log_likelihoods, axis=-1)
    for truth, name in enumerate(TEXTURES):
        right = guesses[truth] == truth
        print(f"{name}: {right.sum()} of {right.size} held-out patches classified correctly")

    samples = [hj.sample(key, model, (256, 256)) for model in models]
    with replacing(path) as file:
        draw(photographs, samples).savefig(file, format=path.suffix[1:] or "png")
    print(f"Saved {path}")


def draw(photographs: list[np.ndarray], samples: list[jax.Array]) -> Figure:
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    for column, name in enumerate(TEXTURES):
        low, high = np.percentile(photographs[column], [0.1, 99.9])
        shown = {name: photographs[column], "a sample of its model": np.asarray(samples[column])}
        for row, (title, image) in enumerate(shown.items()):
            axis = figure.add_subplot(2, len(TEXTURES), 1 + row * len(TEXTURES) + column)
            axis.imshow(image, cmap="gray", vmin=low, vmax=high)
            axis.set(title=title, xticks=[], yticks=[])
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", nargs="?", type=Path, default=Path("quickstart.png"))
    main(parser.parse_args().figure)
