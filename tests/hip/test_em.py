import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from skimage import data

import hipjax as hj
from hipjax.hip.maximising import log_prior
from tests import reference
from tests.helpers import SPLIT, TIED, assert_close, assert_finite, random_model, slow


@pytest.mark.parametrize(
    ("channels", "x64", "tolerance"),
    [(None, False, 2e-4), slow(None, True, 1e-10), slow(2, False, 2e-4), (2, True, 1e-10)],
)
def test_one_step_equals_the_papers_equations(rng, x64, tolerance, channels):
    with jax.enable_x64(x64):
        model = random_model(
            hj.Config.paper(3, (3, 2, 2), channels=channels, prior=0), strength=0.05
        )
        images = rng.normal(size=(8, 32, 24, channels or 1)).squeeze()
        new, info = hj.em_step(model, images)
    log_likelihood = sum(reference.log_prob(model, image) for image in images)
    assert_close(info.objective, log_likelihood / images.size, tolerance)
    for level, (f, g, joint) in enumerate(reference.sites(model, images)):
        counts = joint.sum(0)  # (13)
        transitions = np.asarray(new.transitions)[level, : len(counts), : counts.shape[1]]
        assert_close(transitions, counts / counts.sum(1, keepdims=True), tolerance)
        for label, posterior in enumerate(joint.sum(1).T):
            ours = reference.gaussian(*(np.asarray(x)[level, label] for x in new.emissions))
            assert_close(ours, reference.update_gaussian(f, g, posterior), tolerance)
    pixels = np.concatenate([reference.features(model, x)[1].reshape(12, -1) for x in images])
    _, mean, covariance = reference.gaussian(*(np.asarray(x)[0] for x in new.coarsest))
    assert_close(
        (mean, covariance), (pixels.mean(0), np.atleast_2d(np.cov(pixels.T, bias=True))), tolerance
    )


@pytest.mark.parametrize(
    "options",
    [{"channels": 2}, TIED | {"neighbours": 2}, SPLIT],
    ids=["colour", "tied", "split"],
)
@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_em_climbs_to_where_the_penalised_gradient_is_zero(rng, float64, options):
    """So the M-step matches the stated penalty, the gates and the density of odd edges."""
    start = random_model(hj.Config.paper(levels=2, labels=2, **options), strength=0.1)
    images = rng.standard_t(4, size=(30, 5, 7, start.channels)).squeeze()

    def objective(model):
        return hj.log_prob(model, images).sum() + log_prior(model)

    end, info = jax.lax.scan(lambda model, _: hj.em_step(model, images), start, length=3000)
    assert np.diff(info.objective).min() > -1e-12
    gradient = jax.jit(jax.grad(objective))(end)
    tables = gradient.transitions, gradient.mixing, gradient.scale_weights
    for x in jax.tree.leaves((gradient.emissions, gradient.coarsest, tables)):
        assert np.abs(x).max() < 1e-3
    assert_close(hj.em_step(end, images)[1].objective, jax.jit(objective)(end) / images.size, 1e-12)


@pytest.mark.slow
def test_recovers_planted_parameters(key):
    truth = random_model(hj.Config.paper(levels=2, labels=2), strength=0.1)
    stds = jnp.broadcast_to(jnp.array([-1.5, 0.0])[:, None], (2, 2, 3))
    truth = dataclasses.replace(
        truth,
        emissions=truth.emissions._replace(log_std=stds),
        transitions=jnp.array([[[0.9, 0.1], [0.2, 0.8]], [[0.4, 0.6], [0.5, 0.5]]]),
    )
    images = hj.sample(key, truth, (128, 64, 64))
    model, _ = hj.fit(key, images, truth.config, tolerance=1e-6)
    assert_close(model.transitions, truth.transitions, 0.02)
    assert_close(model.emissions.log_std + np.log(model.scale[0] / truth.scale[0]), stds, 0.02)
    slopes = [np.asarray(m.emissions.coefficients)[..., 1:10] for m in (model, truth)]
    assert_close(*slopes, 0.06)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("camera", {}),
        ("camera", {"prior": 0, "levels": 3, "labels": 8, "pyramid": "gaussian"}),
        ("astronaut", {"labels": 4, "levels": 3, "components": 6, "scales": 2, "neighbours": 2}),
    ],
)
@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_never_lowers_its_objective_on_photographs(key, name, options):
    image = getattr(data, name)()[None, 30:285, 100:421]
    _, history = hj.fit(key, image, hj.Config.paper(**options), steps=60, tolerance=0)
    assert len(history.objective) == 60
    assert np.diff(history.objective).min() > -2e-6


