"""`SVC`, `SVR` and `OneClassSVM`, with scikit-learn's interface.

Beside its parameters they take a jaxkern kernel, a `gamma` for each feature, `warm_start`, which
starts from the last fit, and `dtype`. `verbose` shows a progress bar. `shrinking` and
`random_state` are accepted, and change nothing.
"""

from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin, RegressorMixin
from sklearn.utils.validation import validate_data

from jaxkern.estimators.classifier import Classifier
from jaxkern.estimators.svm_base import SVMEstimator
from jaxkern.inputs import as_weights
from jaxkern.kernels import Kernel
from jaxkern.models import OneClass, SVMClassifier, SVMRegressor
from jaxkern.models.labels import pairs_of, votes
from jaxkern.runtime.hardware import working_dtype


class SVC(Classifier, SVMEstimator):
    """Support vector classification. For probabilities, use `CalibratedClassifierCV(SVC())`."""

    _model_hyperparameters = ("C",)

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: Any = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        warm_start: bool = False,
        dtype: Any = None,
    ) -> None:
        self._remember(locals())

    C: float
    decision_function_shape: str
    break_ties: bool

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one machine for each pair of classes."""
        if self.decision_function_shape not in ("ovr", "ovo"):
            raise ValueError('decision_function_shape must be "ovr" or "ovo".')
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'.")
        X, classes, factors, labels, weight = self._read(X, y, sample_weight)
        if hasattr(self, "classes_") and not np.array_equal(classes, self.classes_):
            self._fit = None  # It is no start for other classes.
        fit = self._solve(X, labels, weight, order=labels)
        self.classes_, self.class_weight_ = classes, factors
        # LIBSVM's layout: a support vector's coefficient against each of the other classes.
        own, coef = labels[self.support_], fit.coef.reshape(len(fit.coef), np.size(fit.intercept))
        place = np.searchsorted(fit.support, self.support_)
        self.dual_coef_ = coef[place[:, None], pairs_of(len(classes))[0][own]].T
        self.n_support_ = np.bincount(own, minlength=len(classes)).astype(np.int32)
        self.n_iter_ = np.atleast_1d(fit.steps)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """A value for each class, or with `decision_function_shape="ovo"` for each pair."""
        return self._respond("decision_function", X)

    def predict(self, X: Any) -> np.ndarray:
        """The class that wins most of its pairs."""
        return self._respond("predict", X)

    def _output(self, method: str, decision: np.ndarray, classes: Any) -> np.ndarray:
        count, predicts = len(classes), method == "predict"
        if not predicts and (count == 2 or self.decision_function_shape == "ovo"):
            return decision
        score = votes(decision, count)
        if count > 2 and (self.break_ties or not predicts):
            # Confidence, squashed so that it can break a tie but not overturn a vote.
            pair, sign = pairs_of(count)
            confidence = (decision[:, pair] * sign).sum(-1)
            score = score + confidence / (3 * (np.abs(confidence) + 1))
        return np.asarray(classes[score.argmax(1)] if predicts else score)

    def _model(self, kernel: Kernel, **settings: Any) -> SVMClassifier:
        return SVMClassifier(kernel, self.C, **settings)


class SVR(RegressorMixin, SVMEstimator):
    """Support vector regression."""

    _model_hyperparameters = ("C", "epsilon")

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        C: float = 1.0,
        epsilon: float = 0.1,
        shrinking: bool = True,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
        warm_start: bool = False,
        dtype: Any = None,
    ) -> None:
        self._remember(locals())

    C: float
    epsilon: float

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one target."""
        X, y = self._validate(X, y)
        self.n_iter_ = int(self._solve(X, y, as_weights(sample_weight, len(y), X.dtype)).steps)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the target of each row of X."""
        return self._respond("predict", X)

    def _validate(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        dtype = working_dtype(self.dtype)
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=dtype, y_numeric=True)
        return X, y.astype(dtype)

    def _model(self, kernel: Kernel, **settings: Any) -> SVMRegressor:
        return SVMRegressor(kernel, self.C, self.epsilon, **settings)


class OneClassSVM(OutlierMixin, SVMEstimator):
    """Novelty detection with a one-class SVM."""

    _model_hyperparameters = ("nu",)

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        nu: float = 0.5,
        shrinking: bool = True,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
        warm_start: bool = False,
        dtype: Any = None,
    ) -> None:
        self._remember(locals())

    nu: float

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn the region that holds most rows of X."""
        X = validate_data(self, X, accept_sparse="csr", dtype=working_dtype(self.dtype))
        weight = as_weights(sample_weight, X.shape[0], X.dtype)
        self.n_iter_ = int(self._solve(X, 0 * weight, weight).steps)
        self.offset_ = -self.intercept_
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """A value that is positive inside the region."""
        return self._respond("decision_function", X)

    def score_samples(self, X: Any) -> np.ndarray:
        """The decision function without its offset."""
        return np.asarray(self.decision_function(X) + self.offset_)

    def predict(self, X: Any) -> np.ndarray:
        """1 inside the region, and -1 outside."""
        return np.where(self.decision_function(X) > 0, 1, -1)

    def _model(self, kernel: Kernel, **settings: Any) -> OneClass:
        return OneClass(kernel, self.nu, **settings)
