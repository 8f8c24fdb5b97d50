"""What a Gaussian process asks about the density of its targets."""

from typing import Any, Protocol

import numpy as np
from jaxtyping import Float

from jaxkern.linalg.leave_one_out import loo_moments
from jaxkern.linalg.likelihood import GaussianTerms, TermsPullback, gaussian_terms, linearised_terms
from jaxkern.linalg.regularised import System
from jaxkern.runtime.precision import Array
from jaxkern.solvers.base import require_held_out_memory
from jaxkern.solvers.least_squares import LeastSquares


class Likelihood(Protocol):
    """The density of Y when its covariance is a system, or a bound on that density."""

    def terms(self, system: System, Y: Float[Array, "n t"], used: Array) -> GaussianTerms:
        """In a trace, for the rows that are `used`. Y is zero on the others."""

    def linearised_terms(
        self, system: System, Y: np.ndarray, used: np.ndarray
    ) -> tuple[GaussianTerms, np.ndarray, TermsPullback]:
        """The same on the host, with each residual over its noise, and a pullback."""

    def left_out(self, problem: LeastSquares) -> tuple[Float[Array, "n t"], Float[Array, " n"]]:
        """Each row's residual in the fit to all others, and its variance over the amplitude."""


class _Dense:
    """The exact density, from a factor of the whole matrix."""

    def terms(self, system: System, Y: Array, used: Array) -> GaussianTerms:
        require_held_out_memory(system.X)
        return gaussian_terms(system, Y, used)

    def linearised_terms(
        self, system: System, Y: np.ndarray, used: np.ndarray
    ) -> tuple[GaussianTerms, np.ndarray, TermsPullback]:
        require_held_out_memory(system.X)
        return linearised_terms(system, Y, used)

    def left_out(self, problem: LeastSquares) -> tuple[Array, Array]:
        require_held_out_memory(problem.X)
        return loo_moments(problem.system(), problem.Y)


def likelihood_of(solver: Any) -> Likelihood:
    """The exact solvers share one likelihood, and an approximate solver is its own."""
    return _Dense() if solver.is_exact else solver
