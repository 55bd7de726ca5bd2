"""One table of all pure functions, put through everything that a JAX user may do with them.

The fitted things come from `formats/version1.npz`, which also holds some answers as they were when
it was written. Where JAX settles a question by types, the function is traced and not compiled.
"""

import functools
import gc
import re
from pathlib import Path
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from skimage import data

import hipjax as hj
from hipjax import anomaly, classify, restore, templates
from tests.helpers import assert_close, assert_finite, slow

IMAGES = np.float32(data.camera()[100:164, 200:232].reshape(2, 32, 32))
KEY = functools.partial(jax.random.key, 0)


class Row(NamedTuple):
    """A `call` on what is `fitted` and one image. It may also take `batches`.

    Where it is promised, an image in units 256 times as small changes the answer by `factor`.
    """

    fitted: str
    call: object
    batches: bool = False
    factor: int | None = None
    tolerance: float = 2e-5


def solver(function, argument):
    def call(prior, x):
        return function([x, x] if function is restore.fuse else x, argument, prior=prior, steps=2)

    return Row("denoiser", call, factor=256, tolerance=1e-3)


def parse(hierarchy, x):
    found = hj.compose.parse(hierarchy, x, count=1, candidates=8, threshold=-np.inf)
    return np.e ** (found.score / 9)


def gradient_step(model, x):
    return hj.gradient_step(model, hj.init_optimiser(model), x)[2].objective


def emission(_, x):
    def potentials(level):
        zeros = jnp.zeros_like(level.details[..., None, :])
        return hj.emissions.gaussian(level, zeros, zeros + 2)

    return hj.emissions.log_prob(potentials, [jnp.ones(1, x.dtype)], lambda y: -abs(y), x)


def two_levels(x):
    return [x[:4, :12].reshape(4, 4, 3) / 50, x[:2, :4].reshape(2, 2, 2) / 50]


def tree(function):
    tables = [np.float32([[0.8, 0.1, 0.1], [0.1, 0.3, 0.6]]), np.float32([0.5, 0.5])]
    return Row("model", lambda _, x: function(two_levels(x), tables))


