"""What the figures share."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike

from hipjax._core.extras import needs
from hipjax.data.shapes import one_image

with needs("plot"):
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, FigureBase

PANEL_INCHES = 2.6


def sheet(patches: Any, title: str = "", *, figure: FigureBase | None = None) -> FigureBase:
    """Grey `[rows, columns, h, w]` side by side, each at its own brightness and contrast."""
    values = np.array(patches, float)
    values -= values.mean((2, 3), keepdims=True)
    values /= np.maximum(values.std((2, 3), keepdims=True), 1e-30)
    values = np.pad(values, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
    mosaic = np.concatenate(np.concatenate(values, 1), 1)
    figure = figure or Figure(
        figsize=(9, 0.4 + 9 * len(mosaic) / mosaic.shape[1]), layout="constrained"
    )
    axis = figure.subplots()
    axis.imshow(mosaic, cmap="gray", vmin=-2.7, vmax=2.7, interpolation="nearest")
    axis.set_title(title, fontsize=10)
    axis.set_axis_off()
    return figure


def check_one(image: ArrayLike, channels: int | None) -> None:
    one_image(np.shape(image), channels)


def panels(figure: FigureBase | None, rows: int, columns: int) -> tuple[FigureBase, np.ndarray]:
    size = (PANEL_INCHES * columns, PANEL_INCHES * rows)
    figure = figure or Figure(figsize=size, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def value_range(images: ArrayLike) -> tuple[float, float]:
    low, high = np.nanpercentile(np.ma.array(images, float).filled(np.nan), [0.5, 99.5])
    return low, high


def picture(
    axis: Axes, image: ArrayLike, title: str, limits: tuple[float, float] | None = None
) -> None:
    low, high = limits or value_range(image)
    values = np.clip(
        (np.ma.filled(np.ma.asarray(image, float), low) - low) / (high - low or 1), 0, 1
    )
    if values.ndim == 3 and values.shape[-1] != 3:
        values = values.mean(-1)
    axis.imshow(values, cmap="gray", vmin=0, vmax=1)
    axis.set(title=title, xticks=[], yticks=[])
