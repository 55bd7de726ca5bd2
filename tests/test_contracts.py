"""One table of all models and tasks, put through what each of them promises.

The fitted things come from `formats/version1.npz`, which also holds most answers as they were when
it was written. So the table shows that stored files keep their meaning, on each JAX that CI runs.
"""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest
from skimage import data

import hipjax as hj
from tests.helpers import assert_close

FORMATS = Path(__file__).with_name("formats")
IMAGES = np.float32(data.camera()[100:164, 200:232].reshape(2, 32, 32))


def solver(function, argument):
    return lambda prior, x: function(x, argument, prior=prior, steps=2)


# For each call on one image: what it needs, the call, and the factor by which its answer changes if
# the image is in units that are 256 times as small, where that is promised.
CALLS = {
    "log_prob": ("model", hj.log_prob, None),
    "posterior": ("model", hj.posterior, None),
    "pixel_log_prob": ("model", hj.pixel_log_prob, None),
    "e_step": ("model", lambda model, x: hj.e_step(model, x).moments, None),
    "most_probable_labels": ("model", hj.most_probable_labels, None),
    "sample": ("model", lambda model, x: hj.sample(jax.random.key(0), model, x.shape) + x, None),
    "templates.find": ("mixture", lambda mix, x: hj.templates.find(mix, x, 1).column, 1),
    "views.log_prob": ("objects", lambda clf, x: hj.views.log_prob(clf.background, x), None),
    "classify.evidence": ("objects", hj.classify.evidence, None),
    "templates.log_ratio": ("mixture", lambda mix, x: hj.templates.log_ratio(mix, x[:8, :8]), 1),
    "templates.scan": ("mixture", lambda mix, x: hj.templates.scan(mix, x).log_ratio, 1),
    "classify.log_proba, objects": ("objects", hj.classify.log_proba, None),
    "classify.membership, textures": ("textures", hj.classify.membership, None),
    "segment.label_map": ("textures", hj.segment.label_map, None),
    "anomaly.score_map": ("detector", hj.anomaly.score_map, None),
    "restore.denoise": (
        "denoiser",
        lambda prior, x: hj.restore.denoise(x, x.std() / 5, prior=prior),
        256,
    ),
    "restore.upscale": ("denoiser", solver(hj.restore.upscale, 2), 256),
    "restore.inpaint": ("denoiser", solver(hj.restore.inpaint, np.eye(32, dtype=bool)), 256),
    "restore.deblur": ("denoiser", solver(hj.restore.deblur, np.ones((3, 3))), 256),
    "restore.fuse": (
        "denoiser",
        lambda prior, x: solver(hj.restore.fuse, [(0, 0), (0.5, 0)])(prior, [x, x]),
        256,
    ),
    "compose.parse": (
        "hierarchy",
        lambda h, x: (
            np.e ** (hj.compose.parse(h, x, count=1, candidates=8, threshold=-np.inf).score / 9)
        ),
        1,
    ),
}
HARD = {
    "zeros": 0 * IMAGES[0],
    "half saturated": np.where(np.arange(32) < 16, IMAGES[0], np.float32(255)),
    "ramp": np.float32(np.indices((32, 32)).sum(0)),
    "large offset": IMAGES[0] / 100 + 60000,
}


@functools.cache
def stored():
    return hj.load(FORMATS / "version1.npz")


def test_every_stored_answer_is_in_the_table():
    assert set(stored()["answers"]) <= set(CALLS)


@pytest.mark.parametrize("name", CALLS)
def test_contract(name, tmp_path):
    kind, call, factor = CALLS[name]
    answer = call(fitted := stored()[kind], IMAGES[0])
    if name in stored()["answers"]:
        assert_close(answer, stored()["answers"][name], 2e-3)

    both = jax.jit(jax.vmap(call, (None, 0)))(fitted, IMAGES)
    assert_close(jax.tree.map(lambda x: x[0], both), answer, 2e-3)

    hj.save(tmp_path / "again.npz", fitted)
    assert_close(call(hj.load(tmp_path / "again.npz"), IMAGES[1]), call(fitted, IMAGES[1]), 0)

    for case, image in HARD.items():
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(call(fitted, image))), case
    if factor is not None:
        assert_close(call(fitted, 256 * IMAGES[0]) / factor, answer, 2e-3)


@pytest.mark.parametrize("name", ["grey", "colour", "deep", "near", "own"])
def test_streams_of_format_version_1_decode_and_are_written_alike(name):
    image, options = stream_cases()[name]
    stream = stored()["streams"][name].tobytes()
    decoded = hj.codec.decompress(stream, prior=options.get("prior"))
    assert abs(decoded.astype(int) - image).max() <= options.get("max_error", 0)
    if name == "own":  # The packaged priors may be retrained.
        assert hj.codec.compress(image, **options) == stream


def stream_cases(model=None):
    grey, model = data.camera()[100:141, 200:237], model or stored()["model"]
    return {
        "grey": (grey, {}),
        "colour": (data.astronaut()[100:117, 200:220], {}),
        "deep": (grey * np.uint16(200) + grey[::-1], {}),
        "near": (grey, {"max_error": 2}),
        "own": (grey, {"prior": model}),
    }
