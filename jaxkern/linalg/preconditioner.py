"""A low-rank preconditioner for ``K + diag(noise)``."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxkern.inputs import pad_rows
from jaxkern.linalg.cholesky import whitener
from jaxkern.linalg.dense import matmul
from jaxkern.linalg.devices import device_count
from jaxkern.linalg.low_rank import Basis, choose_centers, moments
from jaxkern.linalg.products import cross_gram, kernel_product
from jaxkern.linalg.regularised import System
from jaxkern.runtime.backend import staged, xp
from jaxkern.runtime.hardware import memory_limit, size_class
from jaxkern.runtime.precision import Array, is_tracing

_MOST_STORED_BYTES = 1.2e9


class Preconditioner(NamedTuple):
    """The inverse of ``Φ Φᵀ + diag(diagonal)``, for Nyström features Φ, by Woodbury's identity.

    Φ is never formed: the inverse is ``D⁻¹ - D⁻¹ C T Tᵀ Cᵀ D⁻¹``, with ``C = k(X, centers)``.
    """

    centers: Float[Array, "m d"]
    T: Float[Array, "m m"]
    diagonal: Float[Array, " n"]

    @classmethod
    def of(cls, system: System, rank: int) -> "Preconditioner":
        """For a system that carries no derivatives."""
        is_used = ~is_left_out(system)
        basis = Basis.of(system.kernel, *choose_centers(system.X, is_used, rank, seed=0))
        diagonal = _diagonal(system, basis)
        no_targets = system.X[:, :0]
        scatter = moments(basis, system.X, no_targets, 1 / diagonal, centred=False).scatter
        return cls(basis.centers, _inner_factor(basis, scatter), diagonal)

    def padded(self) -> "Preconditioner":
        """With centres and rows that have no effect, up to their size classes."""
        size, T = size_class(len(self.centers)), self.T
        T = pad_rows(pad_rows(T, size, 0).T, size, 0).T
        diagonal = pad_rows(self.diagonal, size_class(len(self.diagonal)), np.inf)
        return Preconditioner(pad_rows(self.centers, size), T, diagonal)

    def stored_cross(self, system: System) -> Float[Array, "n m"] | None:
        """C for the length of one solve, if it is small. Recomputing it is half of a step."""
        size = self.diagonal.size * len(self.centers) * self.T.dtype.itemsize
        is_small = size <= min(_MOST_STORED_BYTES, memory_limit() / 8)
        is_alone = not is_tracing() and device_count() == 1
        return _cross(system, self.centers) if is_small and is_alone else None

    def times(self, system: System, C: Array | None, R: Float[Array, "n t"]) -> Array:
        (kernel, X), (centers, T, diagonal) = system[:2], self
        scaled = R / diagonal[:, None]

        def inner(projected: Float[Array, "t m"]) -> Float[Array, "m t"]:
            return matmul(T, matmul(projected, T).T)

        if C is None:
            weights = inner(kernel_product(kernel, centers, X, scaled).T)
            explained = kernel_product(kernel, X, centers, weights)
        else:
            explained = matmul(C, inner(matmul(scaled.T, C)))
        return (R - explained) / diagonal[:, None]


@staged
def _cross(system: System, centers: Array) -> Array:
    return cross_gram(system.kernel, system.X, centers)


def is_left_out(system: System) -> Bool[Array, " n"]:
    """Rows with so much noise, as a weight of zero gives, that they do not affect the others."""
    return system.noise * xp.finfo(system.X.dtype).eps ** 1.5 > system.unit


@staged
def _diagonal(system: System, basis: Basis) -> Array:
    """The noise, plus the mean variance that the features miss."""
    stride = -(-len(system.X) // 512)
    rows = system.X[::stride]
    features = matmul(basis.whitener.T, basis.shifted(rows) + basis.shift[:, None])
    missed = xp.maximum(system.diagonal[::stride] - (features**2).sum(0), 0).mean()
    # The floor keeps rounding from making Woodbury's difference indefinite.
    floor = system.unit * len(system.X) * xp.finfo(rows.dtype).eps ** 0.7
    return xp.maximum(system.noise + xp.nan_to_num(missed), floor)


@staged
def _inner_factor(basis: Basis, scatter: Array) -> Array:
    inner = whitener(scatter + xp.eye(len(scatter), dtype=scatter.dtype))
    # An indefinite kernel has no features, which leaves the diagonal as the preconditioner.
    return xp.nan_to_num(matmul(basis.used[:, None] * basis.whitener, inner))
