"""Other classifiers. Each takes training images, labels and test images to scores `[N, classes]`.

The paper's two rivals are written from their published descriptions, not from their authors' code.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import ndimage
from skimage.feature import hog, local_binary_pattern
from sklearn.svm import SVC

import hipjax as hj


def by_class(scores, labels):
    return np.stack([scores[:, labels == label].max(1) for label in range(labels.max() + 1)], 1)


def correlation(images, labels, asked):
    """The nearest neighbour by normalised correlation."""

    def unit(x):
        x = (x - x.mean((1, 2), keepdims=True)).reshape(len(x), -1)
        return x / (np.linalg.norm(x, axis=1, keepdims=True) + 1e-9)

    return by_class(unit(asked) @ unit(images).T, labels)


def _svm(describe, images, labels, asked):
    known, new = (np.array([describe(image) for image in x]) for x in (images, asked))
    scores = SVC(C=10).fit(known, labels).decision_function(new)
    return scores if scores.ndim == 2 else np.stack([-scores, scores], 1)


def _lbp(image):
    codes = [
        (local_binary_pattern(image.astype(np.uint8), 8 * r, r, "uniform"), 8 * r + 2)
        for r in (1, 2, 3)
    ]
    return np.sqrt(
        np.concatenate([np.bincount(x.astype(int).ravel(), minlength=n) / x.size for x, n in codes])
    )


hog_svm = functools.partial(_svm, functools.partial(hog, cells_per_block=(2, 2)))
lbp_svm = functools.partial(_svm, _lbp)


def paper_hip(images, labels, asked):
    """The paper's method: one plain HIP model a class, and its log-density."""
    config = hj.Config.paper()
    clf = hj.classify.fit(jax.random.key(0), images, labels, config=config, progress=False)
    return np.asarray(hj.classify.class_log_prob(clf, asked))


def hip_with_position(images, labels, asked):
    """One default HIP model with position for each class, in place of views."""
    config, key = hj.Config(position=True), jax.random.key(0)
    models = (
        hj.fit(key, images[labels == c], config, progress=False)[0] for c in np.unique(labels)
    )
    return np.stack([hj.log_prob(model, asked) for model in models], 1)


def _oriented(images, levels):
    """For each level of a Gaussian pyramid: two first derivatives and the Laplacian."""
    for _ in range(levels):
        bands = [
            ndimage.gaussian_filter(images, (0, 1, 1), order) for order in [(0, 1, 0), (0, 0, 1)]
        ]
        smooth = ndimage.gaussian_filter(images, (0, 1, 1))
        yield np.stack([*bands, images - smooth], -1)
        images = smooth[:, ::2, ::2]


def flexible_histograms(images, labels, asked, width=1.0):
    """De Bonet, Viola and Fisher: one model for each training image.

    A site's parent vector is its filter responses and all its ancestors'. Each of a model's vectors
    is the centre of a bin, which holds the vectors within a threshold in every component. A test
    image's counts in those bins are compared with the model's own by chi-square.
    """

    def vectors(x):
        levels = list(_oriented(x.astype(np.float32), 4))[1:]
        full = [y.repeat(2**i, 1).repeat(2**i, 2) for i, y in enumerate(levels)]
        return np.concatenate(full, -1).reshape(len(x), -1, 9)

    known, new = vectors(images), vectors(asked)
    unit = width * known.std((0, 1))

    @jax.jit
    def likeness(model, others):
        def counts(sites):
            gaps = (abs(model[::4, None, i] - sites[None, :, i]) for i in range(9))
            return (functools.reduce(jnp.maximum, gaps) < 1).sum(1)

        own = counts(model)
        return jax.lax.map(lambda sites: -((counts(sites) - own) ** 2 / own).sum(), others)

    return by_class(np.stack([likeness(model, new / unit) for model in known / unit], 1), labels)


def _trained(network, shapes, inputs, labels, asked, steps):
    """Adam with weight decay on the cross-entropy."""
    keys = jax.random.split(jax.random.key(0), len(shapes))
    weights = [
        jax.random.normal(k, s) * (2 / np.prod(s[:-1])) ** 0.5
        for k, s in zip(keys, shapes, strict=True)
    ]
    start = [(w, jnp.zeros(w.shape[-1])) for w in weights]
    optimiser = optax.adamw(optax.cosine_decay_schedule(3e-3, steps), weight_decay=0.05)

    def loss(parameters, inputs, labels):
        return optax.softmax_cross_entropy_with_integer_labels(
            network(parameters, inputs), labels
        ).mean()

    @jax.jit
    def step(parameters, state, inputs, labels):
        updates, state = optimiser.update(
            jax.grad(loss)(parameters, inputs, labels), state, parameters
        )
        return optax.apply_updates(parameters, updates), state

    state, rng = (start, optimiser.init(start)), np.random.default_rng(0)
    for chosen in rng.integers(len(labels), size=(steps, 32)):
        state = step(*state, [x[chosen] for x in inputs], labels[chosen])
    return np.asarray(jax.nn.log_softmax(jax.jit(network)(state[0], asked)))


def pyramid_network(images, labels, asked, hidden=8):
    """The HPNN of Sajda, Spence and Pearson: at each level a small network sees local feature
    energies and the hidden units of the level above. An image's score pools its finest outputs."""

    def features(x):
        return [
            np.log(1e-2 + abs(y) / images.std()) / 2 + 1 for y in _oriented(x.astype(np.float32), 5)
        ][1:]

    def network(parameters, levels):
        above = jnp.zeros((*levels[-1].shape[:3], hidden))
        for (weight, bias), level in zip(parameters, levels[::-1], strict=False):
            factor = level.shape[1] // above.shape[1]
            above = jnp.tanh(
                jnp.concatenate([level, above.repeat(factor, 1).repeat(factor, 2)], -1) @ weight
                + bias
            )
        return jax.nn.logsumexp(above @ parameters[-1][0] + parameters[-1][1], (1, 2))

    shapes = [(3 + hidden, hidden)] * 4 + [(hidden, labels.max() + 1)]
    return _trained(network, shapes, features(images), labels, features(asked), 1000)


def small_cnn(images, labels, asked):
    """Three strided convolutions and a linear layer, on 64 x 64 images."""

    def network(parameters, inputs):
        (x,), layout = inputs, ("NHWC", "HWIO", "NHWC")
        for weight, bias in parameters[:-1]:
            x = jax.nn.relu(
                jax.lax.conv_general_dilated(x, weight, (2, 2), "SAME", dimension_numbers=layout)
                + bias
            )
        return (
            x.reshape(len(x), 4, 2, 4, 2, -1).max((2, 4)).reshape(len(x), -1) @ parameters[-1][0]
            + parameters[-1][1]
        )

    known, new = (
        [((x - images.mean()) / images.std()).astype(np.float32)[..., None]]
        for x in (images, asked)
    )
    shapes = [(5, 5, 1, 16), (3, 3, 16, 32), (3, 3, 32, 32), (512, labels.max() + 1)]
    return _trained(network, shapes, known, labels, new, 300)