@pytest.mark.parametrize("first", [3, 4])
def test_statistics_add(model, images, first):
    merged = jax.tree.map(
        jnp.add, hj.e_step(model, images[:first]), hj.e_step(model, images[first:])
    )
    assert_close(merged, hj.e_step(model, images))
    assert_close(hj.m_step(model, merged), hj.em_step(model, images)[0], 1e-3)


def test_weight_two_is_a_duplicate_and_weight_zero_a_removal(key, config, model, images):
    spoiled, weights, repeated = images.copy(), [2, 0, 1, 1, 1, 1], images[[0, 0, 2, 3, 4, 5]]
    spoiled[1] = np.nan
    assert_close(hj.e_step(model, spoiled, weights=weights), hj.e_step(model, repeated))
    assert_close(
        hj.init(key, spoiled, config, weights=weights), hj.init(key, repeated, config), 1e-3
    )


def test_padding_and_lists_give_the_unpadded_statistics(model, images):
    singles = [images[1], images[2, :13, :30], images[3, :13, :30]]
    expected = jax.tree.map(
        jnp.add, hj.e_step(model, singles[0]), hj.e_step(model, np.stack(singles[1:]))
    )
    padded, sizes = hj.pad(singles)
    assert_close(hj.e_step(model, padded, sizes=sizes), expected)
    assert_close(hj.e_step(model, singles), expected)
    assert expected.values == sum(single.size for single in singles)


def test_a_fully_missing_image_adds_nothing(model, images):
    missing = np.zeros(images.shape, bool)
    missing[4:] = True
    stats = hj.e_step(model, np.where(missing, np.nan, images), missing=missing)
    assert_close(stats, hj.e_step(model, images[:4]))


@pytest.mark.parametrize("prior", [0, 4])
def test_a_label_whose_mean_starts_at_a_million(model, images, prior):
    far = model.emissions._replace(
        coefficients=model.emissions.coefficients.at[:, 1, :, 0].set(1e6)
    )
    model = dataclasses.replace(
        model, emissions=far, config=dataclasses.replace(model.config, prior=prior)
    )
    model, info = hj.em_step(model, images)
    assert_finite((model, info))
    assert info.status == hj.Status.IMPROVING
    assert info.starved[:, 1].all()
    assert_close(model.transitions.sum(-1), np.ones((3, 4)))


def test_trouble_is_a_status_and_keeps_the_parameters(model, images):
    spoiled = images.copy()
    spoiled[0, 0, 0] = np.inf
    kept, info = hj.em_step(model, spoiled)
    assert info.status == hj.Status.NOT_FINITE
    assert_close(kept, model, 0)


def test_status_compares_with_the_previous_objective(model, images):
    objective = float(hj.em_step(model, images)[1].objective)
    statuses = [
        hj.em_step(model, images, previous=objective - gain, tolerance=0.01)[1].status
        for gain in (0.1, 0.001, -0.001)
    ]
    assert statuses == [hj.Status.IMPROVING, hj.Status.CONVERGED, hj.Status.FELL]


def test_spare_labels_stay_out_of_use(key, images):
    model, history = hj.fit(key, images, hj.Config.paper(3, (4, 2, 1)), steps=5)
    assert [level.shape[-1] for level in hj.posterior(model, images)] == [4, 2, 1]
    assert not model.transitions[1, :, 2:].any()
    assert not history.starved[1, 2:].any()


def test_the_m_step_is_equation_13_from_any_model(images, model):
    plain = dataclasses.replace(model, config=dataclasses.replace(model.config, prior=0))
    stats = hj.e_step(plain, images)
    other = dataclasses.replace(plain, transitions=plain.transitions[..., ::-1] ** 2)
    counts = np.asarray(stats.counts.transitions, float)[:-1]
    for start in (plain, other, hj.m_step(plain, stats)):
        found = hj.m_step(start, stats).transitions[:-1]
        assert_close(found, counts / counts.sum(-1, keepdims=True), 1e-5)


@pytest.mark.parametrize("channels", [None, 2])
def test_the_papers_parameters_are_those_of_the_density(channels):
    model = random_model(hj.Config.paper(3, (3, 2, 4), channels=channels))
    levels = hj.paper_parameters(model)
    assert [x.transitions.shape for x in levels] == [(2, 3), (4, 2), (1, 4)]
    for number, level in enumerate(levels):
        assert_close(level.transitions.sum(1), np.ones(len(level.transitions)))
        for label, ours in enumerate(zip(level.M, level.g_bar, level.Lambda, strict=True)):
            chain = (np.asarray(x)[number, label] for x in model.emissions)
            assert_close(ours, reference.gaussian(*chain))
