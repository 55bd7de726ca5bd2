import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import ndimage, special
from skimage import data

import hipjax as hj
from hipjax import classify
from hipjax._core import thresholds
from tests.helpers import assert_close, assert_finite
from tests.io.test_folders import fill
from tests.test_anomaly import edges

SMALL = hj.Config.paper(2, 2)


def shapes(rng, labels, turned=False):
    """A bar, a cross, a corner or a ring, near the middle of 20 x 20 noise."""
    masks = np.zeros((4, 20, 20))
    masks[:2, 4:16, 9:12] = masks[1, 9:12, 4:16] = masks[2, 5:15, 5:8] = masks[2, 12:15, 5:15] = 1
    masks[3] = abs(np.hypot(*(np.indices((20, 20)) - 9.5)) - 6) < 1.5
    angles = rng.uniform(-1, 1, len(labels)) * (180 if turned else 8)
    pairs = zip(masks[labels], angles, strict=True)
    moved = [
        np.roll(ndimage.rotate(m, a, reshape=False, order=1), rng.integers(-1, 2, 2), (0, 1))
        for m, a in pairs
    ]
    return (100 + 50 * np.array(moved) + rng.normal(0, 12, (len(labels), 20, 20))).astype(np.uint8)


def patches(rng, labels, half):
    photos = [data.brick(), data.grass(), data.gravel(), rng.integers(256, size=(512, 512))]
    corners = rng.integers(224, size=(len(labels), 2)) + 256 * half
    return np.stack(
        [photos[c][y : y + 32, x : x + 32] for c, (y, x) in zip(labels, corners, strict=True)]
    )


@pytest.fixture(scope="module", params=["objects", "textures"])
def case(request, key):
    """A classifier of three classes, and images of those and of a fourth."""
    rng, labels, truth = np.random.default_rng(0), np.arange(30) % 3, np.arange(160) % 4
    if request.param == "objects":
        images, asked = shapes(rng, labels), shapes(rng, truth)
    else:
        images, asked = patches(rng, labels, 0), patches(rng, truth, 1)
    clf = classify.fit(key, images, labels)
    assert clf.kind == request.param
    return clf, asked, truth


def test_recognises_and_rejects(case):
    clf, asked, truth = case
    verdict, known = classify.predict(clf, asked, 0.05), truth < 3
    assert (verdict.log_proba.argmax(1) == truth)[known].mean() > 0.9
    assert (verdict.label[known] < 0).mean() < 0.2 < 0.7 < (verdict.label[~known] < 0).mean()
    plain = np.stack([0 * asked[0] + 110, np.indices(asked[0].shape).sum(0) % 2 * 255] * 80)
    assert (classify.predict(clf, plain.astype(np.uint8), 0.05).label < 0).all()
    again = classify.calibrate(clf, asked[known][:60], truth[known][:60])
    assert (classify.predict(again, asked[known][:60], 0.2).label < 0).mean() == pytest.approx(
        0.2, abs=0.06
    )


def test_log_proba_is_bayes_rule_on_densities_that_can_be_sampled(case, key):
    clf, asked, _ = case
    module, densities = (
        hj.views if clf.kind == "objects" else hj,
        [classify.density(clf, c) for c in range(3)],
    )
    log_probs = np.stack([module.log_prob(x, asked) for x in densities], 1).astype(float)
    assert_close(classify.class_log_prob(clf, asked), log_probs)
    values = asked[0].size
    if clf.pooled:  # Its Gaussians decide.
        alone = dataclasses.replace(clf, densities=None, background=None)
        log_probs = np.asarray(classify.class_log_prob(alone, asked), float)
        values = len(clf.pooled.gaussians.centre)
    logits = (log_probs + np.asarray(clf.calibration.bias)) / (
        1 + float(clf.calibration.temperature_slope) * values
    )
    priors = np.array([0.7, 0.2, 0.1])
    assert_close(
        classify.log_proba(clf, asked, priors),
        special.log_softmax(logits + np.log(priors), 1),
        1e-3,
    )
    drawn = module.sample(key, densities[1], len(asked) if clf.kind == "objects" else asked.shape)
    for judge in (classify.class_log_prob, classify.log_proba):
        assert (judge(clf, drawn).argmax(1) == 1).mean() > 0.9


