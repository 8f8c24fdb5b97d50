"""The residuals of held-out folds in a `LeastSquares`, and their pullbacks on the host.

With c a fold's coefficients, a cotangent H of its predictions takes one more solve,
``U = A K(train, test) H``. The cotangent of the matrix is then ``(H - U) cᵀ``.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxkern.linalg.cotangents import Pullback, SystemSlopes
from jaxkern.linalg.products import kernel_product
from jaxkern.linalg.programs import added
from jaxkern.linalg.regularised import as_columns, as_folds
from jaxkern.runtime.backend import xp
from jaxkern.runtime.lean import scatter_add
from jaxkern.runtime.precision import Array
from jaxkern.solvers.base import ExactSolver, require_held_out_memory, solve_system
from jaxkern.solvers.least_squares import LeastSquares
from jaxkern.status import Info, unless_failed

FEW_FOLDS = 6
"""Up to this many, refitting each costs no more than inverting the whole matrix."""


def from_one_inverse(
    problem: LeastSquares, tests: Int[Array, "folds m"]
) -> tuple[Float[Array, "folds m t"], Pullback]:
    """For a centred problem, and folds that each train on all other rows.

    Indices past the last row are padding.
    """
    require_held_out_memory(problem.X)
    system, folds = problem.system(), len(tests)
    solve, Y = system.without(tests), xp.broadcast_to(problem.Y, (folds, *problem.Y.shape))
    places = xp.arange(folds)[:, None], xp.minimum(tests, len(problem.X) - 1)

    def kernel_times(stack: Array) -> Array:
        return as_folds(system.kernel_times(as_columns(stack)), folds)

    coef, intercept, info = problem.coefficients(solve, Y)
    residuals = (Y - kernel_times(coef) - intercept)[places]

    def pull(G: np.ndarray) -> SystemSlopes:
        H = -scatter_add(Y.shape, places, G)
        U, *_ = problem.coefficients(solve, kernel_times(H), H.sum(1, keepdims=True))
        left, right = as_columns(H - U), as_columns(coef)
        return SystemSlopes.of_product(system.kernel, system.X, left, right, (U - H).sum(0))

    return unless_failed(residuals, info.ok), pull


def from_refits(
    problem: LeastSquares,
    solver: ExactSolver,
    splits: list[tuple[np.ndarray, np.ndarray]],
    width: int,
) -> tuple[Float[Array, "folds width t"], Pullback]:
    """For any (train, test) rows, on the host. Each fold's residuals are padded to `width`."""
    residuals = np.zeros((len(splits), width, problem.Y.shape[1]), problem.Y.dtype)
    refits = [_Refit(problem, solver, *split) for split in splits]
    pullbacks = []
    for row, refit in zip(residuals, refits, strict=True):
        row[: len(refit.test)], pull_fold = refit.linearised()
        # Many folds are solved again, which saves holding a factor for each.
        pullbacks.append(pull_fold if len(splits) <= FEW_FOLDS else None)

    def pull(G: np.ndarray) -> SystemSlopes:
        kernels, noise, targets = [], np.zeros_like(problem.weight), np.zeros_like(problem.Y)
        for refit, pull_fold, own in zip(refits, pullbacks, G, strict=True):
            found = (pull_fold or refit.linearised()[1])(own[: len(refit.test)])
            kernels.append(found.kernel)
            np.add.at(noise, refit.rows, found.noise)
            np.add.at(targets, refit.rows, found.targets)
        return SystemSlopes(lambda names: added(*(one(names) for one in kernels)), noise, targets)

    return residuals, pull


class _Refit(NamedTuple):
    problem: LeastSquares
    solver: ExactSolver
    train: np.ndarray
    test: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate([self.train, self.test])

    def linearised(self) -> tuple[np.ndarray, Callable[[np.ndarray], SystemSlopes]]:
        """The residuals, and a pullback whose slopes are on `rows`."""
        own, queries, solver = (
            self.problem.on_rows(self.train),
            self.problem.X[self.test],
            self.solver,
        )
        system = solver.system_of(own)
        factor = solver.factorise(system, own.X.dtype)
        terms = solve_system(solver, own, system, factor)
        predictions = kernel_product(system.kernel, queries, own.X, terms.coef) + terms.intercept
        kernel, system = system.kernel, system._replace(stored=None)

        def solve(B: Array) -> tuple[Array, Info]:
            return solver.substitute(system, factor, B), terms.info

        def pull(G: np.ndarray) -> SystemSlopes:
            pulled = kernel_product(kernel, own.X, queries, -G)
            U, *_ = own.coefficients(solve, pulled, -G.sum(0))
            left, right = -np.vstack([U, G]), np.vstack([terms.coef, 0 * G])
            return SystemSlopes.of_product(kernel, self.problem.X[self.rows], left, right, -left)

        return unless_failed(self.problem.Y[self.test] - predictions, terms.info.ok), pull
