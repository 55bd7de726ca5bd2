"""Outside `jit` images are padded and cut up. That changes no answer, and bounds compilation."""

import collections
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from skimage import data

import hipjax as hj
from hipjax._core import programs
from hipjax._core.compiling import program
from hipjax.data import buckets, inputs
from tests.helpers import assert_close, random_model, slow, slow_but
from tests.test_contracts import ROWS, stored

PHOTO = np.float32(data.camera()[100:, 150:])
ANY_SIZE = [
    name
    for name in ROWS
    if not name.startswith(("tree", "views", "pyramid", "emissions", "paper"))
    and "objects" not in name
    and name not in ("templates.log_ratio", "templates.sample", "templates.em_step", "sample")
]
CALLS = {name: ROWS[name].call for name in ANY_SIZE} | {
    "restore.inpaint": lambda prior, x: hj.restore.inpaint(x, x % 3 == 0, prior=prior, steps=2),
    "a sample of restore.upscale": lambda prior, x: hj.restore.upscale(
        x, 2, sigma=2.0, prior=prior, key=jax.random.key(0), steps=2
    ),
    "sample": lambda model, x: hj.sample(jax.random.key(0), model, x.shape),
}
USUAL = ["log_prob", "templates.scan"]


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(buckets, "SIDE", 32)


@pytest.mark.parametrize("name", slow_but(USUAL, CALLS))
def test_a_new_size_compiles_nothing_and_gives_what_jit_does(name, compilations):
    row = ROWS[name.split()[-1] if name.startswith("a ") else name]
    fitted, call = stored()[row.fitted], CALLS[name]
    call(fitted, PHOTO[:41, :53])
    compilations.clear()
    found = [call(fitted, PHOTO[:height, :width]) for height, width in [(54, 40), (47, 35)]]
    assert not compilations
    assert_close(found[1], jax.jit(call)(fitted, PHOTO[:47, :35]), row.tolerance)


@pytest.mark.usefixtures("usual_tiles")
@pytest.mark.slow
def test_the_usual_tiles_give_the_untiled_result():
    model, image = stored()["model"], np.tile(PHOTO[:70], 2)
    assert image.shape[1] > buckets.SIDE
    for function in (hj.pixel_log_prob, hj.e_step):
        assert_close(function(model, image), jax.jit(function)(model, image), 1e-5)


@pytest.mark.parametrize(
    "config",
    [
        hj.Config.paper(2, 3, neighbours=6, radius=2),
        slow(hj.Config.paper(2, 2, pyramid="cdf97", channels=3)),
        slow(hj.Config.paper(2, 2, radius=0)),
    ],
    ids=["neighbours", "cdf97", "no margin"],
)
@pytest.mark.usefixtures("small_tiles")
def test_tiles_give_the_untiled_result(config, tmp_path, rng):
    model = random_model(config)
    image = rng.normal(size=(75, 333, 3)[: 3 if config.channels else 2]).astype(np.float32)
    missing = np.pad(np.ones((9, 40), bool), [(30, 36), (0, 293)])
    np.save(tmp_path / "scene.npy", image)
    scene = np.load(tmp_path / "scene.npy", "r")
    for function in (hj.log_prob, hj.e_step, hj.most_probable_labels, hj.pixel_log_prob):
        whole = jax.jit(function)(model, image, missing=missing)
        assert_close(function(model, scene, missing=missing), whole, 1e-5)
    out = np.lib.format.open_memmap(tmp_path / "map.npy", "w+", np.float32, (75, 333))
    assert hj.pixel_log_prob(model, scene, missing=missing, out=out) is out
    assert_close(np.load(tmp_path / "map.npy"), whole, 1e-5)
    with pytest.raises(ValueError, match="out"):
        hj.pixel_log_prob(model, scene, out=np.zeros((70, 90)))


@pytest.mark.parametrize("on_host", [slow(True), slow(False)], ids=["host", "accelerator"])
@pytest.mark.usefixtures("small_tiles")
def test_random_lists_and_padded_batches_equal_their_images_alone(key, model, monkeypatch, on_host):
    monkeypatch.setattr(inputs, "_in_host_memory", lambda _: on_host)
    sizes = np.random.default_rng(1).integers(1, 70, (9 if on_host else 2, 2))
    listed = [jnp.asarray(data.brick()[n:, n:][:h, :w]) for n, (h, w) in enumerate(sizes)]
    padded, _ = hj.pad(listed)
    for function in (hj.log_prob, lambda *x, **y: hj.bits_per_dim(key, *x, **y)):
        expected = jax.jit(function)(model, padded, sizes=sizes)
        assert_close(function(model, listed), expected, 1e-5)
        assert_close(function(model, padded, sizes=sizes), expected, 1e-5)
    whole = jax.jit(hj.posterior)(model, padded, sizes=sizes)
    for number, levels in enumerate(hj.posterior(model, listed)):
        for level, found in zip(whole, levels, strict=True):
            assert_close(found, np.asarray(level)[number, : len(found), : found.shape[1]], 1e-4)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.slow
def test_tasks_give_the_same_on_tiles():
    image = PHOTO[:70, :101]
    for name in ("templates.scan", "classify.evidence, textures", "classify.membership, textures"):
        fitted, call = stored()[ROWS[name].fitted], ROWS[name].call
        assert_close(call(fitted, image), jax.jit(call)(fitted, image), 1e-4)


def test_the_cores_of_tiles_cover_every_length_once():
    for length, margin, step in (
        np.random.default_rng(0).integers(1, [900, 5, 7], (300, 3)).tolist()
    ):
        halo = buckets.Halo(margin * step, step)
        spans = buckets.spans(length, 128, halo)
        cores = [origin + np.arange(start, stop) for origin, start, stop in spans]
        assert np.concatenate(cores).tolist() == list(range(length))
        for origin, start, stop in spans:
            assert origin % step == 0
            assert origin == 0 or start >= halo.margin
            assert stop <= 128 - halo.margin * (origin + stop < length)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="counts Linux's memory maps")
@pytest.mark.parametrize(("limit", "value"), [("MOST_EACH", 4), ("MOST_MAPS", 30)])
def test_old_programs_are_let_go(monkeypatch, limit, value):
    monkeypatch.setattr(programs, "_kept", collections.OrderedDict())
    monkeypatch.setattr(programs, limit, value)
    one = program()(lambda x: jnp.sort(jnp.sin(x)))

    def maps_after(lengths):
        for length in lengths:
            function = one if limit == "MOST_EACH" else program()(lambda x: jnp.sort(jnp.sin(x)))
            function(np.ones(length, np.float32))
        return programs.memory_maps()

    before = maps_after(range(2, 10))
    assert maps_after(range(10, 50)) < before + 40