def test_evidence_vmap_and_files(case, tmp_path):
    clf, asked, _ = case
    module = hj.views if clf.kind == "objects" else hj
    ratios = classify.class_log_prob(clf, asked) - module.log_prob(clf.background, asked)[:, None]
    assert_close(classify.evidence(clf, asked[:2]).sum((1, 2)), ratios[:2], 1e-3)
    hj.save(tmp_path / "a", clf)
    found = jax.jit(jax.vmap(classify.membership, (None, 0)))(hj.load(tmp_path / "a"), asked[:4])
    assert_close(found, classify.membership(clf, asked)[:4], 1e-3)


@pytest.mark.slow
def test_any_orientation_with_tuning_and_detection(key, rng):
    labels, truth = np.arange(96) % 3, np.arange(128) % 3
    clf = classify.fit(key, shapes(rng, labels, turned=True), labels, any_orientation=True)
    assert (
        classify.log_proba(clf, shapes(rng, truth, turned=True)).argmax(1) == truth
    ).mean() > 0.93
    scene = rng.normal(100, 12, (70, 90)).astype(np.uint8)
    scene[6:26, 59:79], scene[43:63, 12:32] = shapes(rng, [1, 2], turned=True)
    found = classify.detect(clf, scene, ignore=[0], false_rejection=None)
    best = sorted(zip(found.label[:2], found.top[:2], found.left[:2], strict=True))
    np.testing.assert_allclose(best, [(1, 6, 59), (2, 43, 12)], atol=5)


@pytest.mark.slow
def test_one_image_in_a_class_unequal_classes_and_mixed_sizes(key, rng, compilations):
    labels = np.array([0] + [1] * 20 + [2] * 9)
    clf = classify.fit(key, shapes(rng, labels), labels)
    assert (classify.log_proba(clf, shapes(rng, [0, 1, 2])).argmax(1) == np.arange(3)).all()
    assert_finite(clf)
    images = [data.brick()[:70, :50], data.grass()[:40, :90], data.grass()[99:163, :64]]
    clf = classify.fit(key, images, [0, 1, 1], config=SMALL)
    asked = [data.brick()[300:340, :60], np.ma.masked_greater(data.grass()[300:360, :50], 215)]
    assert classify.predict(clf, asked).label.tolist() == [0, 1]
    compilations.clear()
    classify.fit(key, [255 - image for image in images], [0, 1, 1], config=SMALL)
    assert not compilations


