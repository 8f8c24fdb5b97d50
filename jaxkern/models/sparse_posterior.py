"""A sparse Gaussian process that is conditioned on data."""

import dataclasses

import numpy as np

from jaxkern.kernels.spectral import normal
from jaxkern.linalg.inducing import InducingFactor
from jaxkern.models.posterior import Posterior
from jaxkern.models.prior import PriorDraws
from jaxkern.params import require_positive
from jaxkern.runtime.backend import program, staged
from jaxkern.runtime.precision import Array, Numbers, on_host
from jaxkern.solvers.least_squares import LeastSquares
from jaxkern.solvers.nystrom import continued

_normal, _moves = program(normal), staged(InducingFactor.moves)


class SparsePosterior(Posterior):
    """A fitted `GaussianProcess` with `solver=Nystrom(m)`: Titsias's variational posterior.

    It has the methods of `Posterior`, and holds m × m numbers however many rows it has seen.
    `update` takes m² work for each row, and equals a new fit on the same centres.

    Attributes:
        centers: The inducing points.
        factor: The posterior of f at the centres.

    Example:
        >>> fitted = jk.GaussianProcess(jk.RBF(), 0.1, solver=jk.Nystrom(20)).fit(X, y)
        >>> fitted.variance(X[:3])
    """

    def cholesky_factor(self) -> np.ndarray:
        raise TypeError("A sparse process has no factor of its targets' covariance.")

    def _size(self) -> int:
        return len(self.centers)

    def _path_coef(self, prior: PriorDraws, key: Array) -> Numbers:
        values = prior.values(self.centers.astype(prior.weights.dtype))
        return _moves(self.factor, values, _normal(key, values.shape, values.dtype))

    def _updated(self, new: LeastSquares, noise: Numbers) -> "SparsePosterior":
        require_positive("The noise of a sparse process", noise)
        _, terms, _, factor = on_host(continued(self.factor, self.centers, new))
        return dataclasses.replace(
            self,
            coef=terms.coef.reshape(self.coef.shape),
            info=terms.info,
            cancellation=terms.cancellation,
            factor=factor,
            digits=None,
        )
