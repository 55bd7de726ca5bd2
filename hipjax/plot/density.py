"""Figures of pyramids and HIP models."""

import itertools
import math
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from hipjax.hip.density import most_probable_labels, pixel_log_prob
from hipjax.hip.model import Model, label_mask, tables
from hipjax.hip.sampling import sample
from hipjax.plot.panels import (
    PANEL_INCHES,
    Figure,
    FigureBase,
    check_one,
    panels,
    picture,
    value_range,
)
from hipjax.pyramid import decompose
from hipjax.pyramid.lifting import HAAR, Lifting
from hipjax.train.loop import History


def pyramid(
    image: ArrayLike,
    levels: int = 3,
    lifting: Lifting | str = HAAR,
    *,
    figure: FigureBase | None = None,
) -> FigureBase:
    """Each level's three bands of details, and the coarsest image."""
    has_channels = np.ndim(image) == 3
    check_one(image, np.shape(image)[-1] if has_channels else None)
    details, coarsest = decompose(image, levels, lifting, channel_axis=has_channels)[0]
    figure, axes = panels(figure, 3, levels + 1)
    for level, bands in enumerate(np.asarray(x) for x in details):
        limit = np.percentile(np.abs(bands), 99)
        for axis, band, name in zip(
            axes[:, level], bands, ("across", "down", "diagonal"), strict=True
        ):
            picture(axis, band, f"level {level}, {name}", (-limit, limit))
    picture(axes[0, -1], image, "image")
    picture(axes[1, -1], coarsest, "coarsest", value_range(image))
    axes[2, -1].set_axis_off()
    return figure


def labels(
    model: Model, image: ArrayLike, *, missing: Any = None, figure: FigureBase | None = None
) -> FigureBase:
    """The image, and the most probable labels of each level, coloured from calm to busy."""
    check_one(image, model.config.channels)
    maps = most_probable_labels(model, image, missing=missing)
    figure, axes = panels(figure, 1, 1 + len(maps))
    picture(axes[0, 0], image, "image")
    stds = np.asarray(model.emissions.log_std).sum(-1)
    if model.mixing is not None:
        stds = np.einsum("lak,lk->la", np.asarray(model.mixing), stds)
    for level, (axis, chosen) in enumerate(zip(axes[0, 1:], maps, strict=True)):
        used, index = np.unique(np.asarray(chosen), return_inverse=True)
        ranks = np.argsort(np.argsort(stds[level, used]))[index]
        axis.imshow(ranks, cmap="viridis", interpolation="nearest")
        axis.set(title=f"labels, level {level}", xticks=[], yticks=[])
    return figure


def surprise(
    model: Model, image: ArrayLike, *, missing: Any = None, figure: FigureBase | None = None
) -> FigureBase:
    """The image, and the bits that the model spends on each value of each pixel."""
    check_one(image, model.config.channels)
    bits = -np.asarray(pixel_log_prob(model, image, missing=missing)) / math.log(2) / model.channels
    bits = np.ma.array(bits, mask=bits == 0)
    figure, axes = panels(figure, 1, 2)
    picture(axes[0, 0], image, "image")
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
    figure, axes = panels(figure, math.ceil(count / 4), min(count, 4))
    for axis, image in itertools.zip_longest(axes.flat, images):
        if image is None:
            axis.set_axis_off()
        else:
            picture(axis, image, "a sample", value_range(images))
    return figure


def overview(key: Array, model: Model, *, figure: FigureBase | None = None) -> FigureBase:
    """What a model learned: each level's stds and transitions, above some samples."""
    levels, size = model.config.depth, (PANEL_INCHES * 4, PANEL_INCHES * 2.8)
    figure = figure or Figure(figsize=size, layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=[1.7, 1]).ravel()
    axes, table = top.subplots(2, levels, squeeze=False), jax.device_get(tables(model))
    log_stds = np.asarray(model.emissions.log_std).mean(-1) + np.log(abs(model.scale)).mean()
    orders = []
    for level, used in enumerate(np.asarray(label_mask(model)) > 0):
        busyness = (
            log_stds[level] @ table.mixing[level].T if model.config.components else log_stds[level]
        )
        orders.append(np.flatnonzero(used)[np.argsort(busyness[used])])
    for level, (above, below) in enumerate(axes.T):
        stds = np.sort(np.exp(log_stds[level, np.asarray(model.active[level]) > 0]))
        above.semilogy(np.arange(len(stds)) + 1, stds, marker=".")
        above.set(title=f"level {level}", xlabel="Gaussian", ylabel="" if level else "std")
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
