"""The paper's model against its peers, through each interface, and at each size.

Runs on JAX's default device: `python -m benchmarks.speed [PART...]`.
"""

import argparse
import functools
import os
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import hipjax as hj
from benchmarks.timing import describe_machine, in_fresh_process, peak_gib, race, seconds
from hipjax._core.numerics import contract

CONFIG = hj.Config.paper(levels=5, labels=16)
WORKLOAD = (128, 128, 128)


def pictures(shape, seed=0):
    """Smooth structure with noise of varying strength, as 8-bit integers."""
    rng = np.random.default_rng(seed)
    walk = rng.standard_normal(shape, np.float32).cumsum(1).cumsum(2)
    noise = rng.standard_normal(shape, np.float32)
    return (
        (128 + 80 * np.sin(walk / 200) + noise * (6 + 5 * np.sin(walk / 90)))
        .clip(0, 255)
        .astype(np.uint8)
    )


def workload(shape=WORKLOAD):
    key = jax.random.key(0)
    model, _ = hj.fit(key, pictures((10, 128, 128)), CONFIG, steps=10, progress=False)
    return model, hj.dequantise(key, pictures(shape, seed=1))


def against_peers():
    jax.config.update("jax_num_cpu_devices", os.cpu_count())
    from benchmarks import peers

    (model, images), mesh = workload(), jax.make_mesh((jax.device_count(),), ("images",))
    default, pretrained = hj.init(jax.random.key(0), images[:8]), hj.pretrained("natural-grey")
    mapped = jax.jit(jax.vmap(hj.log_prob, (None, 0)))
    calls = {
        ("log_prob", "hipjax"): lambda: hj.log_prob(model, images),
        ("log_prob", "hipjax, user's jit(vmap)"): lambda: mapped(model, images),
        ("log_prob", "hipjax, Config()"): lambda: hj.log_prob(default, images),
        ("log_prob", "hipjax, pretrained"): lambda: hj.log_prob(pretrained, images),
        ("log_prob", "hipjax, mesh"): lambda: hj.log_prob(model, images, mesh=mesh),
        ("em_step", "hipjax"): lambda: hj.em_step(model, images),
        ("em_step", "hipjax, mesh"): lambda: hj.em_step(model, images, mesh=mesh),
    }
    sites_in_a_tree = sum(4**level for level in range(CONFIG.levels))
    shape = (images.size // 4**CONFIG.levels, sites_in_a_tree, 12)
    trees = np.random.default_rng(0).standard_normal(shape, np.float32)
    for peer in (peers.dynamax, peers.cirkit, peers.gmmx, peers.scikit_learn):
        for (task, form), call in peer(trees, CONFIG.labels).items():
            calls[task, f"{peer.__name__}, {form}"] = call
    square, product = jnp.ones((2048, 2048)), jax.jit(functools.partial(contract, "ij,jk->ik"))
    _, times = race(calls | {"product": lambda: product(square, square)})
    peak, sites = 2 * 2048**3 / times.pop("product"), trees.size // 12
    # Whitening and the transition; then the downward pass, the counts and 91 moments a label.
    scoring = 2 * 16 * (3 * 13 + 16)
    for task, flops in {"log_prob": scoring, "em_step": scoring + 2 * 16 * (32 + 91)}.items():
        share = flops * sites / times[task, "hipjax"] / peak
        print(f"{task}: {share:.0%} of the {peak / 1e9:.0f} GFLOP/s of a matrix product")
    print("| task | code | megapixels a second | hipjax is faster by |\n|---|---|---|---|")
    for (task, code), time in sorted(times.items(), key=lambda item: (item[0][0], item[1])):
        rate, ratio = images.size / time / 1e6, time / times[task, "hipjax"]
        print(f"| {task} | {code} | {rate:.1f} | {ratio:.1f} |")


def variants():
    """Against the three fastest peers in chunks, on a quarter of the workload."""
    from benchmarks import peers

    print("| model | peer | log_prob is faster by | em_step is faster by |\n|---|---|---|---|")
    cases = {"4 labels": (4, 1), "64 labels": (64, 1), "colour": (16, 3)}
    for name, (labels, channels) in cases.items():
        images = np.stack([pictures((32, 128, 128), n) for n in range(channels)], -1).squeeze()
        images = jnp.asarray(images, float)
        model = hj.init(jax.random.key(0), images, hj.Config.paper(5, labels))
        trees = np.random.default_rng(0).standard_normal((512, 341, 12 * channels), np.float32)
        tasks, rivals = (hj.log_prob, hj.em_step), (peers.dynamax, peers.cirkit, peers.gmmx)
        calls = {f.__name__: functools.partial(f, model, images) for f in tasks}
        for peer in rivals:
            theirs = peer(trees, labels, channels).items()
            calls |= {(peer, *key): call for key, call in theirs if key[1].startswith("chunks")}
        _, times = race(calls)
        for peer in rivals:
            ratios = (
                min(x for key, x in times.items() if key[:2] == (peer, task)) / times[task]
                for task in ("log_prob", "em_step")
            )
            print("| {} | {} | {:.1f} | {:.1f} |".format(name, peer.__name__, *ratios), flush=True)


def _scene(folder):
    shape, path = (30_000, 30_000), Path(folder, "scene.npy")
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "u1", "fortran_order": False, "shape": shape}
        )
        for _ in range(30):
            file.write(np.tile(pictures((1, 1000, 1000))[0], (1, 30)).tobytes())
    model, scene = workload((1, 32, 32))[0], np.load(path, "r")
    out = np.lib.format.open_memmap(Path(folder, "map.npy"), "w+", np.float32, shape)
    times = (
        seconds(lambda: hj.log_prob(model, scene)),
        seconds(lambda: hj.pixel_log_prob(model, scene, out=out)),
    )
    return *times, peak_gib()


