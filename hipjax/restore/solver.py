"""Linear observations under the prior, by turns of fitting the data and of Tweedie's formula."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import PyTree

from hipjax._core.aliases import renamed
from hipjax._core.compiling import concrete, loop, program
from hipjax._core.devices import automatic
from hipjax._core.loops import conjugate_gradients, varying_like
from hipjax._core.numerics import contract, divide, root, to_float
from hipjax.data.inputs import ImageLike, as_array, prepare_one
from hipjax.data.shapes import check_counts
from hipjax.hip.model import Model
from hipjax.restore import scores
from hipjax.restore.denoiser import Denoiser, copies, over_planes, resolve
from hipjax.restore.inputs import as_sigma, random_like
from hipjax.restore.operators import Size, cropped, inside

type Operator = Callable[[Array], Array]

STEPS = 32
FIRST, LAST, LAST_IN_NOISE = 1.0, 0.05, 0.8
"""The schedule's first and last noise level over the start's deviation, and the last over sigma."""

MOMENTUM, MEMORY, AVERAGED = 0.5, 0.6, 0.4
"""How much of a step, and of its correction, carries over; the share of steps that are averaged."""

TRUST, FLOOR, ITERATIONS = 0.5, 1e-4, 12
"""The prior's weight against the data; its least, over the operator's gain; conjugate gradients."""


class Problem(NamedTuple):
    """`observed = operator(image) + sigma * noise`, for an image `[H, W, C]` of this true `size`.

    `seen` is the true size of observations `[..., h, w, C]`, if they may be padded.
    """

    operator: Partial
    observed: Array
    sigma: Array
    size: Size
    seen: Size | None = None


@renamed(spread="std")
class Uncertain(NamedTuple):
    """The mean and the standard deviation of each value over approximate posterior samples."""

    mean: Array
    std: Array


@automatic
def solve(
    operator: Operator,
    observed: ArrayLike,
    start: ImageLike,
    sigma: ArrayLike = 0.0,
    *,
    prior: Denoiser | Model | None = None,
    key: Array | None = None,
    steps: int = STEPS,
) -> Array:
    """An estimate of the image, given `observed = operator(image) + sigma * white noise`.

    Args:
        operator: a linear JAX function from an image to one real or complex array.
        observed: shaped like the operator's result.
        start: a rough guess `[H, W(, C)]`, which sets the shape and the scale of the contrast.
        sigma: the noise's deviation; for complex values, that of each part.
        prior: as for `denoise`.
        key: with one, the result is an approximate sample of the posterior instead.
        steps: more are slower and may be better.
    """
    prepared = prepare_one(as_array(start, "start"), channel_axis=True, name="start")
    start, observed = to_float(prepared.parts[0].images), jnp.asarray(observed)
    planes, shape = jnp.atleast_3d(start), jax.ShapeDtypeStruct(start.shape, start.dtype)
    if (expected := jax.eval_shape(operator, shape)).shape != observed.shape:
        raise ValueError(
            f"observed: expected the operator's {expected.shape}, got {observed.shape}"
        )
    if (finite := concrete(jnp.isfinite(observed).all())) is not None and not finite:
        raise ValueError("observed: it holds NaN or infinity. Have the operator zero such values.")
    operator = operator if isinstance(operator, Partial) else Partial(operator)
    real = Partial(_real_of_grey if start.ndim == 2 else _real_of, operator)
    observed = _real(observed.astype(expected.dtype)).astype(planes.dtype)
    if (fault := concrete(_nonlinearity(real, planes))) is not None and not fault < 1e-2:
        raise ValueError("operator: expected a linear function. Take any offset from `observed`.")
    planes = varying_like(planes, lambda: planes + (observed - real(planes)).sum())
    problem = Problem(real, observed, as_sigma(sigma, planes), planes.shape[:2])
    # A flat start says nothing of the contrast, so the data must.
    is_flat = (planes == planes[:1, :1]).all()
    if (known := concrete(is_flat)) is None or known:
        exact = problem._replace(sigma=0 * problem.sigma)
        fitted = _fitted(exact, planes, 1.0, FLOOR * _gain(problem, planes), None)
        planes = jnp.where(is_flat, fitted, planes)
    return run(problem, planes, prior, key, steps, separable=False).reshape(start.shape)


def uncertainty(
    key: Array, function: Callable[..., Array], *arguments: Any, count: int = 8, **options: Any
) -> Uncertain:
    """Over `count` samples from `solve`, `inpaint`, `upscale`, `deblur` or `fuse`. Approximate."""
    if count < 2:
        raise ValueError(f"count: expected at least 2, got {count}")
    keys = jax.random.split(key, count)
    first = function(*arguments, key=keys[0], **options)
    unit = jnp.maximum(
        abs(np.ma.getdata(first) if np.ma.isMA(first) else first).max(), 1e-30
    )  # Or squares might underflow.

    def add(sums: tuple[Array, Array], key: Array) -> tuple[Array, Array]:
        apart = (function(*arguments, key=key, **options) - first) / unit
        return sums[0] + apart, sums[1] + apart**2

    total, squares = loop(add, (0 * first, 0 * first), keys[1:])
    variance = jnp.maximum(squares - total**2 / count, 0) / (count - 1)
    return Uncertain(first + unit * total / count, unit * root(variance))


def run(
    problem: Problem,
    start: Array,
    prior: Denoiser | Model | None,
    key: Array | None,
    steps: int,
    separable: bool,
) -> Array:
    """`solve`, checked. A `separable` operator treats each channel alike, and keeps them last.

    Such a problem is solved plane by plane, in the memory that a grey image takes.
    """
    check_counts(steps=steps)
    levels, is_flat = _levels(start, problem.sigma, steps, problem.size)
    denoiser = resolve(prior, levels[-1], levels[0])
    if not separable:
        return jnp.where(is_flat, start, _iterate(denoiser, levels, key, problem, start))

    problem = problem._replace(sigma=problem.sigma * copies(problem.observed))

    def one(number: Array, start: Array, observed: Array) -> Array:
        own = None if key is None else jax.random.fold_in(key, number)
        return _iterate(denoiser, levels, own, problem._replace(observed=observed), start)

    return jnp.where(is_flat, start, over_planes(one, problem.size, start, problem.observed))


@program(2)
def _levels(start: Array, sigma: Array, steps: int, size: Size) -> tuple[Array, Array]:
    """The noise levels; and whether there is no contrast and no noise, and so nothing to do."""
    apart, real = cropped(start - start[:1, :1], size), inside(start.shape[:2], size)[..., None]
    peak = jax.lax.stop_gradient(abs(apart).max())  # In tiny units, squares would underflow.
    std = peak * root(divide(apart, peak).var((0, 1), where=real).mean())
    last = jnp.maximum(LAST * std, LAST_IN_NOISE * sigma)
    last = jnp.where(is_flat := last <= jnp.finfo(start.dtype).tiny, 1, last)
    return jnp.geomspace(jnp.maximum(FIRST * std, last), last, steps, dtype=start.dtype), is_flat


def _iterate(
    denoiser: Denoiser, levels: Array, key: Array | None, problem: Problem, start: Array
) -> Array:
    steps, floor = len(levels), FLOOR * _gain(problem, start)
    # A sample is the last step of a chain with fresh noise, and wants none of the three.
    momentum, memory, averaged = (MOMENTUM, MEMORY, AVERAGED) if key is None else (0, 0, 0)
    shares = np.arange(steps) >= min(round((1 - averaged) * steps), steps - 1)

    def step(state: PyTree, item: tuple[Array, ...]) -> PyTree:
        (guess, last, carried, total), (number, level, share) = state, item
        own = None if key is None else jax.random.fold_in(key, number)
        noisy = _fitted(problem, guess, level, floor, own) + carried
        turn = 0 if denoiser.cascade is None else number + number // 16

        def score(_: Array, plane: Array) -> Array:
            return scores.score(denoiser.model, plane, problem.size, number, turn)

        change = level * over_planes(score, problem.size, (noisy - noisy[:1, :1]) / level)
        image, carried = noisy + change, -memory * change
        guess = image + momentum * (image - last) - carried
        return guess, image, carried, total + share * (image - start)

    items = np.arange(steps, dtype=np.int32), levels, (shares / shares.sum()).astype(start.dtype)
    image = start + loop(step, (start, start, 0 * start, 0 * start), items)[-1]
    return jnp.where(problem.sigma > 0, image, _fitted(problem, image, levels[-1], floor, None))


@program()
def _fitted(problem: Problem, image: Array, level: Array, floor: Array, key: Array | None) -> Array:
    """The image nearest to both the data and `image`, which is taken to be off by `level`.

    It is solved among the observations, where no noise at all is an ordinary case.
    """
    operator, observed, sigma, size, _ = problem
    if key is not None:
        keys = jax.random.split(key)
        observed += sigma * random_like(jax.random.normal, keys[0], observed, problem.seen)
    seen, transposed = jax.vjp(operator, image)
    ridge = TRUST * (sigma / level) ** 2 + floor
    dual = conjugate_gradients(
        lambda x: operator(*transposed(x)) + ridge * x, (observed - seen) / level, 1e-3, ITERATIONS
    )
    image += level * transposed(dual)[0]
    if key is not None:
        image += level * random_like(jax.random.normal, keys[1], image, size)
    return image


def _probe(like: Array, size: Size | None = None) -> Array:
    """A fixed image with no structure, by which to measure an operator. It is no sample.

    Under `shard_map` it is each device's own, as `like` is, or transposing would sum over them.
    """
    return jnp.zeros_like(like) + random_like(jax.random.uniform, jax.random.key(0), like, size)


@program()
def _gain(problem: Problem, like: Array) -> Array:
    """About the operator's largest squared singular value."""
    seen, transposed = jax.vjp(problem.operator, _probe(like, problem.size))
    gain = divide(_energy(transposed(seen)[0]), _energy(seen))
    return jnp.where(gain > 0, gain, 1)


@program()
def _nonlinearity(operator: Operator, like: Array) -> Array:
    once = operator(probe := _probe(like))
    return jnp.sqrt(divide(_energy(operator(-2 * probe) + 2 * once), _energy(once)))


def _energy(x: Array) -> Array:
    return contract("i,i->", x.ravel(), x.ravel())


def _real(x: Array) -> Array:
    return jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x


def _real_of(operator: Operator, planes: Array) -> Array:
    return _real(operator(planes)).astype(planes.dtype)


def _real_of_grey(operator: Operator, planes: Array) -> Array:
    return _real_of(operator, planes[..., 0])
