"""`GaussianProcessClassifier`, with scikit-learn's interface."""

import dataclasses
import itertools
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, clone
from sklearn.gaussian_process import kernels as theirs
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxkern import models
from jaxkern.boundary import float64_scope
from jaxkern.estimators.base import held
from jaxkern.estimators.objects import validate_objects
from jaxkern.estimators.process_base import ProcessEstimator, negated
from jaxkern.inputs import as_weights
from jaxkern.kernels import Kernel
from jaxkern.models.labels import favouring, graded_votes
from jaxkern.models.latent_posterior import LatentPosterior, log_probabilities
from jaxkern.runtime.hardware import working_dtype
from jaxkern.runtime.precision import on_host

_SCHEMES = "one_vs_rest", "one_vs_one"
# On so few rows a step costs next to nothing, and the search goes to the very peak.
_FEW_ROWS, _FINE_TOLERANCE = 200, 1e-10


class GaussianProcessClassifier(ClassifierMixin, ProcessEstimator):
    """Gaussian process classification by Laplace's approximation, with scikit-learn's interface.

    Args:
        kernel: One of scikit-learn's kernels, with its bounds, or a jaxkern kernel, which is tuned
            with an amplitude, within bounds that are scaled to the data. If a kernel needs no
            vectors, X may be a list of any objects. By default an RBF of length 1, not tuned.
        optimizer: By default jaxkern's search, from the kernel's values and from ones that suit
            the data. None keeps the kernel, and a callable works as in scikit-learn.
        n_restarts_optimizer: How many more starts to draw within the kernel's bounds.
        random_state: The seed of those draws.
        multi_class: `"one_vs_rest"`, or `"one_vs_one"`, which gives no probabilities. Each binary
            problem tunes a kernel of its own.
        ard: Whether to tune a width for each feature.
        max_iter_predict, warm_start, copy_X_train, n_jobs: Accepted, and change nothing. Newton's
            method runs until it converges, and starts warm throughout a search.
        dtype: `"float64"`, the default except on a TPU, or `"float32"`.

    Attributes:
        fitted_: The core fit, whose predictions JAX can differentiate. With more than two classes,
            a tuple with the fit of each binary problem.
        estimators_: With more than two classes, the classifier of each binary problem.
        kernel_: The tuned kernel. With more than two classes, a `CompoundKernel` of those of
            `estimators_`, or a list of jaxkern's.
        amplitude_: With two classes, the variance that multiplies a jaxkern kernel, or 1.
        log_marginal_likelihood_value_: At `kernel_`, or its mean over the binary problems.
        classes_, n_classes_: The labels, and their number.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.gaussian_process.kernels import RBF
        >>> X, y = load_iris(return_X_y=True)
        >>> GaussianProcessClassifier(1.0 * RBF()).fit(X, y).predict_proba(X[:1]).round(2)
        array([[0.84, 0.03, 0.13]])
    """

    def __init__(
        self,
        kernel: Any = None,
        *,
        optimizer: Any = "fmin_l_bfgs_b",
        n_restarts_optimizer: int = 0,
        max_iter_predict: int = 100,
        warm_start: bool = False,
        copy_X_train: bool = True,
        random_state: Any = None,
        multi_class: str = "one_vs_rest",
        n_jobs: int | None = None,
        ard: bool = False,
        dtype: Any = None,
    ) -> None:
        self._remember(locals())

    multi_class: str

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Tune the kernel by its marginal likelihood, and find the posterior's mode.

        Args:
            sample_weight: How many times each row counts in the likelihood.
        """
        if isinstance(self.kernel, theirs.CompoundKernel):
            raise ValueError("kernel cannot be a CompoundKernel. Each class tunes its own copy.")
        if self.multi_class not in _SCHEMES:
            raise ValueError(f"multi_class must be one of {_SCHEMES}, not {self.multi_class!r}.")
        for name in vars(self).keys() & {"estimators_", "amplitude_"}:
            delattr(self, name)  # An earlier fit may have had other classes.
        if self._takes_objects(X):
            X, y = validate_objects(self, self._validate, X, y)
        else:
            X, y = self._validate(X, y)
        weight = as_weights(sample_weight, len(y), working_dtype(self.dtype))
        self.X_train_, self._weight = X[weight > 0], weight[weight > 0]
        self.classes_, self.y_train_ = np.unique(y[weight > 0], return_inverse=True)
        self.n_classes_ = len(self.classes_)
        if self.n_classes_ < 2:
            raise ValueError("y has only one class with positive sample_weight, and needs two.")
        if self.n_classes_ == 2:
            self._fit_binary()
        else:
            self._hold_parts([self._fitted_part(*problem) for problem in self._binary_problems()])
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class, or with `"one_vs_one"` the one that wins most of its pairs."""
        check_is_fitted(self)
        if self.n_classes_ == 2:
            fit, rows = self._fit_and_queries(X)
            return np.asarray(self.classes_[np.asarray(fit.predict(rows), int)])
        scores = self._votes(X) if self._is_one_vs_one() else self.predict_log_proba(X)
        return np.asarray(self.classes_[scores.argmax(1)])

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, averaged over the posterior of the latent functions."""
        logarithms = self.predict_log_proba(X)
        return favouring(np.exp(logarithms), logarithms)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`, which is finite where that rounds to zero."""
        check_is_fitted(self)
        if self._is_one_vs_one():
            raise ValueError(
                "one_vs_one multi-class mode does not support probabilities. Use one_vs_rest."
            )
        mean, variance = self._moments(X)
        found = log_probabilities(mean, variance)
        return favouring(found, mean) if self.n_classes_ == 2 else found

    def latent_mean_and_variance(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """For two classes, the posterior of the second one's log odds on each row of X."""
        check_is_fitted(self)
        if self.n_classes_ > 2:
            raise ValueError(
                "Returning the mean and variance of the latent function f is only supported for "
                f"binary classification. For {self.n_classes_} classes, ask each of estimators_."
            )
        return self._moments(X)

    def log_marginal_likelihood(
        self, theta: Any = None, eval_gradient: bool = False, clone_kernel: bool = True
    ) -> Any:
        """At the fitted kernel, or at the log hyperparameters `theta` of a scikit-learn kernel.

        With more than two classes it is the mean over the binary problems, and `theta` is either
        shared by all of them or has the values of each in turn.

        Args:
            eval_gradient: Whether to return the gradient in `theta` too.
            clone_kernel: If false, `kernel_` takes on `theta`, while the fit stays as it is.
        """
        if theta is None or not hasattr(self, "estimators_"):
            return super().log_marginal_likelihood(theta, eval_gradient, clone_kernel)
        count, size = len(self.estimators_), self.estimators_[0]._with_theta().n_dims
        if len(theta) not in (size, count * size):
            raise ValueError(f"theta must have {size} or {count * size} values, not {len(theta)}.")
        found = [
            part.log_marginal_likelihood(own, eval_gradient, clone_kernel)
            for part, own in zip(self.estimators_, np.resize(theta, (count, size)), strict=True)
        ]
        if not eval_gradient:
            return np.mean(found)
        values, slopes = zip(*found, strict=True)
        gradient = np.sum(slopes, 0) if len(theta) == size else np.concatenate(slopes)
        return np.mean(values), gradient / count

    def _validate(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        X, y = validate_data(self, X, y, dtype=working_dtype(self.dtype))
        check_classification_targets(y)
        return X, y

    def _fit_binary(self) -> None:
        self.kernel_, self.amplitude_ = self._located(clone(self._prior_kernel(), safe=False)), 1.0
        if self.optimizer is not None:
            self._tune()
        model = self._model(self.kernel_)
        self.fitted_ = held(self, on_host(model.fit(self._rows(), self.y_train_, self._weight)))
        mode = self.fitted_.coef[:, None] / self.amplitude_
        with float64_scope():
            found = self._objective(model).evaluate(model, {}, starts=mode)
        self.log_marginal_likelihood_value_ = negated(found.loss)

    def _binary_problems(self) -> list[tuple[Any, int]]:
        """The rows of each, and its positive class."""
        y, classes = self.y_train_, range(self.n_classes_)
        if self.multi_class == "one_vs_rest":
            return [(slice(None), label) for label in classes]
        return [(np.isin(y, pair), pair[1]) for pair in itertools.combinations(classes, 2)]

    def _fitted_part(self, rows: Any, label: int) -> Self:
        y = (self.y_train_[rows] == label).astype(int)
        part: Self = clone(self).set_params(kernel=self._located(self.kernel))
        return part.fit(self.X_train_[rows], y, self._weight[rows])

    def _hold_parts(self, parts: list[Self]) -> None:
        self.estimators_, kernels = parts, [part.kernel_ for part in parts]
        self.kernel_ = kernels if isinstance(kernels[0], Kernel) else theirs.CompoundKernel(kernels)
        self.fitted_ = tuple(held(self, part.fitted_) for part in parts)
        likelihoods = [part.log_marginal_likelihood_value_ for part in parts]
        self.log_marginal_likelihood_value_ = float(np.mean(likelihoods))

    def _is_one_vs_one(self) -> bool:
        return self.n_classes_ > 2 and self.estimators_[0].multi_class == "one_vs_one"

    def _votes(self, X: Any) -> np.ndarray:
        mean, variance = self._moments(X)
        second = np.exp(log_probabilities(mean.ravel(), variance.ravel())[:, 1])
        return graded_votes(0.5 - second.reshape(mean.shape), self.n_classes_)

    def _moments(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The latent means and variances, with a column for each of several binary problems."""
        if self.n_classes_ == 2:
            fit, rows = self._fit_and_queries(X)
            return np.asarray(fit.decision_function(rows)), np.asarray(fit.variance(rows))
        if not self._holds_objects():
            X = validate_data(self, X, reset=False, dtype=working_dtype(self.dtype))
        means, variances = zip(*(part._moments(X) for part in self.estimators_), strict=True)
        return np.column_stack(means), np.column_stack(variances)

    def _fit_and_queries(self, X: Any) -> tuple[LatentPosterior, np.ndarray]:
        fit, (kernel, rows) = self.fitted_, self._kernel_and_queries(X)
        return fit if kernel is fit.kernel else dataclasses.replace(fit, kernel=kernel), rows

    def _default_kernel(self) -> theirs.Kernel:
        return theirs.ConstantKernel(1.0, "fixed") * theirs.RBF(1.0, "fixed")

    def _model(self, kernel: Any) -> models.GaussianProcessClassifier:
        amplitude, solver = getattr(self, "amplitude_", 1.0), models.Cholesky()
        return models.GaussianProcessClassifier(self._translated(kernel), amplitude, solver=solver)

    def _dataset(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._rows(), self.y_train_.astype(self._weight.dtype), self._weight

    def _tolerance(self) -> float:
        is_fine = len(self.y_train_) <= _FEW_ROWS and self._weight.dtype == np.float64
        return _FINE_TOLERANCE if is_fine else super()._tolerance()

    def _tune_own_kernel(self) -> None:
        best = self._search([self.kernel_], {}, ["mean"], self.ard)
        self.kernel_, self.amplitude_ = best.kernel, float(best.amplitude)
