import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from hipjax.train import soap


def descended(scaling, gradient, start, rate, updates):
    def step(state, share):
        x, inner = state
        (direction,), inner = scaling.update([gradient(x)], inner)
        return (x - rate * share * direction, inner), None

    shares = jnp.linspace(1, 0, updates, dtype=start.dtype)
    with jax.numpy_dtype_promotion("standard"):  # optax mixes its step count with floats.
        return jax.lax.scan(step, (start, scaling.init([start])), shares)[0][0]


def test_it_solves_a_regression_whose_correlations_stall_adam(rng):
    def correlated(side):
        turn = np.linalg.qr(rng.normal(size=(side, side)))[0]
        return np.float32(turn * np.geomspace(1, 0.003, side) @ turn.T)

    rows, columns, best = correlated(5), correlated(7), np.float32(rng.normal(size=(2, 5, 7)))

    def error(scaling):
        def gradient(x):
            return jax.vmap(lambda y: rows @ y @ columns)(x - best)

        return abs(descended(scaling, gradient, jnp.zeros_like(best), 0.1, 300) - best).max()

    assert error(soap.scale_by_soap()) < 0.01
    assert error(optax.scale_by_adam(b2=soap.MEMORY)) > 0.3


@pytest.mark.parametrize("shape", [(6, 1, 1), (1, 1, soap.LONGEST + 1)])
def test_it_is_adam_where_no_side_is_turned(rng, shape):
    start = jnp.asarray(rng.normal(size=shape), jnp.float32)
    ours, adam = (
        descended(scaling, jnp.sin, start, 0.01, 70)
        for scaling in (soap.scale_by_soap(), optax.scale_by_adam(b2=soap.MEMORY, eps=1e-7))
    )
    np.testing.assert_allclose(ours, adam, atol=1e-6)


def test_a_matrix_with_no_gradient_stays_where_it_is():
    start = jnp.ones((2, 3, 4), jnp.float32)
    assert (descended(soap.scale_by_soap(), jnp.zeros_like, start, 0.1, 70) == start).all()
