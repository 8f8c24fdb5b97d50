"""The Nyström solver: ridge regression on the features of a few centres."""

from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jaxkern.inputs import as_rows, column_names, require_columns
from jaxkern.kernels import Kernel
from jaxkern.kernels.base import typical_value
from jaxkern.linalg.bound import bound_terms, linearised_bound
from jaxkern.linalg.inducing import InducingFactor
from jaxkern.linalg.likelihood import GaussianTerms, TermsPullback
from jaxkern.linalg.low_rank import PROCESS_JITTER, Basis, choose_centers
from jaxkern.linalg.products import gram, gram_diagonal, kernel_product
from jaxkern.linalg.regularised import System
from jaxkern.linalg.subspace import Regression
from jaxkern.params import Range, cast, data
from jaxkern.runtime.backend import staged, xp
from jaxkern.runtime.hardware import require_memory
from jaxkern.runtime.precision import Array, Numbers, on_host
from jaxkern.solvers.base import Solver, require_count
from jaxkern.solvers.least_squares import LeastSquares, Solution, Terms
from jaxkern.status import (
    MAX_ROUNDING_ERROR,
    Info,
    KernelOverflowError,
    SolveError,
    Status,
    first_status,
    unless_failed,
)


class Nystrom(Solver):
    """The approximate solver: the best model among expansions on m centres.

    It takes at most 2 n m² flops, and m² memory, however many rows there are. A Gaussian process
    becomes Titsias's sparse one, with the centres as its inducing points.

    Args:
        n_centers: How many training rows to draw as centres.
        seed: Chooses them.
        centers: Your own centres, in place of those.
        tune_centers: Whether the centres are hyperparameters, named `solver__centers`. If none are
            given, `tune` draws them first.

    Attributes:
        centers: The given or tuned centres, or None if each fit draws its own.
        feature_names: The columns of `centers`, if that was a DataFrame.

    Example:
        >>> model = jk.GaussianProcess(jk.RBF(), solver=jk.Nystrom(5, tune_centers=True))
        >>> jk.tune(model, X, y).model.solver.centers.shape
    """

    n_centers: int = eqx.field(static=True)
    seed: int = eqx.field(static=True)
    centers: Numbers = data(default=None, unless="tune_centers")
    feature_names: tuple[str, ...] | None = eqx.field(default=None, static=True, repr=False)
    tune_centers: bool = eqx.field(default=False, static=True, kw_only=True)

    search_rows: ClassVar[int] = 20_000
    query_rows: ClassVar[int] = 1024

    def __init__(
        self,
        n_centers: Any = None,
        *,
        seed: int = 0,
        centers: Numbers = None,
        tune_centers: bool = False,
    ) -> None:
        if not isinstance(tune_centers, bool | np.bool_):
            raise TypeError(f"tune_centers must be True or False, not {tune_centers!r}.")
        self.seed, self.feature_names = seed, column_names(centers)
        self.tune_centers = bool(tune_centers)
        if centers is not None:
            centers = as_rows(centers, "centers")
            centers = centers.astype(float) if tune_centers else centers.copy()
        self.centers, self.n_centers = centers, n_centers if centers is None else len(centers)
        require_count("n_centers", self.n_centers)
        if n_centers not in (None, self.n_centers):
            raise ValueError(f"n_centers is {n_centers}, but {self.n_centers} centers are given.")

    def with_centers(self, X: np.ndarray, weight: np.ndarray) -> Self:
        """The solver that keeps the centres which a fit to these rows would use."""
        if self.centers is not None:
            return self
        centers, is_used = self._centers(X, weight > 0)
        return type(self)(seed=self.seed, centers=centers[is_used], tune_centers=self.tune_centers)

    def center_range(self, X: np.ndarray) -> Range:
        """For a search, whose unit for a centre is then the deviation of each column."""
        reach = 100 * np.where(X.std(0) > 0, X.std(0), 1)
        return Range(self._centers(X, np.ones(len(X), bool))[0], -reach, reach)

    def basis(self, kernel: Kernel, X: Numbers, weight: Numbers) -> tuple[Basis, int]:
        """The features, and how many of their centres are not padding."""
        centers, is_used = self._centers(X, weight > 0)
        return Basis.of(kernel, centers, is_used), len(centers)

    def regress(self, problem: LeastSquares) -> Solution:
        problem, offset = problem.centred()
        with np.errstate(all="ignore"):
            fit, count = self._regression(problem)
        return _solution(fit, count, problem, offset)

    def condition(self, problem: LeastSquares) -> Solution:
        """`regress` for a process, with its factor. The values at the centres have no noise."""
        with np.errstate(all="ignore"):
            fit, count, _ = self._process(problem)
        return _conditioned(fit, count, problem)

    def leave_one_out(self, problem: LeastSquares) -> Float[Array, "n t"]:
        fit, _ = self._regression(problem)
        residual, _ = fit.leave_one_out(problem.X, problem.Y, problem.weight, problem.has_intercept)
        return unless_failed(residual, fit.error <= MAX_ROUNDING_ERROR)

    def left_out(self, problem: LeastSquares) -> tuple[Float[Array, "n t"], Float[Array, " n"]]:
        fit, _, noise = self._process(problem)
        residual, variance = fit.leave_one_out(problem.X, problem.Y, 1 / noise, intercept=False)
        variance += fit.unexplained(problem.X) + noise
        return unless_failed(residual, fit.error <= MAX_ROUNDING_ERROR), variance

    def terms(self, system: System, Y: Float[Array, "n t"], used: Array) -> GaussianTerms:
        return bound_terms(system, *self._centers(system.X, used), Y, used)

    def linearised_terms(
        self, system: System, Y: np.ndarray, used: np.ndarray
    ) -> tuple[GaussianTerms, np.ndarray, TermsPullback]:
        return linearised_bound(system, *self._centers(system.X, used), Y, used, self.tune_centers)

    def run(self, function: Any, *arguments: Any) -> Any:
        return staged(function)(*arguments)

    def substitute(self, system: System, factor: InducingFactor, B: Float[Array, "m t"]) -> Array:
        return factor.solve(B)

    def explained(
        self, system: System, factor: InducingFactor, Z: Array, differentiable: bool, term: Kernel
    ) -> Array:
        return factor.explained(gram(term, Z, system.X))

    def query_failure(self, kernel: Kernel, dtype: Any) -> SolveError:
        return KernelOverflowError.of(kernel, dtype)

    def require_columns(self, X: Any) -> None:
        require_columns(X, self.feature_names)

    def hides_features(self, problem: LeastSquares, terms: Terms, count: float) -> bool:
        """Enough drawn centres span the features, but their jitter hides the smallest of them."""
        spans = self.centers is None and self.n_centers >= count
        size = problem.weight.sum() * typical_value(problem.kernel, problem.X)
        return bool(spans and np.finfo(problem.X.dtype).eps * size > problem.alpha)

    def _centers(self, X: Numbers, is_usable: Numbers) -> tuple[Numbers, Numbers]:
        """The given or drawn centres, and which of them to use."""
        count = self.n_centers if self.centers is not None else min(self.n_centers, len(X))
        require_memory(8 * X.dtype.itemsize * count**2, f"Nystrom({count:,})", "Use fewer centres.")
        if self.centers is None:
            return choose_centers(X, is_usable, count, self.seed)
        return as_rows(self.centers, "centers", X.shape[1]).astype(X.dtype), np.ones(count, bool)

    def _regression(self, problem: LeastSquares) -> tuple[Regression, int]:
        kernel, X, Y, weight, alpha, has_intercept = problem
        basis, count = self.basis(cast(kernel, X.dtype), X, weight)
        alpha = unless_failed(alpha, (alpha >= 0) & (weight >= 0).all())
        return Regression.of(basis, X, Y, weight, alpha, has_intercept), count

    def _process(self, problem: LeastSquares) -> tuple[Regression, int, Array]:
        """The fit, how many of its centres are not padding, and each row's noise."""
        (centers, is_used), system = self._centers(problem.X, problem.weight > 0), problem.system()
        basis = Basis.of(system.kernel, centers, is_used, PROCESS_JITTER)
        fit = Regression.of_process(basis, problem.X, problem.Y, 1 / system.noise)
        return fit, len(centers), system.noise


