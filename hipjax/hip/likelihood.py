"""The factors of the density: each label's likelihood at each site, and the coarsest image's."""

import jax
import jax.numpy as jnp
from jax import Array

from hipjax import regression
from hipjax.hip.analysis import Analysis
from hipjax.hip.forest import Sites
from hipjax.hip.model import Model, in_use
from hipjax.numerics import divide
from hipjax.pyramid import BANDS


def log_potentials(model: Model, levels: list[Sites]) -> list[Array]:
    """log Pr(g | f, a) of equation 2, `[labels, sites]` a level, in the images' own units."""
    log_unit = jnp.tile(jnp.log(jnp.abs(model.scale)), BANDS)
    spare = jnp.where(in_use(model), 0, -jnp.inf).astype(model.dtype)

    def level(index: int, sites: Sites) -> Array:
        gaussians = jax.tree.map(lambda x: x[index], model.emissions)
        density = regression.log_density(gaussians, sites.x, sites.present, log_unit)
        return density + spare[index, :, None]

    return [level(index, sites) for index, sites in enumerate(levels)]


def floats_per_site(model: Model) -> int:
    """The size of the largest array that `log_potentials` makes."""
    _, labels, details, size = model.emissions.coefficients.shape
    return max(labels * details, size)


def coarsest_sites(analysis: Analysis) -> tuple[Array, Array]:
    """The coarsest pixels as vectors with no context, and their mask."""
    pixels = analysis.coarsest.swapaxes(0, 1).reshape(analysis.coarsest.shape[1], -1)
    return regression.stack(pixels[:0], pixels), analysis.coarsest_present.reshape(1, -1)


def root_terms(model: Model, analysis: Analysis) -> Array:
    """What the trees leave out, `[N, h, w]`: each coarsest pixel, and a share of the Jacobian."""
    log_unit = jnp.log(jnp.abs(model.scale))
    density = regression.log_density(model.coarsest, *coarsest_sites(analysis), log_unit)
    present = analysis.coarsest_present[:, 0].astype(model.dtype)
    share = divide(analysis.log_det, present.sum((1, 2)))
    return density.reshape(present.shape) + share[:, None, None] * present


def values(model: Model, analysis: Analysis) -> Array:
    """How many values of each image the density covers: all of them, unless some are missing."""
    details = sum(
        level.present.sum((1, 2, 3), model.dtype) * (BANDS // level.present.shape[1])
        for level in analysis.levels
    )
    return model.channels * (details + analysis.coarsest_present.sum((1, 2, 3), model.dtype))
