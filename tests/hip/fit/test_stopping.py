"""The default plan: what it chooses, what it trains on, and what it learns."""

import dataclasses
import io

import jax
import numpy as np
import pytest
from PIL import Image
from skimage import data

import hipjax as hj
from hipjax.data.batch import flatten
from hipjax.data.buckets import Halo
from hipjax.data.streams import TrainingSet
from hipjax.hip import forest
from hipjax.hip.fit import branches, pools, start, survey, symmetries
from hipjax.hip.model import blank
from tests import reference
from tests.helpers import SPLIT, TIED, assert_close, assert_finite, random_model, slow, small

CONFIG = small(grow=None)
HEADERS = 55  # The bytes of a one-part stream beside its payload.
BRICKS = data.brick()[:192, :192].reshape(96, 2, 96, 2).mean((1, 3)).astype(np.uint8)


def training_set(key, images):
    return TrainingSet(key, hj.Batch(images), None, Halo(64, 32), None, progress=False)


def discs(rng, count, jitter):
    centres = 8 + rng.uniform(-jitter, jitter, (count, 2, 1, 1))
    apart = (np.indices((16, 16)) - centres + 8) % 16 - 8
    return np.float32((np.square(apart).sum(1) < 25) + 0.05 * rng.normal(size=(count, 16, 16)))


@pytest.fixture(scope="module")
def fitted(key):
    return hj.fit(key, [BRICKS[:64]], CONFIG)


@pytest.mark.parametrize("options", [TIED, slow(SPLIT)], ids=["tied", "split"])
def test_a_branch_has_the_likelihood_of_its_tree_less_the_other_subtrees(rng, options):
    model = random_model(hj.Config.paper(levels=4, labels=2, **options))
    image, pixel = rng.normal(size=(16, 15)), np.array([[9], [14]], np.int32)

    @jax.jit
    def terms(image):
        trees = forest.trees_of(model, flatten(hj.Batch(image[None]), None))
        return branches.terms(model, branches.cut(model, trees, np.zeros((4, 1), np.int32), pixel))

    potentials, transitions, _ = reference.factors(model, image)
    for level, (rows, columns) in enumerate([(slice(4, 8),) * 2, (slice(2, 4),) * 2]):
        kept = np.zeros(potentials[level].shape, bool)
        kept[rows, columns] = True
        potentials[level] = np.where(kept, potentials[level], 0)
    finest_first = np.asarray(terms(image)[0][:, 0]) * [64, 64, 256, 1024]
    # The three other roots are the same site again, with nothing below it.
    lone_root = reference.upward_downward(potentials[3:], transitions[3:])[0]
    details = 3 * (12 + 4 + 4 + 4) + 4
    expected = reference.upward_downward(potentials, transitions)[0] + 3 * lone_root
    assert_close(finest_first.sum() + details * np.log(float(model.scale[0])), expected, 1e-4)


def test_no_shift_or_reflection_lets_a_held_out_pixel_teach(key, rng):
    """Each pixel's value is its number, so a tree's mean gives away where it lies."""
    image = np.arange(38.0 * 40, dtype=np.float32).reshape(38, 40)
    model = blank(CONFIG, *jax.device_put((np.zeros(1, "f"), np.ones(1, "f"))))
    every, held = symmetries.Symmetries(True, True, True, True), pools.HoldOut(8, 4)
    pool = pools.draw(training_set(key, [image]), model, rng, 4096, held, 40, every)
    whole = (np.asarray(pool.trees.extent) >= 4).all(1) & (pool.weights() > 0)
    corners = np.divmod(np.rint(abs(pool.trees.coarsest[:, -1, 0, 0]) - 1.5 * 41).astype(int), 40)
    covered = np.zeros((3, 40, 40), bool)
    for role, y, x in zip(pool.roles[whole], *(np.asarray(x)[whole] for x in corners), strict=True):
        covered[role, y : y + 4, x : x + 4] = True
    assert len({(y % 4, x % 4) for y, x in np.transpose(corners)[whole]}) > 12
    assert not (covered[pools.TEACHING] & covered[pools.HELD_OUT]).any()
    assert 0.15 < covered[pools.HELD_OUT].mean() < 0.3 < covered[pools.TEACHING].mean()
    slopes = np.asarray(pool.trees.levels[0].details)[whole, :2, 1, 1].round()
    assert len(np.unique(slopes, axis=0)) == 8


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda x: x, "down across values axes"),
        (lambda x: x + np.roll(x, 1, 1), "down across values"),
        (lambda x: x + np.roll(x, (1, 1), (0, 1)), "values axes"),
        (lambda x: np.exp(x), "down across axes"),
        (lambda x: np.abs(x).cumsum(1) % 8, "down"),
    ],
    ids=["white", "streaks", "slanted", "sparkles", "sawtooth"],
)
def test_only_true_symmetries_are_used(key, rng, make, expected):
    model = blank(CONFIG, *jax.device_put((np.zeros(1, "f"), np.ones(1, "f"))))
    pool = pools.draw(
        training_set(key, [np.float32(make(rng.normal(size=(64, 64))))]), model, rng, 256
    )
    found = symmetries.of_trees(model, pool.trees, pool.owners)
    assert [name for name, holds in found._asdict().items() if holds] == expected.split()


@pytest.mark.parametrize(
    ("make", "levels", "position"),
    [
        (lambda rng: discs(rng, 64, 1), 4, True),
        (lambda rng: discs(rng, 64, 8), 3, False),
        (lambda rng: discs(rng, 4, 1), 1, False),
        slow(lambda rng: [data.camera()], 4, False),
    ],
    ids=["aligned", "anywhere", "too few", "photograph"],
)
def test_depth_and_position_suit_the_images(key, rng, make, levels, position):
    total = training_set(key, make(rng)).total
    config = survey.settled(hj.Config(), total, start.units(total, None))
    assert (config.levels, config.position) == (levels, position)