def continued(factor: InducingFactor, centers: Numbers, new: LeastSquares) -> Solution:
    """A process's solution after the rows of a new problem too."""
    with np.errstate(all="ignore"):
        system = new.system()
        fit = factor.with_rows(system.kernel, centers, new.X, new.Y, 1 / system.noise)
    # Rounding is judged beside the old targets too, for which their fit stands.
    fitted = kernel_product(system.kernel, centers, centers, fit.expansion()[0][: len(centers)])
    weight = xp.concatenate([new.weight, xp.ones_like(fitted[:, 0])])
    both = new._replace(Y=xp.vstack([new.Y, fitted]), weight=weight)
    return _conditioned(fit, len(centers), both)


def _conditioned(fit: Regression, count: int, problem: LeastSquares) -> Solution:
    """A process's solution, on the first `count` centres."""
    zeros = np.zeros(count, problem.X.dtype)
    solution = _solution(fit, count, problem, offset=zeros[:1])
    return solution._replace(noise=zeros, factor=InducingFactor.of(fit, count))


def _solution(fit: Regression, count: int, problem: LeastSquares, offset: Array) -> Solution:
    terms = _terms(fit, problem._replace(X=None), offset)
    return Solution(on_host(fit.basis.centers)[:count], on_host(terms).leading(count))


@staged
def _terms(fit: Regression, problem: LeastSquares, offset: Array) -> Terms:
    (coef, intercept), basis = fit.expansion(), fit.basis
    status = first_status({Status.ILL_CONDITIONED: ~(fit.error <= MAX_ROUNDING_ERROR)})
    terms = Terms(coef, intercept + offset, Info(status, np.int32(1), fit.error), cancellation=None)
    return terms.checked(problem, gram_diagonal(basis.kernel, basis.centers), basis.used > 0)
