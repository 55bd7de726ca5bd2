"""Model files, for everything that hipjax fits."""

import os
from typing import Any

import jax

from hipjax import views
from hipjax.anomaly import detector
from hipjax.anomaly.detector import Detector
from hipjax.classify.calibration import Calibration
from hipjax.classify.classifier import Classifier
from hipjax.compose import Child, Composition, Focus, Hierarchy, Perturbation, Terminal, declare
from hipjax.compose.attributes import Laws
from hipjax.compose.hierarchy import Structure
from hipjax.compose.terminals import Lattice
from hipjax.conditional import Histogram
from hipjax.hip.context import Context
from hipjax.hip.free import Free
from hipjax.hip.model import Model, Tables
from hipjax.hip.statistics import Statistics
from hipjax.io.preparation import Preparation, Prepared
from hipjax.limits import MAX_MODEL_BYTES
from hipjax.poses import Poses
from hipjax.restore.denoiser import Cascade, Denoiser
from hipjax.storage import records
from hipjax.storage.records import check_like
from hipjax.templates.mixture import Design, Mixture, skeleton
from hipjax.training.loop import History
from hipjax.views.model import Frame, Units, Views


def save(path: str | os.PathLike[str], fitted: Any) -> None:
    """Write anything that hipjax fitted, or tuples, lists and dicts of such things, atomically."""
    records.write(path, fitted, _KINDS)


def load(
    path: str | os.PathLike[str],
    *,
    context: Context | None = None,
    max_bytes: int = MAX_MODEL_BYTES,
) -> Any:
    """Read what `save` or a `hipjax` command wrote.

    A model that was trained on cropped or rescaled images comes as a `Prepared`, so that it is not
    given raw ones by mistake. A file holds no code, so a model with its own context function needs
    that again as `context`. A file that would unpack to more than `max_bytes` is refused.
    """
    prepared = load_prepared(path, context=context, max_bytes=max_bytes)
    return prepared if prepared.preparation.changes_images else prepared.fitted


def load_prepared(
    path: str | os.PathLike[str],
    *,
    context: Context | None = None,
    max_bytes: int = MAX_MODEL_BYTES,
) -> Prepared:
    """`load`, always with the preparation; one that does nothing if the file has none."""
    content = records.read(path, _KINDS, max_bytes, context)
    return content if isinstance(content, Prepared) else Prepared(content, Preparation())


def _check_mixture(mix: Mixture) -> None:
    check_like(mix, skeleton(mix.design, *mix.filters.shape[-3:]), mix.weights.shape[:-1])


def _check_views(record: Views) -> None:
    *stack, count = record.active.shape
    check_like(record, views.model.skeleton(record.frame, count), tuple(stack))


def _check_detector(record: Detector) -> None:
    check_like(record, detector.skeleton(record.model, len(record.scores)))


def _check_denoiser(record: Denoiser) -> None:
    model, cascade = record
    if not isinstance(model, Model) or not isinstance(cascade, Cascade | None):
        raise ValueError("its denoiser's parts are not a model and a cascade")
    if cascade is not None:
        number: Any = jax.ShapeDtypeStruct((), model.dtype)
        check_like(cascade, Cascade(model, *[number] * 3), cascade.rate.shape[:1])


def _check_hierarchy(record: Hierarchy) -> None:
    own = record.structure
    parts: dict[str, Any] = record.terminals | dict(own.compositions)
    again = declare(parts, scales=own.scales, step=own.lattice.step, focus=own.focus)
    check_like(record, again)


def _check_prepared(record: Prepared) -> None:
    if not isinstance(record.preparation, Preparation):
        raise ValueError("its preparation is not one")


def _check_classifier(clf: Classifier) -> None:
    (classes,) = clf.priors.shape
    shapes = [(), (classes,), (3, classes), (3, classes), (), clf.calibration.memberships.shape[:1]]
    if (
        not isinstance(clf.densities, Model | Views)
        or type(clf.background) is not type(clf.densities)
        or {len(x) for x in jax.tree.leaves(clf.densities)} != {classes}
        or [x.shape for x in clf.calibration] != shapes
        or len(clf.names) not in (0, classes)
    ):
        raise ValueError("its classifier's parts do not fit together")


# A file can name these records and no other code.
_KINDS: records.Kinds = {
    **records.HIP,
    **dict.fromkeys([History, Statistics, Tables, Free, Preparation]),
    **dict.fromkeys([Design, Poses, Calibration, Frame, Units, Cascade]),
    **dict.fromkeys([Child, Composition, Focus, Perturbation, Terminal, Structure, Lattice]),
    **dict.fromkeys([Laws, Histogram]),
    Hierarchy: _check_hierarchy,
    Denoiser: _check_denoiser,
    Prepared: _check_prepared,
    Mixture: _check_mixture,
    Views: _check_views,
    Classifier: _check_classifier,
    Detector: _check_detector,
}
