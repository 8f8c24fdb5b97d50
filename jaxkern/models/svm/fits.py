"""Fitted support vector machines."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.boundary import precise_method
from jaxkern.inputs import as_rows, in_one_dtype, pad_rows, require_columns
from jaxkern.kernels import Kernel
from jaxkern.linalg.products import leading_product
from jaxkern.models.expansion import Expansion, kernel_sum, require_centers
from jaxkern.models.labels import pairs_of, votes
from jaxkern.params import cast
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import round_up
from jaxkern.runtime.precision import Numbers, is_traced, is_tracing, namespace, on_host
from jaxkern.status import is_accurate, unless_failed

_MANY_CLASSES = 60


class SVMFit(Expansion):
    """An expansion on the support vectors.

    A traced fit has fixed shapes: it lists every row, the `n_support` support vectors first.

    Attributes:
        support: The row of X that each centre is.
        dual_objective: The maximum of the dual, for each pair of classes.
        steps: The solver's steps, for each pair of classes.
        C: The scale of the box, which a warm start needs.
    """

    support: Numbers = eqx.field(repr=False)
    n_support: Numbers
    dual_objective: Numbers
    steps: Numbers = eqx.field(repr=False)
    C: Numbers

    @property
    def dual_coef(self) -> Numbers:
        """The signed dual variable of each support vector, for each pair of classes."""
        return self.coef

    def evaluate(self, X: Numbers) -> Numbers:
        require_columns(X, self.feature_names)
        if not is_tracing():
            return support_sums(self.kernel, self.centers, self, X)
        if not is_traced(self.n_support):
            return super().evaluate(X)
        X = as_rows(X, "X", self.centers.shape[1])
        return _evaluate_support(self, in_one_dtype(self.centers, X)[1])


@compiled
def _evaluate_support(fit: SVMFit, X: Array) -> Array:
    """The expansion, at a cost that follows the traced number of support vectors."""
    height, width = -(-len(X) // -(-len(X) // 1024)), min(len(fit.centers), 256)
    size = round_up(len(fit.centers), width)
    centers, coef = pad_rows(fit.centers, size), pad_rows(fit.coef, size, 0)
    values = leading_product(
        cast(fit.kernel, X.dtype).gram,
        pad_rows(X, round_up(len(X), height)),
        len(X),
        centers.astype(X.dtype),
        fit.n_support,
        coef.astype(X.dtype),
        (height, width),
        skipping=True,
    )
    values = values[: len(X)] + jnp.asarray(fit.intercept)[None]
    return unless_failed(values, is_accurate(fit.cancellation, X.dtype))


class ClassifierFit(SVMFit):
    """A fitted `SVMClassifier`.

    Attributes:
        labels: The caller's label for each class.
        center_classes: The class of each centre.
    """

    labels: Numbers
    center_classes: Numbers = eqx.field(repr=False)

    @precise_method
    def decision_function(self, X: Numbers) -> Numbers:
        """With two classes, a value that is positive for the second.

        With more, a column for each pair (0, 1), (0, 2), ..., which is positive for the first.
        """
        return self.evaluate(X)

    @precise_method
    def predict(self, X: Numbers) -> Numbers:
        """The label that wins most of its pairs."""
        decision = self.evaluate(X)
        xp = namespace(decision, self.labels)
        found = xp.asarray(on_host(self.labels))[votes(decision, len(self.labels)).argmax(1)]
        if xp is np or found.dtype == bool:
            return found
        # Integers have no NaN with which to mark a failed fit.
        is_integer = jnp.issubdtype(found.dtype, jnp.integer)
        marker = jnp.array(jnp.iinfo(found.dtype).max if is_integer else jnp.nan, found.dtype)
        return jnp.where(jnp.isnan(decision).any(), marker, found)


def support_sums(kernel: Kernel, centers: Numbers, fit: SVMFit, X: Numbers) -> np.ndarray:
    """A concrete fit's decision values, with this kernel and these centres in place of its own."""
    require_centers(centers)
    X = as_rows(X, "X", centers.shape[1])
    if not isinstance(fit, ClassifierFit) or len(X) < 256 or len(fit.labels) < _MANY_CLASSES:
        return kernel_sum(kernel, centers, fit.coef, fit.intercept, fit.cancellation, X)
    # A centre is in only its own class's pairs, so with many classes most of `coef` is zero.
    centers, coef, intercept, classes = on_host(
        (centers, fit.coef, fit.intercept, fit.center_classes)
    )
    size = int(np.bincount(classes, minlength=1).max())
    total = np.repeat(intercept[:, None], len(X), axis=1)
    for label in np.unique(classes):
        own, pairs = np.flatnonzero(classes == label), pairs_of(len(fit.labels))[0][label]
        terms = pad_rows(centers[own], size), pad_rows(coef[own[:, None], pairs], size, 0)
        total[pairs] += kernel_sum(kernel, *terms, 0 * total[0, 0], fit.cancellation, X).T
    return total.T


class OneClassFit(SVMFit):
    """A fitted `OneClass`."""

    @precise_method
    def decision_function(self, X: Numbers) -> Numbers:
        """A value that is positive inside the learned region."""
        return self.evaluate(X)

    @precise_method
    def predict(self, X: Numbers) -> Numbers:
        """1 inside the learned region, and -1 outside."""
        decision = self.evaluate(X)
        return namespace(decision).sign(decision) - (decision == 0)
