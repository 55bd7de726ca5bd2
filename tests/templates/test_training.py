import jax
import numpy as np
import pytest
from scipy import signal

import hipjax as hj
from hipjax.templates import Poses, em_step, fit, nulls
from tests.helpers import assert_close, assert_finite, slow, slow_but
from tests.templates.conftest import POSES


def test_planted_templates_come_back(mix, white, planted):
    for found in (mix.templates, mix.filters, white.templates):
        assert min(max(signal.correlate2d(t, x).max() for x in found) for t in planted[0]) > 0.95


@pytest.mark.parametrize("law", slow_but(["tilt"], ["tilt", "slides", "naive"]))
def test_em_never_lowers_its_objective(key, rng, planted, law):
    patches = planted[1] + rng.normal(0, 40, planted[1].shape).astype(np.float32)
    _, history = fit(key, patches, 2, (6, 6), poses=POSES, law=law, steps=12, tolerance=0)
    assert len(history.objective) == 12
    assert np.diff(history.objective).min() > -1e-6
    assert history.objective[-1] > history.objective[0]


def test_degenerate_patches_cannot_collapse_a_template(key, planted):
    one = np.broadcast_to(planted[1][0], planted[1].shape)
    for patches, weights in [(0 * one, None), (one, None), (planted[1], np.eye(128)[3])]:
        mix, history = fit(key, patches, 2, (6, 6), "white", poses=POSES, weights=weights)
        assert_finite((mix, history, hj.templates.log_ratio(mix, patches)))
    assert mix.strengths.max() < 2
    assert history.starved.any()


def test_weights_resuming_and_no_second_compilation(key, mix, planted, compilations):
    patches, weights = planted[1], np.repeat([2.0, 0, 1], [10, 10, 108])
    whole, _ = fit(key, patches[::-1], 2, (6, 6), poses=POSES, steps=4, tolerance=0)
    assert not compilations
    half = fit(key, patches[::-1], 2, (6, 6), poses=POSES, steps=2, tolerance=0)
    resumed, _ = fit(key, patches[::-1], steps=2, tolerance=0, start=half[0], history=half[1])
    assert_close(resumed, whole, 0)
    repeated = em_step(mix, patches.repeat(weights.astype(int), 0))
    assert_close(em_step(mix, patches, weights=weights)[0].filters, repeated[0].filters, 1e-2)
    assert_close(em_step(mix, patches, weights=weights)[1].objective, repeated[1].objective)


@pytest.mark.slow
def test_init_and_a_step_run_under_vmap(key, planted):
    def two_steps(key):
        mix = hj.templates.init(key, planted[1][:16], 2, (8, 8), "white", poses=Poses())
        mix, first = em_step(mix, planted[1][:16], "white")
        return em_step(mix, planted[1][:16], "white")[1].objective - first.objective

    assert (jax.vmap(two_steps)(jax.random.split(key)) > -1e-6).all()


@pytest.mark.slow
def test_coarse_and_super_resolved_templates(key, rng):
    truth = hj.templates.nulls.scale_free(12, 12)[0]
    shifts = rng.integers(2, size=(64, 2))
    wide = np.pad(truth, 1, mode="edge")
    fine = np.stack([wide[1 - y :, 1 - x :][:12, :12] for y, x in shifts])
    small = fine.reshape(64, 6, 2, 6, 2).mean((2, 4))
    halves = Poses((-0.5, 0, 0.5), (-0.5, 0, 0.5))
    mix, _ = fit(key, small, 1, (12, 12), "white", poses=halves, fine=2, steps=30)
    assert hj.templates.correlations(mix, small).max((1, 2)).min() > 0.99
    mix, _ = fit(key, fine[:1].repeat(8, 0), 1, (6, 6), "white", poses=Poses(), coarse=2)
    assert np.corrcoef(mix.templates.ravel(), small[0].ravel())[0, 1] > 0.999


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": (10, 3)}, r"at most \(9, 9\)"),
        ({"background": np.ones((5, 8, 8))}, r"background: expected grey \[N, 9, 9\]"),
        ({"patches": np.full((3, 9, 9), np.nan)}, "patch 0 holds NaN"),
        ({"patches": np.ones((3, 9, 9, 3))}, "expected grey"),
        ({"patches": [np.ones((9, 9)), np.ones((8, 9))]}, "one size"),
        ({"poses": Poses((12,))}, "covers almost none"),
        ({"law": "normal"}, "law: expected"),
        ({"count": 0}, "count: expected"),
    ],
)
def test_mistakes(key, planted, changes, message):
    with pytest.raises(ValueError, match=message):
        fit(key, **{"patches": planted[1], "count": 2, "shape": (6, 6)} | changes)


@pytest.mark.parametrize("null", [slow("white"), "patches", slow(None)])
@pytest.mark.slow
def test_a_mixture_remembers_its_null(key, rng, null, tmp_path):
    patches = np.float32(rng.normal(size=(2, 40, 8, 8)).cumsum(-1))
    null = patches[1] if null == "patches" else null
    hj.save(tmp_path / "mix", fit(key, patches[0], 2, (6, 6), null, poses=Poses(), steps=1)[0])
    mix, given = hj.load(tmp_path / "mix"), nulls.scale_free(8, 8) if null is None else null
    assert_close(em_step(mix, patches[0]), em_step(mix, patches[0], given), 1e-5)
    assert_close(hj.templates.sample(key, mix, (3, 8, 8)), hj.templates.sample(key, mix, 3, given))
