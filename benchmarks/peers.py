"""The nearest things in other libraries, each given as many 12-value vectors as HIP has sites.

They start from ready-made vectors, and their figures leave out the pyramid that HIP computes.
Each function returns `{(task, form): call}`.
"""

import functools
import warnings

import jax
import jax.numpy as jnp
from dynamax.hidden_markov_model import LinearRegressionHMM
from gmmx import EMFitter, GaussianMixtureModelJax
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture


def dynamax(trees, labels, channels=1):
    """The same emissions on a chain. Its E-step stands for a whole step."""
    details = 3 * channels
    hmm = LinearRegressionHMM(labels, trees.shape[-1] - details, details)
    parameters, _ = hmm.initialize(jax.random.key(0))
    data = jnp.asarray(trees[..., :details]), jnp.asarray(trees[..., details:])
    by_image = jax.tree.map(lambda x: x.reshape(128, -1, x.shape[-1]), data)
    calls = {}
    for task, method in {"log_prob": hmm.marginal_log_prob, "em_step": hmm.e_step}.items():
        calls[task, "jit(vmap)"] = _bind(jax.vmap(method, (None, 0, 0)), parameters, *by_image)
        for size in (32, 128):
            calls[task, f"chunks of {size}"] = _bind(_chunked(method, size), parameters, *data)
    return calls


def gmmx(trees, labels, _channels=1):
    mixture, fitter = GaussianMixtureModelJax.from_squeezed(*_start(trees, labels)), EMFitter()
    vectors = jnp.asarray(trees.reshape(-1, trees.shape[-1]))

    def step(mixture, x):
        return jax.tree.leaves(fitter.m_step(x, mixture, fitter.e_step(x, mixture)[1]))

    def score(mixture, x):
        return mixture.score_samples(x)

    calls = {}
    for task, method in {"log_prob": score, "em_step": step}.items():
        calls[task, "jit"] = _bind(method, mixture, vectors)
        for size in (4, 16, 64):
            blocks = vectors.reshape(len(trees) // size, -1, vectors.shape[-1])
            calls[task, f"chunks of {size}"] = _bind(_chunked(method, None), mixture, blocks)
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


def cirkit(trees, labels, channels=1):
    """A quad-tree circuit of equal width over each tree's 32 x 32 pixels, in PyTorch.

    Its leaves are Gaussians of single pixels with no context. A backward pass, which gives the
    expected counts, stands for a step.
    """
    import torch
    from cirkit.pipeline import PipelineContext
    from cirkit.templates.data_modalities import image_data

    units = {"num_input_units": labels, "num_sum_units": labels}
    symbolic = image_data(
        (channels, 32, 32), "quad-tree-4", input_layer="gaussian", sum_product_layer="cp-t", **units
    )
    circuit = PipelineContext(
        backend="torch", semiring="lse-sum", fold=True, optimize=True
    ).compile(symbolic)
    pixels = torch.from_numpy(trees.reshape(len(trees), -1)[:, : 1024 * channels].copy())

    @torch.no_grad()
    def score(size):
        return [circuit(part).numpy() for part in pixels.split(size)]

    def step(size):
        for part in pixels.split(size):
            circuit(part).sum().backward()

    tasks = {"log_prob": score, "em_step": step}
    return {
        (task, f"chunks of {n}"): functools.partial(f, n)
        for task, f in tasks.items()
        for n in (32, 128)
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
