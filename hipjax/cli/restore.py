"""`hipjax denoise`, `inpaint`, `upscale`, `deblur`, `fuse` and `fit-denoiser`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import hipjax as hj
from hipjax._core.limits import MAX_PIXELS
from hipjax.cli import inputs, runtime, say
from hipjax.cli import options as o

Sigma = Annotated[
    float | None, Option(min=0, help="The noise level, in the file's units. By default, estimated.")
]
Slight = Annotated[float, Option(min=0, help="The level of any noise, in the file's units.")]
Noise = Annotated[Literal["gaussian", "poisson", "speckle"], Option(help="The kind of noise.")]
Factor = Annotated[int, Option(min=1, max=8, help="How many times larger, each way.")]


def denoise(
    file: o.Input,
    output: o.Output,
    sigma: Sigma = None,
    noise: Noise = "gaussian",
    prior: o.Prior = None,
    *,
    reading: o.Opening,
    force: o.Force = False,
) -> None:
    """Remove noise from an image."""
    image = _read(file, output, force, reading)
    result = hj.restore.denoise(image, sigma, noise=noise, **_options(prior))
    hj.io.write(output, result, like=file)


def inpaint(
    file: o.Input,
    output: o.Output,
    mask: Annotated[
        Path | None,
        Option(help="Of the same size: white on black, or a copy with the pixels erased."),
    ] = None,
    sigma: Slight = 0.0,
    prior: o.Prior = None,
    *,
    reading: o.Opening,
    force: o.Force = False,
) -> None:
    """Fill the pixels that are transparent, hold no data, or are white in a mask."""
    from hipjax.data.masks import holes, marked

    image = _read(file, output, force, reading)
    missing = holes(image)
    if mask is not None:
        marks = inputs.one_image(mask, max_pixels=reading.max_pixels)
        if marks.shape[:2] != missing.shape:
            raise ValueError(f"{mask} is {marks.shape[:2]}, but {file} is {missing.shape}")
        missing = missing | marked(marks, image, str(mask))
    if not missing.any():
        raise ValueError(f"no pixel of {file} is missing. Mark some with --mask or --no-data.")
    result = hj.restore.inpaint(image, missing, sigma=sigma, **_options(prior))
    hj.io.write(output, result, like=file)


def upscale(
    file: o.Input,
    output: o.Output,
    factor: Factor = 2,
    sigma: Slight = 0.0,
    prior: o.Prior = None,
    *,
    reading: o.Opening,
    force: o.Force = False,
) -> None:
    """Enlarge an image."""
    image = _read(file, output, force, reading)
    result = hj.restore.upscale(
        image, factor, sigma=sigma, max_pixels=reading.max_pixels, **_options(prior)
    )
    hj.io.write(output, result, like=file)


def deblur(
    file: o.Input,
    output: o.Output,
    kernel: Annotated[Path | None, Option(help="A grey image of a blurred point.")] = None,
    gaussian: Annotated[
        float | None, Option(min=0.1, max=50, help="Or a Gaussian blur's deviation, in pixels.")
    ] = None,
    sigma: Sigma = None,
    prior: o.Prior = None,
    *,
    reading: o.Opening,
    force: o.Force = False,
) -> None:
    """Undo a known blur."""
    import numpy as np

    if kernel is not None and gaussian is None:
        point = np.ma.filled(inputs.one_image(kernel, max_pixels=reading.max_pixels), 0)
    elif gaussian is not None and kernel is None:
        reach = round(4 * gaussian + 0.5)
        point = np.outer(*[np.exp(-0.5 * (np.arange(-reach, reach + 1) / gaussian) ** 2)] * 2)
    else:
        raise ValueError("say what the blur is, with either --kernel or --gaussian")
    image = _read(file, output, force, reading)
    result = hj.restore.deblur(image, point, sigma, **_options(prior))
    hj.io.write(output, result, like=file)


def fuse(
    places: o.Inputs,
    output: o.Output,
    factor: Factor = 1,
    sigma: Sigma = None,
    prior: o.Prior = None,
    *,
    reading: o.Opening,
    force: o.Force = False,
) -> None:
    """Merge shifted frames of one scene into one image, aligned with the first."""
    from hipjax.io.writing import check_suffix

    runtime.check_output(output, force)
    files = hj.io.open_folder(*places, **vars(reading))
    frames = [frame for path in files.paths for frame in files.frames(path)]
    check_suffix(output, frames[0].dtype, (*frames[0].shape, 1)[2])
    runtime.start()
    options = {"sigma": sigma, "prior": inputs.prior(prior), "max_pixels": reading.max_pixels}
    hj.io.write(output, hj.restore.fuse(frames, factor=factor, **options), like=files.paths[0])


def fit_denoiser(
    folder: Annotated[Path, Argument(help="Images of the kind to be restored.")],
    output: o.Output,
    noisy: Annotated[bool, Option("--noisy", help="The images are noisy, not clean.")] = False,
    sigma: Sigma = None,
    noise: Noise = "gaussian",
    steps: Annotated[int, Option(min=1, help="How long to learn from clean images.")] = 20,
    pages: o.Pages = None,
    max_pixels: o.MaxPixels = MAX_PIXELS,
    seed: o.Seed = 0,
    force: o.Force = False,
    quiet: o.Quiet = False,
) -> None:
    """Train a --prior for denoise, inpaint, upscale, deblur and fuse."""
    if not noisy and (sigma is not None or noise != "gaussian"):
        raise ValueError("--sigma and --noise describe the training images, so they need --noisy")
    runtime.check_output(output, force)
    files = hj.io.open_folder(folder, pages=pages, max_pixels=max_pixels, progress=not quiet)
    key, images = runtime.start(seed), files.images()
    if noisy:
        denoiser, _ = hj.restore.fit_noisy(key, images, sigma, noise=noise, progress=not quiet)
    else:
        denoiser, _ = hj.restore.fit(key, images, steps=steps, progress=not quiet)
    hj.save(output, denoiser)
    if not quiet:
        say(f"wrote {output}, from {len(images)} images")


def _options(prior: str | None) -> dict[str, Any]:
    """A file says which of its axes holds the channels."""
    return {"prior": inputs.prior(prior), "channel_axis": True}


def _read(file: Path, output: Path, force: bool, reading: o.Opening) -> Any:
    """The image, once it is known that the result can be written."""
    from hipjax.io.writing import check_suffix

    runtime.check_output(output, force)
    image = inputs.one_image(file, **vars(reading))
    check_suffix(output, image.dtype, (*image.shape, 1)[2])
    runtime.start()
    return image
