"""A model's parameters in the paper's own terms."""

from typing import NamedTuple

from jax import Array

from hipjax._core.compiling import program
from hipjax._core.printing import concise
from hipjax.hip import regression
from hipjax.hip.model import Model, check_model, tables


@concise
class PaperParameters(NamedTuple):
    """One level: under label `a`, the details are `g ~ N(M[a] f + g_bar[a], Lambda[a])`.

    `g` and `f` are those of the standardised image, `(image - model.offset) / model.scale`. `g` has
    three bands of each channel, band by band. `f` is the config's context function of the coarser
    image, followed by the details of any neighbours.

    Attributes:
        M: `[labels, details, context]`.
        g_bar: `[labels, details]`.
        Lambda: `[labels, details, details]`.
        transitions: `[parent labels, labels]`, Pr(label | parent). The top level has one row, the
            roots' prior.
    """

    M: Array
    g_bar: Array
    Lambda: Array
    transitions: Array


def paper_parameters(model: Model) -> tuple[PaperParameters, ...]:
    """M, g-bar, Lambda and the transitions of each level, finest first.

    For `Config.paper()` these and the coarsest image's Gaussian are the whole density. In a model
    with components, the first three have a row for each component and not for each label. Gates and
    scales then change them from site to site. Under a warp they describe the warped image.
    """
    check_model(model)
    return _plain(model)


@program()
def _plain(model: Model) -> tuple[PaperParameters, ...]:
    (weights, covariance), transitions = (
        regression.joint(model.emissions),
        tables(model).transitions,
    )
    labels = (*model.config.label_counts, 1)
    return tuple(
        PaperParameters(
            weights[level, :count, :, 1:],
            weights[level, :count, :, 0],
            covariance[level, :count],
            transitions[level, : labels[level + 1], : labels[level]],
        )
        for level, count in enumerate(model.config.gaussian_counts)
    )
