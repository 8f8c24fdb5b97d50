"""SciPy's BLAS and LAPACK, on NumPy arrays in C order. A triangle is always the lower one.

Fortran sees such an array as its transpose, so nothing is copied, and most work is in place.
Products use SciPy's BLAS too, since the idle threads of NumPy's own would slow it down.
"""

import functools
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

_MIRROR_BLOCK = 256


@functools.cache
def _routine(name: str, dtype: np.dtype) -> Any:
    name = ("s" if dtype == np.float32 else "d") + name
    return getattr(blas, name, None) or getattr(lapack, name)


def _for_fortran(A: np.ndarray) -> tuple[np.ndarray, bool]:
    """A or its transpose, whichever is in Fortran's order, and whether that is the transpose."""
    return (A, False) if A.flags.f_contiguous else (A.T, True)


def _writable(C: np.ndarray) -> np.ndarray:
    """C as Fortran sees it. SciPy would silently write into a copy of any other layout."""
    assert C.flags.c_contiguous and C.flags.writeable
    return C.T


def matmul(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    if max(A.ndim, B.ndim) > 2 or not (A.size and B.size):
        return np.asarray(A @ B)
    if A.ndim == 1:
        return matmul(A[None], B)[0]
    dtype = np.result_type(A, B, np.float32)
    if B.size == len(B):
        a, is_transposed = _for_fortran(A)
        product = _routine("gemv", dtype)(1, a, B.ravel(), trans=is_transposed)
        return product.reshape(-1, *B.shape[1:])
    if len(A) == 1:
        return matmul(B.T, A[0])[None]
    (b, flips_b), (a, flips_a) = _for_fortran(B.T), _for_fortran(A.T)
    return _routine("gemm", dtype)(1, b, a, trans_a=flips_b, trans_b=flips_a).T


def add_product(C: np.ndarray, scale: float, A: np.ndarray, B: np.ndarray) -> None:
    """``C += scale A B``."""
    if C.shape[1] == 1:
        C += scale * matmul(A, B)
    elif A.size:
        (b, flips_b), (a, flips_a) = _for_fortran(B.T), _for_fortran(A.T)
        multiply = _routine("gemm", C.dtype)
        multiply(scale, b, a, 1, _writable(C), trans_a=flips_b, trans_b=flips_a, overwrite_c=True)


def add_square(C: np.ndarray, scale: float, A: np.ndarray, kept: float = 1) -> None:
    """``C = kept C + scale A Aᵀ``, in the triangle."""
    if A.size:
        a, is_transposed = _for_fortran(A)
        _routine("syrk", C.dtype)(
            scale, a, kept, _writable(C), trans=is_transposed, overwrite_c=True
        )


def add_symmetrised(C: np.ndarray, scale: float, A: np.ndarray, B: np.ndarray) -> None:
    """``C += scale (A Bᵀ + B Aᵀ) / 2``, in the triangle."""
    _routine("syr2k", C.dtype)(scale / 2, A.T, B.T, 1, _writable(C), trans=True, overwrite_c=True)


def underflow_guard(diagonal: np.ndarray) -> float:
    """A constant, far below rounding, to add to every entry before a factorisation.

    A narrow kernel's factor would otherwise decay into subnormal numbers, which are slow.
    """
    return float(np.finfo(diagonal.dtype).eps) ** 2 * max(float(diagonal.min()), 0)


def factorise(A: np.ndarray) -> np.ndarray:
    """Replace A by its Cholesky factor L, or by NaN if it is not positive definite."""
    _, failure = _routine("potrf", A.dtype)(_writable(A), overwrite_a=True)
    if failure:
        A.fill(np.nan)
    return A


def solve(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """``A⁻¹ B`` by Cholesky, or NaN if A is not positive definite. This overwrites A."""
    _, solution, failure = _routine("posv", A.dtype)(A.T, B, overwrite_a=True)
    return solution * np.nan if failure else solution


def invert(L: np.ndarray) -> np.ndarray:
    """Replace L by ``L⁻¹``, or by NaN if it is singular."""
    _, failure = _routine("trtri", L.dtype)(_writable(L), overwrite_c=True)
    if failure:
        L.fill(np.nan)
    return L


def square(V: np.ndarray) -> np.ndarray:
    """Replace the triangular V by the triangle of ``Vᵀ V``."""
    _routine("lauum", V.dtype)(_writable(V), overwrite_c=True)
    return V


def mirror(A: np.ndarray) -> np.ndarray:
    """Complete a symmetric matrix whose upper triangle is zero."""
    for start in range(0, len(A), _MIRROR_BLOCK):
        rows = slice(start, start + _MIRROR_BLOCK)
        A[:start, rows] = A[rows, :start].T
        A[rows, rows] += np.tril(A[rows, rows], -1).T
    return A


def solve_lower(L: np.ndarray, B: np.ndarray, transposed: bool) -> np.ndarray:
    """``L⁻¹ B``, or if `transposed` ``L⁻ᵀ B``, in the memory of B, which must be contiguous."""
    if B.shape[1] == 1:
        x = _routine("trsv", L.dtype)(L.T, B[:, 0], trans=not transposed, overwrite_x=True)
        return x[:, None]
    solve = _routine("trsm", L.dtype)
    if B.flags.f_contiguous:
        return solve(1, L.T, B, trans_a=not transposed, overwrite_b=True)
    return solve(1, L.T, _writable(B), side=True, trans_a=transposed, overwrite_b=True).T


def lower_times(L: np.ndarray, B: np.ndarray) -> np.ndarray:
    """``L B``, for a triangular L."""
    if B.flags.f_contiguous:
        return _routine("trmm", L.dtype)(1, L.T, B, trans_a=True)  # type: ignore[no-any-return]
    return _routine("trmm", L.dtype)(1, L.T, B.T, side=True).T


def apply_transpose(U: np.ndarray, B: np.ndarray) -> None:
    """``B = Uᵀ B``, for the transpose U of a triangle."""
    multiply = _routine("trmm", U.dtype)
    multiply(1, U.T, _writable(B), side=True, lower=True, trans_a=True, overwrite_b=True)


def times_square(V: np.ndarray, B: np.ndarray) -> np.ndarray:
    """``Vᵀ V B``, for a triangular V."""
    multiply = _routine("trmm", V.dtype)
    return multiply(1, V.T, multiply(1, V.T, B, trans_a=True), overwrite_b=True)
