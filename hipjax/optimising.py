"""What all training with optax shares."""

from typing import Any

import jax
import optax


def clipped(optimiser: optax.GradientTransformation, norm: float) -> optax.GradientTransformation:
    """Behind a limit on the gradient's norm, and on one flat vector, which takes few kernels."""
    return optax.flatten(optax.chain(optax.clip_by_global_norm(norm), optimiser))


def steps(
    optimiser: optax.GradientTransformation, gradient: Any, state: Any, *others: Any, **extras: Any
) -> tuple[Any, Any]:
    """`optimiser.update`, also under strict promotion: optax mixes its step count with floats."""
    with jax.numpy_dtype_promotion("standard"):
        return optimiser.update(gradient, state, *others, **extras)
