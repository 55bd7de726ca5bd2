"""Growth, stepwise EM and gradient training, and the hard cases for a model that uses them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from skimage import data

import hipjax as hj
from hipjax.data.batch import flatten
from hipjax.data.streams import TrainingSet
from hipjax.hip import forest, statistics
from hipjax.hip.analysis import halo_of
from hipjax.hip.fit.problem import Likelihood
from hipjax.hip.gates import following_contrast
from tests.helpers import assert_close, assert_finite, random_model, small

BRIEF = [
    hj.Growth(iterations=3),
    hj.StepwiseEM(steps=2, updates=2),
    hj.Gradient(steps=3, updates=5),
]


@pytest.fixture(scope="module")
def patches():
    return data.camera().reshape(16, 32, 16, 32).swapaxes(1, 2).reshape(-1, 32, 32)


@pytest.fixture(scope="module")
def brief(key, images):
    return hj.fit(key, images, small(), phases=BRIEF)


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_gradients_on_whole_trees_gain_on_held_out_images(key, patches):
    train, scores = patches[::4], {}

    def record(model, history):
        scores[history.phase[-1]] = hj.bits_per_dim(key, model, patches[1::4]).mean()

    _, history = hj.fit(key, train, small(), phases=[hj.Growth(), hj.Gradient()], callback=record)
    paper, _ = hj.fit(key, train, hj.Config.paper(levels=2, labels=4))
    assert list(scores) == ["growth", "gradient"]
    assert history.status == hj.Status.COMPLETE
    assert scores["gradient"] + 0.03 < scores["growth"]
    assert scores["gradient"] + 0.1 < hj.bits_per_dim(key, paper, patches[1::4]).mean()


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_a_few_tiny_images_do_not_overfit(key, patches):
    train, held_out = patches[100:250:25], patches[101:251:5]
    model, history = hj.fit(key, train, small(components=32))
    paper, _ = hj.fit(key, train, hj.Config.paper(model.config.levels))
    assert set(history.phase) == {"growth", "shifted", "aligned"}
    assert model.active.sum() < 32
    ours, theirs = (hj.bits_per_dim(key, x, held_out).mean() for x in (model, paper))
    assert ours < theirs


@pytest.mark.parametrize("components", [0, 8])
@pytest.mark.slow
def test_growth_finds_the_planted_number_of_gaussians(key, components):
    truth = random_model(hj.Config.paper(levels=2, labels=(2, 1)), strength=0.05)
    stds = jnp.zeros((2, 2, 3)).at[0, 1].set(-1.5)
    truth = dataclasses.replace(
        truth,
        emissions=truth.emissions._replace(log_std=stds),
        transitions=jnp.full((2, 2, 2), 0.5),
    )
    config = hj.Config.paper(
        levels=2, labels=2 if components else 8, components=components, grow="mdl"
    )
    model, _ = hj.fit(key, hj.sample(key, truth, (32, 32, 32)), config)
    assert model.active.sum(1).tolist() == [2, 1]


@pytest.mark.slow
def test_stepwise_em_on_samples_reaches_em(monkeypatch, key, patches):
    config = hj.Config.paper(levels=2, labels=3)
    monkeypatch.setattr("hipjax.hip.fit.problem.SUBSAMPLE", 2**14)
    monkeypatch.setattr("hipjax.hip.fit.problem.POOL", 2**16)
    models = [
        hj.fit(key, patches, config, phases=[phase])[0]
        for phase in (hj.EM(), hj.StepwiseEM(steps=10, updates=20, batch=2**14))
    ]
    full, stepwise = (float(hj.bits_per_dim(key, model, patches).mean()) for model in models)
    assert stepwise == pytest.approx(full, abs=0.02)


@pytest.mark.parametrize("options", [{"pyramid": "cdf97"}, {"channels": 2}], ids=str)
@pytest.mark.slow
def test_trees_with_their_margins_hold_the_whole_likelihood(rng, options):
    model = random_model(small(**options))
    images = rng.normal(size=(2, 19, 22, model.channels)).squeeze()
    batch = hj.Batch(
        images, np.array([[19, 22], [5, 14]]), rng.random((2, 19, 22)) < 0.002, np.array([1.0, 3.0])
    )
    trees = jax.jit(lambda x: forest.trees_of(model, flatten(x, model.config.channels)))(batch)
    assert_close(jax.jit(statistics.of_analysis)(model, trees)[0], hj.e_step(model, batch), 1e-4)


@pytest.mark.parametrize("opened", [False, True], ids=["closed", "one slope"])
@pytest.mark.slow
def test_growth_may_spare_gates_only_while_they_are_closed(key, rng, opened):
    images = np.float32(rng.normal(size=(2, 19, 22, 2)).cumsum(1))
    model = hj.init(key, images, small(channels=2))
    if opened:
        model = dataclasses.replace(model, gates=following_contrast(model.gates))
    tiles = TrainingSet(key, hj.Batch(images), 2, halo_of(model.config), None, progress=False)
    sample = Likelihood(tiles, model, 0.0)
    assert_close(sample.statistics(model), hj.e_step(model, images), 1e-4)


@pytest.mark.slow
def test_freezing_every_part_is_refused(key, images, brief):
    with pytest.raises(ValueError, match=r"frozen: .* leaves no part"):
        hj.fit(key, images, start=brief[0], phases=[hj.Gradient(frozen=hj.hip.free.PARTS)])


@pytest.mark.parametrize("stop", [1, 3, 5])
def test_resuming_from_a_file_equals_not_stopping(key, images, brief, tmp_path, stop):
    hj.save(tmp_path / "checkpoint", hj.fit(key, images, small(), stop, phases=BRIEF))
    model, history = hj.load(tmp_path / "checkpoint")
    assert_close(hj.fit(key, images, start=model, history=history, phases=BRIEF), brief, 0)


@pytest.mark.usefixtures("brief")
def test_a_second_fit_compiles_nothing(images, compilations):
    key = jax.random.key(1)
    compilations.clear()
    hj.fit(key, 255 - images[::-1], small(), phases=BRIEF)
    assert not compilations


def test_any_optimiser_with_frozen_parts(key, images, brief):
    phase = hj.Gradient(optax.adamw(1e-2, weight_decay=0.1), 1, 10, frozen=["means", "mixing"])
    before, after = brief[0], hj.fit(key, images, start=brief[0], phases=[phase])[0]
    for part in (lambda m: m.emissions.coefficients, lambda m: m.mixing, lambda m: m.offset):
        assert_close(part(after), part(before), 0)
    assert not np.allclose(after.transitions, before.transitions)


def test_units_and_offsets_change_only_the_jacobian(key, images, brief):
    _, history = hj.fit(key, images * 257 + 1e4, small(), phases=BRIEF)
    assert_close(history.objective + np.log(257), brief[1].objective, 1e-3)


@pytest.mark.parametrize(
    "degenerate",
    [np.zeros_like, lambda x: np.minimum(x, 100), lambda x: 0 * x + np.arange(32, dtype="f")],
    ids=["zero", "half-saturated", "ramp"],
)
@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_degenerate_images_stay_finite_and_above_the_floor(key, images, degenerate):
    model, history = hj.fit(
        key, degenerate(images), small(), phases=[*BRIEF, hj.Gradient(steps=1, updates=300)]
    )
    assert_finite((model, history, hj.log_prob(model, images), hj.sample(key, model, (8, 8))))
    peak = -(model.prior.log_floor[0] + np.log(model.scale[0] * np.sqrt(2 * np.pi))).sum()
    assert hj.site_log_prob(model, degenerate(images))[0].max() < peak + 1e-3


def test_hidden_pixels_and_weightless_images_may_hold_anything(key, images):
    missing = np.zeros(images.shape, bool)
    missing[:, :9, 20:] = True
    fits = []
    for fill in (0, np.nan):
        spoiled = np.where(missing, np.float32(fill), images)
        spoiled[2] = fill
        fits.append(
            hj.fit(key, spoiled, small(), phases=BRIEF, missing=missing, weights=[1, 2, 0, 1, 1, 1])
        )
    assert_finite(fits)
    assert_close(*fits, 0)


@pytest.mark.slow
def test_grey_stored_as_three_equal_channels(key, images):
    colour = np.repeat(images[..., None], 3, -1)
    model, _ = hj.fit(key, colour, small(levels=1), phases=BRIEF)
    assert_finite((model, hj.log_prob(model, colour)))


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_thirteen_bands_of_unlike_scales_share_what_they_know(key, rng, patches):
    scene = hj.dequantise(key, patches[96:192])[..., None]
    scales = np.logspace(-3, 4, 13)
    bands = (np.asarray(scene) + rng.normal(size=(*scene.shape[:3], 13))) * scales + 5 * scales
    model, _ = hj.fit(key, bands[::2], hj.Config(levels=2, labels=2, components=2, grow=None), 3)
    nats = (
        -np.asarray(hj.log_prob(model, bands[1::2])).sum() / bands[1::2].size
        - np.log(scales).mean()
    )
    # Twelve bands should cost little more than their noise, 1.42 nats; alone, each over 2.
    assert 1.42 < nats < 1.9


@pytest.mark.slow
def test_sixteen_bit_images_cost_eight_bits_more(key, rng, photographs):
    deep = (photographs.astype(np.uint16) << 8) + rng.integers(
        256, size=photographs.shape, dtype=np.uint16
    )
    bits = [
        hj.bits_per_dim(key, hj.fit(key, x, small(), 3)[0], x).mean() for x in (photographs, deep)
    ]
    assert bits[1] - bits[0] == pytest.approx(8, abs=0.05)
