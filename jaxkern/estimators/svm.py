"""`SVC`, `SVR` and `OneClassSVM`, with scikit-learn's interface.

Beside its parameters they take a jaxkern kernel, a `gamma` for each feature, `warm_start`, which
starts from the last fit, and `dtype`. `verbose` shows a progress bar. `shrinking` and
`random_state` are accepted, and change nothing. `fitted_` is the core fit, whose values JAX can
differentiate. Its classes are positions in `classes_`, and its decision values are for each pair.
"""

from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin, RegressorMixin
from sklearn.utils.validation import validate_data

from jaxkern.estimators.classifier import Classifier
from jaxkern.estimators.svm_base import SVMEstimator
from jaxkern.kernels import Kernel
from jaxkern.models import OneClass, SVMClassifier, SVMRegressor
from jaxkern.models.labels import graded_votes, pairs_of, votes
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

    decision_function_shape: str
    break_ties: bool

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one machine for each pair of classes."""
        if self.decision_function_shape not in ("ovr", "ovo"):
            raise ValueError('decision_function_shape must be "ovr" or "ovo".')
        X, y, weight = self._read(X, y, sample_weight)
        classes, factors, labels, weight = self._encode(y, weight)
        if hasattr(self, "fitted_") and not np.array_equal(classes, self.classes_):
            del self.fitted_  # It is no start for other classes.
        fit = self._solve(X, labels, weight, order=labels)
        self.classes_, self.class_weight_ = classes, factors
        # LIBSVM's layout: a support vector's coefficient against each of the other classes.
        own, coef = labels[self.support_], fit.coef.reshape(len(fit.coef), np.size(fit.intercept))
        place = np.searchsorted(fit.support, self.support_)
        against_others = coef[place[:, None], pairs_of(len(classes))[0][own]]
        self.dual_coef_ = self._like_support_vectors(against_others.T)
        self.n_support_ = np.bincount(own, minlength=len(classes)).astype(np.int32)
        self.n_iter_ = np.atleast_1d(fit.steps)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """A value for each class, or with `decision_function_shape="ovo"` for each pair."""
        return self._respond("decision_function", X)

    def predict(self, X: Any) -> np.ndarray:
        """The class that wins most of its pairs."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'.")
        return self._respond("predict", X)

    def _output(self, method: str, decision: np.ndarray, classes: Any) -> np.ndarray:
        count, predicts = len(classes), method == "predict"
        if not predicts and (count == 2 or self.decision_function_shape == "ovo"):
            return decision
        is_graded = count > 2 and (self.break_ties or not predicts)
        score = graded_votes(decision, count) if is_graded else votes(decision, count)
        return np.asarray(classes[score.argmax(1)] if predicts else score)

    def _model(self, kernel: Kernel, **settings: Any) -> SVMClassifier:
        return SVMClassifier(kernel, self._finite_C(), **settings)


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

    epsilon: float

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one target."""
        self.n_iter_ = int(self._solve(*self._read(X, y, sample_weight)).steps)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the target of each row of X."""
        return self._respond("predict", X)

    def _validate(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        dtype = working_dtype(self.dtype)
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=dtype, y_numeric=True)
        return X, y.astype(dtype)

    def _model(self, kernel: Kernel, **settings: Any) -> SVMRegressor:
        return SVMRegressor(kernel, self._finite_C(), self.epsilon, **settings)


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
        self.n_iter_ = int(self._solve(*self._read(X, y, sample_weight)).steps)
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

    def _validate(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        X = validate_data(self, X, accept_sparse="csr", dtype=working_dtype(self.dtype))
        return X, np.zeros(X.shape[0], X.dtype)

    def _model(self, kernel: Kernel, **settings: Any) -> OneClass:
        return OneClass(kernel, self.nu, **settings)
