"""The first nine layers of DINOv2-small (Oquab and others, 2023), as Hugging Face stores them.

Its patch kernel is stretched from 14 pixels to 16, so that its stride is a power of two. It sees
windows of 256 pixels one at a time, so that its time and memory grow only with an image's area.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax._core import loops
from hipjax._core.numerics import ceil_div, contract, pad_to
from hipjax.data.batch import Planes, within

REPOSITORY = "facebook/dinov2-small"
PATCH, WINDOW, WIDTH, HEADS, LAYERS = 16, 16, 384, 6, 9
STRIDES = {"local": [PATCH], "texture": [PATCH]}
_KERNEL = "embeddings.patch_embeddings.projection"


def matches(stored: dict[str, np.ndarray]) -> bool:
    has_registers = "embeddings.register_tokens" in stored
    return np.shape(stored.get(f"{_KERNEL}.weight", ())) == (WIDTH, 3, 14, 14) and not has_registers


def converted(stored: dict[str, np.ndarray]) -> dict[str, Any]:
    """With the layers stacked."""
    names = [x.removeprefix("encoder.layer.0.") for x in stored if x.startswith("encoder.layer.0.")]
    layers = {x: np.stack([stored[f"encoder.layer.{n}.{x}"] for n in range(LAYERS)]) for x in names}
    shrink = np.asarray(jax.image.resize(np.eye(PATCH, dtype=np.float32), (14, PATCH), "linear"))
    first, grid = np.split(stored["embeddings.position_embeddings"][0], [1])
    grid = grid.reshape(round(len(grid) ** 0.5), -1, WIDTH)
    places = jax.image.resize(grid, (WINDOW, WINDOW, WIDTH), "cubic", antialias=False)
    return {
        "kernel": (shrink.T @ stored[f"{_KERNEL}.weight"] @ shrink).transpose(1, 2, 3, 0),
        "places": np.asarray(places) + stored[f"{_KERNEL}.bias"],
        "class": stored["embeddings.cls_token"][0] + first,
        "layers": layers,
    }


def local(weights: dict[str, Any], planes: Planes) -> list[Array]:
    """The tokens after every third layer, each standardised, side by side."""
    weights = jax.tree.map(lambda x: x.astype(planes.pixels.dtype), weights)
    count, channels, *size = planes.pixels.shape
    rows, columns = (ceil_div(n, PATCH) for n in size)
    patches = pad_to(planes.pixels, (rows * PATCH, columns * PATCH))
    patches = patches.reshape(count, channels, rows, PATCH, columns, PATCH)
    kernel = weights["kernel"].sum(0, keepdims=True) if channels == 1 else weights["kernel"]
    tokens = contract("ncyaxb,cabd->nyxd", patches, kernel)
    extent = ceil_div(planes.extent, PATCH)
    return [lax.map(lambda image: _by_windows(weights, *image), (tokens, extent))]


texture = local


def _by_windows(weights: dict[str, Any], tokens: Array, extent: Array) -> Array:
    """The last window each way is moved back to end at the image's edge."""
    shape = tuple(min(n, WINDOW) for n in tokens.shape[:2])
    corners = itertools.product(*(range(0, n, WINDOW) for n in tokens.shape[:2]))

    def encoded(found: Array, corner: Array) -> Array:
        origin = jnp.pad(jnp.minimum(corner, jnp.maximum(extent - WINDOW, 0)), (0, 1))
        x = lax.dynamic_slice(tokens, origin, (*shape, WIDTH))
        x += weights["places"][: shape[0], : shape[1]]
        x = jnp.concatenate([weights["class"], x.reshape(-1, WIDTH)])
        inside = jnp.pad(within(shape, extent).ravel(), (1, 0), constant_values=True)
        outputs = loops.scan(functools.partial(_layer, inside), x, weights["layers"])[1]
        kept = jax.nn.standardize(outputs[2::3, 1:]).swapaxes(0, 1).reshape(*shape, -1)
        return lax.dynamic_update_slice(found, kept, origin)

    def step(found: Array, corner: Array) -> tuple[Array, None]:
        return lax.cond((corner < extent).all(), encoded, lambda x, _: x, found, corner), None

    start = jnp.tile(tokens, (1, 1, LAYERS // 3))
    return loops.scan(step, start, np.array(list(corners), extent.dtype))[0]


def _layer(inside: Array, x: Array, weights: dict[str, Array]) -> tuple[Array, Array]:
    def normalised(name: str, x: Array) -> Array:
        x = jax.nn.standardize(x, epsilon=1e-6)
        return x * weights[f"{name}.weight"][None] + weights[f"{name}.bias"][None]

    def linear(name: str, x: Array) -> Array:
        return contract("ni,oi->no", x, weights[f"{name}.weight"]) + weights[f"{name}.bias"][None]

    query, key, value = (
        linear(f"attention.attention.{name}", normalised("norm1", x)).reshape(len(x), HEADS, -1)
        for name in ("query", "key", "value")
    )
    logits = contract("qhd,khd->hqk", query, key) * (WIDTH // HEADS) ** -0.5
    attention = jax.nn.softmax(jnp.where(inside[None, None], logits, -1e30))
    mixed = contract("hqk,khd->qhd", attention, value).reshape(x.shape)
    x += weights["layer_scale1.lambda1"][None] * linear("attention.output.dense", mixed)
    hidden = jax.nn.gelu(linear("mlp.fc1", normalised("norm2", x)), approximate=False)
    x += weights["layer_scale2.lambda1"][None] * linear("mlp.fc2", hidden)
    return x, x
