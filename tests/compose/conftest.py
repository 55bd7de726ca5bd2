import numpy as np
import pytest

from hipjax.compose import Terminal
from hipjax.templates import contrasting
from hipjax.templates.mixture import normalised


@pytest.fixture(scope="session")
def terminal():
    """Makes a terminal of random templates, or of the given ones."""

    def make(seed, shape=(3, 3), strength=4.0, **options):
        filters = (
            np.random.default_rng(seed).normal(size=(2, *shape)) if np.ndim(seed) == 0 else seed
        )
        filters = normalised(np.float32(filters))
        biases = np.zeros(len(filters), np.float32)
        return Terminal(
            contrasting._mixture(filters, biases, np.float32(np.log(strength))), **options
        )

    return make
