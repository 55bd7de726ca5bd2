"""Linear observations under the prior, by turns of fitting the data and of Tweedie's formula."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.sparse.linalg import cg
from jax.tree_util import Partial

from hipjax import chunks
from hipjax.batch import check_counts
from hipjax.hip.model import Model
from hipjax.numerics import contract, divide, on_host
from hipjax.restore import scores
from hipjax.restore.denoiser import Denoiser, copies, over_planes, resolve
from hipjax.restore.inputs import as_sigma, planes_of, shaped_like

Operator: TypeAlias = Callable[[Array], Array]

STEPS = 32
FIRST, LAST, LAST_IN_NOISE = 1.0, 0.05, 0.8
"""The schedule's first and last noise level over the start's deviation, and the last over sigma."""

MOMENTUM, MEMORY, AVERAGED = 0.5, 0.6, 0.4
"""How much of a step, and of its correction, carries over; the share of steps that are averaged."""

TRUST, FLOOR, ITERATIONS = 0.5, 1e-4, 12
"""The prior's weight against the data; its least, over the operator's gain; conjugate gradients."""


class Problem(NamedTuple):
    """`observed = operator(image) + sigma * noise`, for an image `[H, W, C]`."""

    operator: Partial
    observed: Array
    sigma: Array


class Uncertain(NamedTuple):
    """The mean and the standard deviation of each value over approximate posterior samples."""

    mean: Array
    spread: Array


def solve(
    operator: Operator,
    observed: Any,
    start: Any,
    sigma: Any = 0.0,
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
    planes, observed = planes_of(start, "start"), jnp.asarray(observed)
    shape = jax.ShapeDtypeStruct(np.shape(start), planes.dtype)
    if (expected := jax.eval_shape(operator, shape)).shape != observed.shape:
        raise ValueError(
            f"observed: expected the operator's {expected.shape}, got {observed.shape}"
        )
    if (finite := on_host(jnp.isfinite(observed).all())) is not None and not finite:
        raise ValueError("observed: it holds NaN or infinity. Have the operator zero such values.")
    operator = operator if isinstance(operator, Partial) else Partial(operator)
    real = Partial(_real_of_grey if np.ndim(start) == 2 else _real_of, operator)
    observed = _real(observed.astype(expected.dtype)).astype(planes.dtype)
    if (fault := on_host(_nonlinearity(real, planes))) is not None and not fault < 1e-2:
        raise ValueError("operator: expected a linear function. Take any offset from `observed`.")
    problem = Problem(real, observed, as_sigma(sigma, planes))
    # A flat start says nothing of the contrast, so the data must.
    is_flat = (planes == planes[:1, :1]).all()
    if (known := on_host(is_flat)) is None or known:
        exact = problem._replace(sigma=0 * problem.sigma)
        fitted = _fitted(exact, planes, 1.0, FLOOR * _gain(real, planes), None)
        planes = jnp.where(is_flat, fitted, planes)
    return shaped_like(run(problem, planes, prior, key, steps, separable=False), start)


def uncertainty(
    key: Array, function: Callable[..., Array], *arguments: Any, count: int = 8, **options: Any
) -> Uncertain:
    """Over `count` samples from `solve`, `inpaint`, `upscale`, `deblur` or `fuse`. Approximate."""
    if count < 2:
        raise ValueError(f"count: expected at least 2, got {count}")
    keys = jax.random.split(key, count)
    first = function(*arguments, key=keys[0], **options)

    def add(sums: tuple[Array, Array], key: Array) -> tuple[Array, Array]:
        apart = function(*arguments, key=key, **options) - first
        return sums[0] + apart, sums[1] + apart**2

    total, squares = chunks.loop(add, (0 * first, 0 * first), keys[1:])
    variance = jnp.maximum(squares - total**2 / count, 0) / (count - 1)
    return Uncertain(first + total / count, jnp.sqrt(variance))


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
    levels = _levels(start, problem.sigma, steps)
    denoiser = resolve(prior, levels[-1], levels[0])
    if not separable:
        return _iterate(denoiser, levels, key, problem, start)

    problem = problem._replace(sigma=problem.sigma * copies(problem.observed))

    def one(start: Array, observed: Array) -> Array:
        # The planes' noise must differ, and this is all that tells them apart.
        seed = jax.lax.bitcast_convert_type(observed.mean(dtype=jnp.float32), jnp.uint32)
        own = None if key is None else jax.random.fold_in(key, seed)
        return _iterate(denoiser, levels, own, problem._replace(observed=observed), start)

    return over_planes(one, start, problem.observed)


@functools.partial(jax.jit, static_argnums=2)
def _levels(start: Array, sigma: Array, steps: int) -> Array:
    spread = jnp.sqrt((start - start[:1, :1]).var((0, 1)).mean())
    last = jnp.maximum(
        jnp.maximum(LAST * spread, LAST_IN_NOISE * sigma), jnp.finfo(start.dtype).tiny ** 0.5
    )
    return jnp.geomspace(jnp.maximum(FIRST * spread, last), last, steps, dtype=start.dtype)


def _iterate(
    denoiser: Denoiser, levels: Array, key: Array | None, problem: Problem, start: Array
) -> Array:
    steps, floor = len(levels), FLOOR * _gain(problem.operator, start)
    # A sample is the last step of a chain with fresh noise, and wants none of the three.
    momentum, memory, averaged = (MOMENTUM, MEMORY, AVERAGED) if key is None else (0, 0, 0)
    shares = np.arange(steps) >= min(round((1 - averaged) * steps), steps - 1)

    def step(state: tuple[Array, ...], item: tuple[Array, ...]) -> tuple[Array, ...]:
        (guess, last, carried, total), (number, level, share) = state, item
        own = None if key is None else jax.random.fold_in(key, number)
        noisy = _fitted(problem, guess, level, floor, own) + carried
        turn = 0 if denoiser.cascade is None else number + number // 16
        score = functools.partial(scores.score, denoiser.model, number=number, turn=turn)
        change = level * over_planes(score, (noisy - noisy[:1, :1]) / level)
        image, carried = noisy + change, -memory * change
        guess = image + momentum * (image - last) - carried
        return guess, image, carried, total + share * (image - start)

    items = np.arange(steps, dtype=np.int32), levels, (shares / shares.sum()).astype(start.dtype)
    image = start + chunks.loop(step, (start, start, 0 * start, 0 * start), items)[-1]
    return jnp.where(problem.sigma > 0, image, _fitted(problem, image, levels[-1], floor, None))


@jax.jit
def _fitted(problem: Problem, image: Array, level: Array, floor: Array, key: Array | None) -> Array:
    """The image nearest to both the data and `image`, which is taken to be off by `level`.

    It is solved among the observations, where no noise at all is an ordinary case.
    """
    operator, observed, sigma = problem
    if key is not None:
        keys = jax.random.split(key)
        observed += sigma * jax.random.normal(keys[0], observed.shape, observed.dtype)
    seen, transposed = jax.vjp(operator, image)
    ridge = TRUST * (sigma / level) ** 2 + floor
    dual, _ = cg(
        lambda x: operator(*transposed(x)) + ridge * x,
        (observed - seen) / level,
        tol=1e-3,
        maxiter=ITERATIONS,
    )
    image += level * transposed(dual)[0]
    if key is not None:
        image += level * jax.random.normal(keys[1], image.shape, image.dtype)
    return image


def _probe(like: Array) -> Array:
    return jax.random.uniform(jax.random.key(0), like.shape, like.dtype)


@jax.jit
def _gain(operator: Operator, like: Array) -> Array:
    """About the operator's largest squared singular value."""
    seen, transposed = jax.vjp(operator, _probe(like))
    gain = divide(_energy(transposed(seen)[0]), _energy(seen))
    return jnp.where(gain > 0, gain, 1)


@jax.jit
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