def as_jpeg(image):
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=75)
    return np.array(Image.open(file))


@pytest.mark.parametrize(
    ("make", "blocks"),
    [
        (as_jpeg, True),
        (lambda x: x, False),
        (lambda x: as_jpeg(x)[3:, 3:], False),
        (np.sign, False),
    ],
    ids=["jpeg", "lossless", "off the grid", "flat"],
)
def test_blocks_are_used_for_images_on_the_grid_of_jpeg(key, make, blocks):
    total = training_set(key, [make(data.gravel())]).total
    assert survey.settled(hj.Config(), total, start.units(total, None)).blocks == blocks


def test_one_small_image_trains_the_gates_and_beats_the_paper(key, fitted, config):
    model, history = fitted
    paper, _ = hj.fit(key, [BRICKS[:64]], config)
    assert list(dict.fromkeys(history.phase)) == ["shifted", "aligned"]
    assert np.any(model.gates.means.weight)
    ours, theirs = (hj.bits_per_dim(key, x, BRICKS[64:]) for x in (model, paper))
    assert ours + 0.2 < theirs
    train = hj.dequantise(key, BRICKS[:64])
    assert history.objective[11] == pytest.approx(
        float(hj.log_prob(model, train)) / train.size, abs=0.1
    )


@pytest.mark.parametrize("stop", [2, 12])
@pytest.mark.slow
def test_resuming_from_a_file_equals_not_stopping(key, fitted, tmp_path, stop):
    hj.save(tmp_path / "checkpoint", hj.fit(key, [BRICKS[:64]], CONFIG, stop))
    model, history = hj.load(tmp_path / "checkpoint")
    assert_close(hj.fit(key, [BRICKS[:64]], CONFIG, start=model, history=history), fitted, 0)


@pytest.mark.usefixtures("fitted")
@pytest.mark.slow
def test_a_second_fit_compiles_nothing(compilations):
    key = jax.random.key(1)
    compilations.clear()
    hj.fit(key, [255 - BRICKS[32:]], CONFIG, 3)
    assert not compilations


@pytest.mark.parametrize("unit", [slow(1e-20), slow(1e20)])
def test_units_change_only_the_jacobian(key, unit):
    image = np.asarray(hj.dequantise(key, BRICKS[:64]))
    plain, scaled = (hj.fit(key, [x], CONFIG, 2)[1] for x in (image, image * np.float32(unit)))
    assert_close(scaled.objective + np.log(unit), plain.objective, 0.01)


def test_fine_tuning_widens_the_bounds(key, fitted):
    model, bright = fitted[0], 2.0 * BRICKS[:64]
    tuned, _ = hj.fit(key, [bright], start=model, steps=1)
    assert (tuned.bounds.context[:, 0] <= model.bounds.context[:, 0]).all()
    assert tuned.bounds.coarsest[1] > model.bounds.coarsest[1] + 1


def test_its_streams_are_as_short_as_its_density_says(key, fitted):
    model, image = fitted[0], BRICKS[64:]
    stream = hj.codec.compress(image, prior=model)
    np.testing.assert_array_equal(hj.codec.decompress(stream, prior=model), image)
    bound = float(hj.bits_per_dim(key, model, image))
    assert 8 * (len(stream) - HEADERS) / image.size == pytest.approx(bound, abs=0.15)
    wider = model.bounds._replace(context=2 * model.bounds.context)
    with pytest.raises(ValueError, match="made with the prior"):
        hj.codec.decompress(stream, prior=dataclasses.replace(model, bounds=wider))


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize("name", ["grass", "brick", "stripes", "binary"])
def test_large_samples_have_the_textures_contrast(key, rng, name):
    y, x = np.indices((192, 192))
    made = {
        "stripes": np.float32(np.sin(0.31 * x + 0.17 * y) + 0.02 * rng.normal(size=x.shape)),
        "binary": np.uint8(255) * (data.gravel()[:192, :192] > 128),
    }
    image = made[name] if name in made else getattr(data, name)()[:192, :192]
    model, _ = hj.fit(key, [image])
    assert 0.75 < np.std(hj.sample(key, model, (1024, 1024))) / image.std() < 1.25


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_aligned_objects_are_sampled_and_compressed_as_objects(key, rng):
    images = np.uint8(100 * discs(rng, 600, 1) + 50)
    model, _ = hj.fit(key, images[:500], small(levels=None, position=None, grow=None))
    samples = np.asarray(hj.sample(key, model, (256, 16, 16)))
    assert model.config.position
    assert np.sqrt(np.mean((samples.mean(0) - images.mean(0)) ** 2)) < 5
    coded = sum(len(hj.codec.compress(x, prior=model)) - HEADERS for x in images[500:520])
    bound = hj.bits_per_dim(key, model, images[500:520]).mean()
    assert 8 * coded / (20 * 256) == pytest.approx(float(bound), abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "image",
    [np.zeros((32, 32), "f"), np.minimum(BRICKS[:32, :32], 100), BRICKS[:1, :7], BRICKS[:1, :1]],
    ids=["zero", "saturated", "line", "pixel"],
)
def test_degenerate_images_give_finite_models(key, image):
    model, history = hj.fit(key, [image], CONFIG)
    assert_finite((model, history, hj.log_prob(model, BRICKS), hj.sample(key, model, (8, 8))))
