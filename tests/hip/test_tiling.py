import numpy as np
import pytest
from skimage import data

import hipjax as hj
from hipjax.hip import tiling
from tests.helpers import assert_close, random_model


@pytest.mark.parametrize(
    "config",
    [
        hj.Config.paper(2, 3, neighbours=6, radius=2),
        hj.Config.paper(2, 2, pyramid="cdf97", channels=3),
    ],
)
def test_tiles_give_the_untiled_result(config, monkeypatch, tmp_path, rng):
    model = random_model(config)
    image = rng.normal(size=(75, 133, 3)[: 3 if config.channels else 2]).astype(np.float32)
    missing = np.pad(np.ones((9, 40), bool), [(30, 36), (0, 93)])
    whole = hj.log_prob(model, image, missing=missing)
    pixels = hj.pixel_log_prob(model, image, missing=missing)
    np.save(tmp_path / "scene.npy", image)
    scene = np.load(tmp_path / "scene.npy", "r")
    out = np.lib.format.open_memmap(tmp_path / "map.npy", "w+", np.float32, (75, 133))
    monkeypatch.setattr(tiling, "SIDE", 32)
    assert hj.pixel_log_prob(model, scene, missing=missing, out=out) is out
    assert_close(np.load(tmp_path / "map.npy"), pixels, 1e-5)
    monkeypatch.setattr(tiling, "HUGE", 1000)
    assert_close(hj.log_prob(model, scene, missing=missing), whole, 1e-5)


def test_batches_lists_sizes_and_bits(key, model, monkeypatch):
    images, sizes = (
        np.stack([data.camera()[:70, :90], data.brick()[:70, :90]]),
        [(70, 90), (33, 65)],
    )
    listed = [images[0], images[1, :33, :65]]
    nats, bits = hj.log_prob(model, images, sizes=sizes), hj.bits_per_dim(key, model, listed)
    monkeypatch.setattr(tiling, "SIDE", 32)
    monkeypatch.setattr(tiling, "HUGE", 3000)
    assert_close(hj.log_prob(model, images, sizes=sizes), nats, 1e-5)
    assert_close(hj.log_prob(model, listed), nats, 1e-5)
    assert_close(hj.pixel_log_prob(model, images, sizes=sizes).sum((1, 2)), nats, 1e-5)
    assert_close(hj.bits_per_dim(key, model, listed), bits, 0.01)  # The noise is another draw.
    with pytest.raises(ValueError, match="out"):
        hj.pixel_log_prob(model, images, out=np.zeros((70, 90)))
