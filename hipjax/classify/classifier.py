"""A fitted classifier, and the questions that it answers."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from hipjax import thresholds
from hipjax.batch import Batch, check
from hipjax.canvases import Canvases
from hipjax.classify import calibration, objects, textures
from hipjax.classify.calibration import Calibration, Measured
from hipjax.collate import per_image
from hipjax.hip import density as hip
from hipjax.hip.density import Images
from hipjax.hip.model import Model
from hipjax.numerics import on_host
from hipjax.views import density as views
from hipjax.views.model import Views


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Classifier:
    """Class densities, and what turns them into probabilities.

    Attributes:
        densities: one for each class, stacked: HIP `Model`s for textures, or `Views` for objects.
        background: one more of the same kind, of all classes together.
        priors: `[classes]`, their probabilities.
        calibration: see `Calibration`.
        names: static; the classes' names, if they have any.
    """

    densities: Model | Views
    background: Model | Views
    priors: Array
    calibration: Calibration
    names: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def kind(self) -> str:
        return "objects" if isinstance(self.densities, Views) else "textures"

    @property
    def channels(self) -> int | None:
        if isinstance(self.densities, Views):
            return self.densities.frame.channels
        return self.densities.config.channels


def density(clf: Classifier, label: int) -> Any:
    """One class's density, to score with or to sample: a `Model`, or a `views.Views`."""
    check_classifier(clf)
    if label not in range(len(clf.priors)):
        raise ValueError(f"label: expected 0 to {len(clf.priors) - 1}, got {label}")
    return jax.tree.map(lambda x: x[label], clf.densities)


def class_log_prob(clf: Classifier, images: Images) -> Array:
    """`[..., classes]`, log p(image | class).

    These are the paper's two criteria: one column, and the difference of two.
    """
    return measure(clf, images).log_probs


def log_proba(clf: Classifier, images: Images, priors: ArrayLike | None = None) -> Array:
    """`[..., classes]`, log Pr(class | image): Bayes' rule on calibrated class densities.

    `priors` replaces the classes' probabilities. Textures may be a list of any sizes, or masked.
    """
    priors = clf.priors if priors is None else checked_priors(priors, len(clf.priors))
    return _log_proba(clf.calibration, measure(clf, images), priors)


def membership(clf: Classifier, images: Images) -> Array:
    """`[..., classes]`, high where the image is of that class and of no unseen one.

    A raw density is highest for plain images. This is the class's log-ratio against its best rival
    and the background, less a penalty if the density is unusually high or low for the class. Both
    are in standard deviations of held-out images, so 0 is typical.
    """
    return calibration.memberships(clf.calibration, measure(clf, images))


def threshold(clf: Classifier, false_rejection: float = 0.05) -> float:
    """The membership below which this share of a known class's images fall."""
    if not len(clf.calibration.memberships):
        raise ValueError(
            "clf: with one image a class, it is not known how new ones vary, so none can be "
            "rejected. Train on more, use `classify.calibrate`, or turn rejection off (--reject 0)."
        )
    return -thresholds.exceeded_at(
        -np.asarray(clf.calibration.memberships), false_rejection, "false_rejection"
    )


class Verdict(NamedTuple):
    """For each image: the most probable class, or -1 if it is rejected, and all it rests on."""

    label: Array
    log_proba: Array
    membership: Array


def predict(
    clf: Classifier,
    images: Images,
    false_rejection: float | None = None,
    *,
    canvases: Canvases | None = None,
) -> Verdict:
    """Classify; with `false_rejection`, reject images whose membership is below `threshold`.

    `canvases` chooses the shapes that a list of textures is padded to; see `collate`.
    """
    least = -np.inf if false_rejection is None else threshold(clf, false_rejection)
    return _verdict(clf.calibration, measure(clf, images, canvases), clf.priors, least)


def evidence(clf: Classifier, images: ArrayLike) -> Array:
    """`[..., H, W, classes]`: what each pixel adds to each class's log-ratio to the background."""
    check_classifier(clf)
    if isinstance(clf.densities, Views):
        return _evidence(clf, Batch(views.checked(clf.densities.frame, images)))
    return _evidence(clf, check(Batch(images), clf.channels))


@jax.jit
def _evidence(clf: Classifier, batch: Batch) -> Array:
    def one(model: Any) -> Array:
        if isinstance(model, Views):
            return views.pixel_log_prob(model, batch.images)
        return hip.pixel_log_prob(model, batch.images, missing=batch.missing)

    if clf.kind == "objects":
        maps = jax.lax.map(one, clf.densities) - one(clf.background)[None]
    else:
        maps = jax.lax.map(one, _with_background(clf))
        maps = maps[:-1] - maps[-1:]
    return jnp.moveaxis(maps, 0, -1)


def measure(clf: Classifier, images: Images, canvases: Canvases | None = None) -> Measured:
    check_classifier(clf)
    if isinstance(clf.densities, Views):
        return _of_objects(clf, views.checked(clf.densities.frame, images))
    return per_image(lambda batch: _of_textures(clf, batch), Batch(images), clf.channels, canvases)


@jax.jit
def _of_objects(clf: Classifier, images: Array) -> Measured:
    background = jax.tree.map(lambda x: x[None], clf.background)
    stacks: list[Any] = [clf.densities, background]
    return objects.measured(stacks[0].frame, views.log_probs(stacks, images))


@jax.jit
def _of_textures(clf: Classifier, batch: Batch) -> Measured:
    return textures.measured(_with_background(clf), batch)


def _with_background(clf: Classifier) -> Any:
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b[None]]), clf.densities, clf.background)


@jax.jit
def _log_proba(fitted: Calibration, measured: Measured, priors: Array) -> Array:
    logits = calibration.logits(fitted, measured)
    return jax.nn.log_softmax(logits + jnp.broadcast_to(jnp.log(priors), logits.shape))


@jax.jit
def _verdict(fitted: Calibration, measured: Measured, priors: Array, least: float) -> Verdict:
    log_proba, membership = (
        _log_proba(fitted, measured, priors),
        calibration.memberships(fitted, measured),
    )
    label = log_proba.argmax(-1)
    is_known = jnp.take_along_axis(membership, label[..., None], -1)[..., 0] >= least
    return Verdict(jnp.where(is_known, label, -1), log_proba, membership)


def checked_priors(priors: Any, classes: int) -> Any:
    if np.shape(priors) != (classes,):
        raise ValueError(f"priors: expected shape ({classes},), got {np.shape(priors)}")
    if (known := on_host(priors)) is None:
        return priors
    if not (np.all(np.isfinite(known) & (known >= 0)) and known.any()):
        raise ValueError(f"priors: expected finite numbers, none negative, not all 0, got {known}")
    return known / known.sum()


def check_classifier(clf: Classifier) -> None:
    if not isinstance(clf, Classifier):
        raise TypeError(f"clf: expected a hipjax.classify.Classifier, got {type(clf).__name__}")
