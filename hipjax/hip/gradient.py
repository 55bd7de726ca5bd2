"""The objective, and pure steps up its gradient."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import PyTree

from hipjax._core.compiling import program
from hipjax._core.numerics import all_finite, select, total, widened
from hipjax._core.status import Info, report
from hipjax.data import engine
from hipjax.data.batch import Planes, flatten
from hipjax.data.inputs import Field, ImagesLike, prepare
from hipjax.data.tiling import Tiles
from hipjax.hip import gates, likelihood
from hipjax.hip.analysis import Analysis, halo_of
from hipjax.hip.forest import Sites, map_trees
from hipjax.hip.free import Free, constrain, unconstrain
from hipjax.hip.inference import analysed, log_prob_of
from hipjax.hip.likelihood import LevelParameters
from hipjax.hip.maximising import log_prior
from hipjax.hip.model import Model, check_model
from hipjax.train import descent
from hipjax.tree import recursions, tiers
from hipjax.tree.tiers import Tiers

LEARNING_RATE = 1e-2

# It cannot know how many steps will come, so after its warm-up the rate falls as their root does.
_ADAM = descent.adam(
    lambda done, _: LEARNING_RATE * jnp.minimum((done + 1) / 20, 1) * (1 + done / 100) ** -0.5,
    1,
    clip=1.0,
)


def objective(
    model: Model,
    images: ImagesLike,
    *,
    weights: Field = None,
    sizes: Field = None,
    missing: Field = None,
    mesh: Mesh | None = None,
) -> Array:
    """The penalised log-likelihood in nats per value, which the steps report. It is differentiable.

    The arguments are those of `e_step`.
    """
    check_model(model)
    prepared = prepare(images, model.config.channels, sizes, missing, weights)
    return _objective(model, *engine.total(_sums, model, prepared, halo_of(model.config), mesh))


def init_optimiser(
    model: Model,
    optimiser: optax.GradientTransformation | None = None,
    *,
    frozen: Iterable[str] = (),
) -> list[Array]:
    """The first state for `gradient_step` with the same `optimiser` and `frozen`: plain arrays."""
    return descent.initial_state(optimiser or _ADAM, unconstrain(model, frozen).parameters)


def gradient_step(
    model: Model,
    state: list[Array],
    images: ImagesLike,
    optimiser: optax.GradientTransformation | None = None,
    *,
    frozen: Iterable[str] = (),
    values: ArrayLike | None = None,
    weights: Field = None,
    sizes: Field = None,
    missing: Field = None,
    mesh: Mesh | None = None,
) -> tuple[Model, list[Array], Info]:
    """One step up the gradient of `objective`, less a penalty on the weights of any gates.

    Unlike `em_step`, it trains the gates. A step that meets NaN says so in `info.status`, and
    returns the model and the state that it was given.

    Args:
        model, state: the state is from `init_optimiser`, or from the last step.
        images: dequantised, as for `e_step`.
        optimiser: any optax optimiser. By default, Adam with a warm-up and a slow decay.
        frozen: parts of the model to hold fixed, as in `unconstrain`.
        values: if the images are a mini-batch, how many values all the data holds. The priors are
            weighed against that.
        weights, sizes, missing, mesh: as for `e_step`.
    """
    free, halo = unconstrain(model, frozen), halo_of(model.config)
    prepared = prepare(images, model.config.channels, sizes, missing, weights)
    sums = engine.total(_with_gradient, free, prepared, halo, mesh)
    # A user's optimiser may search along a line, and so need the images again.
    again = [] if optimiser is None else list(engine.tiles_of(prepared, halo, free))
    return _step(optimiser or _ADAM, model, free, list(state), sums, values, again)


def log_likelihood(model: Model, analysis: Analysis) -> tuple[Array, Array]:
    """The weighted sums of the log-densities, and of the values that they cover."""
    each = (
        log_prob_of(widened(model, analysis.weights.dtype), analysis),
        analysis.values.sum((1, 2)),
    )
    return (analysis.weights * each[0]).sum(), (analysis.weights * each[1]).sum()


def penalised(model: Model, mean: Array, values: Array) -> tuple[Array, Array]:
    """The loss and the objective, given the `mean` log-likelihood of data of so many `values`."""
    model = widened(model, mean.dtype)
    objective = mean + log_prior(model) / values
    if model.gates is None:
        return -objective, objective
    share = 0.25 ** jnp.arange(1, model.config.depth + 1, dtype=mean.dtype) / model.channels
    return -objective - gates.log_prior(model.gates, share * values) / values, objective


def _sums(model: Model, planes: Planes) -> tuple[Array, Array]:
    return log_likelihood(*analysed(model, planes))


def _with_gradient(free: Free, planes: Planes) -> PyTree:
    """Each chunk is differentiated as it is scored. A backward pass would score it again."""
    model, analysis = analysed(constrain(free), planes)

    def prepared(parameters: PyTree) -> tuple[LevelParameters, Array]:
        own = widened(constrain(Free(parameters, free.fixed)), model.dtype)
        roots = likelihood.root_terms(own, analysis).sum((1, 2))
        return likelihood.parameters(own), (analysis.weights * roots).sum()

    def nats(levels: LevelParameters, sites: Tiers[Sites], weights: Array) -> Array:
        potentials = likelihood.factors(levels, sites)[0]
        transitions = likelihood.transitions(tiers.split(levels))
        return (weights * recursions.log_partition(potentials, transitions)).sum()

    def chunk(*arguments: PyTree) -> tuple[PyTree, None]:
        return jax.value_and_grad(nats)(*arguments), None

    (levels, roots), pull_back = jax.vjp(prepared, free.parameters)
    floats_per_site = likelihood.floats_per_site(model)
    (details, slopes), _ = map_trees(chunk, levels, model, analysis, floats_per_site)
    values = (analysis.weights * analysis.values.sum((1, 2))).sum()
    return (details + roots, values), *pull_back((slopes, jnp.ones_like(roots)))


@program()
def _objective(model: Model, nats: Array, values: Array) -> Array:
    return penalised(model, nats / values, values)[1]


@program(0)
def _step(
    optimiser: optax.GradientTransformation,
    model: Model,
    free: Free,
    state: list[Array],
    sums: PyTree,
    in_all: Array | None,
    batches: list[Tiles],
) -> tuple[Model, list[Array], Info]:
    (nats, values), slopes = sums
    in_all = values if in_all is None else jnp.asarray(in_all, values.dtype)

    def at(parameters: PyTree) -> Model:
        return constrain(Free(parameters, free.fixed))

    def loss(parameters: PyTree) -> Array:
        planes = (flatten(batch, model.config.channels, window) for batch, window in batches)
        nats = total(_sums(at(parameters), x)[0] for x in planes)
        return penalised(at(parameters), nats / values, in_all)[0]

    of_priors = jax.value_and_grad(lambda x: penalised(at(x), nats / values, in_all), has_aux=True)
    (value, objective), gradient = of_priors(free.parameters)
    gradient = jax.tree.map(lambda x, slope: x - slope / values.astype(x.dtype), gradient, slopes)
    parameters, moved = descent.update(optimiser, free.parameters, state, value, gradient, loss)
    finite = all_finite((parameters, objective))
    return *select(finite, (at(parameters), moved), (model, state)), report(objective, finite)
