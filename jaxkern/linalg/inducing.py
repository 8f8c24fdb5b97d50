"""What a sparse process keeps of its rows: m × m numbers, however many there were."""

from typing import NamedTuple

from jaxtyping import Float

from jaxkern.inputs import pad_rows
from jaxkern.linalg.dense import lower_times, matmul
from jaxkern.linalg.subspace import Regression
from jaxkern.runtime.precision import Array


class InducingFactor(NamedTuple):
    """The posterior of the features' slopes, whose prior is standard normal.

    It explains ``kᵀ A k`` of a variance, with ``A = W (I - V Vᵀ) Wᵀ`` and k against the centres.

    Attributes:
        whitener: W, with rows of zeros for the centres that are not in use.
        root: V, with ``V Vᵀ`` the slopes' covariance, which is the inverse of ``I + scatter``.
        scatter, cross: The sums over the rows of ``p φ φᵀ`` and ``p φ yᵀ``, with p one over the noise.
    """

    whitener: Float[Array, "m m"]
    root: Float[Array, "m m"]
    scatter: Float[Array, "m m"]
    cross: Float[Array, "m t"]

    @classmethod
    def of(cls, fit: Regression, count: int) -> "InducingFactor":
        """For the first `count` centres, since the rest are padding."""
        squares = fit.basis.whitener * fit.basis.used[:, None], fit.factor, fit.moments.scatter
        return cls(*(part[:count, :count] for part in squares), fit.moments.cross[:count])

    def solve(self, B: Float[Array, "padded t"]) -> Float[Array, "padded t"]:
        """``A B``."""
        W, V = self.whitener.astype(B.dtype), self.root.astype(B.dtype)
        features = matmul(W.T, B[: len(W)])
        return pad_rows(matmul(W, features - matmul(V, matmul(V.T, features))), len(B), 0)

    def explained(self, values: Float[Array, "q padded"]) -> Float[Array, " q"]:
        """``kᵀ A k`` for each row k."""
        W, V = self.whitener.astype(values.dtype), self.root.astype(values.dtype)
        features = lower_times(W.T, values[:, : len(W)].T)
        return (features**2).sum(0) - (lower_times(V.T, features) ** 2).sum(0)
