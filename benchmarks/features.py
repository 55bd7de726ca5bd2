"""Every public feature through every interface: `python -m benchmarks [FEATURE...]`.

Each feature runs in a fresh process, on synthetic images, and so does its command.
"""

import argparse
import functools
import resource
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import hipjax as hj
from benchmarks import commands, speed
from benchmarks.timing import describe_machine, in_fresh_process, seconds
from hipjax.compose import Child, Composition

KEY = functools.partial(jax.random.key, 0)
SMALL, ODD, LARGE = (64, 64), (321, 481), (768, 1024)
KERNEL = np.ones((5, 5)) / 25


class Feature(NamedTuple):
    """`call(fitted, image)`, and what else applies to it. A command gets the image's file last."""

    fitted: str | None
    call: Callable
    command: str | None = None
    peer: Callable | None = None
    has_gradient: bool = False
    traces: bool = True


def bm3d(image):
    import bm3d

    return bm3d.bm3d(image / 255, 10 / 255)


def biharmonic(image):
    from skimage.restoration import inpaint_biharmonic

    return inpaint_biharmonic(image, image % 2 == 0)


def wiener(image):
    from skimage.restoration import wiener

    return wiener(image / 255, KERNEL, 0.01)


def jpeg_xl(image):
    from imagecodecs import jpegxl_encode

    return jpegxl_encode(image.astype(np.uint8), lossless=True, effort=7)


def opencv(image):
    import cv2

    return [
        cv2.matchTemplate(image, image[n : n + 10, :10], cv2.TM_CCOEFF_NORMED) for n in range(16)
    ]


FEATURES = {
    "log_prob": Feature("model", hj.log_prob, "score {}", has_gradient=True),
    "em_step": Feature("model", lambda model, x: hj.em_step(model, x[None])),
    "posterior": Feature("model", hj.posterior),
    "sample": Feature("model", lambda model, x: hj.sample(KEY(), model, x.shape)),
    "templates.scan": Feature("mixture", hj.templates.scan, "templates find {}", opencv),
    "classify.log_proba": Feature("classifier", hj.classify.log_proba, "classify predict {}"),
    "segment.label_map": Feature("classifier", hj.segment.label_map),
    "anomaly.score_map": Feature("detector", hj.anomaly.score_map, "anomaly score {}"),
    "denoise": Feature(None, lambda _, x: hj.restore.denoise(x, 10), "denoise -o {}.png", bm3d),
    "inpaint": Feature(
        None,
        lambda _, x: hj.restore.inpaint(x, x % 2 == 0),
        "inpaint --no-data 128 -o {}.png",
        biharmonic,
    ),
    "deblur": Feature(
        None, lambda _, x: hj.restore.deblur(x, KERNEL, 2), "deblur --gaussian 1 -o {}.png", wiener
    ),
    "upscale": Feature(None, lambda _, x: hj.restore.upscale(x[::2, ::2], 2)),
    "fuse": Feature(None, lambda _, x: hj.restore.fuse([x[::2, ::2]] * 4, factor=2)),
    "compress": Feature(
        None,
        lambda _, x: hj.codec.compress(np.uint8(x)),
        "compress -o {}.hipz",
        jpeg_xl,
        traces=False,
    ),
    "compose.parse": Feature("hierarchy", hj.compose.parse),
}


def fit_all(work):
    images, options = speed.pictures((12, 64, 64)), {"progress": False}
    images[6:] = images[6:] // 2 + 64
    poses = hj.templates.Poses(down=(-1, 0, 1))
    mixture = hj.templates.fit(
        KEY(), images[:, :48, :48].reshape(-1, 12, 12), poses=poses, **options
    )[0]
    pair = Composition([["spot", Child("spot", (-4, 4), (10, 20))]])
    fitted = {
        "model": speed.workload()[0],
        "mixture": mixture,
        "classifier": hj.classify.fit(
            KEY(), images, np.arange(12) // 6, kind="textures", **options
        ),
        "detector": hj.anomaly.fit(KEY(), images, **options),
        "hierarchy": hj.compose.declare({"spot": mixture, "pair": pair}),
    }
    for name, value in fitted.items():
        hj.save(work / name, value)


def _timed(call):
    """The first call's seconds, and the least of up to five more; one if it is slow."""
    first, later = seconds(call), [seconds(call)]
    later += [seconds(call) for _ in range(4 if later[0] < 0.3 else 0)]
    return first, min(later)


def measure(name, work):
    feature = FEATURES[name]
    call, fitted = feature.call, feature.fitted and hj.load(work / feature.fitted)
    small, odd, large = (np.float32(speed.pictures((1, *x))[0]) for x in (SMALL, ODD, LARGE))
    first, usual = _timed(lambda: call(fitted, odd))
    cells = [
        f"{first:.1f}",
        *(
            f"{1e3 * x:.3g}" if x < 1 else f"{1e3 * x:.0f}"
            for x in (
                _timed(lambda: call(fitted, small))[1],
                usual,
                _timed(lambda: call(fitted, large))[1],
            )
        ),
    ]
    cells.append(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f}")
    mapped, gradient = jax.jit(jax.vmap(call, (None, 0))), jax.jit(jax.grad(call, 1))
    others = [
        feature.traces and (2, lambda: mapped(fitted, np.stack([odd] * 2))),
        feature.has_gradient and (1, lambda: gradient(fitted, odd)),
        feature.peer and (1, lambda: feature.peer(odd)),
    ]
    return cells + [f"{_timed(x[1])[1] / x[0] / usual:.2g}" if x else "" for x in others]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", default=[*FEATURES, "peers"], metavar="FEATURE")
    names = parser.parse_args().features
    print(describe_machine())
    print("| feature | first call, s | small, ms | odd, ms | large, ms | peak GiB ", end="")
    print("| jit(vmap) | grad | peer | command, s |\n" + "|---" * 10 + "|")
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(fit_all, work := Path(folder))
        hj.io.write(work / "odd.png", speed.pictures((1, *ODD))[0])
        for name in (name for name in names if name != "peers"):
            cells, (fitted, _, command, *_) = in_fresh_process(measure, name, work), FEATURES[name]
            words = [word.format(work / (fitted or name)) for word in (command or "").split()]
            cells.append(
                f"{commands.timed(*words, work / 'odd.png', cache=work / f'{name}.cache')[1]:.1f}"
                if words
                else ""
            )
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if "peers" in names:
        speed.against_peers()
        speed.variants()
