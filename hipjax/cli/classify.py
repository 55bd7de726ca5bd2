"""`hipjax classify fit`, `predict` and `detect`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import hipjax as hj
from hipjax.cli import inputs, runtime, say, tables
from hipjax.cli import options as o

ClassifierFile = Annotated[str, Argument(metavar="MODEL", help="What `classify fit` wrote.")]
Reject = Annotated[
    float | None, Option(help="Reject the unknown, at the cost of this share of the known: 0.05.")
]


def fit(
    folder: Annotated[Path, Argument(help="It holds one subfolder for each class.")],
    output: o.Output,
    any_orientation: Annotated[
        bool, Option("--any-orientation", help="Images may be turned by any angle, or flipped.")
    ] = False,
    kind: Annotated[
        Literal["objects", "textures"] | None,
        Option(help="By default, the one that does better on held-out images."),
    ] = None,
    features: o.Features = None,
    *,
    reading: o.Preparing,
    seed: o.Seed = 0,
    force: o.Force = False,
    quiet: o.Quiet = False,
) -> None:
    """Train a classifier."""
    runtime.check_output(output, force)
    images, labels, names, files = hj.io.read_classes(folder, **vars(reading), progress=not quiet)
    if len(names) < 2:
        raise ValueError(f"expected two or more subfolders in {folder}, one for each class")
    key = runtime.start(seed)
    clf = hj.classify.fit(
        key,
        images,
        labels,
        any_orientation,
        kind=kind,
        features=features,
        names=names,
        progress=not quiet,
    )
    hj.save(output, hj.io.Prepared(clf, files.preparation))
    if not quiet:
        say(f"wrote {output}: {len(names)} classes of {clf.kind}, from {len(images)} images")


def predict(
    model_file: ClassifierFile,
    places: o.Inputs,
    reject: Reject = None,
    overlays: o.Overlays = None,
    report: Annotated[
        Path | None,
        Option(help="Draw ROC curves and a confusion matrix. Folder names give the true classes."),
    ] = None,
    features: o.Features = None,
    *,
    table: tables.Table,
    reading: o.Reading,
    any_units: o.AnyUnits = False,
    force: o.Force = False,
    quiet: o.Quiet = False,
) -> int:
    """Print each file's most probable class."""
    import jax
    import numpy as np

    if report is not None:
        runtime.check_output(report, force)
    clf, names, files = opened(model_file, places, reading, features)
    check_units = inputs.units_check(*clf.units, files.preparation, any_units)
    pictures = runtime.Overlays(overlays, files.paths, force)

    def check(image: Any) -> None:
        check_units(image)
        if isinstance(clf.densities, hj.views.Views):
            hj.views.density.prepared(clf.densities.frame, image)

    def predictions(images: list[Any]) -> Any:
        return zip(
            *jax.device_get(hj.classify.predict(clf, images, reject or None, any_units=True)),
            strict=True,
        )

    reader, rows, seen = inputs.Reader(files, quiet, check), [], []
    columns = ["file", "frame", "class", "probability", "membership", "rejected"]
    for path, frames, answers in reader.answers(predictions):
        for number, (label, log_proba, membership) in enumerate(answers):
            if not np.isfinite(membership).all():
                reader.fail(f"cannot classify {path}: it holds huge values. See --no-data.")
                continue
            best = int(log_proba.argmax())
            values = names[best], float(np.exp(log_proba[best])), float(membership[best])
            rows.append((path, number, *values, bool(label < 0)))
            truth = next(
                (names.index(n) for n in reversed(path.absolute().parts[:-1]) if n in names), -1
            )
            seen.append((truth, label, membership))
            if overlays is not None:
                evidence = hj.classify.evidence(clf, frames[number])[..., best]
                title = f"evidence for {names[best]}"
                pictures.save(path, number, hj.plot.heat_map(frames[number], evidence, title=title))
    table.show(columns, rows)
    if report is not None and seen:
        runtime.save_figure(report, _report(names, *map(np.array, zip(*seen, strict=True))))
    return reader.status


def _report(names: list[str], truth: Any, labels: Any, memberships: Any) -> Any:
    from hipjax.plot.panels import Figure

    if (truth < 0).all():
        raise ValueError("--report: no file is in a folder that is named after a class")
    figure = Figure(figsize=(11, 5), layout="constrained")
    left, right = figure.subfigures(1, 2, squeeze=False).ravel()
    hj.plot.confusion(truth[truth >= 0], labels[truth >= 0], names, figure=left)
    drawn = [c for c in range(len(names)) if 0 < (truth == c).mean() < 1][:12]
    hj.plot.roc({names[c]: (truth == c, memberships[:, c]) for c in drawn}, figure=right)
    return figure


def detect(
    model_file: ClassifierFile,
    places: o.Inputs,
    ignore: Annotated[
        list[str] | None, Option(help="A class not to report, such as clutter.")
    ] = None,
    probability: Annotated[float, Option(min=0, max=1, help="The least that is reported.")] = 0.5,
    reject: Reject = 0.02,
    overlays: o.Overlays = None,
    features: o.Features = None,
    *,
    table: tables.Table,
    reading: o.Reading,
    any_units: o.AnyUnits = False,
    force: o.Force = False,
    quiet: o.Quiet = False,
) -> int:
    """Slide a classifier over scenes, and print boxes. x and y are those of the top left corner."""
    clf, names, files = opened(model_file, places, reading, features)
    check_units = inputs.units_check(*clf.units, files.preparation, any_units)
    if unknown := set(ignore or ()) - set(names):
        raise ValueError(f"--ignore: expected some of {names}, got {sorted(unknown)}")
    # Training saw one chip at a time, so gain and magnitude are applied to each window.
    steps = files.preparation
    each = hj.io.Preparation(magnitude=steps.magnitude, gain=steps.gain)
    whole = dataclasses.replace(steps, crop=None, magnitude=None, gain=False)
    options: dict[str, Any] = {
        "ignore": [names.index(name) for name in ignore or ()],
        "least_probability": probability,
        "false_rejection": reject or None,
        "any_units": True,
        "size": steps.crop and (steps.crop, steps.crop),
        "prepare": each if each.changes_units else None,
    }
    reader = inputs.Reader(
        dataclasses.replace(files, preparation=whole),
        quiet,
        None if steps.changes_units else check_units,
    )
    pictures, rows = runtime.Overlays(overlays, files.paths, force), []
    columns = ["file", "frame", "x", "y", "width", "height", "class", "probability", "membership"]
    for path, number, scene, found in reader.each(lambda x: hj.classify.detect(clf, x, **options)):
        for y, x, height, width, label, *rest in zip(*(f.tolist() for f in found), strict=True):
            values = path, number, x, y, width, height, names[label], *rest
            rows.append(values)
        if overlays is not None:
            pictures.save(path, number, hj.plot.detections(scene, found, names))
    table.show(columns, rows)
    return reader.status


def opened(
    model_file: str, places: list[Path], reading: o.Reading, features: str | None
) -> tuple[hj.classify.Classifier, list[str], hj.io.Files]:
    """A classifier, its classes' names, and the files as it needs them."""
    runtime.start()
    clf, preparation = inputs.load(model_file, hj.classify.Classifier, features=features)
    files = inputs.files_for(preparation, places, bands=clf.channels or 1, **vars(reading))
    return clf, list(clf.names or map(str, range(len(clf.priors)))), files
