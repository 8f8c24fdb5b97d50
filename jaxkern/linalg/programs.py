"""Kernel products and pullbacks on concrete rows, from compiled programs of fixed shapes.

An objective states its derivative as a cotangent W for the kernel matrix. The pullback of one
tile turns that into the derivative of ``Σ W ∘ K`` in each hyperparameter of any kernel.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxkern.inputs import blocks
from jaxkern.kernels import Kernel
from jaxkern.kernels.programs import gram, map_tiles, on_cores, shared_blocks, side_for
from jaxkern.linalg import lapack
from jaxkern.params import cast, hyperparameters, replace
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import is_wide, product_shape, tile_side
from jaxkern.runtime.precision import as_numpy, matmul, on_device

Slopes: TypeAlias = dict[str, np.ndarray]
"""The derivative in each hyperparameter, by name."""
Cotangent: TypeAlias = Callable[[slice, slice], np.ndarray]
"""The block of W on some rows and columns."""

# A product of so few kernel values gains less from a program of its own than that takes to compile.
_FEW_VALUES = 2**21


def times(K: Float[Array, "n m"], V: Float[Array, "m *t"]) -> Float[Array, "n *t"]:
    """``K @ V`` inside a program, computed in the precision of K."""
    if V.size > len(V):
        return matmul(K, V.astype(K.dtype)).astype(V.dtype)
    # XLA fuses this sum with the kernel, but not a matrix product.
    return (K * V.reshape(1, -1).astype(K.dtype)).sum(1).reshape(-1, *V.shape[1:]).astype(V.dtype)


def kernel_product(kernel: Kernel, X: np.ndarray, Z: np.ndarray, V: np.ndarray) -> np.ndarray:
    """``kernel(X, Z) @ V``, for a matrix V."""
    height, width = product_shape(len(X), len(Z))
    if V.shape[1] > 1 and height > 128 and len(X) * len(Z) <= _FEW_VALUES:
        return lapack.matmul(gram(kernel, X, Z), V)
    kernel = on_device(kernel)
    pairs = zip(shared_blocks(Z, width, len(X) > height), blocks(V, width, 0), strict=True)
    terms = [(z, v) for (_, z), (_, v) in pairs]

    def of_rows(block: tuple[slice, Array]) -> np.ndarray:
        parts = [_product(kernel, block[1], *term) for term in terms]
        return functools.reduce(np.add, map(as_numpy, parts))

    return np.concatenate(on_cores(of_rows, blocks(X, height)))[: len(X)]


def symmetric_product(
    entries: Callable[[Array, Array], Array], left: np.ndarray, right: np.ndarray, V: np.ndarray
) -> np.ndarray:
    """``entries(left, right) @ V`` for a symmetric matrix, from half of it.

    Args:
        entries: A kernel's bound method.
    """
    side, entries = tile_side(len(V), True), on_device(entries)
    parts = [
        [part for _, part in blocks(*cut)] for cut in [(left, side), (right, side), (V, side, 0)]
    ]
    x, z, v = parts

    def of_rows(i: int) -> np.ndarray:
        """What a row of lower tiles adds, with its mirror image."""
        found = [_both_products(entries, x[i], z[j], v[j], v[i]) for j in range(i + 1)]
        down = functools.reduce(np.add, (as_numpy(pair[0]) for pair in found))
        return np.concatenate([*(as_numpy(pair[1]) for pair in found[:-1]), down])

    total = np.zeros((len(v) * side, V.shape[1]), V.dtype)
    # In batches, since each row's share is as long as the result.
    for batch in np.array_split(np.arange(len(v))[::-1], -(-len(v) // 32)):
        for share in on_cores(of_rows, batch.tolist()):
            total[: len(share)] += share
    return total[: len(V)]


def pullback(kernel: Kernel, X: np.ndarray, Z: np.ndarray | None, W: Cotangent) -> Slopes:
    """The slopes of ``Σ W ∘ kernel(X, Z)``.

    With no Z, W is symmetric, and only its lower triangle is read.
    """
    if not hyperparameters(kernel):
        return {}
    side, kernel = side_for(kernel, X, X if Z is None else Z), on_device(kernel)

    def of_tile(rows: slice, columns: slice, x: Array, z: Array) -> Slopes:
        block, padded = W(rows, columns), _aligned_zeros(side, X.dtype)
        own = padded[: len(block), : block.shape[1]]
        if Z is None and rows == columns:
            np.copyto(own, block, where=_lower_triangle(side)[: len(block), : len(block)])
            np.fill_diagonal(own, block.diagonal() / 2)
        else:
            own[:] = block
        return jax.tree.map(as_numpy, _pullback(kernel, x, z, padded))  # type: ignore[no-any-return]

    total = added(*map_tiles(of_tile, X, Z, side))
    return total if Z is not None else added(total, total)  # The mirror image adds as much.


def outer(left: np.ndarray, right: np.ndarray) -> Cotangent:
    """The cotangent ``left rightᵀ``, which is never whole in memory."""
    return lambda rows, columns: lapack.matmul(left[rows], right[columns].T)


def row_pullback(
    function: Callable[[Kernel, Array], Array], kernel: Kernel, X: np.ndarray, weight: np.ndarray
) -> Slopes:
    """The slopes of ``weight · function(kernel, X)``, for a function with a value for each row."""
    side = side_for(kernel, X)
    pairs = zip(blocks(X, side), blocks(weight, side, 0), strict=True)
    found = [_row_pullback(function, kernel, x, w) for (_, x), (_, w) in pairs]
    return added(*jax.tree.map(as_numpy, found))


def added(*parts: Slopes) -> Slopes:
    total: Slopes = {}
    for part in parts:
        total |= {name: total.get(name, 0) + slope for name, slope in part.items()}
    return total


def _aligned_zeros(side: int, dtype: np.dtype) -> np.ndarray:
    """A square that starts on a cache line, which XLA reads without a copy."""
    size = side * side * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(side, side)


@functools.cache
def _lower_triangle(side: int) -> np.ndarray:
    return np.tri(side, dtype=bool)


@compiled
def _product(kernel: Kernel, X: Array, Z: Array, V: Array) -> Array:
    kernel = cast(kernel, X.dtype)
    if len(X) <= 512 or is_wide(X.shape[1] + V.shape[1]):
        return times(kernel.gram(X, Z), V)
    parts = X.reshape(-1, 128, X.shape[1])  # Whose kernel values stay in cache.
    return jax.lax.map(lambda rows: times(kernel.gram(rows, Z), V), parts).reshape(len(X), -1)


@compiled
def _both_products(
    entries: Callable[[Array, Array], Array], X: Array, Z: Array, of_Z: Array, of_X: Array
) -> tuple[Array, Array]:
    tile = entries(X, Z)
    if of_X.shape[1] == 1:
        across = (tile * of_X.astype(tile.dtype)).sum(0)[:, None]
    else:
        across = matmul(of_X.T.astype(tile.dtype), tile).T
    return times(tile, of_Z), across.astype(of_X.dtype)


def _slopes(function: Callable[[Kernel], Array], kernel: Kernel, weight: Array) -> Slopes:
    def total(values: Slopes) -> Array:
        return (weight * function(cast(replace(kernel, values), weight.dtype))).sum()

    return jax.grad(total)({name: one.value for name, one in hyperparameters(kernel).items()})  # type: ignore[no-any-return]


@compiled
def _pullback(kernel: Kernel, X: Array, Z: Array, W: Array) -> Slopes:
    return _slopes(lambda kernel: kernel.gram(X, Z), kernel, W)


@compiled
def _row_pullback(
    function: Callable[[Kernel, Array], Array], kernel: Kernel, X: Array, weight: Array
) -> Slopes:
    return _slopes(lambda kernel: function(kernel, X), kernel, weight)
