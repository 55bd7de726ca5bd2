"""Fitting a classifier, and choosing its kind."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from hipjax.classify import objects, pooling, textures
from hipjax.classify.calibration import Fitted, HeldOut, Plan, accuracy, calibrated
from hipjax.classify.classifier import Classifier, checked_priors, measure
from hipjax.classify.layout import have_layout
from hipjax.data.dequantising import dequantised
from hipjax.data.duplicates import groups_of
from hipjax.data.inputs import Field, ImagesLike, prepare_training
from hipjax.data.tiling import float_type
from hipjax.features.extractor import Features, extractor_for
from hipjax.hip.config import Config
from hipjax.train.loop import Callback, History, StepContext, resumed, train
from hipjax.train.phases import Rounds


def fit(
    key: Array,
    images: ImagesLike,
    labels: Field,
    any_orientation: bool = False,
    *,
    kind: Literal["objects", "textures"] | None = None,
    features: Features = None,
    config: Config | None = None,
    priors: Field = None,
    names: Sequence[str] = (),
    sizes: Field = None,
    missing: Field = None,
    start: PyTree = None,
    history: History | None = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> Classifier:
    """Learn a density for each class, and calibrate them.

    Args:
        key: seeds all that is random.
        images: `[N, H, W]`, `[N, H, W, C]`, or a list of single images.
        labels: `[N]`, integers or strings. The classes are numbered in their sorted order.
        any_orientation: whether an image may be turned by any angle, or flipped.
        kind: "objects" are centred in images of one size, and get `Views`. "textures" may have any
            sizes or be masked, and are told apart by the means of feature maps. By default, the
            kind that does better on held-out images.
        features: what makes those maps, in place of oriented filters: "resnet18" or "dinov2"; a
            folder with the weights of either; or a JAX function from `[N, H, W(, C)]` to maps
            `[N, h, w, depth]`. No density of pixels is then fitted.
        config: that of the textures' HIP models. Given one, they decide the class themselves.
        priors: the classes' probabilities. By default they are equal, whatever the training counts.
        names: of the classes. By default the labels, unless those are 0, 1, 2 and on.
        sizes, missing, progress: as in `hipjax.fit`.
        start, history, callback: the callback gets the state of training and its history after each
            step. To resume, give those back with the same key and arguments.
    """
    prepared = prepare_training(images, None if config is None else config.channels, sizes, missing)
    singles, (truth, known) = prepared.singles(), _checked_labels(labels, len(prepared))
    shares = checked_priors(np.ones(len(known)) if priors is None else priors, len(known))
    if len(names) not in (0, len(known)):
        raise ValueError(f"names: expected {len(known)}, got {len(names)}")
    if not len(names) and known != list(range(len(known))):
        names = known
    if kind not in ("objects", "textures", None):
        raise ValueError(f"kind: expected 'objects', 'textures' or None, got {kind!r}")
    if (kind == "objects") + (config is not None) + (features is not None) > 1:
        raise ValueError(
            "choose one of kind='objects', `config` and `features`, which each set the model"
        )
    if empty := [
        x
        for n, x in enumerate(known)
        if not any(np.ma.count(singles[i]) for i in np.flatnonzero(truth == n))
    ]:
        raise ValueError(f"class {empty[0]} has no pixels that are not missing")
    data = _Data(key, singles, truth, groups_of(singles), prepared.channels, any_orientation)
    if features is not None:
        plan = Plan([], None, None, lambda _: data.pooled(features))
    elif kind == "objects" or (kind is None and config is None and _are_objects(data)):
        plan = objects.plan(data.seeded)
    else:
        images, truth, groups = data.turned(singles)
        noisy = data.turned(dequantised(key, prepared).singles())[0]
        pixels = np.bincount(truth, [np.ma.count(x) / (prepared.channels or 1) for x in images])
        own = (config or textures.usual_config(np.median(pixels))).resolved(prepared.channels)
        plan = textures.plan(
            key, images, noisy, truth, groups, own, None if config else data.filtered
        )

    def last_round(state: PyTree, _: StepContext) -> tuple[Classifier, float, None]:
        clf = classifier_of(fitted := plan.finish(state), shares, names)
        if clf.kind == "objects" and len(np.unique(data.groups)) <= len(known):
            # No image could be held out.
            empty = clf.calibration._replace(memberships=clf.calibration.memberships[:0])
            clf = dataclasses.replace(clf, calibration=empty)
        return clf, accuracy(fitted.held_out), None

    phases = [*plan.phases, Rounds("calibration", 1, last_round)]
    state = resumed(start, history, lambda: plan.state)
    return train(
        phases, state, plan.problem, history=history, progress=progress, callback=callback
    )[0]


def calibrate(
    clf: Classifier,
    images: ImagesLike,
    labels: Field,
    *,
    sizes: Field = None,
    missing: Field = None,
) -> Classifier:
    """Calibrate again, on labelled images that were not trained on and are like those to come."""
    measured = jax.device_get(measure(clf, images, sizes, missing, False)[0])
    if measured.values.ndim != 1:
        raise ValueError(
            f"images: expected a list or one leading axis, got {measured.values.shape}"
        )
    if not (sound := np.isfinite(measured.log_probs).all(1)).all():
        raise ValueError(f"images: image {sound.argmin()} holds NaN, infinity or huge values")
    labels, known = _checked_labels(labels, len(measured.values))
    is_numbered = known == list(range(len(known)))
    if len(known) != len(clf.priors) or not (is_numbered or clf.names == tuple(map(str, known))):
        raise ValueError(
            f"labels: expected all of {clf.names or list(range(len(clf.priors)))}, got {known[:20]}"
        )
    fitted = Fitted(None, None, np.asarray(clf.calibration.bias), HeldOut(measured, labels))
    return dataclasses.replace(clf, calibration=calibrated(fitted))


def classifier_of(fitted: Fitted, priors: ArrayLike, names: Sequence[object] = ()) -> Classifier:
    parts = fitted.densities, fitted.background, jax.device_put(priors), calibrated(fitted)
    return Classifier(*parts, tuple(map(str, names)), fitted.pooled)


@dataclasses.dataclass
class _Data:
    """The training set. Each candidate model is made only if it is asked for, and only once."""

    key: Array
    images: list[np.ndarray]
    labels: np.ndarray
    groups: np.ndarray
    channels: int | None
    any_orientation: bool

    @functools.cached_property
    def seeded(self) -> objects.Seeded:
        if not self.are_alike:
            raise ValueError(
                "images: centred objects need one size and no missing pixels, got "
                f"{sorted({x.shape[:2] for x in self.images})[:4]}. Crop them to one size "
                "(--crop), or choose kind='textures' (--kind)."
            )
        # Views have floors under their deviations, and so no use for dequantising.
        stack = np.stack(self.images).astype(float_type(self.images[0]))
        return objects.seeded(self.key, stack, self.labels, self.groups, self.any_orientation)

    @functools.cached_property
    def filtered(self) -> Fitted:
        return self.pooled(None)

    @property
    def are_alike(self) -> bool:
        return len({x.shape for x in self.images}) == 1 and not any(
            map(np.ma.is_masked, self.images)
        )

    def pooled(self, features: Features) -> Fitted:
        extractor = extractor_for(features, self.images, self.channels)
        return pooling.fit(extractor, *self.turned(self.images))

    def turned(self, images: list[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """With their labels and groups; for `any_orientation`, in all flips and quarter turns."""
        if not self.any_orientation:
            return images, self.labels, self.groups
        turned = [np.rot90(side, n) for x in images for side in (x, x[::-1]) for n in range(4)]
        return turned, self.labels.repeat(8), self.groups.repeat(8)


def _are_objects(data: _Data) -> bool:
    """By held-out accuracy. A difference that chance could give is settled by the layout."""
    has_layout = have_layout(data.key, data.images, data.labels, data.any_orientation)
    if not data.are_alike or min(data.images[0].shape[:2]) < 2:
        return False
    if data.any_orientation or len(np.unique(data.groups)) < 2 * len(np.unique(data.labels)):
        return has_layout  # Views at all angles are of no use until they have been tuned.
    candidates = [lambda: data.filtered.held_out, lambda: data.seeded.held_out]
    errors = 1 - accuracy(favoured := candidates[has_layout]())
    doubt = math.sqrt((errors * (1 - errors) + 0.01) / len(favoured.labels))
    if errors <= 2 * doubt:  # The other cannot be better by enough.
        return has_layout
    return has_layout != (1 - accuracy(candidates[not has_layout]()) < errors - doubt)


def _checked_labels(labels: Field, count: int) -> tuple[np.ndarray, list[Any]]:
    """Each label's place among the sorted ones, and those."""
    labels = np.asarray(labels)
    if labels.dtype.kind == "O":  # As pandas holds text.
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any():
        labels = labels.astype(np.int64)
    if labels.shape != (count,) or labels.dtype.kind not in "biuUT":
        raise ValueError(
            f"labels: expected {count} integers or strings, got {labels.dtype} {labels.shape}"
        )
    known, places = np.unique(labels, return_inverse=True)
    if len(known) < 2:
        raise ValueError(f"labels: expected two or more classes, got {known.tolist()}")
    return places, known.tolist()
