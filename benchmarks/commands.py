"""Time and peak memory of the `hipjax` command, each call a fresh process with a cold cache."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import hipjax as hj
from benchmarks.timing import describe_machine


def timed(*arguments, cache):
    """The output, the seconds and the peak GiB."""
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    command, start = [sys.executable, "-m", "hipjax", *map(str, arguments)], time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return output, time.perf_counter() - start, usage.ru_maxrss / 2**20


def run(title, *arguments, cache):
    output, seconds, peak = timed(*arguments, cache=cache)
    print(f"| {title} | {seconds:.2f} | {peak:.2f} |", flush=True)
    return output


def main(data, work):
    print(describe_machine(), "\n| command | seconds | peak GiB |\n|---|---|---|")
    run("--help", "--help", cache=work)
    chips, photos = data / "mstar" / "train", data / "bsds500" / "train"
    for name, folder in {"MSTAR": chips, "BSDS": photos}.items():
        model = work / f"{name}.npz"
        run(f"fit, {name}", "fit", folder, "-o", model, "-q", cache=work / name)
        run(f"score, {name}", "score", model, folder, "-q", cache=work / f"{name}-score")
    for title, some in {"a tenth of MSTAR": hj.io.find(chips)[::10], "all": [chips]}.items():
        options = ("-o", work / "m", "-q", "--force", "--paper", "--steps", 3)
        run(f"fit --paper --steps 3, {title}", "fit", *some, *options, cache=work / title)
    tenth = hj.io.find(chips)[::10]
    run("score, a tenth of MSTAR", "score", work / "MSTAR.npz", *tenth, "-q", cache=work / "tenth")

    rng, folder = np.random.default_rng(0), work / "sizes"
    folder.mkdir()
    for index, photo in enumerate(hj.io.read_folder(photos, grey=True)):
        piece = np.tile(photo, (2, 2))[: 20 + 3 * index, : rng.integers(20, 640)]
        hj.io.write(folder / f"{index:03}.png", piece)
    command = ("score", work / "MSTAR.npz", folder, "--json", "-q")
    records = json.loads(run("score, 200 sizes", *command, cache=work / "sizes-cache"))
    run("the same with the cache warm", *command, cache=work / "sizes-cache")
    model, paths = hj.load(work / "MSTAR.npz"), hj.io.find(folder)
    alone = [hj.bits_per_dim(jax.random.key(0), model, hj.io.read(paths[i])) for i in (7, 150)]
    gaps = [
        abs(bits / records[i]["bits_per_dim"] - 1) for bits, i in zip(alone, (7, 150), strict=True)
    ]
    print(f"Two of them against scoring each alone, unpadded: relative gap {max(gaps):.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds mstar/ and bsds500/")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args().data, Path(folder))
