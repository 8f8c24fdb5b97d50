"""Kernel products and pullbacks on concrete rows, from compiled programs of fixed shapes.

An objective states its derivative as a cotangent W for the kernel matrix. The pullback of one
tile turns that into the derivative of ``Σ W ∘ K`` in each hyperparameter of any kernel.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxkern.inputs import blocks, pad_rows
from jaxkern.kernels import Kernel
from jaxkern.kernels.prepared import Entries
from jaxkern.kernels.programs import (
    is_slow,
    map_tiles,
    on_cores,
    prepare,
    shared_blocks,
    side_for,
    tile,
)
from jaxkern.params import cast, hyperparameters, replace
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import is_wide, product_shape, tile_side
from jaxkern.runtime.precision import Numbers, aligned, as_numpy, matmul, on_device

Names: TypeAlias = tuple[str, ...]
"""The hyperparameters to differentiate. A fixed one need have no derivative."""
Slopes: TypeAlias = dict[str, np.ndarray]
"""The derivative in each hyperparameter, by name."""

# A product of so few kernel values gains less from a program of its own than that takes to compile.
_FEW_VALUES = 2**21
_MANY_TARGETS = 50


def times(K: Float[Array, "n m"], V: Float[Array, "m *t"]) -> Float[Array, "n *t"]:
    """``K @ V`` inside a program, computed in the precision of K."""
    if V.size > len(V):
        return matmul(K, V.astype(K.dtype)).astype(V.dtype)
    # XLA fuses this sum with the kernel, but not a matrix product.
    return (K * V.reshape(1, -1).astype(K.dtype)).sum(1).reshape(-1, *V.shape[1:]).astype(V.dtype)


def kernel_product(kernel: Kernel, X: np.ndarray, Z: np.ndarray, V: np.ndarray) -> np.ndarray:
    """``kernel(X, Z) @ V``, for a matrix V."""
    # Many targets on few centres, such as one class's, would multiply mostly padding.
    is_thin = V.shape[1] >= _MANY_TARGETS and len(Z) <= 128
    height, width = product_shape(len(X), len(Z), is_thin or is_slow(kernel, X))
    product = _product
    if V.shape[1] > 1 and not is_thin and height > 128 and len(X) * len(Z) <= _FEW_VALUES:
        height, width, product = 512, 512, _tile_product
    entries, left, right = prepare(kernel, Z, len(X))
    pairs = zip(shared_blocks(right, width, len(X) > height), blocks(V, width, 0), strict=True)
    terms = [(z, v) for (_, z), (_, v) in pairs]

    def of_rows(block: tuple[slice, np.ndarray]) -> np.ndarray:
        rows = left(block[1])
        parts = [product(entries, rows, *term) for term in terms]
        return functools.reduce(np.add, map(as_numpy, parts))

    return np.concatenate(on_cores(of_rows, blocks(X, height)))[: len(X)]


def symmetric_product(
    entries: Entries, left: np.ndarray, right: np.ndarray, V: np.ndarray
) -> np.ndarray:
    """``entries(left, right) @ V`` for a symmetric matrix, from half of it."""
    side, entries = tile_side(len(V), True), on_device(entries)
    x, z = ([part for _, part in blocks(rows, side)] for rows in (left, right))
    v = [part for _, part in blocks(V, side, 0)]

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


def pullback(kernel: Kernel, names: Names, X: np.ndarray, W: np.ndarray) -> Slopes:
    """The slopes of ``Σ W ∘ kernel(X)``, from the lower triangle of a symmetric W."""
    side = side_for(kernel, X)

    def cotangent(rows: slice, columns: slice) -> np.ndarray:
        block, padded = W[rows, columns], aligned((side, side), X.dtype)
        padded.fill(0)
        own = padded[: len(block), : block.shape[1]]
        # An entry below the diagonal stands for its mirror image too.
        if rows == columns:
            np.multiply(block, 2, out=own, where=_lower_triangle(side)[: len(own), : len(own)])
            np.fill_diagonal(own, block.diagonal())
        else:
            np.multiply(block, 2, out=own)
        return padded

    return _over_tiles(cotangent, kernel, names, X, None, side)


def low_rank_pullback(
    kernel: Kernel,
    names: Names,
    X: np.ndarray,
    Z: np.ndarray | None,
    left: np.ndarray,
    right: np.ndarray,
) -> Slopes:
    """The slopes of ``Σ (left rightᵀ) ∘ kernel(X, Z)``, where no Z stands for X."""
    side = side_for(kernel, X, X if Z is None else Z)
    if Z is None:  # Each lower tile takes on its mirror image.
        left, right = np.hstack([left, right]), np.hstack([right, left])

    def cotangent(rows: slice, columns: slice) -> Array:
        share = 0.5 if Z is None and rows == columns else 1
        factors = (pad_rows(part, side, 0) for part in (share * left[rows], right[columns]))
        return _outer(*(part.astype(X.dtype, copy=False) for part in factors))

    return _over_tiles(cotangent, kernel, names, X, Z, side)


def _over_tiles(
    cotangent: Callable[[slice, slice], Numbers],
    kernel: Kernel,
    names: Names,
    X: np.ndarray,
    Z: np.ndarray | None,
    side: int,
) -> Slopes:
    if not names:
        return {}
    kernel = on_device(kernel)

    def of_tile(rows: slice, columns: slice, x: Array, z: Array) -> Slopes:
        return jax.tree.map(as_numpy, _pullback(kernel, names, x, z, cotangent(rows, columns)))

    return added(*map_tiles(of_tile, X, X if Z is None else Z, side, is_lower=Z is None))


def diagonal_pullback(kernel: Kernel, names: Names, X: np.ndarray, weight: np.ndarray) -> Slopes:
    """The slopes of ``Σ weightᵢ kernel(xᵢ, xᵢ)``."""
    return row_pullback(_diagonal, kernel, names, X, weight)


def row_pullback(
    function: Callable[[Any, Array], Array],
    kernel: Any,
    names: Names,
    X: np.ndarray,
    weight: np.ndarray,
) -> Slopes:
    """The slopes of ``weight · function(kernel, X)``, for a function with a value for each row."""
    side = side_for(kernel, X)
    pairs = zip(blocks(X, side), blocks(weight, side, 0), strict=True)
    found = [_row_pullback(function, kernel, names, x, w) for (_, x), (_, w) in pairs]
    return added(*jax.tree.map(as_numpy, found))


def added(*parts: Slopes) -> Slopes:
    total: Slopes = {}
    for part in parts:
        total |= {name: total.get(name, 0) + slope for name, slope in part.items()}
    return total


@functools.cache
def _lower_triangle(side: int) -> np.ndarray:
    return np.tri(side, dtype=bool)


@compiled
def _product(entries: Entries, X: Array, Z: Array, V: Array) -> Array:
    if len(X) <= 512 or is_wide(X.shape[1] + V.shape[1]):
        return times(entries(X, Z), V)
    parts = X.reshape(-1, 128, X.shape[1])  # Whose kernel values stay in cache.
    return jax.lax.map(lambda rows: times(entries(rows, Z), V), parts).reshape(len(X), -1)


def _tile_product(entries: Entries, X: Array, Z: Array, V: Array) -> Array:
    """As `_product`, from the tile's program and one that is trivial to compile."""
    return _times(tile(entries, X, Z), V)


