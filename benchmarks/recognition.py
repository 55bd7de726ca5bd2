"""Classification and segmentation. Run it as `python -m benchmarks.recognition`."""

import argparse
import csv
import functools
import itertools
import time
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage, optimize
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

import hipjax as hj
from benchmarks import rivals
from benchmarks.timing import describe_machine, race

KEY, FIGURES = jax.random.key(0), Path(__file__).parents[1] / "docs"
fit = functools.partial(hj.classify.fit, KEY, progress=False)


def row(name, *values):
    print(f"| {name} | " + " | ".join(f"{value:.3f}" for value in values) + " |", flush=True)


def ours(images, labels, asked, **options):
    return np.asarray(hj.classify.log_proba(fit(images, labels, **options), asked))


class Chips:
    """MSTAR: central 64 x 64, square root, unit RMS."""

    def __init__(self, data):
        with (data / "mstar" / "index.csv").open() as file:
            rows = list(csv.DictReader(file))
        self.column = {name: np.array([r[name] for r in rows]) for name in rows[0]}
        crops = [hj.radar.centre_crop(hj.io.read(data / "mstar" / r["file"]), 64) for r in rows]
        self.images = hj.radar.normalise_gain(hj.radar.root_magnitude(np.stack(crops)))
        # The chips are dark, so rounding has left flat patches, which a HIP model would learn.
        noisy = hj.dequantise(KEY, np.stack(crops)) + 0.5
        self.dequantised = np.asarray(hj.radar.normalise_gain(hj.radar.root_magnitude(noisy)))
        self.labels, serial = self.column["label"].astype(int), self.column["serial"]
        usual, is_test = (
            ~np.isin(serial, ["9563", "9566", "812", "s7"]),
            self.column["split"] == "test",
        )
        self.train, self.test = np.flatnonzero(usual & ~is_test), np.flatnonzero(usual & is_test)
        self.paper_test = np.flatnonzero(is_test & ~np.isin(serial, ["c21", "132"]))

    def ten(self, offset=0):
        """For each class, the training chips nearest to ten azimuths 36 degrees apart."""
        azimuth, labels = (
            self.column["azimuth_deg"].astype(float)[self.train],
            self.labels[self.train],
        )
        gaps = abs((azimuth - offset - np.arange(0, 360, 36)[:, None] + 180) % 360 - 180)
        return np.concatenate(
            [self.train[np.where(labels == c, gaps, 999).argmin(1)] for c in range(10)]
        )


def ten_way(data):
    chips = Chips(data)
    images, labels, asked, truth = (
        chips.images,
        chips.labels,
        chips.images[chips.test],
        chips.labels[chips.test],
    )
    start, ten = time.perf_counter(), chips.ten()
    clf = jax.block_until_ready(fit(images[ten], labels[ten]))
    print(f"ten classes of ten train in {time.perf_counter() - start:.1f} s")
    first, times = race({"": lambda: hj.classify.log_proba(clf, asked)}, rounds=3)
    print(f"{len(asked) / times['']:.0f} chips a second; first call {first['']:.1f} s")

    def accuracy(method, chosen, images=images):
        return np.mean(
            method(images[chosen], labels[chosen], images[chips.test]).argmax(1) == truth
        )

    for offset in (0, 9, 18, 27):
        ten = chips.ten(offset)
        judged(f"ten chips from {offset} degrees", fit(images[ten], labels[ten]), asked, truth)
    judged("all chips", fit(images[chips.train], labels[chips.train]), asked, truth)
    masks = hj.radar.centre_crop(np.load(data / "mstar" / "masks128.npz")["masks"], 64)
    # One mask for all chips, since a chip's own outline would give its class away.
    covered = ndimage.binary_dilation((masks[chips.train] > 0).mean(0) > 0.001, iterations=2)
    clutter = hj.radar.normalise_gain(np.where(covered, 0, images), missing=covered)
    row(
        f"clutter alone ({1 - covered.mean():.0%} of pixels), ten",
        accuracy(ours, chips.ten(), clutter),
    )


def rivals_ten_way(data):
    chips = Chips(data)
    ten, truth = chips.ten(), chips.labels[chips.test]
    for method in (rivals.hip_with_position, rivals.correlation, rivals.hog_svm, rivals.small_cnn):
        scores = method(chips.images[ten], chips.labels[ten], chips.images[chips.test])
        row(getattr(method, "__name__", "hog_svm"), np.mean(scores.argmax(1) == truth))


