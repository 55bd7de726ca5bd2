"""How far frames of one scene are shifted."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hipjax.filtering import blur
from hipjax.numerics import contract, divide
from hipjax.restore.operators import in_view, shifted


@jax.jit
def shifts_of(frames: Array) -> Array:
    """`[N, 2]` for `[N, H, W, C]`, such that `frames[n][p]` shows `frames[0][p + shifts[n]]`."""
    grey = frames.mean(-1)
    grey -= grey.mean((1, 2), keepdims=True)
    grey = blur(divide(grey, abs(grey).max()), 1.0)
    shape = grey.shape[1:]
    window = np.outer(*(np.hanning(n + 2)[1:-1] for n in shape)).astype(grey.dtype)
    spectrum = jnp.fft.rfft2(window * grey[0])
    # The blur has made up the outermost pixels.
    inside = np.outer(*(abs(np.arange(n) - (n - 1) / 2) < n / 2 - 3 for n in shape))

    def one(frame: Array) -> Array:
        # Whole pixels from a half-whitened correlation, then fractions by Gauss-Newton.
        cross = spectrum * jnp.fft.rfft2(window * frame).conj()
        weight = lax.rsqrt(abs(cross) + 1e-12).astype(cross.dtype)
        peak = jnp.unravel_index(jnp.fft.irfft2(cross * weight, shape).argmax(), shape)
        start = jnp.stack([(x + n // 2) % n - n // 2 for x, n in zip(peak, shape, strict=True)])

        def moved(shift: Array) -> Array:
            return shifted(grey[0], shift)

        def improve(_: int, shift: Array) -> Array:
            counted = in_view(jnp.stack([shift - 3, shift + 3]), shape).all(0) & inside
            slopes = jnp.where(counted[..., None], jax.jacfwd(moved)(shift), 0)
            # Centred slopes ignore a difference in brightness.
            mean = divide(slopes.sum((0, 1), keepdims=True), counted.sum(dtype=slopes.dtype))
            slopes = jnp.where(counted[..., None], slopes - mean, 0)
            normal = contract("hwi,hwj->ij", slopes, slopes) + 1e-9 * jnp.eye(2, dtype=shift.dtype)
            step = jnp.linalg.solve(normal, contract("hwi,hw->i", slopes, frame - moved(shift)))
            return shift + jnp.clip(step, -0.5, 0.5)

        return lax.fori_loop(0, 10, improve, start.astype(frame.dtype))

    return lax.map(one, grey)
