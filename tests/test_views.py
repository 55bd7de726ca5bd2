import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from hipjax import views
from hipjax.views.model import Frame, skeleton
from tests.helpers import assert_close, slow


def random_views(rng, frame):
    made = jax.tree.map(lambda x: jnp.array(rng.uniform(-0.6, 0.3, x.shape)), skeleton(frame, 3))
    units = jax.tree.map(jnp.exp, made.units)
    return views.Views(
        frame,
        units,
        3 * made.means,
        made.log_std,
        made.detail_log_std,
        jnp.array([1.0, 0, 1]),
    )


def reference(model, image):
    """One level, pixel by pixel in float64, moving the image and not its features."""
    model = jax.tree.map(lambda x: np.asarray(x, float), model)
    centre, unit, (detail_unit,) = model.units
    scaled = np.moveaxis((np.atleast_3d(image) - centre) / unit, -1, 0)
    pixels, (height, width) = np.arcsinh(scaled), (2 * n for n in model.frame.grid)
    rest = -np.log(np.hypot(scaled, 1) * unit[:, None, None]).sum()
    inner = pixels[:, :height, :width]
    rest += stats.norm.logpdf(pixels).sum() - stats.norm.logpdf(inner).sum()
    turned = [inner]
    if model.frame.turns:
        turned = [np.rot90(x, k, (1, 2)) for x in (inner, inner[:, ::-1]) for k in range(4)]
    terms = []
    for x, shift, view in itertools.product(turned, model.frame.shifts, (0, 2)):
        x = np.roll(x, 2 * np.array(shift), (1, 2))
        a, b, c, d = x[:, ::2, ::2], x[:, ::2, 1::2], x[:, 1::2, ::2], x[:, 1::2, 1::2]
        details = np.stack([(b - a + d - c) / 2, (c + d - a - b) / 2, a - b - c + d])
        details /= detail_unit[:, None, None]
        std = np.exp(model.detail_log_std[view]).repeat(2, 2).repeat(2, 3)
        term = stats.norm.logpdf(np.arcsinh(details), 0, std[..., : height // 2, : width // 2])
        term = (term - np.log(np.hypot(details, 1) * detail_unit[:, None, None])).sum()
        terms.append(
            term
            + stats.norm.logpdf((a + b + c + d) / 4, model.means[view], np.exp(model.log_std)).sum()
        )
    return rest + special.logsumexp(terms) - np.log(len(terms))


@pytest.mark.parametrize("frame", [Frame((7, 10), 2, 1), Frame((6, 6), None, 1, True)], ids=str)
def test_equals_float64_numpy_and_its_map_adds_up(rng, frame):
    model = random_views(rng, frame)
    images = rng.normal(size=(3, *frame.size, frame.channels or 1)).squeeze().astype(np.float32)
    expected = np.array([reference(model, image) for image in images])
    assert_close(jax.vmap(views.log_prob, (None, 0))(model, images), expected)
    assert_close(views.pixel_log_prob(model, images).sum((1, 2)), expected)


@pytest.mark.parametrize(
    "frame", [Frame((5, 4), 2, 1, True), slow(Frame((82, 82), None, 0, True))], ids=str
)
def test_samples_satisfy_steins_identity(key, rng, frame):
    """E[x d log p / dx] = -1 for each pixel, if the samples are of this density."""
    model, count = random_views(rng, frame), 4000 if frame.levels == 1 else 24
    samples = views.sample(key, model, count)
    products = samples * jax.grad(lambda x: views.log_prob(model, x).sum())(samples)
    by_image = np.asarray(products).reshape(count, -1).mean(1)
    assert abs(by_image.mean() + 1) < 4 * by_image.std() / count**0.5 < 0.2
