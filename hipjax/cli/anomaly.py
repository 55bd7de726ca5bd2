"""`hipjax anomaly fit` and `score`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import hipjax as hj
from hipjax.cli import inputs, runtime, say, tables
from hipjax.cli import options as o
from hipjax.limits import MAX_PIXELS

app = Typer(help="Learn from normal images, and find defects.", rich_markup_mode=None)


@app.command()
def fit(
    folder: Annotated[Path, Argument(help="Normal images.")],
    output: o.Output,
    contamination: Annotated[
        float, Option(help="The share of them that may hold unnoticed defects.")
    ] = 0.0,
    crop: o.Crop = None,
    magnitude: o.Magnitude = None,
    gain: o.Gain = False,
    grey: o.Grey = False,
    eight_bit: o.EightBit = False,
    pages: o.Pages = None,
    no_data: o.NoData = None,
    max_pixels: o.MaxPixels = MAX_PIXELS,
    seed: o.Seed = 0,
    force: o.Force = False,
    quiet: o.Quiet = False,
) -> None:
    """Train a detector."""
    runtime.check_output(output, force)
    steps = {"crop": crop, "magnitude": magnitude, "gain": gain, "grey": grey}
    reading = {"eight_bit": eight_bit, "pages": pages, "no_data": no_data}
    files = hj.io.open_folder(folder, **steps, **reading, max_pixels=max_pixels, progress=not quiet)
    key, images = runtime.start(seed), files.images()
    det = hj.anomaly.fit(key, images, contamination=contamination, progress=not quiet)
    hj.save(output, hj.io.Prepared(det, files.preparation))
    if not quiet:
        say(f"wrote {output}, from {len(images)} images")


@app.command()
def score(
    model_file: Annotated[str, Argument(metavar="MODEL", help="What `anomaly fit` wrote.")],
    places: o.Inputs,
    false_alarm: Annotated[
        float, Option(help="The share of normal images to call unusual.")
    ] = 0.05,
    overlays: o.Overlays = None,
    as_csv: o.Csv = False,
    as_json: o.Json = False,
    grey: o.Grey = False,
    eight_bit: o.EightBit = False,
    pages: o.Pages = None,
    no_data: o.NoData = None,
    any_units: o.AnyUnits = False,
    max_pixels: o.MaxPixels = MAX_PIXELS,
    force: o.Force = False,
    quiet: o.Quiet = False,
) -> int:
    """Print how unusual each file is, and where most so."""
    import numpy as np

    from hipjax.anomaly.detector import score_maps
    from hipjax.canvases import ThriftyCanvases

    show, canvases = tables.printer(as_csv, as_json), ThriftyCanvases()
    runtime.start()
    det, preparation = inputs.load(model_file, hj.anomaly.Detector)
    given = {"grey": grey, "eight_bit": eight_bit, "pages": pages, "no_data": no_data}
    files = inputs.files_for(preparation, places, max_pixels, bands=det.model.channels, **given)
    limit, pictures = (
        hj.anomaly.threshold(det, false_alarm),
        runtime.Overlays(overlays, files.paths, force),
    )
    reader, records = (
        inputs.Reader(files, quiet, inputs.units_check(det.model, preparation, any_units)),
        [],
    )
    columns = ["file", "frame", "score", "unusual", "x", "y"]
    for path, frames, maps in reader.answers(lambda images: score_maps(det, images, canvases)):
        for number, (image, scores) in enumerate(zip(frames, maps, strict=True)):
            holes = np.atleast_3d(np.ma.getmaskarray(image)).any(-1)
            y, x = divmod(int(np.where(holes, -np.inf, scores).argmax()), scores.shape[1])
            if not np.isfinite(peak := float(scores[y, x])):
                reader.fail(f"cannot score {path}: it holds huge values. See --no-data.")
                continue
            records.append(
                dict(zip(columns, (path, number, peak, peak > limit, x, y), strict=True))
            )
            if overlays is not None:
                pictures.save(path, number, hj.plot.heat_map(image, scores, limit, "how unusual"))
    show(columns, records)
    return reader.status
