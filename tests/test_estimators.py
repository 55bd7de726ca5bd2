import pickle

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import hipjax as hj
from hipjax.estimators import Classifier, Density, Detector
from tests.test_anomaly import NEW, NORMAL, blemished, edges

DIGITS = load_digits()


def test_a_classifier_of_flat_rows_in_a_pipeline():
    rows, names = DIGITS.data[:240], np.array(list("zyxwvutsrq"))[DIGITS.target[:240]]
    own = Classifier(kind="objects", shape=(8, 8))
    with pytest.raises(NotFittedError):
        own.predict(rows)
    pipeline = make_pipeline(FunctionTransformer(np.sqrt), own)
    assert cross_val_score(pipeline, rows, names, cv=2).min() > 0.9
    chances = pickle.loads(pickle.dumps(pipeline.fit(rows[:120], names[:120]))).predict_proba(
        rows[120:]
    )
    assert chances.sum(1) == pytest.approx(1)
    assert (own.classes_[chances.argmax(1)] == names[120:]).mean() > 0.85
    with pytest.raises(ValueError, match="State their `shape`"):
        Classifier().fit(rows, names)


@pytest.mark.slow
def test_a_detector_in_a_grid_search():
    images, truth = np.concatenate([NORMAL, NEW, blemished(NEW)]), np.repeat([1, 1, -1], 32)
    split = [(np.arange(32), np.arange(32, 96))]
    search = GridSearchCV(
        Detector(features=edges),
        {"false_alarm": [0.6, 0.05]},
        scoring="accuracy",
        cv=split,
        refit=False,
    )
    assert search.fit(images, truth).best_params_ == {"false_alarm": 0.05}
    assert search.best_score_ > 0.9


@pytest.mark.slow
def test_a_grid_search_prefers_the_richer_density():
    configs = [hj.Config.paper(2, labels) for labels in (1, 4)]
    search = GridSearchCV(Density(steps=5), {"config": configs}, cv=2).fit(NORMAL[:16])
    assert search.best_params_["config"] == configs[1]
    bits = hj.bits_per_dim(search.best_estimator_._key(), search.best_estimator_.model_, NEW)
    assert search.score(NEW) == pytest.approx(-np.log(2) * 64**2 * float(bits.mean()), 1e-4)
