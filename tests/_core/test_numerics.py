import jax
import jax.numpy as jnp
import numpy as np

from hipjax._core.numerics import exp


def test_exp_is_as_exact_as_its_argument():
    x = np.linspace(-87, 87, 200_001, dtype=np.float32)
    error = np.abs(np.float64(jax.jit(exp)(x)) / np.exp(np.float64(x)) - 1)
    assert (error < np.finfo(np.float32).eps * (3 + np.abs(x))).all()


def test_exp_of_special_values():
    x = jnp.array([0, -100, -1e30, -np.inf, np.nan])
    np.testing.assert_array_equal(jax.jit(exp)(x), [1, 0, 0, 0, np.nan])
    np.testing.assert_allclose(jax.grad(jax.grad(exp))(1.0), np.e, 1e-6)
