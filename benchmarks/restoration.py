"""Restoration and compression. Run it as `python -m benchmarks.restoration`."""

import argparse
import csv
import resource
import time
from pathlib import Path

import imagecodecs
import jax
import numpy as np
from matplotlib.figure import Figure
from skimage import color, restoration
from skimage import data as samples

import hipjax as hj
from benchmarks import degradations as d
from benchmarks.timing import describe_machine, in_fresh_process, race
from hipjax import restore

KEY = jax.random.key(0)


def folder(data, name):
    return [hj.io.read(path).astype(np.float32) for path in hj.io.find(data / "restoration" / name)]


def row(name, estimates, cleans, border=0):
    values = [d.psnr(np.asarray(x), y, border) for x, y in zip(estimates, cleans, strict=True)]
    print(f"| {name} | {np.mean(values):.2f} |", flush=True)


def denoising(data):
    """BM3D, being slow, gets every sixth image."""
    import bm3d

    cleans, rng = folder(data, "BSD68"), np.random.default_rng(0)
    for sigma in (15, 25, 50):
        noisy = [(x + sigma * rng.normal(size=x.shape)).astype(np.float32) for x in cleans]
        row(f"sigma {sigma}", ours := [restore.denoise(x, sigma) for x in noisy], cleans)
        row("  estimated", map(restore.denoise, noisy), cleans)
        if sigma == 25:
            row("  every sixth", ours[::6], cleans[::6])
            row("  BM3D", (255 * bm3d.bm3d(x / 255, sigma / 255) for x in noisy[::6]), cleans[::6])


def speed(data):
    import bm3d

    image = folder(data, "BSD68")[0] + np.random.default_rng(0).normal(0, 25, (481, 321))
    image, jitted = image.astype(np.float32), jax.jit(restore.denoise)
    mapped = jax.jit(jax.vmap(restore.denoise, (0, None)))
    calls = {
        "denoise": lambda: restore.denoise(image, 25.0),
        "denoise, under jit": lambda: jitted(image, 25.0),
        "two, under jit and vmap": lambda: mapped(np.stack([image] * 2), 25.0),
        "a new size": lambda: restore.denoise(image[:-30, :-7], 25.0),
        "inpaint": lambda: restore.inpaint(image, image % 2 < 1),
        "bm3d": lambda: bm3d.bm3d(image / 255, 25 / 255),
    }
    first, times = race(calls, rounds=2)
    for name in calls:
        ratio = times["bm3d"] / times[name]
        print(f"| {name} | {first[name]:.1f} s | {times[name]:.2f} s | {ratio:.1f}x |")


