"""The Nyström solver: ridge regression on the features of a few centres."""

from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jaxkern.inputs import as_rows, column_names, require_columns
from jaxkern.kernels import Kernel
from jaxkern.kernels.base import typical_value
from jaxkern.linalg.low_rank import (
    Basis,
    choose_centers,
)
from jaxkern.linalg.products import gram_diagonal
from jaxkern.linalg.subspace import Regression
from jaxkern.params import cast, data
from jaxkern.runtime.backend import staged
from jaxkern.runtime.hardware import require_memory
from jaxkern.runtime.precision import Numbers, on_host
from jaxkern.solvers.base import Solver, require_count
from jaxkern.solvers.least_squares import LeastSquares, Solution, Terms
from jaxkern.status import MAX_ROUNDING_ERROR, Info, Status, first_status, unless_failed


class Nystrom(Solver):
    """The approximate solver: the best model among expansions on m centres.

    It takes at most 2 n m² flops, and m² memory, however many rows there are.

    Args:
        n_centers: How many training rows to draw as centres.
        seed: Chooses them.
        centers: Your own centres, in place of those.
    """

    n_centers: int = eqx.field(static=True)
    seed: int = eqx.field(static=True)
    centers: Numbers = data(default=None)
    feature_names: tuple[str, ...] | None = eqx.field(default=None, static=True, repr=False)

    search_rows: ClassVar[int] = 20_000

    def __init__(self, n_centers: Any = None, *, seed: int = 0, centers: Numbers = None) -> None:
        self.centers = None if centers is None else as_rows(centers, "centers").copy()
        self.n_centers = n_centers if centers is None else len(self.centers)
        self.seed, self.feature_names = seed, column_names(centers)
        require_count("n_centers", self.n_centers)
        if n_centers not in (None, self.n_centers):
            raise ValueError(f"n_centers is {n_centers}, but {self.n_centers} centers are given.")

    def basis(self, kernel: Kernel, X: Numbers, weight: Numbers) -> tuple[Basis, int]:
        """The features, and how many of their centres are not padding."""
        count = self.n_centers if self.centers is not None else min(self.n_centers, len(X))
        require_memory(8 * X.dtype.itemsize * count**2, f"Nystrom({count:,})", "Use fewer centres.")
        if self.centers is None:
            return Basis.of(kernel, *choose_centers(X, weight > 0, count, self.seed)), count
        centers = as_rows(self.centers, "centers", X.shape[1]).astype(X.dtype)
        return Basis.of(kernel, centers, np.ones(count, bool)), count

    def regress(self, problem: LeastSquares) -> Solution:
        problem, offset = problem.centred()
        with np.errstate(all="ignore"):
            fit, count = self._regression(problem)
        terms = _terms(fit, problem._replace(kernel=None, X=None), offset)
        return Solution(on_host(fit.basis.centers)[:count], on_host(terms).leading(count))

    def leave_one_out(self, problem: LeastSquares) -> Float[Array, "n t"]:
        fit, _ = self._regression(problem)
        residual = fit.leave_one_out(problem.X, problem.Y, problem.weight, problem.has_intercept)
        return unless_failed(residual, fit.error <= MAX_ROUNDING_ERROR)

    def require_columns(self, X: Any) -> None:
        require_columns(X, self.feature_names)

    def hides_features(self, problem: LeastSquares, terms: Terms, count: float) -> bool:
        """Enough drawn centres span the features, but their jitter hides the smallest of them."""
        spans = self.centers is None and self.n_centers >= count
        size = problem.weight.sum() * typical_value(problem.kernel, problem.X)
        return bool(spans and np.finfo(problem.X.dtype).eps * size > problem.alpha)

    def _regression(self, problem: LeastSquares) -> tuple[Regression, int]:
        kernel, X, Y, weight, alpha, has_intercept = problem
        basis, count = self.basis(cast(kernel, X.dtype), X, weight)
        alpha = unless_failed(alpha, (alpha >= 0) & (weight >= 0).all())
        return Regression.of(basis, X, Y, weight, alpha, has_intercept), count


@staged
def _terms(fit: Regression, problem: LeastSquares, offset: Array) -> Terms:
    (coef, intercept), basis = fit.expansion(), fit.basis
    status = first_status({Status.ILL_CONDITIONED: ~(fit.error <= MAX_ROUNDING_ERROR)})
    terms = Terms(coef, intercept + offset, Info(status, np.int32(1), fit.error), cancellation=None)
    return terms.checked(problem, gram_diagonal(basis.kernel, basis.centers), basis.used > 0)
