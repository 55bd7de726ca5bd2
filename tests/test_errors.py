"""Mistakes get an error that names the argument, what came and what was expected."""

import jax
import numpy as np
import pytest

import hipjax as hj
from tests.helpers import random_model, stack

GREY, COLOUR = np.zeros((2, 16, 16), np.float32), np.zeros((32, 32, 3), np.float32)


def colour_model():
    return random_model(hj.Config.paper(channels=3))


MISTAKES = [
    (lambda k, m: hj.log_prob(m, COLOUR), r"grey images \[..., H, W\], got \(32, 32, 3\)"),
    (lambda k, m: jax.jit(hj.posterior)(m, COLOUR), r"got \(32, 32, 3\)"),
    (lambda k, m: hj.log_prob(m, GREY[..., None]), r"got \(2, 16, 16, 1\)"),
    (lambda k, m: hj.log_prob(colour_model(), GREY), r"\[..., H, W, 3\], got \(2, 16, 16\)"),
    (lambda k, m: hj.sample(k, colour_model(), (8, 8)), r"shape: .*\[..., H, W, 3\], got \(8, 8\)"),
    (lambda k, m: hj.sample(k, m, (32, 32, 3)), r"shape: expected grey"),
    (lambda k, m: hj.fit(k, COLOUR), r"grey images .* got \(32, 32, 3\)"),
    (lambda k, m: hj.fit(k, GREY[0]), r"\[N, H, W\].*got \(16, 16\).*\[image\]"),
    (lambda k, m: hj.fit(k, GREY, hj.Config(channels=3)), r"\[N, H, W, 3\].*got \(2, 16, 16\)"),
    (lambda k, m: hj.fit(k, [GREY, GREY]), r"list of \(2, 16, 16\).*list of batches"),
    (
        lambda k, m: hj.fit(k, [GREY[0], GREY]),
        r"image 1 of the list: .*\[H, W\], got \(2, 16, 16\)",
    ),
    (lambda k, m: hj.fit(k, [GREY[0], COLOUR]), r"image 1 of the list: .*\(32, 32, 3\)"),
    (lambda k, m: hj.fit(k, []), "at least one image"),
    (lambda k, m: hj.fit(k, "folder/"), "got str"),
    (lambda k, m: hj.fit(k, GREY, m), "config: expected a hipjax.Config, got Model"),
    (lambda k, m: hj.fit(k, GREY, weights=[1, -1]), "weights: .*got -1"),
    (
        lambda k, m: hj.fit(k, GREY, weights=[1, 1, 1]),
        r"weights: expected shape \(2,\).*got \(3,\)",
    ),
    (lambda k, m: hj.init(k, GREY + np.array([0, np.nan])[:, None, None]), "image 1 holds NaN"),
    (lambda k, m: hj.log_prob(m, GREY[:, :0]), "at least one pixel"),
    (lambda k, m: hj.log_prob(m, GREY[0, 0]), r"\[..., H, W\], got \(16,\)"),
    (lambda k, m: hj.log_prob(m, GREY + 1j), "real numbers.*complex"),
    (lambda k, m: hj.log_prob(m, np.full((4, 4), 2**40)), "do not fit in int32"),
    (
        lambda k, m: hj.log_prob(m, GREY, sizes=[[4, 4], [17, 4]]),
        r"sizes: .*\(16, 16\), got \[17, 4\]",
    ),
    (lambda k, m: hj.log_prob(m, GREY, sizes=[4.0, 4.0]), "sizes: expected integers"),
    (lambda k, m: hj.log_prob(m, GREY, missing=GREY), "missing: expected booleans"),
    (
        lambda k, m: hj.log_prob(m, GREY, missing=GREY[:, 1:] > 0),
        r"missing: .*\(2, 16, 16\).*\(2, 15, 16\)",
    ),
    (lambda k, m: hj.log_prob(stack([m, m]), GREY), r"stack of \(2,\).*vmap"),
    (lambda k, m: hj.log_prob((m, None), GREY), "model: expected a hipjax.Model, got tuple"),
    (lambda k, m: hj.bits_per_dim(k, m, GREY), "expected integers, got float32"),
    (lambda k, m: hj.rescale(m, 0.0), "scale: .*other than 0"),
    (lambda k, m: hj.rescale(m, np.ones(3)), r"scale: .*\(1,\), got \(3,\)"),
    (lambda k, m: hj.Config(levels=0), "levels: expected an integer from 1 to 10, got 0"),
    (lambda k, m: hj.Config(levels=3, labels=(4, 4)), "labels: expected one count or 3"),
    (lambda k, m: hj.Config(prior=-1.0), "prior"),
    (lambda k, m: hj.init(k, GREY, hj.Config(context=lambda w: w)), "context: expected a vector"),
    (lambda k, m: hj.Config(gates=32), "gates: expected up to 8 hidden widths"),
    (lambda k, m: hj.Config(grow="bic"), "grow: .*got 'bic'"),
    (lambda k, m: hj.Gradient(steps=0), "steps: expected a positive integer"),
    (lambda k, m: hj.unconstrain(m, frozen=["mean"]), r"frozen: .*got \['mean'\]"),
    (lambda k, m: hj.pretrained("natural"), "name: .*natural-grey.*got 'natural'"),
    (lambda k, m: hj.plot.surprise(m, GREY), r"one image \[H, W\], got \(2, 16, 16\)"),
]


@pytest.mark.parametrize(("call", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_mistake(key, model, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(key, model)