def paper(data):
    """The paper's model on ten chips a class, tested on every other chip."""
    chips = Chips(data)
    ten, test, three = chips.ten(), chips.test[1::2], chips.paper_test[1::2]
    shifts = (0, 0), (1, 3), (2, 6), (3, 1), (4, 4), (5, 7), (6, 2), (7, 5)
    cases = {
        "as they are": (chips.images, shifts[:1]),
        "dequantised": (chips.dequantised, shifts[:1]),
        "dequantised, at eight shifts": (chips.dequantised, shifts),
    }
    for name, (images, own) in cases.items():
        given = np.concatenate([np.roll(images[ten], shift, (1, 2)) for shift in own])
        found = rivals.paper_hip(
            given, np.tile(chips.labels[ten], len(own)), images[np.r_[test, three]]
        )
        scores, truth = found[len(test) :], chips.labels[three]
        pairs = ((a, b, np.isin(truth, (a, b))) for a, b in itertools.combinations(range(3), 2))
        areas = (
            roc_auc_score(truth[m] == a, (scores[:, a] - scores[:, b])[m]) for a, b, m in pairs
        )
        row(name, np.mean(found[: len(test)].argmax(1) == chips.labels[test]), *areas)


def judged(name, clf, asked, truth):
    found = hj.classify.predict(clf, asked, 0.05)
    right, confidence = found.log_proba.argmax(1) == truth, np.exp(found.log_proba.max(1))
    row(
        f"{name}: accuracy, confidence, rejected",
        right.mean(),
        confidence.mean(),
        np.mean(found.label < 0),
    )


def digits(_):
    """Settings were chosen on the draws 1 to 5."""
    images, labels = load_digits().images, load_digits().target
    for seed in (0, 6, 7, 8):
        first, last = np.split(np.random.default_rng(seed).permutation(len(labels)), [300])
        judged(
            f"digits, draw {seed}", fit(images[first], labels[first]), images[last], labels[last]
        )
        nearest = KNeighborsClassifier(1).fit(images[first].reshape(-1, 64), labels[first])
        row("  nearest neighbour", nearest.score(images[last].reshape(-1, 64), labels[last]))


def three_way(data):
    """The paper's experiment. The jack-knife leaves out one of the ten aspects at a time."""
    chips = Chips(data)
    ten, truth = chips.ten()[:30], chips.labels[chips.paper_test]
    pairs, figure = (
        list(itertools.combinations(range(3), 2)),
        Figure((9, 3.4), layout="constrained"),
    )

    def default(images, labels, asked):
        clf = fit(images, labels)
        return np.asarray(hj.classify.class_log_prob(clf, asked)), np.asarray(
            hj.classify.membership(clf, asked)
        )

    def measured(method, chosen):
        images = chips.dequantised if method is rivals.paper_hip else chips.images
        scores = method(images[chosen], chips.labels[chosen], images[chips.paper_test])
        scores, members = scores if isinstance(scores, tuple) else (scores, scores)
        both = [np.isin(truth, pair) for pair in pairs]
        curves = [
            (truth[m] == a, (scores[:, a] - scores[:, b])[m])
            for (a, b), m in zip(pairs, both, strict=True)
        ]
        curves += [(truth == label, members[:, label]) for label in range(3)]
        return curves, [roc_auc_score(*curve) for curve in curves]

    methods = {
        "default": default,
        "Config.paper": rivals.paper_hip,
        "flexible histograms": rivals.flexible_histograms,
    }
    methods |= {
        "correlation": rivals.correlation,
        "HOG, SVM": rivals.hog_svm,
        "CNN": rivals.small_cnn,
    }
    drawn = {}
    for name, method in methods.items():
        drawn[name], areas = measured(method, ten)
        row(name, *areas, np.mean(areas[3:]))
        if name in ("default", "Config.paper"):
            again = np.array([measured(method, ten[np.arange(30) % 10 != i])[1] for i in range(10)])
            row("  jack-knife standard error", *(3 * np.c_[again, again[:, 3:].mean(1)].std(0)))
    for label, (name, panel) in enumerate(
        zip(["BMP2", "BTR70", "T72"], figure.subfigures(1, 3), strict=True)
    ):
        curves = {method: drawn[method][3 + label] for method in list(methods)[:3]}
        hj.plot.roc(curves, figure=panel).suptitle(f"{name} against all others")
    figure.savefig(FIGURES / "roc-mstar.png", dpi=90)


