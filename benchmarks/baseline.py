"""This checkout against another, and against itself on one core.

`python -m benchmarks.baseline OTHER_CHECKOUT`

Each has a process of its own, and their calls take turns. The models are untrained but for the
packaged one, since speed depends on structure alone.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

from benchmarks.timing import describe_machine, peak_gib, seconds, turn

ROUNDS = 7


def enter(checkout, cores):
    sys.path.insert(0, str(checkout))
    os.sched_setaffinity(0, cores)


@functools.cache
def calls():
    import hipjax as hj

    def total(model, images):
        return hj.log_prob(model, images).sum()

    key, random = jax.random.key(0), np.random.default_rng(0)
    images = jax.device_put(random.normal(128, 20, (64, 128, 128)).astype(np.float32))
    odd = jax.device_put(random.normal(128, 20, (7, 321, 481)).astype(np.float32))
    configs = {"paper": hj.Config.paper(), "default": hj.Config()}
    models = {name: hj.init(key, images[:4], config) for name, config in configs.items()}
    models["pretrained"] = hj.pretrained("natural-grey")
    found = {
        "em_step, paper": functools.partial(hj.em_step, models["paper"], images),
        "em_step, paper, 321 x 481": functools.partial(hj.em_step, models["paper"], odd),
    }
    for name, model in models.items():
        found[f"log_prob, {name}"] = functools.partial(hj.log_prob, model, images)
        found[f"sample, {name}"] = functools.partial(hj.sample, key, model, (256, 256))
    step = functools.partial(jax.jit(jax.value_and_grad(total)), models["default"], images)
    if hasattr(hj, "gradient_step"):  # In c37dd3b, users took the gradient themselves.
        state = hj.init_optimiser(models["default"])
        step = functools.partial(hj.gradient_step, models["default"], state, images)
    return found | {"gradient_step, default": step}


def names():
    return list(calls())


def first(name):
    return seconds(calls()[name])


def later(name):
    return statistics.median(turn(calls()[name], 0.25))


def main(other):
    cores, here = sorted(os.sched_getaffinity(0)), Path(__file__).parents[1]
    print(describe_machine())
    print("| call | ms | times as fast | compiling, s | the other's, s | speed over one core's |")
    print("|---" * 6 + "|")
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = [
            stack.enter_context(ProcessPoolExecutor(1, context, enter, place))
            for place in [(here, cores), (other, cores), (here, cores[:1])]
        ]

        def in_turn(*task):
            return [worker.submit(*task).result() for worker in workers]

        for name in in_turn(names)[0]:
            cold = in_turn(first, name)
            warm = np.median([in_turn(later, name) for _ in range(ROUNDS)], 0)
            (ours, theirs, alone), compiling = warm, np.maximum(cold - warm, 0)
            cells = f"{1e3 * ours:.0f} | {theirs / ours:.2f} | {compiling[0]:.1f}"
            print(f"| {name} | {cells} | {compiling[1]:.1f} | {alone / ours:.2f} |", flush=True)
        print("Peak GiB: {:.2f}, and the other's {:.2f}".format(*in_turn(peak_gib)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    main(parser.parse_args().other.resolve())
