"""A kernel on sparse rows, which are never made dense."""

import functools
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import sparse
from sklearn.utils.extmath import row_norms, safe_sparse_dot

from jaxkern.hardware import size_class
from jaxkern.hyperparameters import data
from jaxkern.inputs import pad_rows
from jaxkern.kernels import Kernel
from jaxkern.kernels.dot_product import DotProduct
from jaxkern.kernels.stationary import Stationary
from jaxkern.precision import Numbers, matmul, on_numpy

# Up to here, a dense matrix product is faster than a sparse one, and the copy is small.
_FEW_FEATURES = 512
_COMMON_FEATURES = 128


def stays_sparse(kernel: Kernel, X: Any) -> bool:
    """Whether X is wide and sparse, and the kernel needs only its inner products."""
    if not sparse.issparse(X) or X.shape[1] <= _FEW_FEATURES:
        return False
    return type(kernel).gram in (Stationary.gram, DotProduct.gram) and np.ndim(kernel.gamma) == 0  # type: ignore[attr-defined]


class OnSparse(Kernel):
    """`kernel` on the rows of a CSR matrix, where the one feature of a row is its number.

    The most common columns cause most of a sparse product's work, so those are kept dense.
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
        norms, rows = row_norms(X, squared=True), size_class(X.shape[0])
        counts = np.bincount(X.indices, minlength=X.shape[1])
        columns = np.argpartition(-counts, _COMMON_FEATURES)[:_COMMON_FEATURES]
        common = X[:, columns].toarray()
        X.data[np.isin(X.indices, columns)] = 0
        X.eliminate_zeros()
        # Padding lets matrices of similar sizes share compiled code.
        room = 1 << X.nnz.bit_length()
        csr = pad_rows(X.data, room, 0), pad_rows(X.indices, room, 0), pad_rows(X.indptr, rows + 1)
        return cls(kernel, csr, pad_rows(common, rows), pad_rows(norms, rows), features=X.shape[1])

    def pair(self, x: Float[Array, " 1"], z: Float[Array, " 1"]) -> Float[Array, ""]:
        return self.gram(x[None], z[None])[0, 0]

    def gram(self, X: Float[Array, "n 1"], Z: Float[Array, "m 1"]) -> Float[Array, "n m"]:
        i, j = X[:, 0].astype(np.int32), Z[:, 0].astype(np.int32)
        product = functools.partial(_inner_products, self.features)
        rare = on_numpy(product, (len(i), len(j)), X.dtype, *self.csr, i, j)
        common, norms = jnp.asarray(self.common, X.dtype), jnp.asarray(self.squared_norms, X.dtype)
        inner = rare + matmul(common[i], common[j].T)
        return self._profile(inner, norms[i][:, None], norms[j][None])

    def gram_diagonal(self, X: Float[Array, "n 1"]) -> Float[Array, " n"]:
        norms = jnp.asarray(self.squared_norms, X.dtype)[X[:, 0].astype(np.int32)]
        return self._profile(norms, norms, norms)

    def _profile(self, inner: Array, x_norm: Array, z_norm: Array) -> Array:
        if isinstance(self.kernel, Stationary):
            inner = jnp.maximum(x_norm + z_norm - 2 * inner, 0)
        return self.kernel.profile(self.kernel.gamma * inner)


def _inner_products(features: int, *arrays: np.ndarray) -> np.ndarray:
    values, indices, indptr, i, j = arrays
    size = indptr[-1]
    X = sparse.csr_array((values[:size], indices[:size], indptr), (len(indptr) - 1, features))
    return np.asarray(safe_sparse_dot(X[i], X[j].T.tocsr(), dense_output=True))
