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
        i, j, matrix = X[:, 0].astype(int), Z[:, 0].astype(int), jnp.asarray(self.matrix)
        values = matrix.ravel().take(i[:, None] * matrix.shape[1] + j[None], mode="clip")
        return jnp.where(
            (i < matrix.shape[0])[:, None] & (j < matrix.shape[1])[None],
            values.astype(X.dtype),
            jnp.nan,
        )

    def gram_diagonal(self, X: Float[Array, "n 1"]) -> Float[Array, " n"]:
        return jnp.diagonal(self.matrix).take(X[:, 0].astype(np.int32)).astype(X.dtype)

    def combine(self, left: Float[Array, "n 1"], right: Float[Array, "m 1"]) -> Float[Array, "n m"]:
        # A solver's `right` is the short side, and reading along a few rows stays in cache.
        return self.gram(right, left).T