ROWS = {
    "log_prob": Row("model", hj.log_prob, True),
    "bits_per_dim": Row("model", lambda m, x: hj.bits_per_dim(KEY(), m, x.astype("int32")), True),
    "posterior": Row("model", hj.posterior, True, tolerance=1e-4),
    "site_log_prob": Row("model", hj.site_log_prob, True),
    "pixel_log_prob": Row("model", hj.pixel_log_prob, True),
    "most_probable_labels": Row("model", hj.most_probable_labels, True),
    "objective": Row("model", hj.objective),
    "e_step": Row("model", lambda model, x: hj.e_step(model, x).moments),
    "em_step": Row("model", lambda model, x: hj.em_step(model, x)[0].transitions, tolerance=1e-4),
    "gradient_step": Row("model", gradient_step),
    "init": Row("model", lambda m, x: hj.init(KEY(), x[None], m.config).prior.log_floor),
    "sample": Row("model", lambda model, x: hj.sample(KEY(), model, x.shape) + x.astype("f")),
    "paper_parameters": Row(
        "model", lambda m, x: hj.paper_parameters(m)[0].Lambda * x[0, 0].astype("f")
    ),
    "pyramid.decompose": Row(
        "model", lambda _, x: hj.pyramid.decompose(x, 2, "cdf53")[0], True, 256
    ),
    "tree.infer": tree(hj.tree.infer),
    "tree.most_probable": tree(hj.tree.most_probable),
    "emissions.log_prob": Row("model", emission),
    "views.log_prob": Row("objects", lambda clf, x: hj.views.log_prob(clf.background, x), True),
    "views.sample": Row(
        "objects", lambda clf, x: hj.views.sample(KEY(), clf.background, x.shape) + x.astype("f")
    ),
    "templates.log_ratio": Row(
        "mixture", lambda m, x: templates.log_ratio(m, x[..., :8, :8]), True, 1
    ),
    "templates.scan": Row(
        "mixture", lambda mix, x: templates.scan(mix, x).log_ratio, True, 1, 1e-4
    ),
    "templates.find": Row("mixture", lambda mix, x: templates.find(mix, x, 1).column, factor=1),
    "templates.sample": Row(
        "mixture", lambda mix, x: templates.sample(KEY(), mix, 2) + x[0, 0].astype("f")
    ),
    "templates.em_step": Row(
        "mixture",
        lambda mix, x: templates.em_step(mix, jnp.stack([x[:8, :8], x[8:16, :8]]))[1].objective,
        factor=1,
    ),
    "classify.log_proba, objects": Row("objects", classify.log_proba, True, tolerance=1e-4),
    "classify.membership, textures": Row("textures", classify.membership, True, tolerance=1e-4),
    "classify.predict": Row("textures", lambda clf, x: classify.predict(clf, x, 0.1).label, True),
    "classify.evidence, objects": Row("objects", classify.evidence, True, tolerance=1e-4),
    "classify.evidence, textures": Row("textures", classify.evidence, True, tolerance=1e-4),
    "segment.label_map": Row("textures", hj.segment.label_map, True),
    "anomaly.score_map": Row("detector", anomaly.score_map, True, tolerance=1e-4),
    "anomaly.score_map, features": Row("tree", anomaly.score_map, True, tolerance=1e-4),
    "classify.membership, features": Row("pooled", classify.membership, True, tolerance=1e-3),
    "segment.label_map, features": Row("pooled", hj.segment.label_map, True),
    "restore.estimate_sigma": Row("denoiser", lambda _, x: restore.estimate_sigma(x), factor=256),
    "restore.denoise": Row(
        "denoiser",
        lambda prior, x: restore.denoise(x, (x.var() + 1e-30) ** 0.5 / 5, prior=prior),
        factor=256,
        tolerance=2e-4,
    ),
    "restore.upscale": solver(restore.upscale, 2),
    "restore.inpaint": solver(restore.inpaint, np.eye(32, dtype=bool)),
    "restore.deblur": solver(restore.deblur, np.ones((3, 3))),
    "restore.fuse": solver(restore.fuse, [(0, 0), (0.5, 0)]),
    "compose.parse": Row("hierarchy", parse, factor=1, tolerance=1e-4),
}
# These share their heavy part with another row, so they run only with `-m slow`.
SIMILAR = {
    *("bits_per_dim", "site_log_prob", "objective", "e_step", "gradient_step", "posterior"),
    *("templates.find", "classify.predict", "classify.evidence, textures", "segment.label_map"),
    *("classify.evidence, objects", "views.log_prob", "restore.inpaint", "restore.deblur"),
    *("restore.fuse", "restore.upscale", "init", "pixel_log_prob", "most_probable_labels"),
    *("classify.membership, textures", "anomaly.score_map", "restore.denoise"),
    *(name for name in ROWS if name.endswith("features")),
}
HARD = {
    "zeros": 0 * IMAGES[0],
    "half saturated": np.where(np.arange(32) < 16, IMAGES[0], np.float32(255)),
    "ramp": np.float32(np.indices((32, 32)).sum(0)),
    "large offset": IMAGES[0] / 100 + 60000,
}


@functools.cache
def stored():
    folder = Path(__file__).with_name("formats")
    return hj.load(folder / "version1.npz") | hj.load(folder / "version2-features.npz")


@pytest.fixture(params=[slow(name) if name in SIMILAR else name for name in ROWS])
def name(request):
    return request.param


def forms(name):
    """The row as functions of a batch."""
    row = ROWS[name]
    one = functools.partial(row.call, stored()[row.fitted])
    return [jax.vmap(one), *[one] * row.batches]


def total(result):
    return sum(x.sum().astype("float32") for x in jax.tree.leaves(result))


def test_every_stored_answer_is_in_the_table():
    assert set(stored()["answers"]) <= set(ROWS)


def test_values_agree_however_it_is_called(name):
    kind, call, _, factor, tolerance = ROWS[name]
    answer = call(fitted := stored()[kind], IMAGES[0])
    if name in stored()["answers"]:
        assert_close(answer, stored()["answers"][name], tolerance)
    assert {x.dtype.name for x in jax.tree.leaves(answer)} <= {"float32", "int32"}
    both = jax.jit(jax.vmap(call, (None, 0)))(fitted, IMAGES)
    assert_close(jax.tree.map(lambda x: x[0], both), answer, tolerance)
    for image in HARD.values():
        assert_finite(call(fitted, image))
    if factor is not None:
        scaled = jax.tree.map(lambda x: x / factor, call(fitted, 256 * IMAGES[0]))
        assert_close(scaled, answer, tolerance)


