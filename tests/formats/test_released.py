"""Files and streams that the release c37dd3b wrote give the answers that it gave.

Nothing in the folder `c37dd3b` may ever be written again. A later release adds a folder.
"""

from pathlib import Path

import numpy as np
import pytest

import hipjax as hj
from tests.formats import cases
from tests.helpers import assert_close

FOLDER = Path(__file__).with_name("c37dd3b")
with np.load(FOLDER / "answers.npz") as _archive:
    ANSWERS = dict(_archive)


def test_every_stored_file_is_asked_something():
    assert {path.stem for path in FOLDER.glob("*.npz")} == {"answers", *cases.QUESTIONS}
    assert {path.stem for path in FOLDER.glob("*.hipz")} == set(cases.STREAMS)


@pytest.mark.parametrize("name", cases.QUESTIONS)
def test_a_released_file_gives_its_answers_and_survives_being_saved_again(name, tmp_path):
    hj.save(tmp_path / f"{name}.npz", hj.load(FOLDER / f"{name}.npz", context=cases.corners))
    expected = [x for key, x in ANSWERS.items() if key.rpartition(".")[0] == name]
    for folder in (FOLDER, tmp_path):
        for found, wanted in zip(cases.answers(folder, name), expected, strict=True):
            if wanted.dtype.kind == "f":
                assert_close(found, wanted, 1e-4)
            else:
                np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("name", cases.STREAMS)
def test_released_streams_decode(name):
    image, prior, max_error = cases.STREAMS[name]
    stream, prior = (
        (FOLDER / f"{name}.hipz").read_bytes(),
        prior and hj.load(FOLDER / f"{prior}.npz"),
    )
    decoded = hj.codec.decompress(stream, prior=prior)
    np.testing.assert_array_equal(decoded, ANSWERS[f"stream.{name}"] if max_error else image)
    assert decoded.dtype == image.dtype
    if prior is not None:  # The packaged priors may be retrained.
        assert hj.codec.compress(image, prior=prior) == stream
