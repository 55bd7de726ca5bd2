"""Figures of classification, segmentation and defects."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from hipjax import views
from hipjax.classify import Classifier, Detections, density
from hipjax.hip.sampling import sample
from hipjax.plot.panels import Figure, FigureBase, panels, picture, sheet


def roc(curves: Mapping[str, tuple[Any, Any]], *, figure: FigureBase | None = None) -> FigureBase:
    """ROC curves with their areas, from named pairs of truths and scores, high meaning true."""
    figure = figure or Figure(figsize=(4.4, 4.2), layout="constrained")
    axis = figure.subplots()
    for name, pair in curves.items():
        truth, scores = np.ravel(pair[0]).astype(bool), np.ravel(pair[1])
        if truth.all() or not truth.any():
            raise ValueError(f"curves: {name} needs both true and false cases")
        ranks = np.unique(-scores, return_inverse=True)[1]
        false, true = (np.r_[0, np.bincount(ranks, x).cumsum() / x.sum()] for x in (~truth, truth))
        axis.plot(false, true, label=f"{_plain(name)}: {np.trapezoid(true, false):.3f}")
    axis.plot([0, 1], [0, 1], ":", color="grey")
    axis.set(xlabel="false positives", ylabel="true positives", aspect=1)
    axis.legend(loc="lower right", fontsize=8)
    return figure


def confusion(
    truth: ArrayLike,
    predicted: ArrayLike,
    names: Sequence[str] = (),
    *,
    figure: FigureBase | None = None,
) -> FigureBase:
    """Counts, shaded by their share of each true class. Predictions of -1 are shown as rejected."""
    truth, predicted = np.ravel(truth), np.ravel(predicted)
    titles = list(map(_plain, names or map(str, range(max(truth.max(), predicted.max()) + 1))))
    columns = [*titles, "rejected"] if (predicted < 0).any() else titles
    counts = np.zeros((len(titles), len(columns)), int)
    np.add.at(counts, (truth, predicted), 1)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure = figure or Figure(figsize=(5.5, 5), layout="constrained")
    axis = figure.subplots()
    axis.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axis.set(xlabel="predicted", ylabel="true")
    if len(titles) <= 20:
        axis.set_xticks(range(len(columns)), columns, rotation=45, ha="right")
        axis.set_yticks(range(len(titles)), titles)
        for row, column in np.argwhere(counts).tolist():
            colour = "white" if shares[row, column] > 0.5 else "black"
            axis.text(column, row, counts[row, column], ha="center", va="center", color=colour)
    return figure


def heat_map(
    image: ArrayLike,
    scores: ArrayLike,
    threshold: float | None = None,
    title: str = "",
    *,
    figure: FigureBase | None = None,
) -> FigureBase:
    """An image beside a map of scores or evidence, outlined where the map passes `threshold`."""
    figure, axes = panels(figure, 1, 2)
    picture(axes[0, 0], image, "image")
    figure.colorbar(axes[0, 1].imshow(scores := np.asarray(scores), cmap="magma"), shrink=0.8)
    axes[0, 1].set(title=_plain(title), xticks=[], yticks=[])
    if threshold is not None and scores.min() < threshold < scores.max():
        axes[0, 0].contour(scores, [threshold], colors="red", linewidths=1)
    return figure


def regions(
    image: ArrayLike,
    labels: ArrayLike,
    names: Sequence[str] = (),
    *,
    figure: FigureBase | None = None,
) -> FigureBase:
    """An image tinted by its label map."""
    figure = figure or Figure(figsize=(6, 5), layout="constrained")
    picture(axis := figure.subplots(), image, "")
    labels = np.asarray(labels)
    tint = axis.imshow(
        np.ma.array(labels % 10, mask=labels < 0),
        cmap="tab10",
        vmin=-0.5,
        vmax=9.5,
        alpha=0.4,
        interpolation="nearest",
    )
    for label in np.unique(labels[labels >= 0]):
        name = _plain(names[label]) if names else str(label)
        axis.plot([], [], "s", color=tint.cmap(label % 10), label=name)
        axis.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def detections(
    scene: ArrayLike,
    found: Detections,
    names: Sequence[str] = (),
    *,
    figure: FigureBase | None = None,
) -> FigureBase:
    """A scene with a box on each detection."""
    figure = figure or Figure(figsize=(8, 7), layout="constrained")
    picture(axis := figure.subplots(), scene, "")
    for top, left, height, width, label, *_ in zip(*found, strict=True):
        xs, ys = np.array([0, 1, 1, 0, 0]), np.array([0, 0, 1, 1, 0])
        axis.plot(left + width * xs - 0.5, top + height * ys - 0.5, color="yellow", linewidth=1)
        axis.text(left, top, _plain(names[label]) if names else label, color="yellow", va="bottom")
    return figure


def class_samples(
    key: Array, clf: Classifier, count: int = 8, *, figure: FigureBase | None = None
) -> FigureBase:
    """A row of samples from each of the first 16 classes' densities, in grey."""
    rows = []
    for label in range(min(len(clf.priors), 16)):
        model, own = density(clf, label), jax.random.fold_in(key, label)
        if clf.kind == "objects":
            drawn = views.sample(own, model, count)
        else:
            channels = () if clf.channels is None else (clf.channels,)
            drawn = sample(own, model, (count, 64, 64, *channels))
        rows.append(np.reshape(drawn, (*drawn.shape[:3], -1)).mean(-1))
    return sheet(rows, "samples, a row for each class", figure=figure)


def _plain(text: str) -> str:
    """matplotlib would read what lies between two dollar signs as a formula."""
    return text.replace("$", r"\$")