def test_mistakes(key, rng):
    images = shapes(rng, np.arange(12) % 2)
    for arguments, message in [
        ((images, [0] * 12), "two or more classes"),
        ((images, [0.5, 1] * 6), "expected 12 integers"),
        ((np.where(images > 170, np.nan, images), [0, 1] * 6), "holds NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            classify.fit(key, *arguments)
    with pytest.raises(ValueError, match="need one size"):
        classify.fit(key, [images[0][1:], *images[1:]], [0, 1] * 6, kind="objects")


def test_any_labels_and_copies(case, key, rng):
    labels = np.arange(30) // 10
    images = shapes(rng, labels) if case[0].kind == "objects" else patches(rng, labels, 0)
    images[1::2], (_, asked, truth) = images[::2], case
    for names in (np.array([7, -1, 3]), np.array(["b", "c", "a"])):
        clf = classify.fit(key, images, names[labels])
        found = np.asarray(classify.predict(clf, asked, 0.05).label)[truth < 3]
        assert clf.kind == case[0].kind
        assert (
            np.array([*clf.names, ""])[found] == names.astype(str)[truth[truth < 3]]
        ).mean() > 0.75


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["scale bar", "grain", "saturation", "masks"])
def test_textures_are_told_apart_and_accepted_despite(fault, key, rng):
    labels, truth = np.arange(48) % 3, np.arange(96) % 3
    images = np.concatenate([patches(rng, labels, 0), patches(rng, truth, 0)])
    match fault:
        case "scale bar":
            images[:, 26:29, 16:30] = 255
        case "grain":
            images = np.float32(images + rng.normal(0, 20, images.shape))
        case "saturation":
            images[:, :, :12] = 255
        case "masks":
            images = np.ma.array(images)
            images[:24:3, 2:] = np.ma.masked
    found = classify.predict(classify.fit(key, images[:48], labels), images[48:], 0.05)
    assert (found.log_proba.argmax(1) == truth).mean() > 0.85
    assert (found.label < 0).mean() < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("features", ["resnet18", "dinov2", edges])
def test_features(features, key, rng, tmp_path):
    labels, truth = np.arange(48) % 3, np.arange(96) % 3
    hj.save(tmp_path / "a", classify.fit(key, patches(rng, labels, 0), labels, features=features))
    clf, asked = hj.load(tmp_path / "a", features=features), patches(rng, truth, 1)
    found = jax.jit(jax.vmap(classify.log_proba, (None, 0)))(clf, asked)
    assert (found.argmax(1) == truth).mean() > 0.9
    assert_close(classify.log_proba(clf, asked), found, 1e-3)
    assert (classify.evidence(clf, asked).sum((1, 2)).argmax(1) == truth).mean() > 0.9


def test_thresholds_have_their_rate(rng):
    for rate in (0.2, 0.02):
        levels = [thresholds.exceeded_at(rng.exponential(size=20), rate) for _ in range(2000)]
        assert np.exp(-np.array(levels)).mean() == pytest.approx(rate, rel=0.35)


def test_commands(hipjax, rng):
    names, labels = ["=bar", "cross", "a $x^$"], np.arange(30) % 3
    fill(
        Path("train"),
        list(shapes(rng, labels)),
        [f"{names[c]}/{i}.png" for i, c in enumerate(labels)],
    )
    assert "3 classes of objects" in hipjax("classify", "fit", "train", "-o", "c.npz")[2]
    fill(
        Path("new"),
        [*shapes(rng, [1, 0]), np.ones((9, 9), np.uint8)],
        ["cross/a.png", "=bar/b.png", "c.png"],
    )
    command = ("classify", "predict", "c.npz", "new")
    status, output, errors = hipjax(*command, "--json", "--overlays", "out", "--report", "r.png")
    assert [r["class"] for r in json.loads(output)] == ["=bar", "cross"]
    assert (status, "c.png" in errors, Path("r.png").exists()) == (1, True, True)
    assert ",'=bar," in hipjax(*command, "--csv")[1]
    scene = rng.normal(100, 12, (50, 50)).astype(np.uint8)
    scene[20:40, 10:30] = shapes(rng, [1])[0]
    fill(Path(), [scene], ["scene.png"])
    best = json.loads(
        hipjax("classify", "detect", "c.npz", "scene.png", "--json", "--overlays", "out")[1]
    )[0]
    assert (best["class"], abs(best["x"] - 10) < 6, abs(best["y"] - 20) < 6) == (
        "cross",
        True,
        True,
    )
    assert "classifier of objects" in hipjax("inspect", "c.npz", "-o", "c.png")[1]
    assert "kind='textures'" in hipjax("segment", "scene.png", "--model", "c.npz", "-o", "s")[2]


def test_what_would_mislead_is_refused(case, hipjax, key):
    clf, asked, _ = case
    hj.save("bare.npz", clf)
    fill(Path(), [asked[0].astype(np.uint16) * 257], ["deep.png"])
    assert "other units" in hipjax("classify", "predict", "bare.npz", "deep.png")[2]
    with pytest.raises(ValueError, match="other units"):
        classify.predict(clf, asked / 255)
    if clf.kind == "textures":
        with pytest.raises(ValueError, match="holds NaN"):
            hj.segment.label_map(clf, np.where(asked[0] > 120, np.nan, asked[0]))
        return
    with pytest.raises(ValueError, match="one image a class"):
        classify.threshold(classify.fit(key, asked[:3], [0, 1, 2], kind="objects"))


def test_oblong_colour_objects(key, rng):
    labels = np.arange(12) % 2
    grey = shapes(rng, 0 * labels)[:, 1:18]
    images = np.stack([grey, np.where(labels[:, None, None], grey, 100), 0 * grey], -1)
    clf = classify.fit(key, images[:8], labels[:8])
    assert clf.kind == "objects"
    assert classify.predict(clf, images[8:]).label.tolist() == labels[8:].tolist()
