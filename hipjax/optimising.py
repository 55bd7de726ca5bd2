"""The one call of optax."""

from typing import Any

import jax
import optax


def steps(
    optimiser: optax.GradientTransformation, gradient: Any, state: Any, *others: Any, **extras: Any
) -> tuple[Any, Any]:
    """`optimiser.update`, also under strict promotion: optax mixes its step count with floats."""
    with jax.numpy_dtype_promotion("standard"):
        return optimiser.update(gradient, state, *others, **extras)
