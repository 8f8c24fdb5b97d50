"""The derivative of an objective on the host, from its cotangent for ``K + diag(noise)``."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxkern.kernels import Kernel
from jaxkern.linalg.programs import Names, Slopes, low_rank_pullback, pullback


class SystemSlopes(NamedTuple):
    """An objective's derivatives in the kernel's hyperparameters, each noise and each target.

    Attributes:
        kernel: Finds them for some names.
        centers: Those in the centres, for an objective that has some of its own.
    """

    kernel: Callable[[Names], Slopes]
    noise: np.ndarray
    targets: np.ndarray
    centers: np.ndarray | None = None

    @classmethod
    def of(
        cls, kernel: Kernel, X: np.ndarray, W: np.ndarray, targets: np.ndarray
    ) -> "SystemSlopes":
        """From the lower triangle of a symmetric cotangent W."""
        return cls(lambda names: pullback(kernel, names, X, W), W.diagonal().copy(), targets)

    @classmethod
    def of_product(
        cls, kernel: Kernel, X: np.ndarray, left: np.ndarray, right: np.ndarray, targets: np.ndarray
    ) -> "SystemSlopes":
        """From the cotangent ``left rightᵀ``."""

        def of_kernel(names: Names) -> Slopes:
            return low_rank_pullback(kernel, names, X, None, left, right)

        return cls(of_kernel, (left * right).sum(1), targets)


Pullback: TypeAlias = Callable[[np.ndarray], SystemSlopes]
"""From the cotangent of a result. It reuses the result's memory, and so may be called only once."""
