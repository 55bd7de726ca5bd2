"""Every model function under JAX's transformations, and as exported for accelerators."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hipjax as hj
from tests.helpers import SPLIT, assert_close, assert_finite, random_model, slow, stack

CONFIG = hj.Config.paper(levels=3, labels=2)
RICH = hj.Config.paper(levels=2, labels=2, **SPLIT)


def key():
    return jax.random.key(0)


SMOOTH = {
    "log_prob": hj.log_prob,
    "posterior": hj.posterior,
    "site_log_prob": hj.site_log_prob,
    "pixel_log_prob": hj.pixel_log_prob,
    "e_step": hj.e_step,
    "em_step": lambda model, x: hj.em_step(model, x)[0],
    "init": lambda model, x: hj.init(key(), x[None], model.config),
    "sample": lambda model, x: hj.sample(key(), model, x.shape) + x,
    "bits_per_dim": lambda model, x: hj.bits_per_dim(key(), model, jnp.round(x).astype(int)),
    "rescale": lambda model, x: hj.rescale(model, x.std(), x.mean()),
}
FUNCTIONS = {
    **SMOOTH,
    "most_probable_labels": hj.most_probable_labels,
    "constrain": lambda model, x: hj.constrain(hj.unconstrain(hj.rescale(model, x.std()))),
}


def cases(names, rich, kept):
    """All functions on the paper's model, and some with every ingredient."""
    every = {n: (n, CONFIG) for n in names} | {f"rich {n}": (n, RICH) for n in rich}
    return [(pytest.param if n in kept else slow)(*case, id=n) for n, case in every.items()]


@pytest.mark.parametrize(
    ("name", "config"),
    cases(FUNCTIONS, ["log_prob", "em_step", "sample"], {"constrain", "rich log_prob"}),
)
def test_jit_and_vmap_equal_a_loop(rng, name, config):
    function = FUNCTIONS[name]
    models = [random_model(config, seed) for seed in range(2)]
    images = rng.normal(size=(2, 15, 16)).astype(np.float32)
    expected = stack([stack([function(model, x) for x in images]) for model in models])
    over_both = jax.vmap(jax.vmap(function, (None, 0)), (0, None))
    assert_close(jax.jit(over_both)(stack(models), images), expected, 1e-3)


@pytest.mark.parametrize(
    ("name", "config"), cases(SMOOTH, ["log_prob", "sample"], {"rescale", "rich log_prob"})
)
def test_jvp_and_grad_equal_finite_differences(rng, float64, name, config):
    point = random_model(config), rng.normal(size=(7, 8))
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape), point)
    direction[0].active[:] = 0

    @jax.jit
    def along(t):
        moved = jax.tree.map(lambda x, d: x + t * d, point, direction)
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(SMOOTH[name](*moved)))

    slope = (along(1e-7) - along(-1e-7)) / 2e-7
    assert_close(jax.jit(jax.jacfwd(along))(0.0), slope, 1e-4)
    assert_close(jax.jit(jax.grad(along))(0.0), slope, 1e-4)


@pytest.mark.slow
def test_grad_and_vmap_compose_in_either_order(model, images):
    def score(x):
        return hj.log_prob(model, x)

    expected = jax.jit(jax.grad(lambda *x: hj.log_prob(*x).sum(), (0, 1)))(model, images)[1]
    assert_close(jax.jit(jax.vmap(jax.grad(score)))(images), expected, 1e-4)
    assert_close(jax.jit(jax.grad(lambda x: jax.vmap(score)(x).sum()))(images), expected, 1e-4)


def test_second_derivatives(rng, float64):
    model, image = random_model(CONFIG), rng.normal(size=(3, 4))
    gradient = jax.jit(jax.grad(lambda x: hj.log_prob(model, x)))
    direction = rng.normal(size=image.shape)
    expected = (gradient(image + 1e-6 * direction) - gradient(image - 1e-6 * direction)) / 2e-6
    assert_close(jax.jvp(gradient, (image,), (direction,))[1], expected, 1e-6)


@pytest.mark.slow
def test_a_sweep_of_init_and_em_over_32_keys(images, config):
    def train(key, images):
        model = hj.init(key, images, config)
        return jax.lax.scan(lambda model, _: hj.em_step(model, images), model, length=8)

    keys = jax.random.split(key(), 32)
    models, info = jax.jit(jax.vmap(train, (0, None)))(keys, images)
    assert_finite(models)
    assert (np.diff(info.objective) > 0).all()
    assert len(np.unique(info.objective[:, 0])) == 32
    _, history = hj.fit(keys[5], images, config, steps=8)
    assert_close(info.objective[5], history.objective, 1e-4)


@pytest.mark.parametrize("function", [hj.log_prob, jax.grad(lambda *x: hj.log_prob(*x).sum(), 1)])
@pytest.mark.slow
def test_a_users_vmap_is_chunked_like_a_batch(function):
    model, images = (
        random_model(hj.Config.paper()),
        jax.ShapeDtypeStruct((256, 128, 128), np.float32),
    )
    mapped, batched = (
        jax.jit(f).lower(model, images).compile().memory_analysis().temp_size_in_bytes
        for f in (jax.vmap(function, (None, 0)), function)
    )
    assert mapped < 1.2 * batched


def export(function, platform, *arguments):
    return jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.slow
def test_exports_with_every_contraction_at_full_precision(platform):
    def everything(model, x):
        gradient = jax.grad(lambda *point: hj.log_prob(*point), (0, 1))(model, x)
        return gradient, [function(model, x) for function in FUNCTIONS.values()]

    text = export(
        everything, platform, random_model(dataclasses.replace(RICH, levels=3)), jnp.zeros((15, 16))
    )
    contractions = re.findall(r"stablehlo\.(?:dot|convolution).*", text)
    assert len(contractions) > 50
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in contractions)
    assert not re.search("custom_call|triangular_solve|cholesky", text)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_nothing_is_scattered_site_by_site(platform):
    model, images = random_model(hj.Config.paper()), jnp.zeros((4, 256, 256))
    text = export(lambda *x: (hj.log_prob(*x), hj.em_step(*x)), platform, model, images)
    assert "dot_general" in text
    assert "stablehlo.scatter" not in text


def test_accelerators_get_larger_chunks():
    model, images = (
        random_model(hj.Config.paper()),
        jax.ShapeDtypeStruct((128, 128, 128), np.float32),
    )

    def sites_in_a_chunk(platform):
        text = export(hj.log_prob, platform, model, images)
        return max(map(int, re.findall(r"dot_general.*-> tensor<48x(\d+)xf32>", text)))

    assert sites_in_a_chunk("cuda") == 128 * 64 * 64
    assert sites_in_a_chunk("cpu") < 128 * 64 * 64 / 10
