"""What a sparse process keeps of its rows: m × m numbers, however many there were."""

import equinox as eqx
from jaxtyping import Float

from jaxkern.inputs import pad_rows
from jaxkern.kernels import Kernel
from jaxkern.linalg.dense import lower_times, matmul
from jaxkern.linalg.low_rank import Basis, feature_moments
from jaxkern.linalg.subspace import Regression
from jaxkern.runtime.backend import working_size, xp
from jaxkern.runtime.precision import Array


class InducingFactor(eqx.Module):
    """The posterior of the features' slopes, whose prior is standard normal.

    It explains ``kᵀ A k`` of a variance, with ``A = W (I - V Vᵀ) Wᵀ`` and k against the centres.

    Attributes:
        whitener: W, with rows of zeros for the centres that are not in use.
        root: V, with ``V Vᵀ`` the slopes' covariance, which is the inverse of ``I + scatter``.
        scatter, cross: The sums of ``φ φᵀ`` and ``φ yᵀ`` over the rows, each over its noise.
    """

    whitener: Float[Array, "m m"]
    root: Float[Array, "m m"]
    scatter: Float[Array, "m m"]
    cross: Float[Array, "m t"]

    @classmethod
    def of(cls, fit: Regression, count: int) -> "InducingFactor":
        """For the first `count` centres, since the rest are padding."""
        own = slice(count), slice(count)
        return cls(
            whitener=(fit.basis.whitener * fit.basis.used[:, None])[own],
            root=fit.factor[own],
            scatter=fit.moments.scatter[own],
            cross=fit.moments.cross[:count],
        )

    def solve(self, B: Float[Array, "m k"]) -> Float[Array, "m k"]:
        """``A B``."""
        W, V = self.whitener.astype(B.dtype), self.root.astype(B.dtype)
        features = matmul(W.T, B)
        return matmul(W, features - matmul(V, matmul(V.T, features)))

    def explained(self, values: Float[Array, "q m"]) -> Float[Array, " q"]:
        """``kᵀ A k`` for each row k."""
        W, V = self.whitener.astype(values.dtype), self.root.astype(values.dtype)
        features = lower_times(W.T, values.T)
        return (features**2).sum(0) - (lower_times(V.T, features) ** 2).sum(0)

    def moves(self, values: Float[Array, "m k"], normal: Float[Array, "m k"]) -> Array:
        """The coefficients that turn draws from the prior into the posterior's, less its mean.

        Args:
            values: Those of each draw at the centres.
            normal: Independent, standard normal numbers.
        """
        W, V = self.whitener.astype(values.dtype), self.root.astype(values.dtype)
        return matmul(W, matmul(V, normal) - matmul(W.T, values))

    def with_rows(
        self, kernel: Kernel, centers: Array, X: Array, Y: Array, precision: Array
    ) -> Regression:
        """The fit after more rows, on the same features."""
        extra = working_size(len(centers)) - len(centers)
        W, scatter = (xp.pad(part, (0, extra)) for part in (self.whitener, self.scatter))
        used, zeros = (xp.diag(W) > 0).astype(W.dtype), xp.zeros_like(W[0])
        basis = Basis(kernel, pad_rows(centers, len(W)), used, W, shift=zeros, spread=zeros[0])
        new = feature_moments(basis, X, Y, precision)
        cross = new.cross + pad_rows(self.cross, len(W), 0)
        return Regression.of_moments(
            basis, new._replace(scatter=new.scatter + scatter, cross=cross)
        )
