"""Released names keep working, and records print briefly."""

import dataclasses

import numpy as np
import pytest

import hipjax as hj
from tests.test_contracts import IMAGES, stored


def test_renamed_fields_and_keywords_keep_their_released_names(model):
    assert model.emissions.log_spread is model.emissions.log_std
    assert model.emissions._replace(log_spread=1).log_std == 1
    assert hj.conditional.Normal(mean=0.0, spread=2.0).spread == 2
    assert hj.restore.Uncertain(0, 1).spread == 1
    assert dataclasses.replace(stored()["objects"].background, log_spread=3).log_std == 3
    assert stored()["detector"].usual is stored()["detector"].mean
    assert hj.History(memory=4).phase_state == 4
    found = hj.classify.predict(stored()["objects"], IMAGES, canvases=None)
    assert isinstance(found, hj.classify.Verdict)
    assert isinstance(hj.templates.find(stored()["mixture"], IMAGES[0]), hj.templates.Finds)


@pytest.mark.parametrize(
    "name", ["model", "mixture", "objects", "textures", "detector", "hierarchy"]
)
def test_what_is_fitted_prints_on_one_screen(name):
    for fitted in (stored()[name], hj.pretrained("natural-colour"), hj.restore.packaged()):
        assert len(text := repr(fitted)) < 2000
        assert text.count("\n") < 40


def test_a_status_prints_by_name():
    assert f"{hj.Status.CONVERGED}" == "CONVERGED"
    assert "['IMPROVING' 'FELL']" in repr(hj.Info(np.zeros(2), np.array([0, 2]), np.zeros(9, bool)))
