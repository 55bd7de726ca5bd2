"""`hipjax anomaly fit` and `score`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import hipjax as hj
from hipjax.cli import inputs, runtime, say, tables
from hipjax.cli import options as o


def fit(
    folder: Annotated[
        Path, Argument(help="Normal images, or an MVTec folder that holds train/good.")
    ],
    output: o.Output,
    contamination: Annotated[
        float, Option(help="The share of them that may hold unnoticed defects.")
    ] = 0.0,
    features: o.Features = None,
    *,
    reading: o.Preparing,
    seed: o.Seed = 0,
    force: o.Force = False,
    quiet: o.Quiet = False,
) -> None:
    """Train a detector."""
    runtime.check_output(output, force)
    files = hj.io.open_folder(
        hj.io.folders.normal_part(folder), **vars(reading), progress=not quiet
    )
    key, images = runtime.start(seed), files.images()
    det = hj.anomaly.fit(
        key, images, features=features, contamination=contamination, progress=not quiet
    )
    hj.save(output, hj.io.Prepared(det, files.preparation))
    if not quiet:
        say(f"wrote {output}, from {len(images)} images")


def score(
    model_file: Annotated[str, Argument(metavar="MODEL", help="What `anomaly fit` wrote.")],
    places: o.Inputs,
    false_alarm: Annotated[
        float, Option(help="The share of normal images to call unusual.")
    ] = 0.05,
    overlays: o.Overlays = None,
    features: o.Features = None,
    *,
    table: tables.Table,
    reading: o.Reading,
    any_units: o.AnyUnits = False,
    force: o.Force = False,
    quiet: o.Quiet = False,
) -> int:
    """Print how unusual each file is, and where most so."""
    import jax
    import numpy as np

    from hipjax.anomaly.version1 import WindowDetector
    from hipjax.data.masks import holes

    runtime.start()
    det, preparation = inputs.load(
        model_file, hj.anomaly.Detector, WindowDetector, features=features
    )
    units = det.extractor if isinstance(det, hj.anomaly.Detector) else det.model
    places = [hj.io.folders.scored_part(place) for place in places]
    files = inputs.files_for(preparation, places, bands=len(units.offset), **vars(reading))
    limit = float(hj.anomaly.threshold(det, false_alarm))
    pictures, rows = runtime.Overlays(overlays, files.paths, force), []
    reader = inputs.Reader(
        files, quiet, inputs.units_check(units.offset, units.scale, preparation, any_units)
    )
    columns = ["file", "frame", "score", "unusual", "x", "y"]
    for path, frames, maps in reader.answers(
        lambda images: jax.device_get(hj.anomaly.score_map(det, images, any_units=True))
    ):
        for number, (image, scores) in enumerate(zip(frames, maps, strict=True)):
            y, x = divmod(int(np.where(holes(image), -np.inf, scores).argmax()), scores.shape[1])
            if not np.isfinite(peak := float(scores[y, x])):
                reader.fail(f"cannot score {path}: it holds huge values. See --no-data.")
                continue
            rows.append((path, number, peak, peak > limit, x, y))
            if overlays is not None:
                pictures.save(path, number, hj.plot.heat_map(image, scores, limit, "how unusual"))
    table.show(columns, rows)
    return reader.status