_times = compiled(times)


@compiled
def _outer(left: Array, right: Array) -> Array:
    return matmul(left, right.T)


@compiled
def _both_products(
    entries: Entries, X: Array, Z: Array, of_Z: Array, of_X: Array
) -> tuple[Array, Array]:
    K = entries(X, Z)
    if of_X.shape[1] == 1:
        across = (K * of_X.astype(K.dtype)).sum(0)[:, None]
    else:
        across = matmul(of_X.T.astype(K.dtype), K).T
    return times(K, of_Z), across.astype(of_X.dtype)


def weighted_slopes(
    function: Callable[..., Array], kernel: Kernel, names: Names, weight: Array, *arrays: Array
) -> tuple[Any, ...]:
    """In a program, those of ``Σ weight ∘ function(kernel, *arrays)``: by name, then by array."""

    def total(values: Slopes, *arrays: Array) -> Array:
        return (weight * function(cast(replace(kernel, values), weight.dtype), *arrays)).sum()

    found = hyperparameters(kernel)
    values = {name: found[name].value for name in names}
    return jax.grad(total, tuple(range(1 + len(arrays))))(values, *arrays)


def _diagonal(kernel: Kernel, X: Array) -> Array:
    return kernel.gram_diagonal(X)


@compiled
def _pullback(kernel: Kernel, names: Names, X: Array, Z: Array, W: Array) -> Slopes:
    return weighted_slopes(lambda kernel: kernel.gram(X, Z), kernel, names, W)[0]


@compiled
def _row_pullback(
    function: Callable[[Kernel, Array], Array],
    kernel: Kernel,
    names: Names,
    X: Array,
    weight: Array,
) -> Slopes:
    return weighted_slopes(lambda kernel: function(kernel, X), kernel, names, weight)[0]
