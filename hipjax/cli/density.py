"""`hipjax score` and `hipjax sample`."""

from __future__ import annotations

import math
from typing import Annotated, Any

from typer import Option

import hipjax as hj
from hipjax._core.limits import MAX_PIXELS
from hipjax.cli import inputs, runtime, say, tables
from hipjax.cli import options as o


def score(
    model_file: o.ModelFile,
    places: o.Inputs,
    *,
    table: tables.Table,
    reading: o.Reading,
    any_units: o.AnyUnits = False,
    seed: o.Seed = 0,
    quiet: o.Quiet = False,
) -> int:
    """Print how many bits a model spends on each value of each file; fewer is more probable.

    For integer files this bounds the length of a lossless code. For floats, or after --gain or
    --magnitude, it is a density of the prepared values, and may be negative.
    """
    import numpy as np

    from hipjax.data.inputs import prepare
    from hipjax.hip.density import bits_of

    key = runtime.start(seed)
    model, preparation = inputs.load(model_file, hj.Model)
    files = inputs.files_for(preparation, places, bands=model.channels, **vars(reading))
    reader = inputs.Reader(
        files, quiet, inputs.units_check(model.offset, model.scale, preparation, any_units)
    )

    channels = model.config.channels

    def bits(images: list[Any]) -> Any:
        images = [image if channels is None else np.ma.atleast_3d(image) for image in images]
        return bits_of(key, model, prepare(images, channels)).tolist()

    rows = []
    for path, frames, answers in reader.answers(bits):
        counts = [int(np.ma.count(frame)) for frame in frames]
        if math.isfinite(mean := float(np.average(answers, weights=counts))):
            rows.append((path, mean, *frames[0].shape[:2], len(frames)))
        else:
            reader.fail(f"cannot score {path}: too few of its pixels hold data, or they are huge")
    if rows or table.as_csv or table.as_json:
        table.show(["file", "bits_per_dim", "height", "width", "frames"], rows)
    return reader.status


def sample(
    model_file: o.ModelFile,
    output: o.Output,
    size: Annotated[Any, o.size_option("The size of each image.")] = "256x256",
    count: Annotated[int, Option(min=1, help="With more than one, the files are numbered.")] = 1,
    max_pixels: o.MaxPixels = MAX_PIXELS,
    seed: o.Seed = 0,
    force: o.Force = False,
) -> None:
    """Draw images from a model, at the bit depth that it was trained on, and print their names.

    Float samples keep their values in .tif and .npy, and are stretched to 8 bits in other formats.
    """
    import jax
    import numpy as np

    from hipjax.io.writing import check_suffix

    if math.prod(size) > max_pixels:
        raise ValueError(f"--size: {size[0]}x{size[1]} is over the limit. Raise --max-pixels.")
    numbered = (f"{output.stem}-{i + 1:0{len(str(count))}}" for i in range(count))
    paths = [output] if count == 1 else [output.with_stem(stem) for stem in numbered]
    for path in paths:
        runtime.check_output(path, force)
    key = runtime.start(seed)
    model, preparation = inputs.load(model_file, hj.Model)
    is_float = preparation.changes_units or preparation.dtype in (None, "float")
    stretch = is_float and output.suffix.lower() not in (".tif", ".tiff", ".npy")
    dtype = np.dtype("uint8" if stretch else "float32" if is_float else preparation.dtype)
    check_suffix(output, dtype, model.channels)
    if stretch:
        say("the samples are floats, stretched here to 8 bits. A .tif would keep their values.")
    shape = size if model.config.channels is None else (*size, model.channels)
    for number, path in enumerate(paths):
        image = np.asarray(hj.sample(jax.random.fold_in(key, number), model, shape))
        if stretch:
            image = np.interp(image, np.percentile(image, [0.5, 99.5]), [0, 255])
        hj.io.write(path, image, dtype=dtype)
        print(path)
