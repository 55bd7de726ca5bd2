import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hipjax as hj
from hipjax._core import chunks
from tests import reference
from tests.helpers import SPLIT, TIED, assert_close, assert_finite, random_model, slow


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        slow((4, 8), {"levels": 2, "labels": 3}),
        ((5, 5), {"levels": 3, "labels": (2, 2, 3)}),
        slow((3, 4, 2), {"levels": 2, "labels": 3, "channels": 2}),
        slow((5, 6), {"levels": 3, "labels": (2, 2, 3), **TIED}),
        ((6, 3, 2), {"levels": 2, "labels": 2, "channels": 2, **SPLIT}),
    ],
    ids=str,
)
def test_equals_enumeration(rng, shape, options):
    for seed in range(3):
        model, image = random_model(hj.Config.paper(**options), seed), 2 * rng.normal(size=shape)
        potentials, transitions, rest = reference.factors(model, image)
        truth = reference.enumerate_labellings(potentials, transitions)
        assert_close(hj.log_prob(model, image), truth.log_partition + rest)
        assert_close(hj.posterior(model, image), truth.posterior, 1e-4)
        assert_close(hj.most_probable_labels(model, image), truth.best, 0)


@pytest.mark.parametrize("shape", [(65, 99), (1, 64), (1, 1), (8, 8)], ids=str)
def test_five_levels_equal_float64_numpy(rng, shape):
    model, image = random_model(hj.Config.paper(labels=3)), rng.normal(size=shape)
    assert_close(hj.log_prob(model, image), reference.log_prob(model, image))


def test_the_default_model_equals_float64_numpy(photographs):
    model, image = hj.pretrained("natural-grey"), photographs[2, :13, :22]
    assert_close(hj.log_prob(model, image), reference.log_prob(model, image))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 4), TIED),
        slow((3, 1), SPLIT),
        ((2, 2), {"pyramid": "haar"}),
        slow((1, 3), {"pyramid": "haar"}),
        slow((3, 1), {"pyramid": "cdf97"}),
        slow((1, 3), {"pyramid": "gaussian"}),
        slow((1, 2, 2), {"pyramid": "cdf53", "channels": 2}),
    ],
    ids=str,
)
def test_integrates_to_one_by_quadrature(shape, options):
    model = random_model(hj.Config.paper(levels=2, labels=2, **options), strength=0.1)
    size = np.prod(shape)
    # The trapezoid rule converges fast for Gaussians, on a grid shaped like the samples.
    samples = np.asarray(hj.sample(jax.random.key(0), model, (2000, *shape))).reshape(-1, size)
    factor, axis = np.linalg.cholesky(np.cov(samples.T)), np.arange(-7, 7.1, 0.5)
    grid = np.stack(np.meshgrid(*[axis] * size), -1).reshape(-1, size) @ factor.T + samples.mean(0)
    density = np.exp(np.asarray(hj.log_prob(model, grid.reshape(-1, *shape)), float))
    assert density.sum() * 0.5**size * np.linalg.det(factor) == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize(
    ("shape", "lifting"), [((3, 3), "cdf97"), ((3, 5), "haar"), ((4, 4), "cdf53")], ids=str
)
@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_integrates_to_one_by_importance_sampling(key, rng, shape, lifting):
    model = random_model(hj.Config.paper(levels=3, labels=2, pyramid=lifting), strength=0.07)
    size = np.prod(shape)
    samples = np.asarray(hj.sample(key, model, (5000, *shape))).reshape(-1, size)
    factor, normal = 1.15 * np.linalg.cholesky(np.cov(samples.T)), rng.normal(size=(60_000, size))
    log_proposal = -0.5 * (normal**2 + np.log(2 * np.pi)).sum(1) - np.linalg.slogdet(factor)[1]
    points = (normal @ factor.T + samples.mean(0)).reshape(-1, *shape)
    assert np.exp(np.asarray(hj.log_prob(model, points)) - log_proposal).mean() == pytest.approx(
        1, abs=0.02
    )


