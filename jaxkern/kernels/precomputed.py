"""A stored matrix, seen as a kernel on row numbers."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.hyperparameters import data
from jaxkern.kernels.base import Kernel
from jaxkern.precision import Numbers


class Precomputed(Kernel):
    """``matrix[x, z]``, where the one feature of a row is its number.

    Put training and query points in one matrix, and pass `Precomputed.rows(n)`, or any of
    those numbers, as X.
    """

    matrix: Numbers = data()

    @staticmethod
    def rows(count: int, dtype: Numbers = np.float64) -> np.ndarray:
        """The X that stands for the first `count` rows of the matrix."""
        return np.arange(count, dtype=dtype)[:, None]

    def pair(self, x: Float[Array, " 1"], z: Float[Array, " 1"]) -> Float[Array, ""]:
        return self.gram(x[None], z[None])[0, 0]

    def gram(self, X: Float[Array, "n 1"], Z: Float[Array, "m 1"]) -> Float[Array, "n m"]:
        # A row number past the matrix gives NaN, where indexing would clamp it.
        at = jnp.asarray(self.matrix).at[X.astype(np.int32), Z.T.astype(np.int32)]
        return at.get(mode="fill").astype(X.dtype)
