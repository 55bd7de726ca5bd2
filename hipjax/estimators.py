"""scikit-learn estimators, for `Pipeline`, `cross_val_score` and `GridSearchCV`.

`X` is images: `[N, H, W]`, `[N, H, W, C]` or a list. With `shape=`, it is one flat row for each.
"""

from typing import Any, Self

import jax
import numpy as np

from hipjax import anomaly, classify
from hipjax._core.extras import needs
from hipjax.data.dequantising import dequantise
from hipjax.hip.config import Config
from hipjax.hip.density import log_prob
from hipjax.hip.fit.plan import fit

with needs("sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, DensityMixin, OutlierMixin
    from sklearn.utils import Tags, check_random_state
    from sklearn.utils.validation import check_is_fitted

__all__ = ["Classifier", "Density", "Detector"]


class _OfImages(BaseEstimator):
    shape: tuple[int, ...] | None
    random_state: Any

    def _images(self, X: Any) -> Any:
        if self.shape is not None:
            return np.asanyarray(X).reshape(len(X), *self.shape)
        if getattr(X, "ndim", None) == 2:
            raise ValueError(f"X: expected images, got rows {X.shape}. State their `shape`.")
        return X if isinstance(X, jax.Array) or getattr(X, "ndim", 1) > 1 else list(X)

    def _key(self) -> jax.Array:
        return jax.random.key(check_random_state(self.random_state).randint(2**31))

    def _fitted(self) -> Any:
        check_is_fitted(self)
        return self.model_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags


class Classifier(ClassifierMixin, _OfImages):
    """`hipjax.classify`. The arguments are those of its `fit`, and `model_` is the result."""

    def __init__(
        self,
        *,
        kind: Any = None,
        features: Any = None,
        any_orientation: bool = False,
        config: Config | None = None,
        shape: tuple[int, ...] | None = None,
        random_state: Any = 0,
    ):
        self.kind, self.features, self.any_orientation = kind, features, any_orientation
        self.config, self.shape, self.random_state = config, shape, random_state

    def fit(self, X: Any, y: Any) -> Self:
        options = {name: getattr(self, name) for name in ("kind", "features", "config")}
        self.model_ = classify.fit(
            self._key(), self._images(X), y, self.any_orientation, **options, progress=False
        )
        self.classes_ = np.unique(y)
        return self

    def predict_log_proba(self, X: Any) -> np.ndarray:
        return np.array(classify.log_proba(self._fitted(), self._images(X)), float)

    def predict_proba(self, X: Any) -> np.ndarray:
        rounded = np.exp(self.predict_log_proba(X))
        return rounded / rounded.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]


class Detector(OutlierMixin, _OfImages):
    """`hipjax.anomaly`, with scikit-learn's signs: normal images score high and get label 1."""

    def __init__(
        self,
        *,
        false_alarm: float = 0.05,
        contamination: float = 0.0,
        features: Any = None,
        shape: tuple[int, ...] | None = None,
        random_state: Any = 0,
    ):
        self.false_alarm, self.contamination, self.features = false_alarm, contamination, features
        self.shape, self.random_state = shape, random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """As in scikit-learn's own detectors, `y` is not used."""
        options = {name: getattr(self, name) for name in ("features", "contamination")}
        self.model_ = anomaly.fit(self._key(), self._images(X), **options, progress=False)
        self.offset_ = -anomaly.threshold(self.model_, self.false_alarm)
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        return -np.array(anomaly.score(self._fitted(), self._images(X)), float)

    def decision_function(self, X: Any) -> np.ndarray:
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        return np.where(self.decision_function(X) < 0, -1, 1)


class Density(DensityMixin, _OfImages):
    """`hipjax.fit`. Integer images are dequantised for scoring, as they are for fitting."""

    def __init__(
        self,
        *,
        config: Config | None = None,
        steps: int | None = None,
        shape: tuple[int, ...] | None = None,
        random_state: Any = 0,
    ):
        self.config, self.steps, self.shape, self.random_state = config, steps, shape, random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        found = fit(self._key(), self._images(X), self.config, steps=self.steps, progress=False)
        self.model_, self.history_ = found
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """Each image's log-density, in nats."""
        has_channels = self._fitted().config.channels is not None
        noisy = dequantise(self._key(), self._images(X), channel_axis=has_channels)
        return np.array(log_prob(self.model_, noisy), float)

    def score(self, X: Any, y: Any = None) -> float:
        return float(self.score_samples(X).mean())
