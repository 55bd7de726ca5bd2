"""How far frames of one scene are shifted."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from hipjax._core import loops
from hipjax._core.compiling import program
from hipjax._core.filtering import blur
from hipjax._core.numerics import contract, divide
from hipjax.data.batch import within
from hipjax.hip.analysis import with_edges
from hipjax.restore.operators import Size, in_view, inside, shifted


@program()
def shifts_of(frames: Array, size: Size) -> Array:
    """`[N, 2]` for `[N, H, W, C]`, such that `frames[n][p]` shows `frames[0][p + shifts[n]]`."""
    grey, shape, sizes = frames.mean(-1), frames.shape[1:3], jnp.array(size, jnp.int32)
    grey = with_edges(
        grey - grey.mean((1, 2), keepdims=True, where=inside(shape, size)[None]), 0, sizes
    )
    grey = blur(divide(grey, abs(grey).max()), 1.0)
    places = (
        (jnp.arange(m, dtype=grey.dtype) + 1) / (n + 1)
        for m, n in zip(shape, sizes.astype(grey.dtype), strict=True)
    )
    down, across = (jnp.sin(jnp.pi * jnp.minimum(x, 1)) ** 2 for x in places)
    window = jnp.outer(down, across)  # Hann's.
    spectrum = jnp.fft.rfft2(window * grey[0])
    # The blur has made up the outermost pixels.
    inner = within(shape, sizes - 3, jnp.full_like(sizes, 3))

    def one(frame: Array) -> Array:
        # Whole pixels from a half-whitened correlation, then fractions by Gauss-Newton.
        cross = spectrum * jnp.fft.rfft2(window * frame).conj()
        weight = lax.rsqrt(abs(cross) + 1e-12).astype(cross.dtype)
        peak = jnp.unravel_index(jnp.fft.irfft2(cross * weight, shape).argmax(), shape)
        start = jnp.stack([(x + n // 2) % n - n // 2 for x, n in zip(peak, shape, strict=True)])

        def moved(shift: Array) -> Array:
            return shifted(grey[0], shift, size)

        def improve(_: Array, shift: Array) -> Array:
            counted = in_view(jnp.stack([shift - 3, shift + 3]), shape, size).all(0) & inner
            slopes = jnp.where(counted[..., None], jax.jacfwd(moved)(shift), 0)
            # Centred slopes ignore a difference in brightness.
            mean = divide(slopes.sum((0, 1), keepdims=True), counted.sum(dtype=slopes.dtype))
            slopes = jnp.where(counted[..., None], slopes - mean, 0)
            normal = contract("hwi,hwj->ij", slopes, slopes) + 1e-9 * jnp.eye(2, dtype=shift.dtype)
            step = jnp.linalg.solve(normal, contract("hwi,hw->i", slopes, frame - moved(shift)))
            return shift + jnp.clip(step, -0.5, 0.5)

        return loops.fori_loop(10, improve, start.astype(frame.dtype))

    return lax.map(one, grey)
