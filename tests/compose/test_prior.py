"""Hierarchies small enough to enumerate."""

import collections
import itertools

import jax
import numpy as np
import pytest

import hipjax as hj
from hipjax import compose
from hipjax.compose import Child, Composition, Perturbation


def state(brick):
    return (*brick[:2], brick.alternative, tuple(map(state, brick.children)))


def on(roots):
    return frozenset(state(brick) for root in roots for brick in root.walk())


def subtrees(h, part, pose):
    """Every tree under one brick, for children on one level."""
    if part in h.terminals:
        return [compose.at_pose(h, part, pose)]
    trees = []
    for number, children in enumerate(h.structure.composition(part).alternatives):
        sets = [[tree] for tree in subtrees(h, children[0].part, pose)]
        for child in children[1:]:
            steps = list(itertools.product([0], *(range(a, b + 1) for a, b in child[1:3])))
            sets = [
                [*made, tree]
                for made in sets
                for step in steps
                for tree in subtrees(h, child.part, np.add(made[child.beside].pose, step))
            ]
        trees += [compose.join(h, part, made, number) for made in sets]
    return trees


def interpretations(h, shape):
    """Every set of bricks that can be on, found as the closure of each choice of roots."""
    bricks = itertools.product(h.structure.parts, np.ndindex(1, *shape))
    found = {}
    for roots in itertools.product(*([None, *subtrees(h, *brick)] for brick in bricks)):
        roots = [root for root in roots if root]
        if len(states := on(roots)) == len({x[:2] for x in states}):
            found[states] = roots
    return found


@pytest.fixture(scope="module")
def tiny(terminal):
    """Two pairs may choose one dot, and a dot may lie outside the image."""
    pair = Composition([["dot", Child("dot", across=(1, 2))], ["dot"]])
    parts = {"dot": terminal(0, box=(1, 1)), "pair": pair, "top": Composition([["pair"]])}
    h = compose.declare(parts, rates={"dot": 0.3, "pair": 0.25, "top": 0.2}, scales=(1, 1))
    return h._replace(choices=h.choices | {"pair": np.array([0.7, 0.3])})


def test_the_backbone_sums_to_one_and_the_sampler_matches(key, tiny):
    exact = {
        states: np.exp(compose.log_prior(tiny, roots, (1, 2)))
        for states, roots in interpretations(tiny, (1, 2)).items()
    }
    assert len(exact) > 50
    assert sum(exact.values()) == pytest.approx(1, abs=1e-6)
    seen = collections.Counter(map(on, compose.sample_scenes(key, tiny, (1, 2), 6000)))
    assert set(seen) <= set(exact)
    chi_square = sum((seen[x] - 6000 * p) ** 2 / (6000 * p) for x, p in exact.items())
    assert chi_square < 1.6 * len(exact)


@pytest.fixture(scope="module")
def nested(key, terminal):
    """The attribute looks into the first child's subtree: its box depends on both of its dots."""
    parts = {
        "dot": terminal(0, box=(1, 1)),
        "tick": terminal(1, box=(1, 1)),
        "pair": Composition([["dot", Child("dot", across=(1, 3))]]),
        "top": Composition(
            [["pair", Child("tick", (1, 1), (0, 3))]], [Perturbation("across", (0, 1))]
        ),
    }
    h = compose.declare(parts, rates={"dot": 0.01, "tick": 0.02}, scales=(1, 1))
    trees = subtrees(h, "top", (0, 0, 0))
    centred = [x for x in trees if abs(x.children[1].box[1] - x.children[0].box[1]) < 0.6]
    return compose.learn(key, h, centred * 300 + trees * 20), centred


def test_one_perturbation_is_normalised_and_gives_the_wanted_law(key, nested):
    h, centred = nested
    trees = subtrees(h, "top", (0, 0, 0))
    extras = sum(np.logaddexp(0, h.log_rates[x.part]) for x in list(trees[0].walk())[1:])
    exact = np.exp([compose.log_prior(h, [x]) - h.log_rates["top"] - extras for x in trees])
    assert exact.sum() == pytest.approx(1, abs=0.02)  # The null law is of 16,384 samples.
    offsets = np.array([x.children[1].box[1] - x.children[0].box[1] for x in trees])
    wanted = np.array([20 + 300 * (x in centred) for x in trees])
    for value in np.unique(offsets):
        share = wanted[offsets == value].sum() / wanted.sum()
        assert exact[offsets == value].sum() == pytest.approx(share, rel=0.08)
    seen = collections.Counter(map(state, compose.sample(key, h, "top", 4000)))
    np.testing.assert_allclose([seen[state(x)] / 4000 for x in trees], exact, atol=0.025)
    plain = [compose.log_prior(compose.backbone(h), [x]) for x in trees]
    assert np.ptp(plain) < 1e-6


