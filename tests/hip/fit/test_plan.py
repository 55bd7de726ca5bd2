import gc

import jax
import numpy as np
import pytest

import hipjax as hj
from hipjax._core import progress
from hipjax.hip.fit import plan
from tests.helpers import assert_close, assert_finite, slow

RAMP = np.add.outer(np.arange(32.0), 2 * np.arange(32.0))


def test_stops_on_convergence(key, images, config):
    _, history = hj.fit(key, images, config, steps=500, tolerance=1e-3)
    gains = np.diff(history.objective)
    assert history.status == hj.Status.CONVERGED
    assert 0 <= gains[-1] < 1e-3 <= gains[:-1].min()


def test_resuming_from_a_file_equals_not_stopping(key, photographs, config, tmp_path):
    whole = hj.fit(key, photographs, config, steps=7)
    path = tmp_path / "checkpoint.npz"
    hj.fit(key, photographs, config, steps=3, callback=lambda *state: hj.save(path, state))
    model, history = hj.load(path)
    assert_close(hj.fit(key, photographs, steps=4, start=model, history=history), whole, 0)


def test_a_given_start_is_kept(key, images, model):
    assert_close(hj.fit(key, images, start=model, steps=0)[0], model, 0)
    assert_close(hj.fit(key, images, start=model, steps=1)[0], hj.em_step(model, images)[0], 1e-4)
    with pytest.raises(ValueError, match="config: expected None or that of `start`"):
        hj.fit(key, images, hj.Config(levels=2), start=model)


@pytest.mark.parametrize(
    ("asked", "stored", "fits"),
    [
        (hj.Config(), hj.Config(levels=2, components=12, position=True, atoms=3), True),
        (hj.Config(levels=3), hj.Config(levels=2), False),
        (hj.Config(gates=None), hj.Config(), False),
        (hj.Config(), hj.Config(gated_means=False), False),
        (hj.Config(), hj.Config.paper(), False),
        (hj.Config(), hj.Config.paper(components=32, gates=(48, 32), grow="mdl"), True),
    ],
    ids=["chosen", "levels", "gates", "means", "paper", "format 1"],
)
def test_a_config_must_describe_the_start(asked, stored, fits):
    assert plan._describes(asked, stored.resolved(None)) == fits


def test_integers_are_dequantised(key, photographs, config):
    noisy = hj.dequantise(key, photographs)
    assert_close(hj.fit(key, photographs, config, 3), hj.fit(key, noisy, config, 3), 1e-4)


class Stream:
    def __init__(self, *parts):
        self.parts = parts

    def __iter__(self):
        return iter(self.parts)


@pytest.mark.parametrize(
    "form",
    [
        list,
        lambda x: Stream(x[:4], x[4:]),
        lambda x: lambda: (x[i : i + 3] for i in (0, 3)),
        lambda x: Stream(
            list(x[:1]), hj.Batch(np.pad(x[1:], [(0, 0), (0, 5), (0, 9)]), sizes=(32, 32))
        ),
        lambda x: hj.Batch(x, missing=np.zeros((32, 32), bool)),
    ],
    ids=["list", "iterable", "function", "mixed", "batch"],
)
def test_every_form_of_the_same_images_gives_the_same_fit(key, photographs, config, form):
    expected = hj.fit(key, photographs, config, steps=4)
    assert_close(hj.fit(key, form(photographs), config, steps=4), expected, 1e-3)


def test_weights_on_integer_images(key, photographs, config):
    weighted = hj.fit(key, photographs, config, 4, weights=[2, 0, 1, 1, 1, 1])
    assert_close(weighted, hj.fit(key, photographs[[0, 0, 2, 3, 4, 5]], config, 4), 1e-3)


def test_a_large_array_is_read_in_equal_slices(monkeypatch, key, photographs, config):
    expected = hj.fit(key, photographs, config, 4)
    monkeypatch.setattr("hipjax.data.buckets.VALUES", 4 * 32 * 32)
    monkeypatch.setattr("hipjax.data.streams.KEPT_VALUES", 0)
    assert_close(hj.fit(key, photographs, config, 4), expected, 1e-3)


@pytest.mark.slow
def test_a_second_fit_compiles_nothing(key, photographs, config, compilations):
    jax.clear_caches()
    hj.fit(key, photographs, config, steps=3)
    assert compilations
    other_key = jax.random.key(1)
    compilations.clear()
    hj.fit(other_key, 255 - photographs, hj.Config.paper(levels=3, labels=4), steps=4)
    assert not compilations


@pytest.mark.parametrize(
    "wrap", [None, lambda x: x[None], lambda x: [x]], ids=["list", "arrays", "lists"]
)
@pytest.mark.slow
def test_hundreds_of_sizes_take_few_compilations(key, rng, config, compilations, wrap):
    images = [rng.integers(0, 255, shape, np.uint8) for shape in rng.integers(10, 128, (200, 2))]
    source = images if wrap is None else Stream(*map(wrap, images))
    model, _ = hj.fit(key, source, config, steps=1, progress=False)
    assert_finite(hj.bits_per_dim(key, model, images))
    assert len(compilations) < 25


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_memory_does_not_grow_with_a_streams_length(key, photographs, config):
    def peak(batches):
        most = 0

        def stream():
            nonlocal most
            for index in range(batches):
                if index % 16 == 15:
                    most = max(most, sum(x.nbytes for x in jax.live_arrays()))
                yield photographs

        gc.collect()
        before = sum(x.nbytes for x in jax.live_arrays())
        hj.fit(key, stream, config, steps=1, progress=False)
        return most - before

    assert peak(1667) < 2.5 * peak(17) < 2**21  # Of 100 images, and of 10,000 that take 40 MB.