def problems(data):
    cleans, rng = folder(data, "Set12"), np.random.default_rng(0)
    holes = [rng.random(x.shape) < 0.5 for x in cleans]
    row("inpaint", map(restore.inpaint, cleans, holes, strict=True), cleans)
    row("  biharmonic", map(restoration.inpaint_biharmonic, cleans, holes, strict=True), cleans)
    for factor in (2, 3, 4):
        luma = [color.rgb2ycbcr(x / 255)[..., 0].round() for x in folder(data, "Set5")]
        luma = [x[: len(x) // factor * factor, : x.shape[1] // factor * factor] for x in luma]
        small = [d.bicubic(x, 1 / factor) for x in luma]
        row(f"upscale {factor}", (restore.upscale(x, factor) for x in small), luma, factor)
        row("  bicubic", (d.bicubic(x, factor) for x in small), luma, factor)
    cleans = [x for x in cleans if len(x) == 256]
    for name, kernel in d.kernels().items():
        blurred = [d.blurred(rng, x, kernel, 2.55) for x in cleans]
        row(f"deblur, {name}", (restore.deblur(x, kernel) for x in blurred), cleans)
        row("  Wiener", map(d.best_wiener, blurred, [kernel] * 7, cleans, strict=True), cleans)
    frames = [d.frames(rng, x, 10) for x in cleans]
    row("fuse", (restore.fuse(x, factor=2) for x in frames), cleans)
    row("  shift-and-add", map(d.shift_and_add, frames), cleans)
    inside = []
    for clean, missing in list(zip(cleans, holes, strict=False))[:3]:
        mean, std = restore.uncertainty(KEY, restore.inpaint, clean, missing)
        inside.append(np.mean((abs(mean - clean) < 2 * std)[missing]))
    print(f"inpainted pixels within two standard deviations of the mean: {np.mean(inside):.2f}")


def own_denoisers(_):
    """The top of a photograph of bricks teaches, and its bottom is denoised."""
    brick, rng = samples.brick().astype(np.float32), np.random.default_rng(0)
    noisy, options = brick + np.float32(rng.normal(0, 25, brick.shape)), {"progress": False}
    priors = {
        "packaged": None,
        "fit": restore.fit(KEY, [brick[:384]], **options)[0],
        "fit_noisy": restore.fit_noisy(KEY, [noisy[:384]], **options)[0],
        "a Model": hj.fit(KEY, [brick[:384]], **options)[0],
    }
    for name, prior in priors.items():
        row(name, [restore.denoise(noisy[384:], 25, prior=prior)], [brick[384:]])


def _huge(task):
    image = np.resize(np.tile(samples.astronaut(), (1, 12, 1))[:, :6000], (4000, 6000, 3))
    start = time.perf_counter()
    if task == "denoise":
        restore.denoise(image, 10.0).block_until_ready()
    else:  # The steps all take the same memory.
        restore.deblur(image, d.kernels()["Gaussian"], 2.0, steps=2).block_until_ready()
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def memory(_):
    for task in ("denoise", "deblur"):
        print(
            "| {}, 24 megapixels of colour | {:.0f} s | {:.1f} GB |".format(
                task, *in_fresh_process(_huge, task)
            )
        )


def _coded(name, images, prior=None):
    hj.codec.decompress(hj.codec.compress(images[0], prior=prior), prior=prior)
    start, streams = time.perf_counter(), [hj.codec.compress(x, prior=prior) for x in images]
    middle = time.perf_counter()
    for stream, image in list(zip(streams, images, strict=True))[::5]:
        np.testing.assert_array_equal(hj.codec.decompress(stream, prior=prior), image)
    pixels = [x.shape[0] * x.shape[1] / 1e6 for x in images]
    rates = sum(pixels) / (middle - start), sum(pixels[::5]) / (time.perf_counter() - middle)
    rivals = [imagecodecs.jpegxl_encode(x, lossless=True, effort=7) for x in images]
    ours, theirs = (8 * sum(map(len, x)) / sum(y.size for y in images) for x in (streams, rivals))
    print(f"| {name} | {ours:.3f} | {theirs:.3f} | {ours / theirs - 1:+.1%} |", end=" ")
    print("{:.2f} | {:.2f} |".format(*rates), flush=True)


def compression(data):
    paths = hj.io.find(data / "bsds500" / "val")
    _coded("BSDS val, grey", [hj.io.Preparation(grey=True)(hj.io.read(path)) for path in paths])
    _coded("every tenth, colour", [hj.io.read(path) for path in paths[::10]])


def own_prior(data):
    with (data / "mstar" / "index.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["rows"] == "128"]
    train, test = (
        [hj.io.read(data / "mstar" / row["file"]) for row in rows if row["split"] == split]
        for split in ("train", "test")
    )
    _coded("MSTAR, packaged prior", test[::30])
    _coded("MSTAR, own prior", test[::30], hj.fit(KEY, np.stack(train[::6]), progress=False)[0])


def pictures(_):
    rng, clean = np.random.default_rng(0), samples.astronaut()[30:222, 130:322].astype(np.float32)
    noisy, holes = clean + rng.normal(0, 30, clean.shape), rng.random((192, 192)) < 0.7
    small, kernel = (
        np.dstack([d.bicubic(x, 1 / 3) for x in clean.T.swapaxes(1, 2)]),
        d.kernels()["motion"],
    )
    blurred = np.dstack([d.blurred(rng, x, kernel, 2) for x in np.moveaxis(clean, -1, 0)])
    frames = np.stack([d.frames(rng, x, 15) for x in np.moveaxis(clean, -1, 0)], -1)
    pairs = {
        "denoise": (noisy, restore.denoise(noisy)),
        "inpaint": (clean * ~holes[..., None], restore.inpaint(clean, holes)),
        "upscale 3": (small, restore.upscale(small, 3)),
        "deblur": (blurred, restore.deblur(blurred, kernel)),
        "fuse 4 frames": (frames[0], restore.fuse(frames, factor=2)),
        "compress, max error 4": (
            clean,
            hj.codec.decompress(hj.codec.compress(clean.astype(np.uint8), max_error=4)),
        ),
    }
    figure = Figure(figsize=(12, 4.3), layout="constrained")
    for axes, (name, pair) in zip(figure.subplots(2, 6).T, pairs.items(), strict=True):
        axes[0].set_title(name)
        for axis, image in zip(axes, pair, strict=True):
            axis.imshow(np.clip(image / 255, 0, 1), interpolation="nearest")
            axis.set_axis_off()
    figure.savefig(
        Path(__file__).parents[1] / "docs" / "restoration.jpg", dpi=100, pil_kwargs={"quality": 92}
    )


PARTS = {
    f.__name__: f
    for f in (denoising, speed, problems, own_denoisers, memory, compression, own_prior, pictures)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    print(describe_machine())
    for name in arguments.only:
        PARTS[name](arguments.data)
