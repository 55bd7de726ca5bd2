import numpy as np
import pytest
from skimage import data

from hipjax.data import units
from hipjax.data.inputs import prepare
from hipjax.data.masks import marked

BYTES = data.camera()[::4, ::4]
FORMS = {"bytes": BYTES, "fractions": BYTES / 255, "words": BYTES * np.uint16(257)}


@pytest.mark.parametrize("learned", FORMS)
def test_only_other_units_are_refused(learned, rng):
    own = units.moments([FORMS[learned]])
    for name, image in FORMS.items():
        if name != learned:
            with pytest.raises(ValueError, match="other units"):
                units.check_units(*own, prepare(image, None))
    image = FORMS[learned]
    stray = np.where(rng.random(image.shape) < 0.01, 1e20, image)
    for fine in (image, image / 4, 0 * image, stray, np.stack([image, image / 999])):
        units.check_units(*own, prepare(fine, None))


def test_a_dark_frame_of_bytes_is_not_taken_for_other_units():
    units.check_units(*units.moments([BYTES]), prepare(BYTES // 100, None))


def test_a_mask_marks_what_is_white_or_erased():
    blot = np.zeros(BYTES.shape, bool)
    blot[40:46, 40:46] = True
    white = np.full_like(BYTES, 255)
    for mask in (white * blot, np.ma.array(white, mask=~blot), np.ma.array(BYTES, mask=blot)):
        assert (marked(mask, BYTES, "m") == blot).all()
    for mask in (np.maximum(BYTES, white * blot), np.ma.array(white, mask=blot)):
        with pytest.raises(ValueError, match="cannot tell which pixels m marks"):
            marked(mask, BYTES, "m")
