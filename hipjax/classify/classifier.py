"""A fitted classifier, and what it says of images."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import PyTree

from hipjax._core import thresholds
from hipjax._core.aliases import renamed
from hipjax._core.compiling import concrete
from hipjax._core.printing import concise
from hipjax.classify import calibration, objects, pooling, textures
from hipjax.classify.calibration import Calibration, Measured
from hipjax.data import engine
from hipjax.data.buckets import Reach
from hipjax.data.inputs import AnyArray, Field, Images, ImagesLike, namespace, prepare
from hipjax.data.shapes import check_type
from hipjax.data.units import check_units
from hipjax.features import pooled
from hipjax.features.pooled import Gaussians, Pooled
from hipjax.hip.analysis import halo_of
from hipjax.hip.model import Model
from hipjax.views import density as views
from hipjax.views.model import Views


@concise
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Classifier:
    """Class densities, and what turns them into probabilities.

    Attributes:
        densities: one for each class, stacked: HIP `Model`s for textures, or `Views` for objects.
            With `features=` there are none.
        background: one more of the same kind, of all classes together.
        priors: `[classes]`, their probabilities.
        calibration: see `Calibration`.
        names: static; the classes' names, if they have any.
        pooled: Gaussians on the means of feature maps. Where there are any, they decide the class.
    """

    densities: Model | Views | None
    background: Model | Views | None
    priors: Array
    calibration: Calibration
    names: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    pooled: Pooled | None = None

    @property
    def kind(self) -> str:
        return "objects" if isinstance(self.densities, Views) else "textures"

    @property
    def channels(self) -> int | None:
        if isinstance(self.densities, Views):
            return self.densities.frame.channels
        if self.densities is not None:
            return self.densities.config.channels
        return self.pooled and self.pooled.extractor.channels

    @property
    def units(self) -> tuple[Array, Array]:
        """The training images' mean and deviation, roughly, for each channel."""
        if isinstance(self.background, Views):
            return self.background.units.centre, self.background.units.pixel_unit / 2
        own: Any = self.pooled.extractor if self.pooled else self.background
        return own.offset, own.scale


def density(clf: Classifier, label: int) -> Any:
    """One class's density, to score with or to sample: a `Model`, or a `views.Views`."""
    check_classifier(clf)
    if clf.densities is None:
        raise ValueError("clf: it was fitted with `features=`, and so has no density of pixels")
    if label not in range(len(clf.priors)):
        raise ValueError(f"label: expected 0 to {len(clf.priors) - 1}, got {label}")
    return jax.tree.map(lambda x: x[label], clf.densities)


def class_log_prob(
    clf: Classifier, images: ImagesLike, *, sizes: Field = None, missing: Field = None
) -> Array:
    """`[..., classes]`, log p(image | class).

    These are the paper's two criteria: one column, and the difference of two. A classifier that
    was fitted with `features=` gives the log-density of the features' means.
    """
    return measure(_of_pixels(clf), images, sizes, missing, True)[0].log_probs  # type: ignore[return-value]


def log_proba(
    clf: Classifier,
    images: ImagesLike,
    priors: Field = None,
    *,
    sizes: Field = None,
    missing: Field = None,
    any_units: bool = False,
) -> Array:
    """`[..., classes]`, log Pr(class | image): Bayes' rule on calibrated class densities.

    `priors` replaces the classes' probabilities. The other arguments are as for `hipjax.log_prob`,
    except that objects must have the size of the training images. Images that are plainly in
    other units than those are refused, unless `any_units`.
    """
    return measure(clf, images, sizes, missing, any_units, priors)[1].log_proba


def membership(
    clf: Classifier,
    images: ImagesLike,
    *,
    sizes: Field = None,
    missing: Field = None,
    any_units: bool = False,
) -> Array:
    """`[..., classes]`, high where the image is of that class and of no unseen one.

    A raw density is highest for plain images. This is the class's log-ratio against its best rival
    and the background, less a penalty if the density is unusually high or low for the class. Both
    are in standard deviations of held-out images, so 0 is typical.
    """
    return measure(clf, images, sizes, missing, any_units)[1].membership


def threshold(clf: Classifier, false_rejection: float = 0.05) -> float | Array:
    """The membership below which this share of a known class's images fall."""
    if not len(clf.calibration.memberships):
        raise ValueError(
            "clf: with one image a class, it is not known how new ones vary, so none can be "
            "rejected. Train on more, use `classify.calibrate`, or turn rejection off (--reject 0)."
        )
    return -thresholds.exceeded_at(-clf.calibration.memberships, false_rejection, "false_rejection")