def test_maps_add_up_to_log_prob_and_find_a_blemish(model, images):
    images = images[:, :31, :29].copy()
    images[0, 20, 11] -= 150
    total, pixels = hj.log_prob(model, images), hj.pixel_log_prob(model, images)
    assert_close(sum(level.sum((1, 2)) for level in hj.site_log_prob(model, images)), total)
    assert_close(pixels.sum((1, 2)), total)
    assert tuple(np.array(np.unravel_index(np.argmin(pixels[0]), (31, 29))) // 2) == (10, 5)


@pytest.mark.slow
def test_maps_add_up_under_gates_and_keep_small_differences(rng):
    model = random_model(hj.Config.paper(levels=3, labels=2, **SPLIT))
    image = rng.normal(size=(1024, 1024)).astype(np.float32)
    moved = image.copy()
    moved[12, 13] += 0.02
    before, after = hj.site_log_prob(model, image), hj.site_log_prob(model, moved)
    assert_close(
        sum(np.sum(level, dtype=float) for level in map(np.asarray, before)),
        hj.log_prob(model, image),
    )
    exact = reference.log_prob(model, moved[:32, :40]) - reference.log_prob(model, image[:32, :40])
    assert_close(sum((a - b).sum() for a, b in zip(after, before, strict=True)), exact, 1e-3)


def test_a_finest_site_holds_its_marginal_log_density(rng):
    model, image = random_model(hj.Config.paper(levels=3, labels=3)), rng.normal(size=(8, 8))
    potentials, transitions, _ = reference.factors(model, image)
    marginal = (transitions[2][0, 0] @ transitions[1][0, 0] @ transitions[0][0, 0])[0]
    expected = np.log(np.exp(potentials[0]) @ marginal) - 3 * np.log(float(model.scale[0]))
    assert_close(hj.site_log_prob(model, image)[0], expected)


@pytest.mark.parametrize("options", [slow({"pyramid": "cdf97"}), SPLIT], ids=["cdf97", "split"])
def test_padded_images_give_the_unpadded_results(rng, options):
    model = random_model(hj.Config.paper(levels=2, labels=3, **options))
    singles = [rng.normal(size=shape) for shape in [(13, 7), (1, 24)]]
    padded, sizes = hj.pad(singles)

    @jax.jit
    def answers(x, sizes=None):
        maps = hj.posterior, hj.most_probable_labels
        return hj.log_prob(model, x, sizes=sizes), [f(model, x, sizes=sizes) for f in maps]

    together = jax.vmap(answers)(padded, sizes)
    for index, single in enumerate(singles):
        for big, small in zip(
            jax.tree.leaves(together), jax.tree.leaves(answers(single)), strict=True
        ):
            assert_close(big[(index, *map(slice, small.shape))], small, 1e-4)
    posterior, labels = together[1]
    assert not posterior[0][1, 1:].any()
    assert (labels[0][1, 1:] == -1).all()


def test_a_list_of_mixed_sizes_keeps_its_order(rng):
    model = random_model(hj.Config.paper(levels=3, labels=2))
    singles = [rng.normal(size=shape) for shape in [(9, 70), (5, 5), (66, 3), (12, 20)]]
    expected = np.array([reference.log_prob(model, single) for single in singles])
    assert_close(hj.log_prob(model, singles), expected)
    assert_close(jax.jit(hj.log_prob)(model, singles), expected)


@pytest.mark.slow
def test_chunks_and_skipped_padding_change_nothing(monkeypatch, model, images):
    sizes = np.array([[32, 32], [3, 30], [0, 0], [17, 9], [8, 8], [25, 31]])

    def answers():
        jax.clear_caches()
        return [f(model, images, sizes=sizes) for f in (hj.log_prob, hj.posterior, hj.e_step)]

    whole = answers()
    monkeypatch.setattr(chunks, "CPU_CHUNK", 2**11)
    assert_close(answers(), whole)
    assert whole[0][2] == 0


@pytest.mark.parametrize("argument", ["missing", slow("sizes")])
def test_hidden_pixels_may_hold_anything(images, argument):
    model = hj.rescale(random_model(hj.Config.paper(levels=2, labels=2, **SPLIT)), 50.0)
    hidden = np.zeros(images.shape, bool)
    hidden[:, 19:], hidden[:, :, 27:] = True, True
    options = {"missing": hidden} if argument == "missing" else {"sizes": (19, 27)}
    score = jax.jit(jax.value_and_grad(lambda m, x: hj.log_prob(m, x, **options).sum(), (0, 1)))
    results = [
        score(model, np.where(hidden, np.float32(fill), images)) for fill in (0, 1e9, np.nan)
    ]
    assert_finite(results)
    assert_close(results[1:], results[:1] * 2, 0)
    assert not np.asarray(results[0][1][1])[hidden].any()


def test_sites_that_depend_on_a_missing_pixel_drop_out(rng):
    model, image = random_model(hj.Config.paper(levels=2, labels=3)), rng.normal(size=(16, 20))
    missing = np.zeros(image.shape, bool)
    missing[5, 9] = True
    potentials, transitions, rest = reference.factors(model, image)
    potentials[0][1:4, 3:6], potentials[1][0:3, 1:4] = 0, 0
    lost = reference.log_normal(
        *(np.asarray(x[0], float) for x in model.coarsest),
        np.zeros(0),
        reference.features(model, image)[1][1, 2],
    )
    jacobian = (2 * 9 * 3 + 1) * np.log(float(model.scale[0]))
    expected = reference.upward_downward(potentials, transitions)[0] + rest - lost + jacobian
    assert_close(hj.log_prob(model, image, missing=missing), expected)
    assert_close(hj.log_prob(model, np.ma.array(image, mask=missing)), expected)
    assert hj.log_prob(model, image, missing=np.ones_like(missing)) == 0


@pytest.mark.slow
def test_what_is_scored_does_not_depend_on_missing_pixels(rng):
    model = random_model(hj.Config.paper(levels=2, labels=2, pyramid="cdf97", **TIED))
    image, missing = rng.normal(size=(47, 50)), np.zeros((47, 50), bool)
    missing[20, 31] = True
    masked = hj.site_log_prob(model, image, missing=missing)[0]
    whole, kept = hj.site_log_prob(model, np.where(missing, 9.0, image))[0], np.abs(masked) > 1e-4
    assert 0.8 < kept.mean() < 1
    assert_close(masked[kept], whole[kept])


def test_rescale_changes_log_densities_by_the_jacobian_alone(rng):
    model = random_model(hj.Config.paper(levels=2, labels=3, channels=2))
    image, scale, offset = rng.normal(size=(3, 4, 2)), np.array([255, -0.5]), np.array([7, 1])
    other = hj.rescale(model, scale, offset)
    assert_close(
        hj.log_prob(other, image * scale + offset), hj.log_prob(model, image) - 12 * np.log(127.5)
    )
    assert_close(hj.posterior(other, image * scale + offset), hj.posterior(model, image), 1e-4)


def test_bits_per_dim_bounds_the_code_length():
    model = hj.rescale(random_model(hj.Config.paper(levels=1, labels=2)), 3.0)
    image, offsets = np.array([[2, -1]]), np.linspace(-0.49, 0.49, 50)
    cell = image + np.stack(np.meshgrid(offsets, offsets), -1).reshape(-1, 1, 2)
    log_density = np.asarray(hj.log_prob(model, cell)) / np.log(2)
    code_length = -np.log2(np.exp2(log_density).mean()) / 2
    keys = jax.random.split(jax.random.key(0), 4000)
    bound = float(jax.vmap(lambda key: hj.bits_per_dim(key, model, image))(keys).mean())
    assert bound == pytest.approx(-log_density.mean() / 2, abs=0.01)
    assert code_length < bound


def test_bits_per_dim_does_not_depend_on_batching_or_padding(key, model, photographs):
    together = hj.bits_per_dim(key, model, photographs)
    assert_close(hj.bits_per_dim(key, model, photographs[3].astype(np.int64)), together[3])
    mixed = hj.bits_per_dim(key, model, [photographs[0, :9], photographs[3]])
    assert_close(mixed[1], together[3])


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, ">u2", np.float16, jnp.bfloat16, np.float64])
def test_any_real_dtype_is_computed_in_float32(model, photographs, dtype):
    result = hj.log_prob(model, photographs.astype(dtype))
    assert result.dtype == np.float32
    assert_close(result, hj.log_prob(model, photographs.astype(np.float32)), 1e-6)


