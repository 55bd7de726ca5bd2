"""All that a model file can name.

The tags and the stored names of fields are fixed for ever. A field that is added needs a default,
and one whose meaning changes needs a new tag.
"""

import dataclasses
import functools
from typing import Any

import jax

from hipjax import views
from hipjax._core.poses import Poses
from hipjax._core.records import Record, Schema, check_like
from hipjax._core.status import Info
from hipjax.anomaly import version1
from hipjax.anomaly.detector import Detector
from hipjax.anomaly.scanning import PLACES, Usual
from hipjax.anomaly.version1 import WindowDetector
from hipjax.classify.calibration import Calibration
from hipjax.classify.classifier import Classifier
from hipjax.compose import Child, Composition, Focus, Hierarchy, Perturbation, Terminal, declare
from hipjax.compose.attributes import Laws
from hipjax.compose.hierarchy import Structure
from hipjax.compose.terminals import Lattice
from hipjax.conditional import Histogram
from hipjax.data.batch import Batch
from hipjax.features import trees
from hipjax.features.extractor import Extractor, Features, restored
from hipjax.features.pooled import Gaussians, Pooled
from hipjax.hip.free import Free
from hipjax.hip.model import Model, Tables
from hipjax.hip.statistics import Statistics, TabledStatistics
from hipjax.io.preparation import Preparation, Prepared
from hipjax.priors.schema import HIP
from hipjax.restore.denoiser import Cascade, Denoiser
from hipjax.templates.contrasting import Contrast
from hipjax.templates.mixture import Design, Mixture, skeleton
from hipjax.train.loop import History
from hipjax.views.model import Frame, Units, Views


def _check_mixture(mix: Mixture) -> None:
    check_like(
        dataclasses.replace(mix, background=None),
        skeleton(mix.design, *mix.filters.shape[-3:]),
        mix.weights.shape[:-1],
    )
    if mix.background is not None and mix.background.shape[-2:] != mix.design.patch:
        raise ValueError("its mixture's null patches are of another size")


def _check_views(record: Views) -> None:
    *stack, count = record.active.shape
    check_like(record, views.model.skeleton(record.frame, count), tuple(stack))


def _check_window_detector(record: WindowDetector) -> None:
    check_like(record, version1.skeleton(record.model, len(record.scores)))


def _check_extractor(record: Extractor) -> None:
    if {record.offset.shape, record.scale.shape} != {(record.channels or 1,)}:
        raise ValueError("its units are not one for each channel")


def _check_detector(record: Detector) -> None:
    depths, components = zip(*(x.projection.shape for x in record.levels), strict=True)
    check_like(record.levels, trees.skeleton(depths, len(record.levels[0].means), components))
    places = 3, PLACES, PLACES
    shapes = [x.shape for x in record.usual], record.scores.ndim, type(record.extractor)
    if shapes != ([(2,), (2,), (2,), places, places, (), ()], 1, Extractor):
        raise ValueError("its detector's parts do not fit together")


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


def _check_pooled(record: Pooled) -> None:
    count, depth = record.gaussians.means.shape
    shapes = [(depth,), (depth, depth), (count, depth), (count,), ()]
    if [x.shape for x in record.gaussians] != shapes or not isinstance(record.extractor, Extractor):
        raise ValueError("its Gaussians' parts do not fit together")


def _check_classifier(clf: Classifier) -> None:
    (classes,) = clf.priors.shape
    shapes = [(), (classes,), (3, classes), (3, classes), (), clf.calibration.memberships.shape[:1]]
    if (
        not (isinstance(clf.densities, Model | Views) or (clf.densities is None and clf.pooled))
        or not (clf.pooled is None or clf.pooled.gaussians.variances.shape == (classes + 1,))
        or type(clf.background) is not type(clf.densities)
        or {len(x) for x in jax.tree.leaves(clf.densities)} - {classes}
        or [x.shape for x in clf.calibration] != shapes
        or len(clf.names) not in (0, classes)
    ):
        raise ValueError("its classifier's parts do not fit together")


_STATISTICS = "moments sites counts expected coarsest log_likelihood values"

_RECORDS = {
    "Batch": Record(Batch, "images sizes missing weights"),
    "Info": Record(Info, "objective status starved"),
    "History": Record(
        History,
        "objective phase status starved plan afresh position memory=phase_state",
        build=lambda phase, **fields: History(stage=phase, **fields),
    ),
    "Statistics": Record(TabledStatistics, _STATISTICS),
    "Statistics2": Record(Statistics, _STATISTICS),
    "Tables": Record(Tables, "transitions mixing scale_weights"),
    "Free": Record(Free, "parameters fixed"),
    "Preparation": Record(
        Preparation, "pages no_data grey eight_bit dtype bands crop magnitude gain"
    ),
    "Prepared": Record(Prepared, "fitted preparation", _check_prepared),
    "Poses": Record(Poses, "down across scales angles"),
    "Design": Record(Design, "patch poses law coarse fine"),
    "Mixture": Record(
        Mixture,
        "design filters templates weights strengths inflation centres background",
        _check_mixture,
    ),
    "Contrast": Record(Contrast, "mixture clutter offset"),
    "Frame": Record(Frame, "size channels reach turns depth"),
    "Units": Record(Units, "centre pixel_unit detail_unit"),
    "Views": Record(
        Views,
        "frame units means log_spread=log_std detail_log_spread=detail_log_std active",
        _check_views,
    ),
    "Calibration": Record(
        Calibration, "heat=temperature_slope bias usual=mean spread=std ordinary memberships"
    ),
    "Classifier": Record(
        Classifier, "densities background priors calibration names pooled", _check_classifier
    ),
    "Pooled": Record(Pooled, "extractor gaussians", _check_pooled),
    "ClassGaussians": Record(Gaussians, "centre whitening means variances pixels"),
    "Detector": Record(
        WindowDetector,
        "model whitening usual=mean spread=std totals total_whitening scores",
        _check_window_detector,
    ),
    "Extractor": Record(Extractor, "offset scale name identity channels", _check_extractor),
    "FeatureLevel": Record(trees.Level, "centre projection precision means whitening transition"),
    "Usual": Record(Usual, "median spread edge mean std sites growth"),
    "Detector2": Record(Detector, "extractor levels usual scores", _check_detector),
    "Cascade": Record(Cascade, "models log_gain rate keep"),
    "Denoiser": Record(Denoiser, "model cascade", _check_denoiser),
    "Child": Record(Child, "part down across size beside"),
    "Composition": Record(Composition, "alternatives perturbations"),
    "Focus": Record(Focus, "terminal size reach skip"),
    "Perturbation": Record(Perturbation, "kind children"),
    "Terminal": Record(Terminal, "mixture clutter offset features box overlap labels"),
    "Lattice": Record(Lattice, "cell step"),
    "Structure": Record(Structure, "parts compositions objects lattice scales focus"),
    "Histogram": Record(Histogram, "low width probabilities"),
    "Laws": Record(Laws, "composed null"),
    "Hierarchy": Record(
        Hierarchy, "structure terminals log_rates choices laws log_masses", _check_hierarchy
    ),
}
SCHEMA = Schema({**HIP.records, **_RECORDS}, HIP.functions)


def with_features(features: Features) -> Schema:
    """`SCHEMA` for reading, with the function or weights that a file names but does not hold."""
    extractor = _RECORDS["Extractor"]._replace(build=functools.partial(restored, features))
    return SCHEMA._replace(records={**SCHEMA.records, "Extractor": extractor})
