"""A kernel on sparse rows, which are never made dense."""

import functools
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from scipy import sparse
from sklearn.utils.extmath import row_norms, safe_sparse_dot

from jaxkern.inputs import pad_rows
from jaxkern.kernels import Kernel, Precomputed
from jaxkern.kernels.distances import reach, squared_distances
from jaxkern.kernels.dot_product import DotProduct
from jaxkern.kernels.stationary import Stationary
from jaxkern.params import data
from jaxkern.runtime.hardware import size_class
from jaxkern.runtime.precision import Numbers, matmul, on_numpy

# Up to here, a dense matrix product is faster than a sparse one, and the copy is small.
_FEW_FEATURES = 512
_COMMON_FEATURES = 128


def is_wide_and_sparse(X: Any) -> bool:
    return bool(sparse.issparse(X) and X.shape[1] > _FEW_FEATURES)


def stays_sparse(kernel: Kernel, X: Any) -> bool:
    """Whether X is wide and sparse, and the kernel needs only inner products or distances."""
    if not is_wide_and_sparse(X):
        return False
    return type(kernel).gram in (Stationary.gram, DotProduct.gram) and np.ndim(kernel.gamma) == 0  # type: ignore[attr-defined]


class OnSparse(Kernel):
    """`kernel` on the rows of a CSR matrix, where the one feature of a row is its number.

    The most common columns cause most of a sparse product's work, so those are kept dense.
    `squared_norms` are those of the other columns.
    """

    kernel: Stationary | DotProduct
    csr: tuple[Numbers, Numbers, Numbers] = data()
    common: Numbers = data()
    squared_norms: Numbers = data()
    features: int = eqx.field(static=True, kw_only=True)

    is_slow: ClassVar[bool] = True

    @classmethod
    def of(cls, kernel: Any, X: Any) -> "OnSparse":
        X = sparse.csr_array(X, copy=True)
        X.sum_duplicates()
        counts = np.bincount(X.indices, minlength=X.shape[1])
        columns = np.argsort(-counts, kind="stable")[:_COMMON_FEATURES]
        common = X[:, columns].toarray()
        X.data[np.isin(X.indices, columns)] = 0
        X.eliminate_zeros()
        norms, rows = row_norms(X, squared=True), size_class(X.shape[0])
        # Padding lets matrices of similar sizes share compiled code.
        room = 1 << X.nnz.bit_length()
        csr = pad_rows(X.data, room, 0), pad_rows(X.indices, room, 0), pad_rows(X.indptr, rows + 1)
        return cls(kernel, csr, pad_rows(common, rows), pad_rows(norms, rows), features=X.shape[1])

    def pair(self, x: Float[Array, " 1"], z: Float[Array, " 1"]) -> Float[Array, ""]:
        return self.gram(x[None], z[None])[0, 0]

    def gram(self, X: Float[Array, "n 1"], Z: Float[Array, "m 1"]) -> Float[Array, "n m"]:
        i, j = X[:, 0].astype(np.int32), Z[:, 0].astype(np.int32)
        common, gamma = jnp.asarray(self.common, X.dtype), self.kernel.gamma
        shape = len(i), len(j)
        if isinstance(self.kernel, DotProduct):
            product = functools.partial(_inner_products, self.features)
            rare = on_numpy(product, shape, X.dtype, *self.csr, i, j)
            return self.kernel.profile(gamma * (rare + matmul(common[i], common[j].T)))
        distances = functools.partial(_squared_distances, self.features)
        sizes = self.squared_norms, jnp.reshape(lax.stop_gradient(gamma), 1)
        rare = on_numpy(distances, shape, X.dtype, *sizes, *self.csr, i, j)
        return self.kernel.profile(gamma * rare + squared_distances(common[i], common[j], gamma))

    def gram_diagonal(self, X: Float[Array, "n 1"]) -> Float[Array, " n"]:
        if isinstance(self.kernel, Stationary):
            return self.kernel.profile(jnp.zeros(len(X), X.dtype))
        i = X[:, 0].astype(np.int32)
        common, rare = (jnp.asarray(part, X.dtype)[i] for part in (self.common, self.squared_norms))
        return self.kernel.profile(self.kernel.gamma * (rare + (common * common).sum(1)))


def on_both(kernel: Kernel, X: Any, Z: Any) -> tuple[OnSparse, np.ndarray, np.ndarray]:
    """The kernel on the rows of two matrices, and the numbers that stand for each."""
    both = sparse.vstack([sparse.csr_array(X), sparse.csr_array(Z)])
    numbers = Precomputed.rows(both.shape[0], X.dtype)
    return OnSparse.of(kernel, both), numbers[: X.shape[0]], numbers[X.shape[0] :]


def _rows(features: int, *arrays: np.ndarray) -> tuple[Any, Any]:
    values, indices, indptr, i, j = arrays
    size = indptr[-1]
    X = sparse.csr_array((values[:size], indices[:size], indptr), (len(indptr) - 1, features))
    return X[i], X[j]


def _inner_products(features: int, *arrays: np.ndarray) -> np.ndarray:
    X, Z = _rows(features, *arrays)
    return np.asarray(safe_sparse_dot(X, Z.T.tocsr(), dense_output=True))


def _squared_distances(
    features: int, norms: np.ndarray, gamma: np.ndarray, *arrays: np.ndarray
) -> np.ndarray:
    """From inner products, except for pairs that are far out and close to each other."""
    (X, Z), (i, j) = _rows(features, *arrays), arrays[-2:]
    distances = np.asarray(safe_sparse_dot(-2 * X, Z.T.tocsr(), dense_output=True))
    distances += norms[i][:, None]
    distances += norms[j]
    limit = reach(norms.dtype)
    for row in np.flatnonzero(gamma * norms[i] > limit):
        if len(close := np.flatnonzero(limit * distances[row] < norms[i[row]])):
            distances[row, close] = row_norms(X[np.full(len(close), row)] - Z[close], squared=True)
    return np.maximum(distances, 0, out=distances)