def test_progress_shows_only_on_long_work(monkeypatch, capsys, key, images, config):
    hj.fit(key, images, config, 2, progress=False)
    hj.fit(key, images, config, 2)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    hj.fit(key, images, config, 2, progress=False)
    assert capsys.readouterr() == ("", "")
    hj.fit(key, images, config, 2)
    out, err = capsys.readouterr()
    assert not out
    assert "2/2" in err
    assert "objective=" in err


@pytest.mark.parametrize("prior", [0, 4])
@pytest.mark.slow
def test_far_too_many_labels_stay_finite_and_are_reported(key, images, prior):
    tiny = images[:2, :16, :16]
    model, history = hj.fit(
        key, tiny, hj.Config.paper(labels=32, prior=prior), steps=50, tolerance=0
    )
    assert_finite((model, history, hj.log_prob(model, tiny)))
    assert history.starved[3].sum() > 16


@pytest.mark.parametrize(
    "degenerate",
    [
        np.zeros_like,
        lambda x: 0 * x + 0.1,
        lambda x: np.where(RAMP > 45, 255, x),
        lambda x: 0 * x + RAMP,
    ],
    ids=["zero", "constant", "half-saturated", "ramp"],
)
@pytest.mark.parametrize("prior", [slow(0), 4])
def test_degenerate_images_meet_the_floor(key, images, degenerate, prior):
    flat = degenerate(images).astype(np.float32)
    model, history = hj.fit(key, flat, hj.Config.paper(3, 4, prior=prior), steps=30)
    assert_finite((model, history, hj.log_prob(model, flat), hj.log_prob(model, images)))
    assert (model.emissions.log_std >= model.prior.log_floor[:, None] - 1e-5).all()
    # The floor magnifies the rounding of float32 moments. After a fall, the best model is kept.
    assert np.diff(history.objective)[:-1].min(initial=0) > -1e-3
    assert hj.objective(model, flat) > history.objective.max() - 1e-3
    with jax.enable_x64():
        exact = hj.fit(key, flat.astype(float), hj.Config.paper(3, 4, prior=prior), steps=30)[1]
    assert np.diff(exact.objective).min() > -1e-9


def test_a_large_offset_changes_nothing(key, rng, config):
    far = (60_000 + rng.normal(size=(6, 32, 32))).astype(np.float32)
    (model, history), (centred, expected) = (hj.fit(key, x, config, 8) for x in (far, far - 60_000))
    assert_close(history.objective, expected.objective, 1e-4)
    assert_close(hj.log_prob(model, far), hj.log_prob(centred, far - 60_000), 1e-4)


@pytest.mark.parametrize("scale", [1e-20, 1 / 255, 257, 1e20])
def test_units_change_only_the_jacobian(key, images, config, model, scale):
    scaled = images * np.float32(scale)
    other, _ = hj.fit(key, scaled, config, steps=5)
    per_value = np.asarray(hj.log_prob(other, scaled)) / 1024 + np.log(scale)
    assert_close(per_value, hj.log_prob(model, images) / 1024, 1e-4)
    assert_close(hj.posterior(other, scaled), hj.posterior(model, images), 0.01)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.slow
def test_grey_stored_as_three_equal_channels(key, photographs, config, dtype):
    colour = np.repeat(photographs[..., None], 3, -1).astype(dtype)
    model, history = hj.fit(key, colour, config, steps=20)
    assert_finite((model, hj.log_prob(model, colour)))
    assert history.status != hj.Status.FELL


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("form", [np.asarray, list, lambda x: Stream(x[:3], x[3:])])
def test_a_non_finite_image_is_named(key, images, config, bad, form):
    images = images.copy()
    images[4, 7, 7] = bad
    with pytest.raises(ValueError, match="image 4 holds NaN or infinity"):
        hj.fit(key, form(images), config)


def test_masked_nan_trains(key, images, config):
    images = images.copy()
    images[4, 7, 7] = np.nan
    masks = [np.isnan(image) if index == 4 else None for index, image in enumerate(images)]
    expected = hj.fit(key, images, config, 3, missing=np.isnan(images))
    assert_close(hj.fit(key, list(images), config, 3, missing=masks), expected, 1e-3)


def test_streams_that_cannot_be_read_again_are_refused(key, images, config):
    with pytest.raises(TypeError, match="read only once"):
        hj.fit(key, iter([images]), config)
    once = iter([images] * 3)
    with pytest.raises(ValueError, match="on reading it again"):
        hj.fit(key, lambda: once, config)
    with pytest.raises(ValueError, match="empty"):
        hj.fit(key, Stream(), config)


def test_no_data_at_all_is_an_error(key, images, config):
    with pytest.raises(FloatingPointError, match="some pixels count"):
        hj.fit(key, images, config, weights=np.zeros(6))
