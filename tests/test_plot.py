import io

import numpy as np
import pytest

import hipjax as hj
from tests.helpers import assert_close, random_model


def pictures(figure):
    figure.savefig(io.BytesIO())
    return [np.asarray(image.get_array()) for axis in figure.axes for image in axis.images]


@pytest.mark.parametrize("channels", [(), (3,), (5,)])
def test_pyramid(rng, channels):
    shapes = [x.shape[:2] for x in pictures(hj.plot.pyramid(rng.random((9, 20, *channels)), 2))]
    assert sorted(shapes) == [(3, 5)] * 4 + [(5, 10)] * 3 + [(9, 20)]


def test_labels_keep_the_models_partition(model, images):
    drawn = pictures(hj.plot.labels(model, images[2]))[1:]
    for ranks, labels in zip(drawn, hj.most_probable_labels(model, images[2]), strict=True):
        assert len(set(zip(ranks.flat, np.ravel(labels).tolist(), strict=True))) == len(
            np.unique(ranks)
        )


def test_surprise_adds_up_to_the_code_length(model, images):
    bits = pictures(hj.plot.surprise(model, images[2]))[1]
    assert_close(bits.sum(), -np.asarray(hj.log_prob(model, images[2])) / np.log(2))


def test_samples(key):
    figure = hj.plot.samples(key, random_model(hj.Config.paper(1, 2, channels=3)), (6, 8), count=5)
    assert [x.shape for x in pictures(figure)] == [(6, 8, 3)] * 5


def test_learning_curve_has_a_line_for_each_phase():
    history = hj.History(np.array([1.0, 2, 3]), np.array(["em", "em", "gradient"]))
    lines = hj.plot.learning_curve(history).axes[0].lines
    assert [(x.get_label(), list(x.get_ydata())) for x in lines] == [
        ("em", [1, 2]),
        ("gradient", [3]),
    ]


def test_roc_area_counts_ties_as_half_and_confusion_counts_rejections():
    legend = hj.plot.roc({"a": ([0, 0, 1, 1], [0.1, 0.5, 0.5, 0.9])}).axes[0].get_legend()
    assert legend.get_texts()[0].get_text() == "a: 0.875"
    shares = hj.plot.confusion([0, 0, 1, 1], [0, -1, 1, 1]).axes[0].images[0].get_array()
    assert shares.tolist() == [[0.5, 0, 0.5], [0, 1, 0]]
