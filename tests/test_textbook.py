"""The benchmarks' textbook version computes what hipjax does, so that racing them is fair."""

import dataclasses

import jax
import numpy as np
import pytest

import hipjax as hj
from benchmarks import textbook
from tests.helpers import assert_close, random_model


@pytest.fixture(autouse=True)
def _usual_promotion():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.slow
def test_it_agrees_with_hipjax(rng, float64):
    model = random_model(hj.Config.paper(2, 3, prior=0), strength=0.05)
    model = dataclasses.replace(model, offset=0 * model.offset, scale=1 + 0 * model.scale)
    images, levels = rng.normal(size=(8, 32, 32)), list(hj.paper_parameters(model))
    assert_close(textbook.merge(*textbook.split(images)), images, 1e-12)
    coarsest = images.reshape(8, 8, 4, 8, 4).mean((2, 4))
    mean, std = model.coarsest.coefficients[0, 0, 0], np.exp(model.coarsest.log_std[0, 0])
    rest = jax.scipy.stats.norm.logpdf(coarsest, mean, std).sum((1, 2))
    assert_close(
        jax.jit(textbook.log_prob)(levels, images) + rest, hj.log_prob(model, images), 1e-10
    )
    ours = hj.paper_parameters(hj.em_step(model, images)[0])
    assert_close(jax.jit(textbook.em_step)(levels, images), ours, 1e-8)
