"""What ridge and Gaussian processes share: their means solve one least-squares problem."""

import abc
from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np

from jaxkern.inputs import pad_rows
from jaxkern.kernels import Kernel
from jaxkern.linalg.cotangents import Pullback, SystemSlopes
from jaxkern.linalg.leave_one_out import linearised_residuals
from jaxkern.linalg.programs import Names, Slopes, added
from jaxkern.models.held_out import Dataset, Folds, Linearised, in_kernel, of_kernel
from jaxkern.models.interface import Model
from jaxkern.params import Range, cast
from jaxkern.runtime.backend import is_on_host, xp
from jaxkern.runtime.precision import Array, Numbers
from jaxkern.solvers import Solver, as_solver, solver_for
from jaxkern.solvers.base import require_held_out_memory
from jaxkern.solvers.held_out import FEW_FOLDS, from_one_inverse, from_refits
from jaxkern.solvers.least_squares import LeastSquares


class LinearSmoother(Model):
    """A model whose predictions are linear in y, so that held-out ones have a closed form."""

    kernel: Kernel
    solver: eqx.AbstractVar[Any]

    _formulas: ClassVar[frozenset[str]] = frozenset({"fit", "problem", "row_noise"})

    @abc.abstractmethod
    def problem(self, X: Numbers, y: Numbers, weight: Numbers) -> LeastSquares:
        """What a fit to these checked rows solves."""

    @abc.abstractmethod
    def _own_slopes(
        self, problem: LeastSquares, of_alpha: np.ndarray, of_Y: np.ndarray, names: Names
    ) -> Slopes:
        """The chain rule through `problem`, from the slopes of each row's alpha and targets."""

    @property
    def has_leave_one_out(self) -> bool:  # type: ignore[override]
        return self.is_standard

    @property
    def search_rows(self) -> float:  # type: ignore[override]
        return self._solver.search_rows

    @property
    def is_dense(self) -> bool:
        """Whether the held-out losses may hold n × n matrices."""
        return self._solver.is_dense

    def require_columns(self, X: Any) -> None:
        self._solver.require_columns(X)

    def for_search(self, X: np.ndarray, weight: np.ndarray) -> Self:
        """With its centres drawn, if they are to be tuned."""
        return self._with_centers(X, weight) if self._tunes_centers else self

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        own = {"solver__centers": self.solver.center_range(X)} if self._tunes_centers else {}
        return super().ranges(X, y, weight, ard=ard) | own

    def held_out(self, data: Dataset) -> Array:
        if data.folds is not None and not self._inverts(data.folds, data.X):
            return super().held_out(data)
        problem, _ = self.problem(data.X, data.y, data.weight).centred()
        if data.folds is None:
            return _predictions(data, self._leave_one_out(problem)[None])
        return _predictions(data, from_one_inverse(problem, data.folds.test)[0])

    def linearised_held_out(self, data: Dataset, starts: Any) -> Linearised | None:
        if not self._has_pullback(data):
            return None
        model = cast(self, data.X.dtype)
        problem, _ = model.problem(*data.unpadded()).centred()
        residuals, pull = model._linearised_residuals(problem, data)

        def pull_predictions(cotangent: np.ndarray, names: Names) -> Slopes:
            return model._slopes(problem, pull(-cotangent.reshape(residuals.shape)), names)

        return Linearised(_predictions(data, residuals), pull_predictions, is_bulky=True)

    @property
    def _solver(self) -> Solver:
        return as_solver(self.solver)

    @property
    def _tunes_centers(self) -> bool:
        return not self._solver.is_exact and self.solver.tune_centers

    def _with_centers(self, X: np.ndarray, weight: np.ndarray) -> Self:
        return eqx.tree_at(lambda model: model.solver, self, self.solver.with_centers(X, weight))

    def _has_pullback(self, data: Dataset) -> bool:
        return is_on_host() and self.is_standard and self._solver.is_exact

    def _inverts(self, folds: Folds, X: Numbers) -> bool:
        """Whether all folds come from one inverse."""
        is_many = len(folds.test) > FEW_FOLDS
        return is_many and folds.complementary and self.is_dense and self.is_standard

    def _leave_one_out(self, problem: LeastSquares) -> Array:
        return self._solver.leave_one_out(problem)

    def _linearised_residuals(
        self, problem: LeastSquares, data: Dataset
    ) -> tuple[np.ndarray, Pullback]:
        folds, X = data.folds, problem.X
        if folds is None:
            require_held_out_memory(X)
            system, Y = problem.system(), problem.Y
            residuals, pull = linearised_residuals(system, Y, problem.has_intercept, data.sketch)
            return pad_rows(residuals, len(data.X))[None], lambda G: pull(G[0, : len(X)])
        if self._inverts(folds, X):
            return from_one_inverse(problem, folds.test)
        solver = solver_for(self.solver, X[: folds.train.shape[1]])
        return from_refits(problem, solver, folds.splits(), folds.test.shape[1])

    def _slopes(self, problem: LeastSquares, found: SystemSlopes, names: Names) -> Slopes:
        # A row's noise is alpha over its weight, but at weight zero it levels off.
        of_alpha = np.where(problem.weight > 0, found.noise / problem.weight, 0)
        own = self._own_slopes(problem, of_alpha, found.targets, names)
        of_solver = {} if found.centers is None else {"solver__centers": found.centers}
        return added(of_kernel(found.kernel(in_kernel(names))), own, of_solver)


def _predictions(data: Dataset, residuals: Numbers) -> Numbers:
    """The tested targets less their residuals, in the shape of y."""
    y = data.y[None] if data.folds is None else xp.take(data.y, data.folds.test, 0, mode="clip")
    return y - residuals.reshape(y.shape)