def test_gradients_are_finite_even_on_flat_images(name):
    row = ROWS[name]
    gradient = jax.jit(jax.grad(lambda *x: total(row.call(*x)), (0, 1)))
    gc.freeze()  # The leak checker collects garbage hundreds of times.
    with jax.checking_leaks():
        gradient = gradient.lower(stored()[row.fitted], IMAGES[0]).compile()
    gc.unfreeze()
    for case, image in {"photograph": IMAGES[0], **HARD}.items():
        for part in jax.tree.leaves(gradient(stored()[row.fitted], image)):
            assert np.isfinite(part).all(), case


def test_types_under_x64_meshes_and_any_number_of_images(name):
    mesh, split = jax.make_mesh((1,), ("images",)), PartitionSpec("images")
    for function in forms(name):
        expected = jax.eval_shape(function, IMAGES)
        sharded = jax.device_put(IMAGES, NamedSharding(mesh, split))
        chex.assert_trees_all_equal_shapes(jax.eval_shape(function, sharded), expected)
        mapped = jax.shard_map(function, mesh=mesh, in_specs=split, out_specs=split)
        chex.assert_trees_all_equal_shapes(jax.eval_shape(mapped, sharded), expected)
        for leaf in jax.tree.leaves(jax.eval_shape(function, IMAGES[:0])):
            assert leaf.shape[0] == 0
    with jax.enable_x64():
        for dtype in (np.float32, np.float64):
            found = jax.tree.leaves(jax.eval_shape(function, IMAGES.astype(dtype)))
            is_wide = dtype == np.float64 or name == "bits_per_dim"  # Integers become float64.
            assert is_wide or not any(x.dtype == np.float64 for x in found)


def test_exports_for_any_batch_with_every_contraction_at_full_precision(name):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("count, 32, 32"), np.float32)
    for function in forms(name):
        text = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(shape).mlir_module()
        for line in re.findall(r"stablehlo\.(?:dot|convolution).*", text):
            assert "precision = [HIGHEST, HIGHEST]" in line


def large_constants(function, *arguments):
    text = jax.jit(function).lower(*arguments).compile().as_text()
    shapes = re.findall(r"\[([\d,]+)\]\S* constant\(", text)
    return sum(np.prod(list(map(int, shape.split(",")))) > 50_000 for shape in shapes)


@pytest.mark.parametrize("name", ["pixel_log_prob", "em_step", "sample", slow("anomaly.score_map")])
def test_the_compiler_folds_no_large_constants_for_a_large_image(name):
    image = jax.ShapeDtypeStruct((2049, 3001), np.float32)
    assert not large_constants(ROWS[name].call, stored()[ROWS[name].fitted], image)


def test_the_compiler_does_not_work_through_a_constant_mask():
    missing = np.eye(1001, dtype=bool)
    score = functools.partial(hj.log_prob, missing=missing)
    assert large_constants(score, stored()["model"], np.float32(missing)) <= 1


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row.batches])
def test_a_batch_of_no_images_gives_no_answers(name):
    assert all(len(x) == 0 for x in jax.tree.leaves(forms(name)[1](IMAGES[:0])))


class Variants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_an_image_of_odd_size_scores_as_the_sum_of_its_map(self):
        model, image = stored()["model"], IMAGES[0, :27, :30]
        pixels = self.variant(hj.pixel_log_prob)(model, image)
        assert_close(self.variant(hj.log_prob)(model, image), np.sum(pixels, dtype=float))


@pytest.mark.parametrize("name", ["grey", "colour", "deep", "near", "own"])
def test_streams_of_format_version_1_decode_and_are_written_alike(name):
    grey = data.camera()[100:141, 200:237]
    image, options = {
        "grey": (grey, {}),
        "colour": (data.astronaut()[100:117, 200:220], {}),
        "deep": (grey * np.uint16(200) + grey[::-1], {}),
        "near": (grey, {"max_error": 2}),
        "own": (grey, {"prior": stored()["model"]}),
    }[name]
    stream = stored()["streams"][name].tobytes()
    decoded = hj.codec.decompress(stream, prior=options.get("prior"))
    assert abs(decoded.astype(int) - image).max() <= options.get("max_error", 0)
    if name == "own":  # The packaged priors may be retrained.
        assert hj.codec.compress(image, **options) == stream
