"""A parse over its image."""

from jax.typing import ArrayLike

from hipjax import compose
from hipjax._core.extras import needs
from hipjax.plot.panels import check_one, picture

with needs("plot"):
    from matplotlib.figure import Figure, FigureBase
    from matplotlib.patches import Rectangle


def parse(
    hierarchy: compose.Hierarchy,
    image: ArrayLike,
    found: compose.Parse,
    *,
    figure: FigureBase | None = None,
) -> FigureBase:
    """Each object's boxes, one colour a part, with its labels and its log posterior odds."""
    check_one(image, None)
    figure = figure or Figure(figsize=(8, 6), layout="constrained")
    picture(axis := figure.subplots(), image, "")
    for root, odds in zip(compose.objects(hierarchy, found), found.log_odds, strict=False):
        for brick in reversed(list(root.walk())):
            row, column, height, width = brick.box
            corner = column - width / 2 - 0.5, row - height / 2 - 0.5
            colour = f"C{hierarchy.structure.parts.index(brick.part) % 10}"
            axis.add_patch(Rectangle(corner, width, height, fill=False, edgecolor=colour))
        axis.annotate(
            f"{root.text or root.part} ({odds:.0f})",
            corner,
            (0, 4),
            textcoords="offset points",
            fontsize=8,
            parse_math=False,
            bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1},
        )
    return figure
