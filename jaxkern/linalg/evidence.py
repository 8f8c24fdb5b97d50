"""Laplace's approximation of a logistic model's negative log marginal likelihood.

It is the objective at the mode, plus ``½ log |I + W K|``. With ``R = (K + W⁻¹)⁻¹``, its cotangent
for K is ``R / 2 + (u - a / 2) aᵀ``, where u carries the effect of the mode's move on W.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxkern.kernels import Kernel
from jaxkern.linalg import lapack
from jaxkern.linalg.laplace import Logistic, Mode
from jaxkern.linalg.likelihood import gaussian_terms
from jaxkern.runtime.precision import Array
from jaxkern.status import unless_failed


class PriorSlopes(NamedTuple):
    """An objective's derivatives in a `Logistic`'s prior.

    Attributes:
        matrix: The lower triangle of the cotangent for the prior's system.
    """

    matrix: np.ndarray
    amplitude: float
    mean: float


def evidence(problem: Logistic, mode: Mode) -> Array:
    """The loss in a trace. The matrix is ``I + √W K √W``, so a weight of zero keeps its slope."""
    prior = problem.prior
    root = problem.noise(mode.f) ** -0.5
    system = prior._replace(
        kernel=_Scaled(prior.kernel),  # type: ignore[arg-type]
        X=jnp.column_stack([prior.X, root]),
        noise=1 + root**2 * prior.noise,
    )
    terms = gaussian_terms(system, jnp.zeros_like(root)[:, None], jnp.ones(len(root), bool))
    return _loss(problem, mode, terms.log_determinant)


def linearised_evidence(
    problem: Logistic, mode: Mode, keeps_factor: bool
) -> tuple[Array, Callable[[], PriorSlopes]]:
    """The same on the host, and a function that finds its slopes, once.

    Args:
        keeps_factor: Whether that function holds an n × n factor, or else makes it again.
    """
    system, noise = problem.system(mode.f), problem.noise(mode.f)
    L = system.square_factor()
    log_determinant = np.log(L.diagonal() ** 2 / noise).sum()
    kept = [L] if keeps_factor else []

    def pull() -> PriorSlopes:
        V = lapack.invert(kept.pop() if kept else system.square_factor())
        # Each row's posterior variance times its curvature.
        leverage = 1 - noise * np.einsum("ij,ij->j", V, V)
        of_latent = -leverage * np.tanh(mode.f / 2) / 2
        explained = lapack.times_square(V, problem.prior.times(of_latent[:, None]))
        u = of_latent - explained[:, 0]
        left, matrix = u - mode.a / 2, lapack.square(V)
        matrix /= 2
        lapack.add_symmetrised(matrix, problem.amplitude, left[:, None], mode.a[:, None])
        of_log_amplitude = leverage.sum() / 2 + (left * (mode.f - problem.mean)).sum()
        return PriorSlopes(matrix, of_log_amplitude / problem.amplitude, (u - mode.a).sum())

    return _loss(problem, mode, log_determinant), pull


def _loss(problem: Logistic, mode: Mode, log_determinant: Array) -> Array:
    return unless_failed(problem.objective(mode.a, mode.f) + log_determinant / 2, mode.info.ok)


class _Scaled(NamedTuple):
    """A kernel whose values are multiplied by the last column of both rows."""

    kernel: Kernel

    def gram(self, X: Array, Z: Array) -> Array:
        return X[:, -1:] * self.kernel.gram(X[:, :-1], Z[:, :-1]) * Z[:, -1:].T
