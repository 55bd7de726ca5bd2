import itertools

import numpy as np
from scipy import special, stats

from hipjax.features import pooled, trees
from tests.helpers import assert_close


def log_densities(level, x):
    """`[..., labels]`, by SciPy."""
    centre, projection, _, means, whitening, _ = (np.asarray(v, float) for v in level)
    laws = map(
        stats.multivariate_normal, means, np.linalg.inv(whitening.mT @ whitening), strict=True
    )
    return np.stack([law.logpdf((x - centre) @ projection) for law in laws], -1)


def test_em_finds_two_kinds_of_tree_and_its_surprise_is_the_enumerated_one(key, rng, monkeypatch):
    monkeypatch.setattr(trees, "LABELS", 2)
    monkeypatch.setattr(trees, "STEPS", 20)
    kinds = rng.integers(2, size=(333, 1, 1, 1))
    maps = [np.float32(8 * kinds + rng.normal(size=(333, n, n, 3))) for n in (2, 1)]
    counted = [np.ones(x.shape[:3], bool) for x in maps]
    levels, _ = trees.fit(key, maps, counted, np.float32(1))
    assert np.asarray(levels[0].transition).max(1).min() > 0.98
    assert_close(np.sort(levels[1].transition), np.sort([kinds.mean(), 1 - kinds.mean()]), 0.01)

    maps[0][0, 0, 0] += 8 * (1 - 2 * kinds[0, 0, 0])  # One child of the other kind.
    surprise = np.asarray(trees.surprise(levels, maps, counted))
    leaves, root = (
        log_densities(levels[0], maps[0][0].reshape(4, 3)),
        log_densities(levels[1], maps[1][0, 0, 0]),
    )
    table, prior = (np.log(np.asarray(x.transition, float)) for x in levels)
    joint = [
        prior[b] + root[b] + sum(table[b, a] + leaves[n, a] for n, a in enumerate(own))
        for b, *own in itertools.product(range(2), repeat=5)
    ]
    whole = surprise[0, ..., 0].sum() + surprise[0, 0, 0, 1]
    assert_close(whole, -special.logsumexp(joint), 1e-4)
    assert surprise[0].sum() > np.quantile(surprise[1:].sum((1, 2, 3)), 0.9)


def test_class_gaussians_are_normalised_and_find_the_means(rng):
    labels, mixing = np.arange(3000) % 3, rng.normal(size=(4, 4)) + 2 * np.eye(4)
    vectors = rng.normal(size=(3000, 4)) @ mixing + 3 * labels[:, None]
    fitted = pooled.fit(vectors, np.ones(3000), labels, 3)
    own = pooled.Gaussians(*map(np.float32, fitted._replace(variances=np.array([1, 2, 3, 4]))))
    covariance = np.linalg.inv(fitted.whitening @ fitted.whitening.T)
    assert_close(covariance, mixing.T @ mixing, 0.1)
    found = pooled.log_probs(own, pooled.distances(own, np.float32(vectors[:5])), np.ones(5, "f"))[
        0
    ]
    for label in range(3):
        law = stats.multivariate_normal(vectors[labels == label].mean(0), (label + 1) * covariance)
        assert_close(found[:, label], law.logpdf(vectors[:5]), 1e-4)