def test_float32_is_close_to_float64(model, images, float64):
    exact = hj.log_prob(model, images.astype(np.float64))
    assert exact.dtype == np.float64
    assert_close(exact[1], reference.log_prob(model, images[1]), 1e-7)
    np.testing.assert_allclose(hj.log_prob(model, images), exact, rtol=1e-5)


def test_nan_in_a_scored_pixel_is_not_hidden(model, images):
    images = images.copy()
    images[2, 5, 5] = np.nan
    assert np.isnan(hj.log_prob(model, images)).tolist() == [i == 2 for i in range(6)]


def test_a_users_context_sees_the_window_of_the_coarser_image(rng):
    def up_and_left(window):
        return window[0, 1]

    plain = random_model(hj.Config.paper(levels=1, labels=1, radius=2, context=up_and_left))
    coefficients = jnp.zeros((1, 1, 3, 5)).at[0, 0, 0, 1].set(1)
    emissions = plain.emissions._replace(
        coefficients=coefficients, log_std=jnp.full((1, 1, 3), -12.0)
    )
    model = dataclasses.replace(plain, emissions=emissions, offset=jnp.zeros(1))
    image = np.asarray(hj.sample(jax.random.key(0), model, (12, 12)), float)
    coarse, details = reference.haar(image[..., None])
    assert_close(details[2:, 1:, 0], coarse[:-2, :-1, 0], 1e-3)
    assert hj.log_prob(model, image) > 0 > hj.log_prob(model, image.T)
