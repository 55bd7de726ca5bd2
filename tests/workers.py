"""What the processes of `test_devices` run."""

import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from skimage import data

import hipjax as hj
from examples import distributed
from hipjax.data import buckets
from tests.helpers import assert_close

CONFIG = hj.Config.paper(levels=2, labels=3)
PHASES = [hj.Gradient(steps=1, updates=3, batch=128), hj.EM(steps=6)]


def devices():
    key, images = jax.random.key(0), data.camera()[100:212, 200:220].reshape(7, 16, 20)
    mesh = jax.make_mesh((2, 2), ("any", "names"))
    phases = [hj.StepwiseEM(steps=1, updates=2, batch=512), *PHASES]
    model, shared = (hj.fit(key, images, CONFIG, phases=phases, mesh=x)[0] for x in (None, mesh))
    assert_close(shared, model, 1e-3)
    stopped = (
        hj.fit(key, images, CONFIG, phases=[hj.EarlyStopping(steps=2)], mesh=x)
        for x in (None, mesh)
    )
    assert_close(*(history.objective for _, history in stopped), 0.02)
    for function in (hj.log_prob, hj.posterior, hj.e_step):
        assert_close(function(model, images, mesh=mesh), function(model, images), 1e-5)
    assert len(hj.log_prob(model, images, mesh=mesh).sharding.device_set) == 4

    def gradient(images, mesh=None):
        return jax.grad(lambda x: hj.log_prob(model, x, mesh=mesh).sum())(images)

    floats, automatic = np.float32(images[:6]), mesh.update(axis_types=(AxisType.Auto,) * 2)
    for own in (mesh, automatic):
        with jax.set_mesh(own):
            std = jax.device_put(floats, NamedSharding(own, PartitionSpec("any")))
            found = jax.device_get(jax.jit(gradient, static_argnums=1)(std, own))
        assert_close(found, gradient(floats), 1e-4)

    ramp = np.linspace(1, 2, 320, dtype=np.float32).reshape(16, 20)

    def solved(image):  # Each device has an operator of its own, and all have one start.
        gains = 1 + image / 50
        return hj.restore.solve(lambda x: gains * x * ramp, image, 0 * ramp, 2.0, steps=2)

    split, solved = PartitionSpec("any"), jax.vmap(solved)
    mapped = jax.jit(jax.shard_map(solved, mesh=mesh, in_specs=split, out_specs=split))
    assert_close(mapped(jax.device_put(floats, NamedSharding(mesh, split))), solved(floats), 1e-3)
    whole = hj.log_prob(model, scene := data.camera()[:100, :150])
    buckets.SIDE = 64
    assert_close(hj.log_prob(model, scene, mesh=mesh), whole, 1e-5)


def host(folder, address, number, dies):
    def perhaps_die(_, history):
        if number == dies and len(history.objective) == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    distributed.join(address, 2, int(number))
    distributed.main(Path(folder, "images"), Path(folder, "two.npz"), CONFIG, PHASES, perhaps_die)


if __name__ == "__main__":
    {"devices": devices, "host": host}[sys.argv[1]](*sys.argv[2:])
