"""Figures. Each function returns a matplotlib `Figure`, to be shown or saved with `savefig`.

Those that take an image take one: `[H, W]`, or `[H, W, C]` for a model with channels. Three
channels are drawn as colour, and any other number as their mean.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from hipjax.batch import grid_shape
from hipjax.extras import needs
from hipjax.hip.density import most_probable_labels, pixel_log_prob
from hipjax.hip.model import Model, label_mask, tables
from hipjax.hip.sampling import sample
from hipjax.lifting import HAAR, Lifting
from hipjax.pyramid import decompose
from hipjax.templates import Finds, Mixture
from hipjax.templates import density as template_density
from hipjax.training.loop import History

with needs("plot"):
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, FigureBase

PANEL_INCHES = 2.6


def pyramid(
    image: ArrayLike,
    levels: int = 3,
    lifting: Lifting | str = HAAR,
    *,
    figure: FigureBase | None = None,
) -> FigureBase:
    """Each level's three bands of details, and the coarsest image."""
    has_channels = np.ndim(image) == 3
    _one(image, np.shape(image)[-1] if has_channels else None)
    details, coarsest = decompose(image, levels, lifting, channel_axis=has_channels)[0]
    figure, axes = _panels(figure, 3, levels + 1)
    for level, bands in enumerate(np.asarray(x) for x in details):
        limit = np.percentile(np.abs(bands), 99)
        for axis, band, name in zip(
            axes[:, level], bands, ("across", "down", "diagonal"), strict=True
        ):
            _picture(axis, band, f"level {level}, {name}", (-limit, limit))
    _picture(axes[0, -1], image, "image")
    _picture(axes[1, -1], coarsest, "coarsest", _range(image))
    axes[2, -1].set_axis_off()
    return figure


def labels(
    model: Model, image: ArrayLike, *, missing: Any = None, figure: FigureBase | None = None
) -> FigureBase:
    """The image, and the most probable labels of each level, coloured from calm to busy."""
    _one(image, model.config.channels)
    maps = most_probable_labels(model, image, missing=missing)
    figure, axes = _panels(figure, 1, 1 + len(maps))
    _picture(axes[0, 0], image, "image")
    spreads = np.asarray(model.emissions.log_spread).sum(-1)
    if model.mixing is not None:
        spreads = np.einsum("lak,lk->la", np.asarray(model.mixing), spreads)
    for level, (axis, chosen) in enumerate(zip(axes[0, 1:], maps, strict=True)):
        used, index = np.unique(np.asarray(chosen), return_inverse=True)
        ranks = np.argsort(np.argsort(spreads[level, used]))[index]
        axis.imshow(ranks, cmap="viridis", interpolation="nearest")
        axis.set(title=f"labels, level {level}", xticks=[], yticks=[])
    return figure


def surprise(
    model: Model, image: ArrayLike, *, missing: Any = None, figure: FigureBase | None = None
) -> FigureBase:
    """The image, and the bits that the model spends on each value of each pixel."""
    _one(image, model.config.channels)
    bits = -np.asarray(pixel_log_prob(model, image, missing=missing)) / math.log(2) / model.channels
    bits = np.ma.array(bits, mask=bits == 0)
    figure, axes = _panels(figure, 1, 2)
    _picture(axes[0, 0], image, "image")
    figure.colorbar(axes[0, 1].imshow(bits, cmap="magma"), label="bits", shrink=0.8)
    axes[0, 1].set(title="surprise", xticks=[], yticks=[])
    return figure


def samples(
    key: Array,
    model: Model,
    size: tuple[int, int] = (128, 128),
    count: int = 4,
    *,
    figure: FigureBase | None = None,
) -> FigureBase:
    """`count` samples of one height and width, on one scale of brightness."""
    channels = () if model.config.channels is None else (model.channels,)
    images = np.asarray(sample(key, model, (count, *size, *channels)))
    figure, axes = _panels(figure, math.ceil(count / 4), min(count, 4))
    for axis, image in itertools.zip_longest(axes.flat, images):
        if image is None:
            axis.set_axis_off()
        else:
            _picture(axis, image, "a sample", _range(images))
    return figure


