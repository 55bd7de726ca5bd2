"""`hipjax compress` and `hipjax decompress`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import hipjax as hj
from hipjax._core.atomic import replacing
from hipjax._core.limits import MAX_PIXELS
from hipjax.cli import inputs, runtime, say
from hipjax.cli import options as o


def compress(
    file: o.Input,
    output: o.Output,
    max_error: Annotated[
        int, Option(min=0, help="How far any value may be off. 0 is lossless.")
    ] = 0,
    prior: o.Prior = None,
    pages: o.Pages = None,
    max_pixels: o.MaxPixels = MAX_PIXELS,
    force: o.Force = False,
    quiet: o.Quiet = False,
) -> None:
    """Compress an image's pixels. Its metadata, such as EXIF or georeferencing, is not kept."""
    import numpy as np

    runtime.check_output(output, force)
    image = inputs.one_image(file, pages=pages, max_pixels=max_pixels, opaque_only=True)
    if np.ma.is_masked(image):
        raise ValueError(f"cannot compress {file}: its transparency or no-data marks would be lost")
    if image.dtype.kind == "f":
        raise ValueError(f"cannot compress {file}: it holds floats, and the codec takes integers")
    data = hj.codec.compress(
        image,
        prior=inputs.prior(prior, may_denoise=False),
        max_error=max_error,
        max_pixels=max_pixels,
    )
    with replacing(output) as stream:
        stream.write(data)
    if not quiet:
        say(f"wrote {output}: {len(data):,} bytes, {8 * len(data) / image.size:.3f} bits a value")


def decompress(
    file: Annotated[Path, Argument(help="What `compress` wrote.")],
    output: o.Output,
    prior: o.Prior = None,
    max_pixels: o.MaxPixels = MAX_PIXELS,
    force: o.Force = False,
) -> None:
    """Write a compressed image in the format that the output's suffix names."""
    runtime.check_output(output, force)
    own = inputs.prior(prior, may_denoise=False)
    try:
        image = hj.codec.decompress(file.read_bytes(), prior=own, max_pixels=max_pixels)
    except ValueError as error:
        raise ValueError(f"cannot decompress {file}: {error}") from error
    hj.io.write(output, image)
