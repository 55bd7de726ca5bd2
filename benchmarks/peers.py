"""The nearest things in other libraries, each given as many 12-value vectors as HIP has sites.

They start from ready-made vectors, and their figures leave out the pyramid that HIP computes.
Each function returns `{(task, form): call}`.
"""

import warnings

import jax
import jax.numpy as jnp
from dynamax.hidden_markov_model import LinearRegressionHMM
from gmmx import EMFitter, GaussianMixtureModelJax
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

DETAILS = 3


def dynamax(trees, labels):
    """The same emissions on a chain. Its E-step stands for a whole step."""
    hmm = LinearRegressionHMM(labels, trees.shape[-1] - DETAILS, DETAILS)
    parameters, _ = hmm.initialize(jax.random.key(0))
    data = jnp.asarray(trees[..., :DETAILS]), jnp.asarray(trees[..., DETAILS:])
    by_image = jax.tree.map(lambda x: x.reshape(128, -1, x.shape[-1]), data)
    calls = {}
    for task, method in {"log_prob": hmm.marginal_log_prob, "em_step": hmm.e_step}.items():
        calls[task, "jit(vmap)"] = _bind(jax.vmap(method, (None, 0, 0)), parameters, *by_image)
        for size in (32, 128):
            calls[task, f"chunks of {size}"] = _bind(_chunked(method, size), parameters, *data)
    return calls


def gmmx(trees, labels):
    mixture, fitter = GaussianMixtureModelJax.from_squeezed(*_start(trees, labels)), EMFitter()
    vectors = jnp.asarray(trees.reshape(-1, trees.shape[-1]))

    def step(mixture, x):
        return jax.tree.leaves(fitter.m_step(x, mixture, fitter.e_step(x, mixture)[1]))

    def score(mixture, x):
        return mixture.score_samples(x)

    calls = {}
    for task, method in {"log_prob": score, "em_step": step}.items():
        calls[task, "jit"] = _bind(method, mixture, vectors)
        blocks = vectors.reshape(128, -1, vectors.shape[-1])
        calls[task, "chunks"] = _bind(_chunked(method, None), mixture, blocks)
    return calls


def scikit_learn(trees, labels):
    vectors = trees.reshape(-1, trees.shape[-1])
    warnings.simplefilter("ignore", ConvergenceWarning)
    mixture = GaussianMixture(labels, max_iter=1, init_params="random").fit(vectors[:10_000])

    def step():
        # `fit` with one iteration would add a second E-step.
        mixture._m_step(vectors, mixture._e_step(vectors)[1])

    return {
        ("log_prob", "float32"): lambda: mixture.score_samples(vectors),
        ("em_step", "float32"): step,
    }


def _start(trees, labels):
    size = trees.shape[-1]
    covariances = jnp.broadcast_to(jnp.eye(size), (labels, size, size))
    return jnp.asarray(trees[0, :labels]), covariances, jnp.full(labels, 1 / labels)


def _chunked(method, size):
    """The cache-sized chunks that hipjax uses itself, which these libraries do not."""
    return lambda first, *data: jax.lax.map(lambda x: method(first, *x), data, batch_size=size)


def _bind(function, *arguments):
    compiled = jax.jit(function)
    return lambda: compiled(*arguments)
