"""Whether a similarity is a valid kernel on some data."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxkern.inputs import as_rows
from jaxkern.kernels.base import Kernel
from jaxkern.runtime.hardware import require_memory
from jaxkern.runtime.precision import Numbers


class PSDCheck(NamedTuple):
    """What `check_psd` found.

    Attributes:
        is_psd: Whether the matrix is symmetric, with no eigenvalue below `-tolerance`.
        eigenvalues: Of the matrix's symmetric part, in ascending order.
        tolerance: How far rounding alone can move an eigenvalue.
    """

    is_psd: bool
    is_symmetric: bool
    min_eigenvalue: float
    tolerance: float
    eigenvalues: np.ndarray

    def __repr__(self) -> str:
        return (
            f"PSDCheck(is_psd={self.is_psd}, is_symmetric={self.is_symmetric}, "
            f"min_eigenvalue={self.min_eigenvalue:.3g}, tolerance={self.tolerance:.1g})"
        )


class _Pairwise(Kernel):
    """A kernel taken pair by pair, since a matrix form may assume symmetry, or round more."""

    function: Callable[[Array, Array], Array]

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.function(x, z)


def check_psd(kernel: Kernel | Callable[[Array, Array], Array], X: Numbers) -> PSDCheck:
    """Test the Gram matrix on X. One failure refutes a kernel, but a pass holds only for X.

    Args:
        kernel: A kernel, or a JAX function of two rows.
    """
    X = as_rows(X)
    require_memory(40 * len(X) ** 2, f"The spectrum on {len(X):,} rows", "Check fewer rows.")
    K = np.asarray(_Pairwise(kernel.pair if isinstance(kernel, Kernel) else kernel)(X, X))
    # A few roundings in each entry add up to at most n times that in an eigenvalue.
    tolerance = 8 * max(len(K), 32) * float(np.finfo(K.dtype).eps) * float(np.abs(K).max())
    eigenvalues = np.linalg.eigvalsh((K.astype(np.float64) + K.T) / 2)
    is_symmetric, lowest = bool(np.abs(K - K.T).max() <= tolerance), float(eigenvalues[0])
    is_psd = is_symmetric and lowest >= -tolerance
    return PSDCheck(is_psd, is_symmetric, lowest, tolerance, eigenvalues)
