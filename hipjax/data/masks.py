"""No-data pixels as users hold them: in NumPy's masked arrays."""

import numpy as np
from numpy.typing import ArrayLike


def holes(image: ArrayLike) -> np.ndarray:
    """`[H, W]`, true where any channel of `[H, W(, C)]` is masked."""
    return np.asarray(np.atleast_3d(np.ma.getmaskarray(np.asanyarray(image))).any(-1))


def with_holes(images: ArrayLike, missing: np.ndarray) -> np.ma.MaskedArray:
    """Masked in all channels where `missing`, which has the leading axes of `images`, is true."""
    return np.ma.array(images, mask=np.broadcast_to(missing.T, np.shape(images)[::-1]).T.copy())
