"""Real devices and real processes. The number of devices is fixed when JAX starts."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from skimage import data

import hipjax as hj
from examples import distributed
from tests import workers
from tests.helpers import assert_close


def spawn(devices, *arguments):
    command = [sys.executable, "-m", "tests.workers", *map(str, arguments)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[1], **options)


def finished(*processes):
    try:
        return [(p.communicate(timeout=400)[0], p.returncode) for p in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_several_devices_match_one():
    [(output, status)] = finished(spawn(4, "devices"))
    assert status == 0, output


@pytest.mark.slow
def test_two_hosts_match_one_even_after_one_is_killed(tmp_path):
    (folder := tmp_path / "images").mkdir()
    for n in range(5):
        hj.io.write(folder / f"{n}.png", data.camera()[90 * n :, 200:][: 40 + 5 * n, :50])

    def hosts(dies):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        return finished(*(spawn(2, "host", tmp_path, address, n, dies) for n in range(2)))

    (output, survivor), (_, victim) = hosts(dies=1)
    assert victim == -9
    assert survivor != 0, output
    assert not (tmp_path / "two.npz").exists()
    assert 2 <= len(hj.load(tmp_path / "two.checkpoint")[1].objective) < 7
    for output, status in hosts(dies=-1):
        assert status == 0, output
    distributed.main(folder, tmp_path / "one.npz", workers.CONFIG, workers.PHASES)
    one, two = (hj.load(tmp_path / f"{name}.npz") for name in ("one", "two"))
    assert_close(two, one, 2e-3)


def test_a_mesh_must_be_one(model):
    with pytest.raises(TypeError, match="make_mesh"):
        hj.log_prob(model, np.zeros((8, 8)), mesh=4)
