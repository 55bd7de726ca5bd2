"""Every public feature through every interface: `python -m benchmarks [FEATURE...]`.

Each feature runs in a fresh process, on synthetic images, and so does its command.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import hipjax as hj
from benchmarks import commands, speed
from benchmarks.timing import describe_machine, in_fresh_process, least_seconds, peak_gib, seconds
from hipjax.compose import Child, Composition

KEY = functools.partial(jax.random.key, 0)
SMALL, ODD, LARGE = (64, 64), (321, 481), (1015, 1521)
"""The large size has ten times the pixels of the odd one."""

QUIET = {"progress": False}
KERNEL = np.ones((5, 5)) / 25


class Feature(NamedTuple):
    """`call(fitted, image)`, and what else applies. `prepare` makes the input from the image."""

    fitted: str | None
    call: Callable
    command: str | None = None
    peer: Callable | None = None
    has_gradient: bool = False
    traces: bool = True
    prepare: Callable = np.asarray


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


def pieces(image, side):
    """As many whole squares as the image's pixels would fill."""
    rows = np.concatenate(
        [image[:, x : x + side] for x in range(0, image.shape[1] - side + 1, side)]
    )
    return np.resize(rows, (image.size // side**2, side, side))


def two_classes(image):
    images = pieces(image, 32)
    images[::2] /= 2
    return images, np.arange(len(images)) % 2


def host(call, command=None, peer=None, prepare=np.asarray):
    return Feature(None, lambda _, x: call(x), command, peer, traces=False, prepare=prepare)


def restoring(call, command, peer=None):
    return Feature(None, lambda _, x: call(x), f"{command} -o {{out}}.png", peer)


SCORING = "{fitted} {image}"
FEATURES = {
    "log_prob": Feature("model", hj.log_prob, f"score {SCORING}", has_gradient=True),
    "log_prob, pretrained": Feature(
        "pretrained", hj.log_prob, f"score {SCORING}", has_gradient=True
    ),
    "em_step": Feature("model", lambda model, x: hj.em_step(model, x[None])),
    "posterior": Feature("model", hj.posterior),
    "most_probable_labels": Feature("model", hj.most_probable_labels),
    "pixel_log_prob": Feature("model", hj.pixel_log_prob),
    "sample": Feature(
        "model",
        # The key comes from the image, or `vmap` would draw only once.
        lambda model, x: hj.sample(jax.random.key(x[0, 0].astype("int32")), model, x.shape),
        "sample {fitted} --size 321x481 -o {out}.png",
    ),
    "fit, paper": host(
        lambda x: hj.fit(KEY(), [x], speed.CONFIG, steps=20, tolerance=0, **QUIET),
        "fit {image} --paper --steps 20 -o {out}",
    ),
    "fit": host(lambda x: hj.fit(KEY(), [x], **QUIET), "fit {image} -o {out}"),
    "templates.fit": host(
        lambda x: hj.templates.fit(KEY(), x, **QUIET), prepare=lambda x: pieces(x, 15)
    ),
    "templates.log_ratio": Feature(
        "mixture", hj.templates.log_ratio, prepare=lambda x: pieces(x, 12)
    ),
    "templates.scan": Feature("mixture", hj.templates.scan, f"templates find {SCORING}", opencv),
    "classify.fit": host(lambda x: hj.classify.fit(KEY(), *x, **QUIET), prepare=two_classes),
    "classify.log_proba": Feature(
        "classifier", hj.classify.log_proba, f"classify predict {SCORING}"
    ),
    "segment.label_map": Feature(
        "classifier", hj.segment.label_map, "segment {image} --model {fitted} -o {out}"
    ),
    "segment.unsupervised": host(
        lambda x: hj.segment.unsupervised(KEY(), x, 3), "segment {image} --regions 3 -o {out}"
    ),
    "anomaly.fit": host(
        lambda x: hj.anomaly.fit(KEY(), [x], **QUIET), "anomaly fit {image} -o {out}"
    ),
    "anomaly.score_map": Feature("detector", hj.anomaly.score_map, f"anomaly score {SCORING}"),
    "denoise": restoring(lambda x: hj.restore.denoise(x, 10), "denoise {image}", bm3d),
    "inpaint": restoring(
        lambda x: hj.restore.inpaint(x, x % 2 == 0), "inpaint {image} --no-data 128", biharmonic
    ),
    "deblur": restoring(
        lambda x: hj.restore.deblur(x, KERNEL, 2), "deblur {image} --gaussian 1", wiener
    ),
    "upscale": restoring(lambda x: hj.restore.upscale(x[::2, ::2], 2), "upscale {half}"),
    "fuse": restoring(
        lambda x: hj.restore.fuse([x[::2, ::2]] * 4, factor=2), "fuse {half} --factor 2"
    ),
    "compress": host(hj.codec.compress, "compress {image} -o {out}", jpeg_xl, np.uint8),
    "decompress": host(
        hj.codec.decompress,
        "decompress {stream} -o {out}.png",
        prepare=lambda x: hj.codec.compress(np.uint8(x)),
    ),
    "compose.parse": Feature("hierarchy", hj.compose.parse),
}


def fit_all(work):
    images = speed.pictures((12, 64, 64))
    images[6:] = images[6:] // 2 + 64
    poses = hj.templates.Poses(down=(-1, 0, 1))
    mixture = hj.templates.fit(
        KEY(), images[:, :48, :48].reshape(-1, 12, 12), poses=poses, **QUIET
    )[0]
    pair = Composition([["spot", Child("spot", (-4, 4), (10, 20))]])
    fitted = {
        "model": speed.workload()[0],
        "pretrained": hj.pretrained("natural-grey"),
        "mixture": mixture,
        "classifier": hj.classify.fit(KEY(), images, np.arange(12) // 6, kind="textures", **QUIET),
        "detector": hj.anomaly.fit(KEY(), images, **QUIET),
        "hierarchy": hj.compose.declare({"spot": mixture, "pair": pair}),
    }
    for name, value in fitted.items():
        hj.save(work / name, value)
    hj.io.write(work / "odd.png", image := speed.pictures((1, *ODD))[0])
    hj.io.write(work / "half.png", image[::2, ::2])
    (work / "odd.hipz").write_bytes(hj.codec.compress(image))


def measure(name, work):
    feature = FEATURES[name]
    call, fitted = feature.call, feature.fitted and hj.load(work / feature.fitted)
    sizes = {"odd": ODD, "small": SMALL, "large": LARGE}
    inputs = {n: feature.prepare(np.float32(speed.pictures((1, *x))[0])) for n, x in sizes.items()}
    calls, odd = {n: functools.partial(call, fitted, x) for n, x in inputs.items()}, inputs["odd"]
    first, *_ = [seconds(each) for each in calls.values()]
    peak = peak_gib()

    others = {}
    if feature.traces:
        mapped = jax.jit(jax.vmap(call, (None, 0)))
        others["vmap"] = functools.partial(mapped, fitted, np.stack([odd] * 2))
    if feature.has_gradient:
        others["grad"] = functools.partial(jax.jit(jax.grad(call, 1)), fitted, odd)
    if feature.peer:
        others["peer"] = functools.partial(feature.peer, odd)
    for each in others.values():
        seconds(each)
    times = least_seconds(calls | others, budget=10)
    usual = times["odd"]
    cells = [f"{max(first - usual, 0):.1f}"]
    cells += [f"{1e3 * x:.3g}" if x < 1 else f"{1e3 * x:.0f}" for x in (times["small"], usual)]
    cells += [f"{times['large'] / usual:.1f}", f"{peak:.1f}"]
    images = {"vmap": 2, "grad": 1, "peer": 1}
    return cells + [f"{times[n] / x / usual:.2g}" if n in times else "" for n, x in images.items()]


def command_seconds(name, work):
    """With an empty cache of compiled programs, and again with it full."""
    if (command := FEATURES[name].command) is None:
        return ""
    files = {"image": "odd.png", "half": "half.png", "stream": "odd.hipz"}
    files["fitted"], cache, times = FEATURES[name].fitted or "", work / f"{name}.cache", []
    for turn in range(2):
        paths = {key: work / x for key, x in (files | {"out": f"{name}-{turn}"}).items()}
        words = [word.format(**paths) for word in command.split()]
        times.append(f"{commands.timed(*words, cache=cache)[1]:.1f}")
    return ", ".join(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", default=[*FEATURES, "peers"], metavar="FEATURE")
    names = parser.parse_args().features
    print(describe_machine())
    print("| feature | compiling, s | small, ms | odd, ms | ten times as large | peak GiB ", end="")
    print("| jit(vmap) | grad | peer | command, s |\n" + "|---" * 10 + "|")
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(fit_all, work := Path(folder))
        for name in (name for name in names if name != "peers"):
            cells = *in_fresh_process(measure, name, work), command_seconds(name, work)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if "peers" in names:
        for part in (speed.against_peers, speed.variants):
            in_fresh_process(part)
