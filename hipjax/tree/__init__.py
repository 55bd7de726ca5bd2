"""Exact inference for hidden labels on quadtrees, given log-potentials from any emission model.

>>> import jax.numpy as jnp
>>> leaves, root = jnp.zeros((2, 2, 3)), jnp.log(jnp.array([[[0.9, 0.1]]]))
>>> transitions = (jnp.full((2, 3), 1 / 3), jnp.array([0.5, 0.5]))
>>> print(f"{infer((leaves, root), transitions).posterior[1].max():.3f}")
0.900
"""

from hipjax.tree.inference import Inference, infer, log_partition, most_probable, site_terms
from hipjax.tree.recursions import FLOOR

__all__ = ["FLOOR", "Inference", "infer", "log_partition", "most_probable", "site_terms"]