def scene():
    with tempfile.TemporaryDirectory() as folder:
        print(
            "30,000 x 30,000: scored in {:.0f} s, mapped in {:.0f} s, {:.2f} GiB".format(
                *in_fresh_process(_scene, folder)
            )
        )


def interfaces():
    model, images = workload()
    key, integers = jax.random.key(1), jnp.asarray(pictures(WORKLOAD))
    sizes = jnp.asarray(np.random.default_rng(0).integers(120, 129, (len(images), 2)))

    pretrained = hj.pretrained("natural-grey")

    def gradient(argument):
        return jax.jit(jax.grad(lambda *point: hj.log_prob(*point).sum(), argument))

    functions = {
        "log_prob": hj.log_prob,
        "log_prob with sizes": functools.partial(hj.log_prob, sizes=sizes),
        "grad(log_prob), images": gradient(1),
        "grad(log_prob), model": gradient(0),
        "jit(vmap(grad(log_prob)))": jax.jit(jax.vmap(jax.grad(hj.log_prob, 1), (None, 0))),
        "em_step": hj.em_step,
        "em_step with sizes": functools.partial(hj.em_step, sizes=sizes),
        "bits_per_dim": lambda model, _: hj.bits_per_dim(key, model, integers),
        "posterior": hj.posterior,
        "most_probable_labels": hj.most_probable_labels,
        "pixel_log_prob": hj.pixel_log_prob,
        "sample": lambda model, images: hj.sample(key, model, images.shape),
        "sample, pretrained, one 256 x 256": lambda *_: hj.sample(key, pretrained, (256, 256)),
    }
    first, times = race(
        {name: functools.partial(f, model, images) for name, f in functions.items()}
    )
    print("| call | first call, s | later, ms | over log_prob's |\n|---|---|---|---|")
    for name, time in times.items():
        print(f"| {name} | {first[name]:.1f} | {time * 1e3:.0f} | {time / times['log_prob']:.1f} |")


def sizes():
    shapes = [(2048, 32, 32), WORKLOAD, (14, 321, 481), (1, 1531, 2047), (1, 4096, 4096)]
    calls = {}
    for shape in shapes:
        model, images = workload(shape)
        calls |= {
            (shape, f): functools.partial(f, model, images) for f in (hj.log_prob, hj.em_step)
        }
    _, times = race(calls)
    print("| images | log_prob, ns a pixel | em_step, ns a pixel |\n|---|---|---|")
    for shape in shapes:
        cells = [f"{times[shape, f] / np.prod(shape) * 1e9:.1f}" for f in (hj.log_prob, hj.em_step)]
        print(f"| {' x '.join(map(str, shape))} | {' | '.join(cells)} |")


def _fit_twice(config, shape, steps):
    batches = [pictures(shape, seed) for seed in range(2)]
    fit = functools.partial(hj.fit, jax.random.key(0), config=config, steps=steps, progress=False)
    times = [seconds(functools.partial(fit, images)) for images in batches]
    return *times, peak_gib()


def cold():
    print(
        "| fit in a new process | first, s | second, s | peak host memory, GiB |\n|---|---|---|---|"
    )
    cases = {
        "Config.paper(), ten 128 x 128": (CONFIG, (10, 128, 128), None),
        "Config.paper(), one 4096 x 4096, 5 steps": (CONFIG, (1, 4096, 4096), 5),
        "Config(), ten 128 x 128": (hj.Config(), (10, 128, 128), None),
    }
    for name, case in cases.items():
        cells = " | ".join(f"{x:.2f}" for x in in_fresh_process(_fit_twice, *case))
        print(f"| {name} | {cells} |")


PARTS = {
    "cold": cold,
    "scene": scene,
    "peers": against_peers,
    "variants": variants,
    "interfaces": interfaces,
    "sizes": sizes,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    # Each part runs in a process of its own, which shares the accelerator with this one.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    for part in parser.parse_args().parts:
        print(f"\n{part}: {describe_machine()}\n", flush=True)
        in_fresh_process(PARTS[part])
