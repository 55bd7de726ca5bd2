import csv
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import hipjax as hj
from hipjax.cli.fit import Checkpoint
from tests.helpers import assert_close
from tests.io.test_folders import fill

SMALL = ("--paper", "--levels", 3, "--labels", 4)


@pytest.fixture
def folder(hipjax, photographs):
    return fill(Path("images"), [*photographs[:5], photographs[5, :19, :27]])


def test_fit_score_sample_and_inspect(hipjax, folder):
    assert hipjax("fit", folder, "-o", "m.npz", *SMALL, "--steps", 3)[:2] == (0, "")
    model, images = hj.load("m.npz"), hj.io.read_folder(folder)
    status, output, _ = hipjax("score", "m.npz", folder, "--json", "--seed", 5)
    records = json.loads(output)
    assert (status, [r["file"] for r in records]) == (0, list(map(str, hj.io.find(folder))))
    expected = hj.bits_per_dim(jax.random.key(5), model, images)
    assert_close(np.array([r["bits_per_dim"] for r in records]), expected)
    assert f"{expected[5]:.4f}" in hipjax("score", "m.npz", folder / "0005.png", "--seed", 5)[1]

    assert hipjax("sample", "m.npz", "-o", "s.png", "--size", "128", "--count", 2)[1].split() == [
        "s-1.png",
        "s-2.png",
    ]
    first, second = hj.io.read("s-1.png"), hj.io.read("s-2.png")
    assert (first.shape, first.dtype, (first == second).all()) == ((128, 128), np.uint8, False)
    summary = json.loads(hipjax("inspect", "m.npz", "--json", "-o", "m.png")[1])
    assert (summary["labels"], summary["preparation"]["dtype"]) == ([4, 4, 4], "uint8")
    assert hj.io.read("m.png").std() > 10


def test_preparation_is_applied_again(hipjax, folder, photographs):
    steps = ("--crop", 16, "--magnitude", "root", "--gain", "--steps", 2)
    assert hipjax("fit", folder, "-o", "m.npz", *SMALL, *steps)[0] == 0
    model, prepare = hj.load("m.npz")
    chip = photographs[2] + 0.25
    fill(Path("new"), [chip, 300 * chip], ["a.tif", "b.tif"])
    found = [r["bits_per_dim"] for r in json.loads(hipjax("score", "m.npz", "new", "--json")[1])]
    expected = -hj.log_prob(model, [prepare(chip), np.ones((2, 2))])[0] / np.log(2) / 16**2
    assert found == pytest.approx([float(expected)] * 2, abs=1e-3)


def test_files_in_other_units_or_colours_get_no_score(hipjax, folder, model, photographs):
    grey = photographs[2]
    names = ["deep.png", "colour.png", "fine.png", "unit.tif"]
    fill(Path("new"), [grey * np.uint16(257), np.dstack(photographs[:3]), grey, grey / 255], names)
    hj.save("bare.npz", model)
    hj.save("known.npz", hj.io.Prepared(model, hj.io.Preparation(dtype="uint8", bands=1)))
    for name in ("bare.npz", "known.npz"):
        status, output, errors = hipjax("score", name, "new", "--json")
        assert (status, [r["file"] for r in json.loads(output)]) == (1, ["new/fine.png"])
        colour, deep, unit = errors.splitlines()
        assert "(32, 32, 3) where grey [H, W]" in colour
        assert "--eight-bit" in deep
        assert "units" in unit
        records = json.loads(hipjax("score", name, "new", "--json", "--grey", "--eight-bit")[1])
        assert records[1]["bits_per_dim"] == records[2]["bits_per_dim"]


def test_file_names_stay_text_in_csv(hipjax, model, photographs):
    names = ["=1+1.png", 'a,"b".png', "@x\ny.png"]
    fill(Path(), photographs[:3], names)
    hj.save("m.npz", model)
    rows = list(csv.DictReader(io.StringIO(hipjax("score", "m.npz", *names, "--csv")[1])))
    assert [row["file"] for row in rows] == ["./=1+1.png", 'a,"b".png', "./@x\ny.png"]
    assert len(hipjax("score", "m.npz", *names)[1].splitlines()) == 4


