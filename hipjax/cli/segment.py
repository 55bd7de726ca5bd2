"""`hipjax segment`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import hipjax as hj
from hipjax.cli import classify, inputs, runtime, tables
from hipjax.cli import options as o


def segment(
    places: o.Inputs,
    output: Annotated[Path, Option("--output", "-o", help="A folder for label maps and overlays.")],
    model: Annotated[
        str | None, Option(help="A classifier of textures, from `classify fit`.")
    ] = None,
    scribbles: Annotated[
        Path | None,
        Option(help="Strokes on the first image, a colour a class, or its whole label image."),
    ] = None,
    regions: Annotated[
        int | None, Option(help="Find this many textures, with no training.")
    ] = None,
    features: o.Features = None,
    *,
    table: tables.Table,
    reading: o.Reading,
    any_units: o.AnyUnits = False,
    seed: o.Seed = 0,
    force: o.Force = False,
    quiet: o.Quiet = False,
) -> int:
    """Label each pixel by its texture, and print each label's share.

    Give one of --model, --scribbles and --regions. A label map is a PNG of the labels.
    """
    import numpy as np

    if sum(x is not None for x in (model, scribbles, regions)) != 1:
        raise ValueError("choose one of --model, --scribbles and --regions")
    key = runtime.start(seed)
    check = None
    if model is not None:
        clf, names, files = classify.opened(model, places, reading, features)
        check = inputs.units_check(*clf.units, files.preparation, any_units)
        files = dataclasses.replace(
            files, preparation=dataclasses.replace(files.preparation, crop=None)
        )
    else:
        files = hj.io.open_folder(*places, **vars(reading))
        names = list(map(str, range(regions or 0)))
    pictures = runtime.Overlays(output, files.paths, force)
    maps = runtime.Overlays(output, files.paths, force, "labels")
    if scribbles is not None:
        strokes, names = hj.segment.scribbles.from_picture(hj.io.read(scribbles))
        first = next(files.frames(files.paths[0]))
        clf = hj.segment.from_scribbles(key, first, strokes, features=features, progress=not quiet)

    def labelled(image: Any) -> np.ndarray:
        if regions is not None:
            return np.asarray(hj.segment.unsupervised(key, image, regions, features=features))
        return np.asarray(hj.segment.label_map(clf, image, any_units=True))

    reader, rows = inputs.Reader(files, quiet, check), []
    columns = ["file", "frame", "label", "class", "share"]
    for path, number, image, labels in reader.each(labelled):
        dtype = np.min_scalar_type(len(names))
        hj.io.write(maps.target(path, number), np.ma.masked_less(labels, 0), dtype=dtype)
        pictures.save(path, number, hj.plot.regions(image, labels, names))
        for label, count in zip(*np.unique(labels[labels >= 0], return_counts=True), strict=True):
            values = path, number, int(label), names[label], float(count / (labels >= 0).sum())
            rows.append(values)
    table.show(columns, rows)
    return reader.status