def aircraft(data):
    with np.load(data / "aircraft" / "rois64.npz") as rois:
        images, labels, folds = rois["images"], rois["label"].astype(int), rois["fold"]

    def turned(method):
        def run(images, labels, asked):
            copies = [np.rot90(x, k, (1, 2)) for x in (images, images[:, ::-1]) for k in range(4)]
            return method(np.concatenate(copies), np.tile(labels, 8), asked)

        return run

    methods = {
        "default": functools.partial(ours, any_orientation=True),
        "Config.paper": rivals.paper_hip,
    }
    methods |= {
        "HPNN": turned(rivals.pyramid_network),
        "HOG, SVM": turned(rivals.hog_svm),
        "CNN": turned(rivals.small_cnn),
    }
    curves = {}
    for name, method in methods.items():
        results = []
        for count in (10, 300):
            rng, scores = np.random.default_rng(count), np.zeros(len(labels))
            for fold in range(5):
                pools = [np.flatnonzero((folds != fold) & (labels == label)) for label in (0, 1)]
                chosen = np.concatenate([rng.choice(pool, count, replace=False) for pool in pools])
                found = method(images[chosen], labels[chosen], images[folds == fold])
                scores[folds == fold] = found[:, 1] - found[:, 0]
            areas = [
                roc_auc_score(labels[folds == fold], scores[folds == fold]) for fold in range(5)
            ]
            results += [np.mean(areas), np.std(areas, ddof=1) / 5**0.5]
            curves.setdefault(name, (labels == 1, scores))
        print("| {} | {:.3f} +- {:.3f} | {:.4f} +- {:.4f} |".format(name, *results), flush=True)
    hj.plot.roc(curves).savefig(FIGURES / "roc-aircraft.png", dpi=90)


def textures(data):
    whole = np.load(data / "textures" / "brodatz256.npz")["images"]
    top, bottom = (
        whole.reshape(112, 2, 2, 64, 4, 64).transpose(1, 0, 2, 4, 3, 5).reshape(2, -1, 64, 64)
    )
    labels = np.repeat(np.arange(112), 8)
    right = np.arange(len(labels)) % 4 >= 2  # Settings were chosen on the left.
    for features in (None, "resnet18", "dinov2"):
        judged(
            f"Brodatz, {features}",
            fit(top, labels, features=features),
            bottom[right],
            labels[right],
        )
    row("LBP, SVM", np.mean(rivals.lbp_svm(top, labels, bottom[right]).argmax(1) == labels[right]))


def mosaics(data):
    whole, rng, right = (
        np.load(data / "textures" / "brodatz640.npz")["images"],
        np.random.default_rng(0),
        [],
    )
    for _ in range(10):
        five = rng.choice(whole, 5, replace=False)
        bends = ndimage.gaussian_filter(rng.normal(size=(2, 320, 320)), (0, 25, 25))
        y, x = np.indices((320, 320)) / 320 - 0.5 + 0.04 * bends / bends.std()
        truth = np.where(np.hypot(y, x) < 0.25, 4, 2 * (y > 0) + (x > 0))
        mosaic = np.take_along_axis(five[:, 320:, :320], truth[None], 0)[0]
        right.append(
            np.mean(hj.segment.label_map(fit(five[:, :320], np.arange(5)), mosaic) == truth)
        )
    row("Brodatz mosaics: mean, least", np.mean(right), min(right))
    outex, right = np.load(data / "textures" / "outex_mosaics.npz"), []
    for image in outex["images"]:
        pairs = 5 * np.asarray(hj.segment.unsupervised(KEY, image, 5)) + outex["segments"]
        counts = np.bincount(pairs.ravel(), minlength=25).reshape(5, 5)
        right.append(counts[optimize.linear_sum_assignment(-counts)].sum() / image.size)
    row("Outex, unsupervised: mean, least", np.mean(right), min(right))


if __name__ == "__main__":
    tasks = {
        task.__name__: task
        for task in (ten_way, rivals_ten_way, three_way, paper, aircraft, digits, textures, mosaics)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="laid out as docs/benchmarks.md says")
    parser.add_argument("tasks", nargs="+", choices=tasks)
    arguments = parser.parse_args()
    print(describe_machine())
    for name in arguments.tasks:
        tasks[name](arguments.data)
