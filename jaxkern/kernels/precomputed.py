"""A stored matrix, seen as a kernel on row numbers."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxkern.kernels.base import Kernel
from jaxkern.params import data
from jaxkern.runtime.precision import Numbers


class Precomputed(Kernel):
    """``matrix[x, z]``, where the one feature of a row is its number.

    Put training and query points in one matrix, and pass `Precomputed.rows(n)`, or any of
    those numbers, as X.
    """

    matrix: Numbers = data()

    domain: ClassVar[str] = (
        "Precomputed needs a finite matrix, and X must hold its row numbers: "
        "whole numbers from 0 to its last row."
    )

    def __check_init__(self) -> None:
        if np.ndim(self.matrix) != 2:
            raise ValueError(f"matrix must have two dimensions, not shape {np.shape(self.matrix)}.")

    @staticmethod
    def rows(count: int, dtype: Numbers = np.float64) -> np.ndarray:
        """The X that stands for the first `count` rows of the matrix."""
        return np.arange(count, dtype=dtype)[:, None]

    def pair(self, x: Float[Array, " 1"], z: Float[Array, " 1"]) -> Float[Array, ""]:
        return self.gram(x[None], z[None])[0, 0]

    def gram(self, X: Float[Array, "n 1"], Z: Float[Array, "m 1"]) -> Float[Array, "n m"]:
        matrix = jnp.asarray(self.matrix)
        (i, is_row), (j, is_column) = map(_numbers, (X, Z), matrix.shape)
        values = matrix.ravel().take(i[:, None] * matrix.shape[1] + j[None], mode="clip")
        return jnp.where(is_row[:, None] & is_column[None], values.astype(X.dtype), jnp.nan)

    def gram_diagonal(self, X: Float[Array, "n 1"]) -> Float[Array, " n"]:
        diagonal = jnp.diagonal(jnp.asarray(self.matrix))
        i, is_row = _numbers(X, len(diagonal))
        return jnp.where(is_row, diagonal.take(i, mode="clip").astype(X.dtype), jnp.nan)

    def combine(self, left: Float[Array, "n 1"], right: Float[Array, "m 1"]) -> Float[Array, "n m"]:
        # A solver's `right` is the short side, and reading along a few rows stays in cache.
        return self.gram(right, left).T


def _numbers(X: Array, count: int) -> tuple[Int[Array, " n"], Bool[Array, " n"]]:
    """X as indices, and whether each is one of `count`."""
    if X.shape[1] != 1:
        raise ValueError(
            f"With Precomputed, X is one column of row numbers, but it has {X.shape[1]} columns. "
            "The matrix goes in the kernel: pass Precomputed.rows(n) as X."
        )
    numbers = X[:, 0].astype(int)
    return numbers, (numbers == X[:, 0]) & (numbers >= 0) & (numbers < count)
