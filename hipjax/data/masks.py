"""No-data pixels as users hold them: in NumPy's masked arrays."""

import numpy as np
from numpy.typing import ArrayLike


def holes(image: ArrayLike) -> np.ndarray:
    """`[H, W]`, true where any channel of `[H, W(, C)]` is masked."""
    return np.asarray(np.atleast_3d(np.ma.getmaskarray(np.asanyarray(image))).any(-1))


def with_holes(images: ArrayLike, missing: np.ndarray) -> np.ma.MaskedArray:
    """Masked in all channels where `missing`, which has the leading axes of `images`, is true."""
    return np.ma.array(images, mask=np.broadcast_to(missing.T, np.shape(images)[::-1]).T.copy())


def marked(mask: ArrayLike, image: ArrayLike, name: str) -> np.ndarray:
    """`[H, W]`, what a mask marks: its white pixels, or those erased from a copy of the `image`."""
    clear = holes(mask)
    shades, own = (np.atleast_3d(np.ma.filled(x, 0)).max(-1).astype(float) for x in (mask, image))
    top, opaque = shades.max(), shades[~clear]
    is_picture = ((opaque > 0.1 * top) & (opaque < 0.9 * top)).sum() > 0.3 * clear.size
    is_copy = len(np.unique(opaque)) > 1 and np.array_equal(opaque, own[~clear])
    if clear.any() and (is_picture or is_copy):
        return clear
    if is_picture or (clear.any() and not 0 < (shades > top / 2).mean() < 0.5):
        raise ValueError(
            f"cannot tell which pixels {name} marks. Make it black and white, with the missing "
            "pixels white, or erase them to transparency in a copy of the image."
        )
    return shades > top / 2
