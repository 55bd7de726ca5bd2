"""Independent answers: plain float64 NumPy, written from the paper with no thought of speed."""

import itertools
from types import SimpleNamespace

import jax
import numpy as np

from hipjax.hip.context import NEIGHBOURS


def by_site(transitions, log_potentials):
    """Each level's transitions as `[h, w, parent, label]`, if they are not that already."""
    tables = [np.atleast_2d(np.asarray(transition, float)) for transition in transitions]
    pairs = zip(tables, log_potentials, strict=True)
    return [np.broadcast_to(t, (*level.shape[:2], *t.shape[-2:])) for t, level in pairs]


def enumerate_labellings(log_potentials, transitions):
    """Sum over all labellings of `[h, w, labels]` levels; `transitions[-1]` is the root prior."""
    transitions = by_site(transitions, log_potentials)
    nodes = [(k, *x) for k, level in enumerate(log_potentials) for x in np.ndindex(level.shape[:2])]
    counts = [log_potentials[k].shape[-1] for k, _, _ in nodes]
    labellings = np.array(list(itertools.product(*map(range, counts))))
    label = dict(zip(nodes, labellings.T, strict=True))

    def entry(k, y, x):
        is_root = k == len(log_potentials) - 1
        return 0 if is_root else label[k + 1, y // 2, x // 2], label[k, y, x]

    joint = np.zeros(len(labellings))
    for k, y, x in nodes:
        joint += np.asarray(log_potentials[k], float)[y, x, label[k, y, x]]
        joint += np.log(transitions[k][y, x])[entry(k, y, x)]
    log_partition = np.logaddexp.reduce(joint)
    probability = np.exp(joint - log_partition)
    posterior = [np.zeros(level.shape) for level in log_potentials]
    best = [np.zeros(level.shape[:2], int) for level in log_potentials]
    pairs = [np.zeros(transition.shape[2:]) for transition in transitions]
    for k, y, x in nodes:
        np.add.at(posterior[k][y, x], label[k, y, x], probability)
        np.add.at(pairs[k], entry(k, y, x), probability)
        best[k][y, x] = label[k, y, x][joint.argmax()]
    pairs[-1] = pairs[-1][0]
    return SimpleNamespace(
        log_partition=log_partition, posterior=posterior, best=best, counts=pairs
    )


def haar(image):
    """Coarse `[h, w, C]`, and details `[h, w, 3 C]` with NaN for those that do not exist."""

    def halve(x):
        low, high = x[::2].copy(), np.full_like(x[::2], np.nan)
        pairs = len(x) // 2
        high[:pairs] = x[1::2] - x[: 2 * pairs : 2]
        low[:pairs] += high[:pairs] / 2
        return low.swapaxes(0, 1), high.swapaxes(0, 1)

    low, high = halve(image)
    (coarse, across), (down, diagonal) = halve(low), halve(high)
    return coarse, np.concatenate([across, down, diagonal], -1)


def waves(model, height, width):
    """`[h, w, features]`: triangle waves of 1 to 6 half-periods down, then across; or none."""
    u = (np.indices((height, width)) + 0.5) / np.reshape([height, width], (2, 1, 1))
    found = [2 / np.pi * np.arcsin(np.cos(np.pi * k * x)) for x in u for k in range(1, 7)]
    return np.stack(found, -1)[..., : 12 * model.config.position]


def walsh(model, height, width):
    """`[h, w, features]`: square waves of 1 to 3 half-periods in every four sites; or none."""
    u = (np.indices((height, width)) % 4 + 0.5) / 4
    found = [(-1) ** k * np.sign(np.cos(np.pi * k * x)) for k in range(1, 4) for x in u]
    return np.stack(found, -1)[..., : 6 * model.config.blocks]


def coarsest_log_prob(model, image):
    (height, width, _), count, total = image.shape, model.config.coarsest_neighbours, 0
    read = image if model.bounds is None else np.clip(image, *model.bounds.coarsest)
    for y, x in np.ndindex(height, width):
        f = [waves(model, height, width)[y, x]]
        for down, across in NEIGHBOURS[:count]:
            nearest = max(y + down, 0), min(max(x + across, 0), width - 1)
            f.append(read[nearest] * (nearest < (y, x)))
        kind = (y == 0) + 2 * (x == 0) if count else 0
        total += log_normal(*(own[kind] for own in model.coarsest), np.concatenate(f), image[y, x])
    return total


def features(model, image):
    """Each level's context `f` and details `g`, and the coarsest image, all standardised."""
    image = np.asarray(image, float).reshape(*image.shape[:2], -1)
    image = (image - np.asarray(model.offset, float)) / np.asarray(model.scale, float)
    levels = []
    for level in range(model.config.levels):
        image, g = haar(image)
        height, width, _ = image.shape
        r = model.config.radius
        wide = np.pad(image, [(r, r), (r, r), (0, 0)], mode="edge")
        others = [x for x in np.ndindex(2 * r + 1, 2 * r + 1) if x != (r, r)]
        around = [image, *(wide[y : y + height, x : x + width] - image for y, x in others)]
        wide = np.pad(np.nan_to_num(g), [(2, 2), (2, 2), (0, 0)])
        for y, x in NEIGHBOURS[: model.config.neighbours] + 2:
            around.append(wide[y : y + height, x : x + width])
        f = np.concatenate([waves(model, height, width), walsh(model, height, width), *around], -1)
        levels.append((f if model.bounds is None else np.clip(f, *model.bounds.context[level]), g))
    return levels, image


def gaussian(coefficients, log_std):
    """The paper's M, g-bar and Lambda for one chain of regressions."""
    coefficients, details = np.asarray(coefficients, float), len(log_std)
    unmix = np.linalg.inv(np.eye(details) - np.tril(coefficients[:, -details:], -1))
    factor = unmix * np.exp(np.asarray(log_std, float))
    return unmix @ coefficients[:, 1:-details], unmix @ coefficients[:, 0], factor @ factor.T


def log_normal(coefficients, log_std, f, g):
    if not np.isnan(g).any():
        weights, mean, covariance = gaussian(coefficients, log_std)
        residual = g - weights @ f - mean
        distance = residual @ np.linalg.solve(covariance, residual)
        return -0.5 * (distance + np.linalg.slogdet(2 * np.pi * covariance)[1])
    # On an odd edge: the chain of the details that exist, the others counting as zero.
    x, total = np.concatenate([[1], f, np.nan_to_num(g)]), 0.0
    for j in np.flatnonzero(~np.isnan(g)):
        before = 1 + len(f) + j
        z = (g[j] - coefficients[j, :before] @ x[:before]) / np.exp(log_std[j])
        total -= 0.5 * z**2 + log_std[j] + 0.5 * np.log(2 * np.pi)
    return total


def gate(model, level, f):
    """Log-odds of labels, log-odds of components, and changes to log-stds and means at a site."""
    own = jax.tree.map(lambda x: x[level], model.gates)
    plain = 12 * model.config.position + 6 * model.config.blocks + model.channels
    white = own.whitening @ f[plain:]
    size = np.sqrt(np.mean(white**2) + 1e-4)
    x = np.concatenate([white / size, np.clip(f[:plain], -4, 4), [np.log(size) + 1]])
    for weight, bias in own.hidden:
        x = np.maximum(weight @ x + bias, 0)
    labels, components, stds, details, means = (
        0 if head is None else head.weight @ x + head.bias + head.slope * (np.log(size) + 1)
        for head in (own.labels, own.components, own.stds, own.details, own.means)
    )
    details = np.repeat(details, 3 * model.channels // len(details))
    stds = np.add.outer(np.clip(stds, -4, 4), np.clip(details, -4, 4))
    shortfall = model.prior.log_floor[level] - model.emissions.log_std[level] - stds
    stds += np.maximum(shortfall.max(1, keepdims=True), 0)
    return labels, components, stds, means * size * np.exp(model.prior.log_std[level])


def site(model, level, f, g):
    """Each label's log-potential, and Pr(label | parent), with components and scales summed out."""

    def gated(table, log_odds):
        rows = table * np.exp(log_odds)
        return rows / rows.sum(-1, keepdims=True)

    gaussians = model.active.shape[1]
    silent = model.gates is None or np.isnan(g).all()
    labels, components, stds, means = (
        (0, 0, np.zeros(gaussians), 0) if silent else gate(model, level, f)
    )
    weights = np.ones((gaussians, 1)) if model.scale_weights is None else model.scale_weights[level]
    terms = np.log(weights)
    for k, scale in np.ndindex(terms.shape):
        coefficients, log_std = (x[level, k] for x in model.emissions)
        log_std = log_std + stds[k] + 0.7 * (scale - (terms.shape[1] - 1) / 2)
        terms[k, scale] += log_normal(coefficients, log_std, f, g - means)
    potentials = np.logaddexp.reduce(terms, axis=1)
    if model.mixing is not None:
        peak = potentials.max()
        potentials = (
            np.log(gated(model.mixing[level], components) @ np.exp(potentials - peak)) + peak
        )
    counts = (*model.config.label_counts, 1)
    transition = gated(model.transitions[level], labels)[: counts[level + 1], : counts[level]]
    return potentials[: counts[level]], transition


def factors(model, image):
    """Log-potentials, transitions by site, and the log of all that the labels do not affect."""
    model = jax.tree.map(lambda x: np.asarray(x, float), model)
    levels, coarsest = features(model, image)
    potentials, transitions = [], []
    for level, (f, g) in enumerate(levels):
        grid = g.shape[:2]
        answers = zip(*(site(model, level, f[x], g[x]) for x in np.ndindex(grid)), strict=True)
        for results, answer in zip((potentials, transitions), answers, strict=True):
            results.append(np.reshape(answer, (*grid, *answer[0].shape)))
    rest = coarsest_log_prob(model, coarsest)
    rest -= image.shape[0] * image.shape[1] * np.log(np.abs(np.asarray(model.scale, float))).sum()
    return potentials, transitions, rest


def upward_downward(log_potentials, transitions):
    """Equations 3-8 in logs: log Pr(I), and Pr(a, parent's label, x | I) as `[h, w, parent, a]`."""
    logsumexp, top = np.logaddexp.reduce, len(log_potentials) - 1
    log_pi = [np.log(transition) for transition in by_site(transitions, log_potentials)]
    u, u_tilde = [level.copy() for level in log_potentials], []
    for k in range(top + 1):
        u_tilde.append(logsumexp(log_pi[k] + u[k][:, :, None], -1))  # (6)
        for y, x in np.ndindex(u[k].shape[:2]) if k < top else ():
            u[k + 1][y // 2, x // 2] += u_tilde[k][y, x]  # (5)
    log_probability, joint, d = u_tilde[top].sum(), [], None
    for k in reversed(range(top + 1)):
        y, x = np.indices(u[k].shape[:2]) // 2
        above = log_probability if k == top else u[k + 1][y, x] + d[y, x]
        d_tilde = above - u_tilde[k]  # (8)
        d = logsumexp(log_pi[k] + d_tilde[..., None], -2)  # (7)
        joint.insert(
            0, np.exp(u[k][:, :, None] + d_tilde[..., None] + log_pi[k] - log_probability)
        )  # (3)
    return log_probability, joint


def log_prob(model, image):
    potentials, transitions, rest = factors(model, image)
    return upward_downward(potentials, transitions)[0] + rest


def sites(model, images):
    """For each level, `f`, `g` and the joint posterior of equation 3 over all images' sites."""
    by_image = []
    for image in images:
        joint = upward_downward(*factors(model, image)[:2])[1]
        levels = zip(features(model, image)[0], joint, strict=True)
        by_image.append([[x.reshape(-1, *x.shape[2:]) for x in (f, g, p)] for (f, g), p in levels])
    return [
        list(map(np.concatenate, zip(*level, strict=True))) for level in zip(*by_image, strict=True)
    ]


def update_gaussian(f, g, posterior):
    """Equations 9-12 for one label."""
    weight = posterior / posterior.sum()

    def outer(a, b):
        return (weight[:, None] * a).T @ b  # (9)

    f_mean, g_mean = weight @ f, weight @ g
    cross, own = outer(g, f) - np.outer(g_mean, f_mean), outer(f, f) - np.outer(f_mean, f_mean)
    weights = cross @ np.linalg.inv(own)  # (10)
    mean = g_mean - weights @ f_mean  # (11)
    residual = g - f @ weights.T
    return weights, mean, outer(residual, residual) - np.outer(mean, mean)  # (12)
