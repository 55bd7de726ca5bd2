"""How a HIP model is stored. The packaged priors need no more than this."""

import functools

import jax
import jax.numpy as jnp

from hipjax._core.records import Record, Schema, check_like
from hipjax.hip.config import WITHOUT_EXTRAS, Config
from hipjax.hip.context import contrasts, neighbourhood
from hipjax.hip.gates import Gates, Head, Layer
from hipjax.hip.model import Bounds, Model, Prior, blank
from hipjax.hip.regression import Gaussians
from hipjax.hip.warp import Warp
from hipjax.pyramid import Lifting, Step


def _check_model(model: Model) -> None:
    unit = jax.ShapeDtypeStruct((model.channels,), jnp.float32)
    check_like(model, jax.eval_shape(blank, model.config, unit, unit), model.offset.shape[:-1])


HIP = Schema(
    {
        "Model": Record(
            Model,
            "config offset scale emissions transitions mixing scale_weights gates coarsest active "
            "prior bounds warp",
            _check_model,
        ),
        "Config": Record(
            Config,
            "levels labels components scales grow channels pyramid radius context neighbours gates "
            "prior floor gated_means position bounded coarsest_neighbours atoms blocks",
            build=functools.partial(Config, **WITHOUT_EXTRAS),
        ),
        "Lifting": Record(Lifting, "steps gain"),
        "Step": Record(Step, "target weights start"),
        "Gaussians": Record(Gaussians, "coefficients log_spread=log_std"),
        "Gates": Record(Gates, "whitening hidden labels components spreads=stds details means"),
        "Head": Record(Head, "weight bias slope"),
        "Layer": Record(Layer, "weight bias"),
        "Prior": Record(Prior, "moments log_spread=log_std log_floor coarsest"),
        "Warp": Record(Warp, "knots images reach"),
        "Bounds": Record(Bounds, "regressors=context coarsest"),
    },
    {"context": neighbourhood, "contrasts": contrasts},
)
