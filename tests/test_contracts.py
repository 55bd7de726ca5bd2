"""One table of all models and tasks, put through what each of them promises.

The fitted things come from `formats/version1.npz`, which also holds the answers that they gave when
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

# For each call on one image: what it needs, the call, and the factor by which its answer changes if
# the image is in units that are 256 times as small, where that is promised.
CALLS = {
    "log_prob": ("model", hj.log_prob, None),
    "posterior": ("model", hj.posterior, None),
    "pixel_log_prob": ("model", hj.pixel_log_prob, None),
    "e_step": ("model", lambda model, x: hj.e_step(model, x).moments, None),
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
    "restore.upscale": (
        "denoiser",
        lambda prior, x: hj.restore.upscale(x, 2, prior=prior, steps=2),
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


@pytest.mark.parametrize("name", CALLS)
def test_contract(name, tmp_path):
    (kind, call, factor), answer = CALLS[name], stored()["answers"][name]
    fitted = stored()[kind]
    assert_close(call(fitted, IMAGES[0]), answer, 2e-3)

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