def test_a_perturbed_child_does_not_spoil_its_parents_law(key, nested):
    parts = nested[0].terminals | dict(nested[0].structure.compositions)
    parts["pair"] = Composition(parts["pair"].alternatives, [Perturbation("across")])
    h = compose.declare(parts, scales=(1, 1))
    wide = [x for x in subtrees(h, "top", (0, 0, 0)) if x.children[0].box[3] == 4]
    samples = compose.sample(key, compose.learn(key, h, wide * 300), "top", 2000)
    assert np.mean([x.children[1].pose[2] for x in samples]) == pytest.approx(1.5, abs=0.1)
    far = compose.join(h, "pair", [compose.at_pose(h, "dot", (0, 0, x)) for x in (0, 9)])
    with pytest.raises(ValueError, match="outside its declared range"):
        compose.learn(key, h, [far])


@pytest.mark.parametrize("seed", range(3))
def test_a_wide_search_finds_the_best_tree(nested, seed):
    h, image = nested[0], np.random.default_rng(seed).normal(size=(4, 5)).astype(np.float32)
    padded = np.pad(image, 1, "edge")
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3))
    ratios = {
        k: np.asarray(hj.templates.log_ratio(v.mixture, patches)) for k, v in h.terminals.items()
    }

    def by_hand(tree):
        leaves = [x for x in tree.walk() if not x.children]
        if any(x.pose[1] > 3 or x.pose[2] > 4 for x in leaves):
            return -np.inf
        return compose.log_prior(h, [tree]) + sum(ratios[x.part][x.pose[1:]] for x in leaves)

    best = max((x for pose in np.ndindex(1, 4, 5) for x in subtrees(h, "top", pose)), key=by_hand)
    parse = compose.parse(h, image, threshold=-np.inf, candidates=64, paths=64)
    first = int(parse.score.argmax())
    assert state(compose.objects(h, parse)[first]) == state(best)
    assert float(parse.score[first]) == pytest.approx(by_hand(best), abs=5e-3)
    assert compose.score(h, image, [best]) == pytest.approx(by_hand(best), abs=5e-3)

    # Without its root, the tick is on or not, and the dots are a pair, or each on or not.
    (pair, tick), odds = best.children, lambda *roots: compose.score(h, image, roots)
    dots = sum(np.logaddexp(0, odds(x)) for x in pair.children)
    apart = np.logaddexp(0, odds(tick)) + np.logaddexp(dots, odds(pair))
    assert float(parse.log_odds[first]) == pytest.approx(by_hand(best) - apart, abs=0.02)


def test_children_on_other_levels_are_sampled_where_the_backbone_allows(key, terminal):
    child = Child("dot", (-1, 1), (3, 5), size=(0.7, 1.5))
    parts = {
        "dot": terminal(0),
        "row": Composition([["dot", child, child]], [Perturbation("size")]),
    }
    h = compose.declare(parts)
    samples = compose.sample(jax.random.fold_in(key, 1), h, "row", 100)
    choices = 2 * np.log(5 * 3 * 3)
    for tree in samples:
        assert compose.log_prior(h, [tree]) == pytest.approx(np.log(1e-4) - choices, abs=1e-3)
    assert len({tree.children[2].pose[0] for tree in samples}) > 6


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"a": [["b"]], "b": [["dot"], ["a"]]}, "cycle: (a in b in a|b in a in b)"),
        ({"a": [["a"]]}, "cycle: a in a"),
        ({"a": [["dot", "nose"]]}, "'a' names the unknown part 'nose'"),
        ({"a": [["dot", Child("dot", across=(0.2, 0.8))]]}, "no pose"),
        ({"a": [["dot", Child("dot", beside=1)]]}, "earlier"),
        ({"a": [["dot", "dot"]]}, "the very brick"),
        ({"a": ["dot", "dot"]}, "lists of children"),
    ],
)
def test_mistakes_are_refused_by_name(terminal, parts, cause):
    with pytest.raises(ValueError, match=cause):
        compose.declare({"dot": terminal(0)} | {k: Composition(v) for k, v in parts.items()})
