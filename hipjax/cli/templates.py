"""`hipjax templates learn` and `hipjax templates find`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import hipjax as hj
from hipjax.cli import inputs, runtime, say, tables
from hipjax.cli import options as o


def learn(
    folder: Annotated[Path, Argument(help="Patches of one size, each centred on the thing.")],
    output: o.Output,
    count: Annotated[int, Option(min=1, help="How many templates.")] = 16,
    size: Annotated[Any, o.size_option("Their size; by default, 3/4 of the patches'.")] = None,
    background: Annotated[
        Path | None, Option(help="Images that do not hold the thing, to learn against.")
    ] = None,
    figure: Annotated[
        Path | None, Option(help="Also draw the templates and their patches.")
    ] = None,
    crop: o.Crop = None,
    pages: o.Pages = None,
    seed: o.Seed = 0,
    force: o.Force = False,
    quiet: o.Quiet = False,
) -> None:
    """Learn templates from a folder of patches."""
    for path in filter(None, (output, figure)):
        runtime.check_output(path, force)
    # Correlation ignores units, so files of any bit depth may be mixed.
    preparation, key = hj.io.Preparation(grey=True, bands=1, pages=pages), runtime.start(seed)
    files = inputs.files_for(preparation, [folder], crop=crop)
    patches = inputs.alike(files)
    shape, null = patches.shape[1:], None
    if background is not None:
        images = inputs.files_for(preparation, [background]).images()
        null = hj.templates.nulls.natural(key, images, shape)
    size = size or tuple(n - n // 4 for n in shape)
    mix, _ = hj.templates.fit(key, patches, count, size, null, progress=not quiet)
    hj.save(output, hj.io.Prepared(mix, preparation))
    if figure is not None:
        runtime.save_figure(figure, hj.plot.best_patches(mix, patches))
    if not quiet:
        say(f"wrote {output}: {count} templates from {len(patches)} patches")


def find(
    model_file: Annotated[str, Argument(metavar="TEMPLATES", help="What `learn` wrote.")],
    places: o.Inputs,
    count: Annotated[int, Option(min=1, help="The most places in each image.")] = 10,
    threshold: Annotated[float, Option(help="The least log-ratio of a place.")] = 0.0,
    overlays: o.Overlays = None,
    *,
    table: tables.Table,
    reading: o.Opening,
    force: o.Force = False,
    quiet: o.Quiet = False,
) -> int:
    """Print where the templates are in images, best first. x and y are those of the centre."""
    import jax

    runtime.start()
    mix, preparation = inputs.load(model_file, hj.templates.Mixture)
    files = inputs.files_for(preparation, places, grey=True, bands=1, **vars(reading))
    pictures, rows = runtime.Overlays(overlays, files.paths, force), []
    reader = inputs.Reader(files, quiet)
    columns = ["file", "frame", "x", "y", "log_ratio", "template", "scale", "angle"]
    for path, frames in reader:
        for number, image in enumerate(frames):
            found = jax.device_get(hj.templates.find(mix, image, count))
            found = jax.tree.map(lambda x, kept=found.log_ratio > threshold: x[kept], found)
            for y, x, *rest in zip(*(field.tolist() for field in found), strict=True):
                rows.append((path, number, x, y, *rest))
            if overlays is not None:
                pictures.save(path, number, hj.plot.finds(image, found))
    table.show(columns, rows)
    return reader.status
