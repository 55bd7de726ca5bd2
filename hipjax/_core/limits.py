"""Limits on what a file may claim. Each is a default that the caller can raise."""

MAX_PIXELS = 2**28
"""The most pixels read at once. Where there are more than three bands, three count as one pixel."""

MAX_MODEL_BYTES = 2**30
"""The most that the arrays of a model file may unpack to."""


def pixels_in(area: int, bands: int) -> int:
    """As `MAX_PIXELS` counts them."""
    return area * max(bands, 3) // 3


def refuse_huge(shape: tuple[int, ...], max_pixels: int) -> None:
    """Raise if an image `[H, W(, C)]` is over the limit."""
    height, width, bands = (*shape, 1)[:3]
    if pixels_in(height * width, bands) > max_pixels:
        raise ValueError(
            f"an image of {height:,} x {width:,} x {bands} is over the limit of {max_pixels:,} "
            "pixels. If it is that large, raise `max_pixels`."
        )
