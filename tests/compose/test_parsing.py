import jax
import numpy as np
import pytest
from PIL import Image
from skimage import data

import hipjax as hj
from hipjax import compose
from hipjax.compose import Child, Composition, Focus, Mark, Perturbation
from hipjax.compose import mipmap as viewing

_Y, _X = abs(np.indices((12, 12)) - 5.5)
SHAPES = {"o": (np.maximum(_Y, _X) > 2) & (np.maximum(_Y, _X) < 5), "+": np.minimum(_Y, _X) < 1.5}


def scene(rng, words, scale=1.0, side=64):
    """Words of marks 14 pixels apart, each given with its first centre."""
    image, marks = np.zeros((side, side), np.float32), []
    for word, y, x in words:
        for number, letter in enumerate(word):
            image[y - 6 : y + 6, x + 14 * number - 6 :][:, :12] = SHAPES[letter]
            marks.append(Mark(y * scale, (x + 14 * number) * scale, 12 * scale, letter))
    image = np.asarray(Image.fromarray(image).resize([round(side * scale)] * 2))
    return image + rng.normal(0, 0.05, image.shape).astype(np.float32), marks


@pytest.fixture(scope="module")
def reader(key):
    rng = np.random.default_rng(0)
    words = [[("".join(rng.choice(list(SHAPES), 3)), 30, 16)] for _ in range(40)]
    images, marks = zip(*(scene(rng, own) for own in words), strict=True)
    options = {"count": 2, "rivals": 8, "rounds": 2, "tiles": 40, "updates": 200}
    letter = compose.fit_terminal(
        key, images, marks, [data.camera()[:64, 200:264]], shape=(16, 16), box=(12, 12), **options
    )
    following = Child("letter", (-4, 4), (10, 20), (0.8, 1.2))
    word = Composition(
        [["letter", following], ["letter", following, following]],
        [Perturbation("down"), Perturbation("alignment")],
    )
    parts = {"letter": letter, "word": word}
    examples = [
        compose.join(
            h := compose.declare(parts), "word", [compose.place(h, "letter", *x[:3]) for x in own]
        )
        for own in marks
    ]
    return compose.learn(key, h, examples), parts


def test_objects_are_found_with_their_trees_and_poses(reader, rng, tmp_path):
    image, marks = scene(rng, [("o+o", 14, 16), ("++o", 48, 24)], scale=1.5)
    hj.save(tmp_path / "reader.npz", reader[0])
    h = hj.load(tmp_path / "reader.npz")
    assert jax.tree.structure(h) == jax.tree.structure(reader[0])
    parse = compose.parse(h, image)
    words = sorted(compose.objects(h, parse), key=lambda word: word.box[0])
    assert [word.text for word in words] == ["o+o", "++o"]
    boxes = [letter.box[:3] for word in words for letter in word.children]
    np.testing.assert_allclose(boxes, [mark[:3] for mark in marks], atol=4)
    scores = [compose.score(h, image, [word]) for word in compose.objects(h, parse)]
    np.testing.assert_allclose(parse.score[:2], scores, atol=0.1)
    assert len(hj.plot.parse(h, image, parse).axes[0].patches) == 8
    for other in (image * 200 + 60000, image * 1e-6, np.where(image == image.min(), 1e5, image)):
        assert len(compose.objects(h, compose.parse(h, other))) == 2


@pytest.mark.slow
def test_a_focused_search_runs_under_jit_and_vmap(reader, rng):
    h = compose.declare(reader[1], focus=Focus("letter", (0.8, 1.2), (4, 32), skip=1))
    h = h._replace(laws=reader[0].laws, log_masses=reader[0].log_masses)
    images = np.stack([scene(rng, [("+o+", 30, 16)])[0], np.full((64, 64), 7, np.float32)])
    both = jax.jit(jax.vmap(lambda x: compose.parse(h, x, windows=4, candidates=16)))(images)
    first, blank = (compose.objects(h, jax.tree.map(lambda x, n=n: x[n], both)) for n in range(2))
    assert [word.text for word in first] == ["+o+"]
    assert blank == []
    assert compose.objects(h, compose.parse(h, images[0], windows=4, candidates=16)) == first


@pytest.mark.parametrize(
    "image", [np.zeros((64, 64)), np.full((64, 64), 255, np.uint8), np.ones((1, 1))]
)
def test_a_blank_image_holds_nothing_at_any_threshold(reader, image):
    assert not compose.parse(reader[0], image, threshold=-np.inf).found.any()


def test_calibration_sets_the_number_of_false_alarms(reader):
    backgrounds = [data.camera()[y : y + 64, 200:264] for y in range(100, 420, 64)]
    h = compose.calibrate(reader[0], backgrounds, 0.6)
    assert sum(int(compose.parse(h, x).found.sum()) for x in backgrounds) == 3


def test_views_agree_with_a_plane(rng):
    plane = np.indices((200, 300)).T @ [2.0, 1.0] + 1.5
    centres, scales = np.array([[100.3, 140.0]] * 3), np.array([0.7, 1.0, 5.3])
    seen = viewing.views(
        mipmap := viewing.mipmap_of(viewing.as_grey(plane.T)), centres, scales, "pixels", (5, 6)
    )
    units = np.polyfit(mipmap.pixels[0, 0, :300], plane[:, 0], 1)
    for view, scale in zip(seen[:, 0], scales, strict=True):
        places = (np.moveaxis(np.indices((5, 6)), 0, -1) - [2, 2.5]) * scale + centres[0]
        np.testing.assert_allclose(np.polyval(units, view), places @ [2, 1], atol=0.6)


def test_contrasting_templates_give_calibrated_odds(key, rng):
    """Both classes are a direction plus noise, so the true log-odds are known to be symmetric."""
    direction = np.float32(rng.normal(size=(4, 4)))
    ours, theirs = (
        sign * 0.3 * direction + np.float32(rng.normal(size=(3000, 4, 4))) for sign in (1, -1)
    )
    mix, clutter, offset = hj.templates.contrast(key, ours, theirs, count=2, rivals=2, updates=400)
    patches = np.concatenate([ours, theirs])
    odds = hj.templates.log_ratio(mix, patches) - hj.templates.log_ratio(clutter, patches) + offset
    truth = 0.6 * (patches * (direction - direction.mean())).sum((1, 2))
    assert np.corrcoef(odds, truth)[0, 1] > 0.95
    assert np.polyfit(truth, odds, 1) == pytest.approx([1, 0], abs=0.25)


def test_mistakes(reader):
    with pytest.raises(ValueError, match="NaN"):
        compose.parse(reader[0], np.full((20, 20), np.nan))
    with pytest.raises(ValueError, match="grey"):
        compose.parse(reader[0], np.zeros((20, 20, 3)))