class Prediction(NamedTuple):
    """For each image: the most probable class, or -1 if it is rejected, and all it rests on.

    A class is given as its place among the sorted training labels, and so in `clf.names`.
    """

    label: Array
    log_proba: Array
    membership: Array


@renamed(canvases=None)
def predict(
    clf: Classifier,
    images: ImagesLike,
    false_rejection: float | None = None,
    *,
    sizes: Field = None,
    missing: Field = None,
    any_units: bool = False,
) -> Prediction:
    """Classify; with `false_rejection`, reject images whose membership is below `threshold`."""
    least = -np.inf if false_rejection is None else threshold(clf, false_rejection)
    return measure(clf, images, sizes, missing, any_units, least=least)[1]


def evidence(
    clf: Classifier, images: ImagesLike, *, sizes: Field = None, missing: Field = None
) -> Array:
    """`[..., H, W, classes]`: what each pixel adds to each class's log-ratio to the background."""
    check_classifier(clf)
    prepared = _prepared(clf, images, sizes, missing)
    if clf.densities is None and clf.pooled:
        return engine.apply(
            pooling.evidence, clf.pooled, prepared, clf.pooled.extractor.reach("local")
        )
    return _apply(clf, (objects if clf.kind == "objects" else textures).evidence, prepared)


def measure(
    clf: Classifier,
    images: ImagesLike,
    sizes: Field,
    missing: Field,
    any_units: bool,
    priors: Field = None,
    least: float | Array = -np.inf,
) -> tuple[Measured, Prediction]:
    """All that the public functions give, so that they share one compilation."""
    check_classifier(clf)
    own = clf.priors if priors is None else checked_priors(priors, len(clf.priors))
    prepared = _prepared(clf, images, sizes, missing)
    if not any_units:
        check_units(*clf.units, prepared)
    # The number of held-out memberships would otherwise cost a compilation.
    fitted = clf.calibration._replace(memberships=clf.calibration.ordinary)
    extractor, gaussians = clf.pooled or (None, None)
    finish = Partial(_prediction, gaussians, fitted, own, least)
    if extractor is None:
        return _apply(clf, (objects if clf.kind == "objects" else textures).sums, prepared, finish)
    return engine.apply(pooled.sums, extractor, prepared, extractor.reach("texture"), finish=finish)


def checked_priors(priors: Field, classes: int) -> AnyArray:
    array = namespace(priors).asarray(priors)
    if array.shape != (classes,):
        raise ValueError(f"priors: expected shape ({classes},), got {array.shape}")
    if (known := concrete(array)) is None:
        return array
    if not (np.all(np.isfinite(known) & (known >= 0)) and known.any()):
        raise ValueError(f"priors: expected finite numbers, none negative, not all 0, got {known}")
    return known / known.sum()


def check_classifier(clf: Classifier) -> None:
    check_type("clf", clf, Classifier, "hipjax.classify.Classifier")


def _of_pixels(clf: Classifier) -> Classifier:
    check_classifier(clf)
    return clf if clf.densities is None else dataclasses.replace(clf, pooled=None)


def _prepared(clf: Classifier, images: ImagesLike, *fields: Field) -> Images:
    if isinstance(clf.background, Views):
        return views.prepared(clf.background.frame, images, *fields)
    return prepare(images, clf.channels, *fields)


def _apply(
    clf: Classifier, function: engine.Pure, images: Images, finish: Partial | None = None
) -> Any:
    """A function of the densities of pixels."""
    reach: Reach = halo_of(clf.background.config) if isinstance(clf.background, Model) else "fixed"
    return engine.apply(function, (clf.densities, clf.background), images, reach, finish=finish)


def _prediction(
    gaussians: Gaussians | None, fitted: Calibration, priors: Array, least: Array, sums: PyTree
) -> tuple[Measured, Prediction]:
    measured = pooling.measured(gaussians, sums) if gaussians else calibration.measured(*sums)
    fitted, priors, least = jax.tree.map(
        lambda x: jnp.asarray(x, measured.values.dtype), (fitted, priors, least)
    )
    log_proba = jax.nn.log_softmax(calibration.logits(fitted, measured) + jnp.log(priors)[None])
    label, membership = log_proba.argmax(-1), calibration.memberships(fitted, measured)
    is_known = jnp.take_along_axis(membership, label[..., None], -1)[..., 0] >= least
    return measured, Prediction(jnp.where(is_known, label, -1), log_proba, membership)
