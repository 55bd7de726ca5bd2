"""What new image sizes cost: `python -m benchmarks.sizes [FEATURE...]`.

A fresh process calls a feature on images of random sizes, one at a time, and another on as many of
one size with as many pixels. Compilation is included.
"""

import argparse
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import hipjax as hj
from benchmarks import features, speed
from benchmarks.timing import describe_machine, in_fresh_process, peak_gib

SOLVERS = ["denoise", "inpaint", "deblur", "upscale", "fuse"]
USUAL = [
    *("log_prob", "log_prob, pretrained", "em_step", "posterior", "pixel_log_prob", "sample"),
    *("templates.scan", "classify.log_proba", "segment.label_map", "anomaly.score_map"),
    *("compose.parse", *SOLVERS),
]


def run(name, work, sizes):
    """Seconds, programs compiled and peak GiB."""
    feature, compiled = features.FEATURES[name], []
    fitted, scene = (
        feature.fitted and hj.load(work / feature.fitted),
        speed.pictures((1, 1024, 1024))[0],
    )
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append("backend_compile" in event)
    )
    start = time.perf_counter()
    for height, width in sizes:
        jax.block_until_ready(feature.call(fitted, np.float32(scene[:height, :width])))
    return time.perf_counter() - start, sum(compiled), peak_gib()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", default=USUAL, metavar="FEATURE")
    parser.add_argument("--longest", type=int, help="side; by default 500, or 150 in restoration")
    given = parser.parse_args()
    print(describe_machine())
    print("| feature | sides | one size, s | 200 sizes, s | ratio | programs | peak GiB |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(features.fit_all, work := Path(folder))
        for name in given.features:
            longest = given.longest or (150 if name in SOLVERS else 500)
            lengths = np.arange(longest // 5, longest + 1)
            chosen = np.random.default_rng(0).choice(len(lengths) ** 2, 200, replace=False)
            sizes = lengths[np.column_stack(np.divmod(chosen, len(lengths)))]
            side = round(sizes.prod(1).mean() ** 0.5)
            one, many = (
                in_fresh_process(run, name, work, x) for x in ([(side, side)] * 200, sizes.tolist())
            )
            cells = (
                f"{lengths[0]} to {longest} | {one[0]:.1f} | {many[0]:.1f} | {many[0] / one[0]:.2f}"
            )
            print(f"| {name} | {cells} | {one[1]}, {many[1]} | {many[2]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
