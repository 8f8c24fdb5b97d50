"""A fitted Gaussian process classifier."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax.scipy.special
import numpy as np
import scipy.special

from jaxkern.boundary import precise_method, protected
from jaxkern.inputs import as_rows, in_one_dtype, require_columns
from jaxkern.kernels.white import white_noise
from jaxkern.models.expansion import Expansion, in_chunks
from jaxkern.models.labels import chosen_labels, class_scores
from jaxkern.models.posterior import Posterior
from jaxkern.runtime.precision import Array, Numbers, is_traced, is_tracing, on_host
from jaxkern.solvers import ExactSolver


class LatentPosterior(Expansion):
    """A fitted `GaussianProcessClassifier`: a Gaussian approximation of each latent function.

    There is one function for two classes, and otherwise one for each class against the rest.

    Attributes:
        amplitude: The variance that multiplies the kernel.
        row_noise: For each row and function, the noise of the regression that has this posterior,
            over the amplitude.
        labels: The caller's label for each class.
        factor: What `solver` made of each function's system, or None until that is needed.
    """

    amplitude: Numbers
    row_noise: Numbers = eqx.field(repr=False)
    labels: Numbers
    solver: ExactSolver = eqx.field(repr=False)
    factor: Any = eqx.field(default=None, repr=False)

    @precise_method
    def decision_function(self, X: Numbers) -> Numbers:
        """The latent mean: the log odds of the second class, or of each class against the rest."""
        return self.evaluate(X)

    @precise_method
    def variance(self, X: Numbers) -> Numbers:
        """The latent variance, in the shape of `decision_function`."""
        return self._variance(X)

    @precise_method
    def predict_proba(self, X: Numbers) -> Numbers:
        """A column for each class: ``E σ(f)``, which for more than two is scaled to sum to 1."""
        return _arrays().exp(self._log_probabilities(X))

    @precise_method
    def predict_log_proba(self, X: Numbers) -> Numbers:
        """The logarithm of `predict_proba`, which is finite where that rounds to zero."""
        return self._log_probabilities(X)

    @precise_method
    def predict(self, X: Numbers) -> Numbers:
        """The most probable label. Between more than two classes, the variances have a say."""
        if self.coef.ndim == 2:
            return chosen_labels(self.labels, self._log_probabilities(X))
        return chosen_labels(self.labels, class_scores(self.evaluate(X)))

    def factorised(self) -> "LatentPosterior":
        """The fit with its factors. A direct call keeps them for the next one."""
        if self.factor is not None:
            return self
        factor = tuple(latent.factorised().factor for latent in self._latents())
        whole = dataclasses.replace(self, factor=factor)
        if not is_traced(self):
            vars(self).update(vars(protected(whole)))
        return whole

    def _latents(self) -> list[Posterior]:
        coef, intercept = self.coef.reshape(len(self.coef), -1), self.intercept.reshape(-1)
        return [
            Posterior(
                self.kernel,
                self.centers,
                coef[:, at],
                intercept[at],
                self.info,
                self.cancellation,
                amplitude=self.amplitude,
                noise=np.zeros(()),
                row_noise=self.row_noise[:, at],
                solver=self.solver,
                factor=self.factor and self.factor[at],
            )
            for at in range(len(intercept))
        ]

    def _variance(self, X: Numbers) -> Numbers:
        require_columns(X, self.feature_names)
        X = in_one_dtype(self.centers, as_rows(X, "X", self.centers.shape[1]))[1]
        white = (self.amplitude * white_noise(self.kernel, X)).astype(X.dtype)
        columns = [on_host(latent.variance(X)) + white for latent in self.factorised()._latents()]
        return _arrays().stack(columns, 1).reshape(len(X), *self.coef.shape[1:])

    def _log_probabilities(self, X: Numbers) -> Numbers:
        moments = _arrays().stack([self.evaluate(X), self._variance(X)], 1)
        return in_chunks(lambda rows: log_probabilities(rows[:, 0], rows[:, 1]), moments)


def log_probabilities(mean: Array, variance: Array) -> Array:
    """Of each class, from the moments of one latent function, or of a column for each class."""
    arrays, special = _arrays(), jax.scipy.special if is_tracing() else scipy.special
    mean, variance = class_scores(mean), variance.reshape(len(mean), -1)
    scales, log_weights = (part.astype(mean.dtype) for part in _normal_mixture())
    scores = mean[..., None] / arrays.sqrt(variance[..., None] + scales[None, None] ** 2)
    against_rest = special.logsumexp(special.log_ndtr(scores) + log_weights[None, None], -1)
    return against_rest - special.logsumexp(against_rest, 1, keepdims=True)


@functools.cache
def _normal_mixture() -> tuple[np.ndarray, np.ndarray]:
    """Scales s and log weights with ``σ(f) = Σ weight Φ(f / s)``, whose mean has a closed form.

    A logistic variable is a normal one times twice a Kolmogorov variable k. This is the trapezoid
    rule for that density in log k.
    """
    k, j = np.geomspace(0.22, 5, 32), np.arange(1, 40)[:, None]
    weights = k**2 * ((-1) ** (j - 1) * j**2 * np.exp(-2 * (j * k) ** 2)).sum(0)
    return 2 * k, np.log(weights / weights.sum())


def _arrays() -> Any:
    """Outside a trace, results are NumPy's whatever the device."""
    return jax.numpy if is_tracing() else np