def overview(key: Array, model: Model, *, figure: FigureBase | None = None) -> FigureBase:
    """What a model learned: each level's spreads and transitions, above some samples."""
    levels, size = model.config.levels, (PANEL_INCHES * 4, PANEL_INCHES * 2.8)
    figure = figure or Figure(figsize=size, layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=[1.7, 1]).ravel()
    axes, table = top.subplots(2, levels, squeeze=False), jax.device_get(tables(model))
    log_spreads = np.asarray(model.emissions.log_spread).mean(-1) + np.log(abs(model.scale)).mean()
    orders = []
    for level, used in enumerate(np.asarray(label_mask(model)) > 0):
        busyness = (
            log_spreads[level] @ table.mixing[level].T
            if model.config.components
            else log_spreads[level]
        )
        orders.append(np.flatnonzero(used)[np.argsort(busyness[used])])
    for level, (above, below) in enumerate(axes.T):
        spreads = np.sort(np.exp(log_spreads[level, np.asarray(model.active[level]) > 0]))
        above.semilogy(np.arange(len(spreads)) + 1, spreads, marker=".")
        above.set(title=f"level {level}", xlabel="Gaussian", ylabel="" if level else "spread")
        above.sharey(axes[0, 0])
        parents = orders[level + 1] if level + 1 < levels else np.array([0])
        below.imshow(table.transitions[level][np.ix_(parents, orders[level])], vmin=0, vmax=1)
        below.set(xlabel="label, calm to busy", xticks=[], yticks=[])
        below.set_ylabel("parent" if level + 1 < levels else "roots")
    samples(key, model, figure=bottom)
    return figure


def learning_curve(history: History, *, figure: FigureBase | None = None) -> FigureBase:
    """The objective at each step, with a colour for each phase."""
    figure = figure or Figure(figsize=(5, 3.2), layout="constrained")
    axis = figure.subplots()
    for phase, run in itertools.groupby(range(len(history.phase)), lambda i: history.phase[i]):
        steps = np.array(list(run))
        axis.plot(steps + 1, history.objective[steps], marker=".", label=phase)
        axis.legend(loc="lower right")
    axis.set(title="learning curve", xlabel="step", ylabel="nats per value")
    return figure


def template_steps(
    mixes: Sequence[Mixture], *, filters: bool = False, figure: FigureBase | None = None
) -> FigureBase:
    """A row of templates, or of `filters`, for each mixture: say those that a `callback` kept."""
    rows = [mix.filters if filters else mix.templates for mix in mixes]
    return sheet(np.stack(rows), "EM steps, from top to bottom", figure=figure)


def best_patches(
    mix: Mixture, patches: ArrayLike, count: int = 5, *, figure: FigureBase | None = None
) -> FigureBase:
    """Each template, above the patches that it explains best, by its share of their ratio."""
    shares = np.asarray(template_density.posterior(mix, patches)).sum(-1)
    worth = np.log(shares + 1e-30) + np.asarray(template_density.log_ratio(mix, patches))[:, None]
    order = np.lexsort((worth, shares > 0.5), axis=0)[::-1][:count]
    figure = figure or Figure(
        figsize=(9, 9 * (len(order) + 2) / max(len(mix.weights), 6)), layout="constrained"
    )
    top, bottom = figure.subfigures(
        2, 1, squeeze=False, height_ratios=[1.3, len(order) + 0.3]
    ).ravel()
    sheet(np.asarray(mix.templates)[None], "templates", figure=top)
    sheet(np.asarray(patches)[order], "the patches that each explains best", figure=bottom)
    return figure


def finds(image: ArrayLike, found: Finds, *, figure: FigureBase | None = None) -> FigureBase:
    """An image, with a numbered mark on each place that `templates.find` found."""
    figure = figure or Figure(figsize=(6, 6), layout="constrained")
    _picture(axis := figure.subplots(), image, "")
    for rank in np.flatnonzero(np.isfinite(found.log_ratio)):
        place = float(found.column[rank]), float(found.row[rank])
        axis.plot(*place, "+", color="yellow")
        axis.annotate(str(rank + 1), place, (3, 3), textcoords="offset points", color="yellow")
    return figure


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


def _one(image: ArrayLike, channels: int | None) -> None:
    if len(grid_shape(np.shape(image), channels, "image")) != 2:
        expected = "[H, W]" if channels is None else f"[H, W, {channels}]"
        raise ValueError(f"image: expected one image {expected}, got {np.shape(image)}")


def _panels(figure: FigureBase | None, rows: int, columns: int) -> tuple[FigureBase, np.ndarray]:
    size = (PANEL_INCHES * columns, PANEL_INCHES * rows)
    figure = figure or Figure(figsize=size, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _range(images: ArrayLike) -> tuple[float, float]:
    low, high = np.nanpercentile(np.ma.array(images, float).filled(np.nan), [0.5, 99.5])
    return low, high


def _picture(
    axis: Axes, image: ArrayLike, title: str, limits: tuple[float, float] | None = None
) -> None:
    low, high = limits or _range(image)
    values = np.clip((np.asarray(image, float) - low) / (high - low or 1), 0, 1)
    if values.ndim == 3 and values.shape[-1] != 3:
        values = values.mean(-1)
    axis.imshow(values, cmap="gray", vmin=0, vmax=1)
    axis.set(title=title, xticks=[], yticks=[])
