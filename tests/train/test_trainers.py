"""Every trainer goes through the one driver, and so reports each step and can resume."""

import jax
import numpy as np
import pytest
from skimage import data

import hipjax as hj
from hipjax import anomaly, classify, compose, restore, templates
from tests.helpers import assert_close, slow_but, small

SQUARES = np.stack([x[n : n + 32, :32] for x in (data.brick(), data.grass()) for n in (0, 40, 80)])
LABELS, PATCHES = np.arange(6) // 3, np.float32(SQUARES.reshape(-1, 8, 8))


def denoiser():
    return hj.load("tests/formats/c37dd3b/cascade.npz")


def hierarchy(key, start=None, **options):
    h = hj.load("tests/formats/c37dd3b/hierarchy.npz")
    pairs = [
        compose.join(h, "pair", [compose.place(h, "dot", 20, x, 5) for x in (10, n)])
        for n in (18, 20)
    ]
    return compose.learn(key, start or h, pairs, **options)


TRAINERS = {
    "textures": lambda key, **x: classify.fit(key, SQUARES, LABELS, kind="textures", **x),
    "objects": lambda key, **x: classify.fit(key, SQUARES, LABELS, True, kind="objects", **x),
    "anomaly": lambda key, **x: anomaly.fit(key, SQUARES, contamination=0.2, **x),
    "templates": lambda key, **x: templates.fit(key, PATCHES, 2, (6, 6), "white", tolerance=1, **x)[
        0
    ],
    "contrast": lambda key, **x: templates.contrast(
        key, PATCHES[:40], PATCHES[48:], count=2, rivals=2, updates=6, **x
    ),
    "denoiser": lambda key, start=None, **x: restore.fit(
        key, SQUARES, steps=2, start=start or denoiser(), **x
    )[0],
    "noisy": lambda key, start=None, **x: restore.fit_noisy(
        key, SQUARES, 5, start=start or denoiser(), **x
    )[0],
    "terminal": lambda key, **x: compose.fit_terminal(
        *(key, [data.camera()[:64, 150:214]], [[(40, 40, 8)]], [data.grass()[:64, :64]]),
        **{"shape": (8, 8), "count": 1, "rivals": 2, "rounds": 2, "tiles": 4, "updates": 3, **x},
    ),
    "hierarchy": hierarchy,
}


@pytest.mark.parametrize(
    "name",
    slow_but(["templates", "contrast", "hierarchy"], TRAINERS),
)
def test_resuming_from_the_first_step_equals_not_stopping(
    name, key, tmp_path, monkeypatch, request
):
    monkeypatch.chdir(request.config.rootpath)
    steps = []
    whole = TRAINERS[name](key, callback=lambda *state: steps.append(state), progress=False)
    assert [len(history.objective) for _, history in steps] == list(range(1, len(steps) + 1))
    hj.save(tmp_path / "checkpoint", steps[0])
    start, history = hj.load(tmp_path / "checkpoint")
    later = []
    resumed = TRAINERS[name](key, start=start, history=history, callback=lambda *x: later.append(x))
    assert len(later) == len(steps) - 1
    assert_close(resumed, whole, 0)


@pytest.mark.parametrize(
    "phase",
    [hj.EM(3), hj.StepwiseEM(3, 2, 2**12), hj.Gradient(steps=3, updates=2)],
    ids=str,
)
@pytest.mark.slow
def test_a_training_step_moves_only_small_arrays(key, monkeypatch, phase):
    """On a CPU, moving is free and is not reported. So this watches the calls that would move."""
    monkeypatch.setattr("hipjax.hip.fit.problem.SUBSAMPLE", 2**14)
    images, moved = data.camera().reshape(-1, 64, 64), []

    def watched(function, kind):
        def call(value, *arguments, **keywords):
            moved.extend(x.nbytes for x in jax.tree.leaves(value) if isinstance(x, kind))
            return function(value, *arguments, **keywords)

        return call

    def watch(_, history):
        if len(history.objective) == 1:
            monkeypatch.setattr(jax, "device_get", watched(jax.device_get, jax.Array))
            monkeypatch.setattr(jax, "device_put", watched(jax.device_put, np.ndarray))
            for name in ("asarray", "array"):
                monkeypatch.setattr(np, name, watched(getattr(np, name), jax.Array))

    hj.fit(key, images, small(levels=4), phases=[phase], callback=watch)
    assert 0 < max(moved) <= images.size * 4 / 200  # At most a number for each tree.


@pytest.mark.slow
def test_a_model_that_serves_as_a_prior_is_prepared_once(model, images, monkeypatch):
    restore.denoise(images[0], 10, prior=model)
    monkeypatch.setattr("hipjax.restore.denoiser.from_model", pytest.fail)
    restore.denoise(images[1], 11, prior=jax.tree.map(np.array, model))
