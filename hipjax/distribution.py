"""A HIP model as a NumPyro distribution. It needs the `numpyro` extra."""

from collections.abc import Sequence

from jax import Array

from hipjax._core.extras import needs
from hipjax.data.shapes import grid_shape
from hipjax.hip.density import log_prob
from hipjax.hip.model import Model, check_model
from hipjax.hip.sampling import sample

with needs("numpyro"):
    from numpyro.distributions import Distribution, constraints


class ImageDistribution(Distribution):
    """Images of one `shape`, `[H, W]` or `[H, W, C]`, under a model.

    The model's arrays may depend on other random variables, as through `hipjax.rescale`.
    """

    pytree_data_fields = ("model",)

    def __init__(self, model: Model, shape: Sequence[int], *, validate_args: bool | None = None):
        check_model(model)
        if len(grid_shape(shape := tuple(shape), model.config.channels, name="shape")) != 2:
            raise ValueError(f"shape: expected that of one image, got {shape}")
        self.model = model
        super().__init__(event_shape=shape, validate_args=validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.event_shape))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return sample(key, self.model, (*sample_shape, *self.event_shape))

    def log_prob(self, value: Array) -> Array:
        if value.shape[-len(self.event_shape) :] != self.event_shape:
            raise ValueError(f"value: expected images of {self.event_shape}, got {value.shape}")
        return log_prob(self.model, value)
