import numpy as np
import pytest

import hipjax as hj
from tests.helpers import assert_close


@pytest.mark.slow
def test_a_masked_array_keeps_its_mask_on_every_path(key, model, photographs):
    missing = np.zeros((32, 32), bool)
    missing[:8, :8] = True
    masked = np.ma.array(np.where(missing, -9999, photographs[1].astype(int)), mask=missing)
    expected = hj.log_prob(model, photographs[1], missing=missing)
    padded, sizes = hj.pad([masked, photographs[2, :5]])
    assert_close(hj.log_prob(model, padded, sizes=sizes)[0], expected)
    assert_close(hj.pixel_log_prob(model, [masked]).sum(), expected)
    assert (hj.dequantise(key, [masked])[0].mask == missing).all()
    with pytest.raises(ValueError, match="masked pixels"):
        hj.pyramid.decompose(masked, 1)


def test_pad_takes_many_channels():
    padded, sizes = hj.pad([np.ones((4, 6, 100)), np.ones((5, 3, 100))])
    assert (padded.shape, sizes.tolist()) == ((2, 5, 6, 100), [[4, 6], [5, 3]])