def test_many_sizes_share_compilations(hipjax, model, rng, compilations):
    hj.save("m.npz", model)
    images = [rng.integers(90, 150, (n, 70 - n), np.uint8) for n in range(8, 60)]
    assert hipjax("score", "m.npz", fill(Path("sizes"), images))[0] == 0
    assert len(compilations) <= 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit nowhere -o m", "no file or folder nowhere"),
        ("fit images -o images/0000.png", "exists"),
        ("fit images -o no/m", "no folder no"),
        ("fit images -o m --levels 99", "levels: expected an integer from 1 to 10"),
        ("fit images -o m --crop 30", "0005.png: size: cannot crop"),
        ("fit images", "--output"),
        ("score images/0000.png images", "not a hipjax model file"),
        ("score absent images", "no model file absent"),
        ("score natural-grey images --csv --json", "one of"),
        ("score natural-grey images/0000.png --max-pixels 99", "limit is 99"),
        ("sample natural-grey -o s.png --size 0x3", "HEIGHTxWIDTH"),
        ("sample natural-grey -o s.png --size 999999", "over the limit"),
        ("bench --device tpu", "no device tpu"),
        ("frobnicate", "No such command"),
    ],
)
def test_a_mistake_gets_one_line(hipjax, folder, arguments, message):
    status, output, errors = hipjax(*arguments.split())
    assert (status > 0, output, errors.count("\n")) == (True, "", 1)
    assert message in errors


def test_ctrl_c_resumes_to_the_same_model(hipjax, folder, monkeypatch):
    command, write = ("fit", folder, *SMALL, "--steps", 4, "-o"), Checkpoint.write
    hipjax(*command, "whole.npz")

    def interrupt(self, model, history):
        write(self, model, history)
        if len(history.objective) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "write", interrupt)
    assert hipjax(*command, "m.npz")[0] == 130
    assert "other files or options" in hipjax(*command, "m.npz", "--seed", 1)[2]
    assert "resuming after step 2" in hipjax(*command, "m.npz")[2]
    assert_close(hj.load("m.npz"), hj.load("whole.npz"), 0)
    assert sorted(os.listdir()) == ["images", "m.npz", "whole.npz"]


@pytest.mark.slow
def test_a_killed_process_resumes_and_leaves_a_private_cache(hipjax, folder, tmp_path):
    command = ["fit", str(folder), *map(str, SMALL), "-o", "m.npz"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    with subprocess.Popen([sys.executable, "-m", "hipjax", *command], env=environment) as process:
        while process.poll() is None and not Path("m.npz.checkpoint").exists():
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    status, _, errors = hipjax(*command)
    assert (status, "resuming" in errors, hj.load("m.npz").config.levels) == (0, True, 3)
    cache = tmp_path / "cache" / "hipjax" / "compiled"
    assert (cache.stat().st_mode & 0o077, any(cache.glob("jit_*"))) == (0, True)


def test_help_imports_no_numerics():
    program = "import sys; from hipjax.cli import main; main(['fit', '--help']); "
    program += "assert not {'jax', 'numpy', 'matplotlib'} & set(sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert b"--magnitude" in result.stdout


@pytest.mark.slow
def test_bench_reports_a_frozen_workload(hipjax):
    from hipjax.cli import workload as benchmark

    status, output, _ = hipjax("bench", "--sizes", 1, "--repeats", 3, "--json", "--device", "cpu")
    report = json.loads(output)
    assert (status, report["workload"], report["versions"]["jax"]) == (0, 1, jax.__version__)
    assert [row["function"] for row in report["results"]] == ["log_prob", "em_step"]
    assert 0 < report["check"]["relative_error"] < 1e-5
    assert benchmark.images(1, 64).std() == pytest.approx(26.96991, rel=1e-5)
