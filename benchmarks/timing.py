"""How the benchmarks measure."""

import concurrent.futures
import multiprocessing
import platform
import resource
import statistics
import time

import jax


def seconds(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def race(calls, rounds=5, least=0.25):
    """Each call's first time and its median after that, in seconds.

    The calls take turns, so that a busy spell on the machine falls on all of them. A turn lasts
    `least` seconds, so that caches and thread pools are warm for most of it.
    """
    first = {name: seconds(call) for name, call in calls.items()}
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(statistics.median(turn(call, least)))
    return first, {name: statistics.median(turns) for name, turns in times.items()}


def least_seconds(calls, budget):
    """Each warm call's least time, as they take turns for at least `budget` seconds."""
    times, end = {name: [] for name in calls}, time.perf_counter() + budget
    while time.perf_counter() < end:
        for name, call in calls.items():
            times[name] += turn(call, 0.1)
    return {name: min(turns) for name, turns in times.items()}


def turn(call, least):
    times = [seconds(call)]
    while sum(times) < least:
        times.append(seconds(call))
    return times


def in_fresh_process(function, *arguments):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(function, *arguments).result()


def peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # KiB, on Linux.


def describe_machine():
    return f"{jax.devices()[0].device_kind} ({platform.machine()}), JAX {jax.__version__}"
