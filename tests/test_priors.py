import numpy as np
import pytest
from PIL import Image
from skimage import data

import hipjax as hj
from hipjax import priors
from tests.helpers import assert_finite, slow


@pytest.mark.parametrize(
    ("name", "photograph"), [("natural-grey", data.camera), slow("natural-colour", data.astronaut)]
)
def test_is_small_and_codes_a_photograph_well_below_png(key, tmp_path, name, photograph):
    model, image = hj.pretrained(name), photograph()[:256, :256]
    Image.fromarray(image).save(tmp_path / "peer.png", optimize=True)
    assert (
        hj.bits_per_dim(key, model, image)
        < 0.88 * 8 * (tmp_path / "peer.png").stat().st_size / image.size
    )
    assert all(path.stat().st_size < 10**6 for path in priors.editions(name))
    sample = hj.sample(key, model, image.shape)
    assert_finite(sample)
    assert 40 < sample.std() < 120  # The wavefront does not run away.
    # The tails are heavy, so a few in a hundred lie further out.
    assert np.mean((sample > -64) & (sample < 320)) > 0.93
    assert np.mean((sample > -128) & (sample < 384)) > 0.98


def test_all_priors_together_are_small():
    assert sum(path.stat().st_size for path in priors.FOLDER.glob("*.npz")) < 5e6
