"""Figures of template mixtures."""

from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from hipjax.plot.panels import Figure, FigureBase, picture, sheet
from hipjax.templates import Detections, Mixture
from hipjax.templates import density as template_density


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


def finds(image: ArrayLike, found: Detections, *, figure: FigureBase | None = None) -> FigureBase:
    """An image, with a numbered mark on each place that `templates.find` found."""
    figure = figure or Figure(figsize=(6, 6), layout="constrained")
    picture(axis := figure.subplots(), image, "")
    for rank in np.flatnonzero(np.isfinite(np.asarray(found.log_ratio))):
        place = float(found.column[rank]), float(found.row[rank])
        axis.plot(*place, "+", color="yellow")
        axis.annotate(str(rank + 1), place, (3, 3), textcoords="offset points", color="yellow")
    return figure
