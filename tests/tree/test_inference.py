import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hipjax import tree
from tests import reference
from tests.helpers import assert_close, assert_finite, slow


def random_forest(rng, shape, labels, leading=()):
    grids = [(-(-shape[0] // 2**level), -(-shape[1] // 2**level)) for level in range(len(labels))]
    potentials = [
        2 * rng.normal(size=(*leading, *g, k)) for g, k in zip(grids, labels, strict=True)
    ]
    rows = [*((k,) for k in labels[1:]), ()]
    return potentials, [rng.dirichlet(np.ones(k), n) for k, n in zip(labels, rows, strict=True)]


@pytest.mark.parametrize(
    ("shape", "labels"),
    [
        ((2, 2), [3]),
        ((2, 4), [2, 3]),
        ((3, 3), [2, 2, 3]),
        ((1, 5), [3, 1, 2, 4]),
        slow((1, 3), [2] * 7),
    ],
    ids=str,
)
def test_equals_enumeration(rng, shape, labels):
    for _ in range(4):
        forest = random_forest(rng, shape, labels)
        truth = reference.enumerate_labellings(*forest)
        assert_close(tree.log_partition(*forest), truth.log_partition)
        assert_close(tree.infer(*forest), (truth.log_partition, truth.posterior, truth.counts))
        assert_close(tree.most_probable(*forest), truth.best, 0)


def test_a_deep_batched_forest_equals_the_log_domain_recursion(rng):
    potentials, transitions = random_forest(rng, (70, 37), [3, 4, 2, 5, 3, 2, 3], leading=(2, 1))
    result = tree.infer(potentials, transitions)
    for index in range(2):
        log_partition, joint = reference.upward_downward(
            [x[index, 0] for x in potentials], transitions
        )
        assert_close(result.log_partition[index, 0], log_partition)
        assert_close([x[index, 0] for x in result.posterior], [p.sum(2) for p in joint])


def test_the_gradient_is_the_posterior(rng):
    forest = random_forest(rng, (9, 12), [3, 4, 2, 3])
    assert_close(jax.jit(jax.grad(tree.log_partition))(*forest), tree.infer(*forest).posterior)


def test_identity_transitions_with_children_200_nats_apart_follow_the_stated_floor():
    leaves = np.where(np.eye(4).reshape(2, 2, 4) > 0, 0.0, -200.0)
    potentials, prior = [leaves, np.array([[[-60.0, 0, -30, -45]]])], np.full(4, 0.25)
    floored = np.maximum(np.eye(4), tree.FLOOR)
    truth = reference.enumerate_labellings(
        potentials, [floored / floored.sum(1, keepdims=True), prior]
    )
    result = tree.infer(potentials, [np.eye(4), prior])
    assert_close(result[:2], (truth.log_partition, truth.posterior))
    assert_finite(jax.grad(tree.log_partition, (0, 1))(potentials, [np.eye(4), prior]))


def test_unreachable_and_forbidden_labels_leave_gradients_finite(rng):
    potentials, transitions = random_forest(rng, (4, 4), [3, 3, 3])
    transitions[0][:, 0] = 0
    potentials[1][..., 2] = -np.inf
    potentials[0][:2, :2] = 0
    assert_finite(jax.grad(tree.log_partition, (0, 1))(potentials, transitions))
    assert not tree.infer(potentials, transitions).posterior[1][..., 2].any()


def test_impossible_data_has_log_partition_minus_infinity(rng):
    potentials, transitions = random_forest(rng, (4, 4), [3, 3, 3])
    potentials[0][1, 2] = -np.inf
    assert tree.log_partition(potentials, transitions) == -np.inf


def test_the_gradient_by_the_transitions_equals_finite_differences(rng, float64):
    potentials, transitions = random_forest(rng, (19, 21), [3, 2, 4, 2, 3, 2])
    direction = [rng.normal(size=x.shape) * x for x in transitions]

    def along(t):
        moved = [x + t * d for x, d in zip(transitions, direction, strict=True)]
        return tree.log_partition([np.float64(x) for x in potentials], moved)

    assert_close(
        jax.grad(along)(0.0), (along(jnp.array(1e-6)) - along(jnp.array(-1e-6))) / 2e-6, 1e-6
    )


def test_both_passes_scan_over_levels(rng):
    def products(levels):
        jaxpr = str(
            jax.make_jaxpr(lambda *f: tree.infer(*f))(*random_forest(rng, (2, 2), [2] * levels))
        )
        assert jaxpr.count(" scan[") == 2
        return jaxpr.count("dot_general")

    assert products(5) == products(8)


def test_mistakes_are_named():
    leaves, prior = jnp.zeros((4, 4, 2)), jnp.ones(3)
    with pytest.raises(
        ValueError, match=r"log_potentials\[1\]: expected shape \(2, 2, 3\), got \(1, 2, 3\)"
    ):
        tree.infer([leaves, jnp.zeros((1, 2, 3))], [jnp.ones((3, 2)), prior])
    with pytest.raises(ValueError, match=r"transitions: expected shapes \[\(3, 2\), \(3,\)\]"):
        tree.infer([leaves, jnp.zeros((2, 2, 3))], [jnp.ones((2, 3)), prior])
