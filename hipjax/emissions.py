"""HIP densities with your own emission model.

An emission is a function from one `Level` to log-potentials `[..., h, w, labels]`. If, for each
label, they are a normalised log-density of the site's `present` details, and depend otherwise only
on `coarse`, then `log_prob` is an exact, normalised log-density of the image.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hipjax import pyramid, tree
from hipjax._core.aliases import renamed
from hipjax._core.devices import automatic
from hipjax._core.numerics import to_float
from hipjax.data.inputs import as_array
from hipjax.data.shapes import grid_shape
from hipjax.hip.regression import HALF_LOG_TWO_PI
from hipjax.pyramid.lifting import HAAR, Lifting


class Level(NamedTuple):
    """What an emission is given.

    Attributes:
        number: 0 for the finest level.
        coarse: `[..., h, w, channels]`, the coarser image.
        details: `[..., h, w, 3 * channels]`, band by band.
        present: booleans like `details`, false for those that an odd edge lacks.
    """

    number: int
    coarse: Array
    details: Array
    present: Array


type Emission = Callable[[Level], Array]


@automatic
def log_prob(
    emission: Emission,
    transitions: Sequence[ArrayLike],
    coarsest: Callable[[Array], Array],
    images: ArrayLike,
    *,
    lifting: Lifting | str = HAAR,
    channels: int | None = None,
) -> Array:
    """The log-density `[...]` of images, with the labels summed out exactly.

    Args:
        emission: see the module's description.
        transitions: one for each level, as for `tree.log_partition`.
        coarsest: maps the coarsest image `[..., h, w, channels]` to each value's log-density.
        images: `[..., H, W]`, or `[..., H, W, channels]`.
        lifting: the pyramid.
        channels: None for grey images.
    """
    levels, log_det = analyse(images, len(transitions), lifting=lifting, channels=channels)
    log_partition = tree.log_partition([emission(level) for level in levels], transitions)
    return log_partition + coarsest(levels[-1].coarse).sum((-3, -2, -1)) + log_det


def analyse(
    images: ArrayLike, levels: int, *, lifting: Lifting | str = HAAR, channels: int | None = None
) -> tuple[list[Level], Array]:
    """Each `Level`, finest first, and the pyramid's log-determinant `[...]`."""

    def by_site(bands: Array) -> Array:
        return jnp.concatenate(jnp.unstack(jnp.moveaxis(bands, 0, -1), axis=-4), axis=-1)

    image = to_float(as_array(images))
    grid_shape(image.shape, channels)
    image = image[None] if channels is None else jnp.moveaxis(image, -1, 0)
    result, log_dets = [], []
    for number in range(levels):
        present = pyramid.present(image.shape)
        image, details, log_det = pyramid.split(image, lifting)
        result.append(Level(number, jnp.moveaxis(image, 0, -1), by_site(details), by_site(present)))
        log_dets.append(log_det.sum(0))
    return result, jnp.stack(log_dets).sum(0)


@renamed(log_spread="log_std")
def gaussian(level: Level, mean: Array, log_std: Array) -> Array:
    """Log-potentials of independent Gaussian details; both are `[..., h, w, labels, details]`."""
    z = (level.details[..., None, :] - mean) * jnp.exp(-log_std)
    terms = -0.5 * z * z - log_std - HALF_LOG_TWO_PI
    return jnp.where(level.present[..., None, :], terms, 0).sum(-1)
