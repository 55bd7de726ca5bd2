"""The first three stages of ResNet-18 (He, Zhang, Ren and Sun, 2016), under timm's weight names."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax._core.numerics import root
from hipjax.data.batch import Planes, within

REPOSITORY = "timm/resnet18.a1_in1k"
STRIDES = {"local": [8, 16], "texture": [4, 8, 16]}

type Weights = dict[str, tuple[Array, Array]]


def matches(stored: dict[str, np.ndarray]) -> bool:
    is_deeper = "layer1.2.conv1.weight" in stored
    return np.shape(stored.get("layer3.1.conv2.weight", ())) == (256, 256, 3, 3) and not is_deeper


def converted(stored: dict[str, np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each convolution's kernel and bias, with the batch normalisation after it folded in."""
    weights = {}
    for key, kernel in stored.items():
        if kernel.ndim == 4 and not key.startswith("layer4"):
            name = key.removesuffix(".weight")
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            gain = stored[f"{norm}.weight"] / np.sqrt(stored[f"{norm}.running_var"] + 1e-5)
            bias = stored[f"{norm}.bias"] - gain * stored[f"{norm}.running_mean"]
            weights[name] = kernel.transpose(2, 3, 1, 0) * gain, bias
    return weights


def local(weights: Weights, planes: Planes) -> list[Array]:
    return texture(weights, planes)[1:]


def texture(weights: Weights, planes: Planes) -> list[Array]:
    """Strides 4, 8 and 16. The square root brings the activations closer to Gaussian."""

    def convolved(name: str, x: Array, step: int = 1) -> Array:
        kernel, bias = weights[name]
        kernel = kernel.sum(2, keepdims=True) if x.shape[-1] == 1 else kernel
        found = lax.conv_general_dilated(
            x,
            kernel.astype(x.dtype),
            (step, step),
            [(len(kernel) // 2,) * 2] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision=lax.Precision.HIGHEST,
        )
        return found + bias.astype(x.dtype)[None, None, None]

    def rectified(x: Array, stride: int) -> Array:
        """With zeros beyond each image's own edge, so that padding changes nothing."""
        inside = within(x.shape[1:3], planes.extent, stride=stride)
        return jnp.where(inside[..., None], jax.nn.relu(x), 0)

    x = rectified(convolved("conv1", jnp.moveaxis(planes.pixels, 1, -1), 2), 2)
    edges = [(0, 0), (1, 1), (1, 1), (0, 0)]
    x = rectified(lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), edges), 4)
    maps = []
    for stage in (1, 2, 3):
        for block in (0, 1):
            at, step = f"layer{stage}.{block}", 2 if stage > 1 and not block else 1
            inner = rectified(convolved(f"{at}.conv1", x, step), 2 << stage)
            skip = convolved(f"{at}.downsample.0", x, step) if step == 2 else x
            x = rectified(skip + convolved(f"{at}.conv2", inner), 2 << stage)
        maps.append(root(x))
    return maps
