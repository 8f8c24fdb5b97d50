"""Kernel matrices and their products: from small programs on the host, and otherwise in a trace."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Float, Int

from jaxkern.inputs import pad_rows
from jaxkern.kernels import Kernel, Precomputed
from jaxkern.kernels import programs as kernel_programs
from jaxkern.linalg import programs
from jaxkern.linalg.devices import device_count, map_blocks, summed_over_devices
from jaxkern.linalg.panels import Panels
from jaxkern.linalg.tiles import TileMatrix, gram_tiles, untile
from jaxkern.params import cast
from jaxkern.runtime.backend import is_on_host, staged, xp
from jaxkern.runtime.hardware import block_rows, stream_rows, tiling
from jaxkern.runtime.lean import put, take
from jaxkern.runtime.precision import Array, Numbers, matmul, on_device, without_derivatives


def gram(kernel: Kernel, X: Numbers, Z: Numbers) -> Numbers:
    return kernel_programs.gram(kernel, X, Z) if is_on_host() else kernel.gram(X, Z)


def cross_gram(kernel: Kernel, X: Numbers, Z: Numbers) -> Numbers:
    """`gram` for many rows, with no large temporary. Their number must be a `working_size`."""
    if is_on_host():
        return kernel_programs.gram(kernel, X, Z)
    parts = X.reshape(*tiling(len(X)), -1)
    return lax.map(lambda rows: kernel.gram(rows, Z), parts).reshape(len(X), -1)


def gram_diagonal(kernel: Kernel, X: Numbers) -> Numbers:
    return kernel_programs.diagonal(kernel, X) if is_on_host() else kernel.gram_diagonal(X)


class Stored(Protocol):
    """A symmetric matrix, of which half is in memory."""

    def times(self, V: Numbers) -> Numbers: ...


def store(kernel: Kernel, X: Numbers) -> Stored:
    """The kernel's matrix on X. The number of rows must be a `working_size`."""
    return Panels.of(kernel, X, X.dtype) if is_on_host() else TileMatrix(gram_tiles(kernel.gram, X))


def precomputed(kernel: Kernel, X: Numbers) -> Precomputed:
    """The matrix on X as a kernel, without derivatives. The rows must be a size class."""
    return Precomputed(on_device(_whole(kernel, X)))


@staged
def _whole(kernel: Kernel, X: Numbers) -> Numbers:
    if is_on_host():
        return kernel_programs.gram(kernel, X)
    return lax.stop_gradient(untile(gram_tiles(cast(kernel, X.dtype).gram, X)))


def kernel_product(
    kernel: Kernel, X: Float[Array, "n d"], Z: Float[Array, "m d"], V: Float[Array, "m t"]
) -> Float[Array, "n t"]:
    """``kernel(X, Z) @ V``, a block of rows at a time, in the backward pass too."""
    if is_on_host():
        return programs.kernel_product(kernel, X, Z, V)
    # Each block prepares its columns again, so very long ones are cut too.
    parts = -(-len(Z) // block_rows(128))
    width = -(-len(Z) // parts)
    # Distances take a buffer of their own. Wide matrix products need more rows for full speed.
    size = max(block_rows(2 * width), min(X.shape[1] + V.shape[1], 512))
    centres = pad_rows(Z, parts * width).reshape(parts, width, -1)
    weights = pad_rows(V, parts * width, 0).reshape(parts, width, -1)
    return map_blocks(_rows_product, (kernel, centres, weights), size, X)


def _rows_product(terms: tuple[Kernel, Array, Array], rows: Array) -> Array:
    kernel, centres, weights = terms
    term = jax.checkpoint(lambda part: programs.times(kernel.gram(rows, part[0]), part[1]))
    if len(centres) == 1:
        return term((centres[0], weights[0]))
    return lax.map(term, (centres, weights)).sum(0)


class View(NamedTuple):
    """Rows for which ``gram(left[i], right[j])`` is a matrix's entry (i, j)."""

    gram: Callable[[Array, Array], Array]
    left: Array
    right: Array

    @classmethod
    def exact(cls, kernel: Kernel, X: Float[Array, "n d"]) -> "View":
        if is_on_host():
            entries, left, right = kernel_programs.prepare(kernel, X, len(X))
            return cls(entries, left(X), right)
        return cls(kernel.gram, X, X)

    @classmethod
    def single(cls, kernel: Kernel, X: Float[Array, "n d"]) -> "View":
        """In float32, at a third of the cost, for an iteration whose result is checked."""
        left, right = (part.astype(jnp.float32) for part in kernel.factors(X))
        return cls(cast(kernel, jnp.float32).combine, left, right)


def symmetric_product(matrix: View, V: Float[Array, "n t"]) -> Float[Array, "n t"]:
    """The matrix times V, from half of its entries, and with no reverse-mode derivative."""
    if is_on_host():
        return programs.symmetric_product(*matrix, V)
    count = -(-2 * len(V) // stream_rows())
    width = -(-len(V) // count)
    left, right, weights = (
        pad_rows(part, count * width, fill).reshape(count, width, -1)
        for part, fill in [(matrix.left, None), (matrix.right, None), (V, 0)]
    )
    parts = matrix._replace(left=left, right=right)
    product = summed_over_devices(partial(_tile_rows, device_count()), parts, weights)
    return product.reshape(-1, V.shape[1])[: len(V)]


def _tile_rows(stride: int, first: Numbers, parts: View, weights: Array) -> Array:
    """What every `stride`-th row of lower tiles adds, with its mirror image."""

    def row(step: Array, total: Array) -> Array:
        i = first + stride * step

        def add(j: Array, total: Array) -> Array:
            tile = parts.gram(take(parts.left, i), take(parts.right, j))
            down = matmul(tile, take(weights, j).astype(tile.dtype))
            across = (i != j) * matmul(take(weights, i).T.astype(tile.dtype), tile).T
            total = put(total, i, take(total, i) + down)
            return put(total, j, take(total, j) + across)

        return lax.fori_loop(0, i + 1, add, total)

    return lax.fori_loop(0, -((first - len(weights)) // stride), row, jnp.zeros_like(weights))


def cancellation(centers: Array, coef: Array, scale: Array, kernel: Kernel) -> Array:
    """How much larger the terms of a kernel product are than its results, of size `scale`."""
    return magnification(gram_diagonal(kernel, centers), coef, scale)


def magnification(diagonal: Array, coef: Array, scale: Array) -> Array:
    """`cancellation`, from the kernel's diagonal on the centres."""
    # |k(x, z)| ≤ √(k(x, x) k(z, z)), and independent rounding errors add in squares.
    diagonal, coef, scale = without_derivatives((abs(diagonal), coef, scale))
    terms = xp.linalg.norm(xp.sqrt(diagonal)[:, None] * coef, axis=0) * xp.sqrt(diagonal.mean())
    return (terms / xp.where(scale > 0, scale, xp.inf)).max()


class Subset(NamedTuple):
    """Some rows, in fixed shapes: they are the first `size` entries of the permutation `order`."""

    order: Int[Array, " n"]
    size: Int[Array, ""]

    @classmethod
    def where(cls, mask: Bool[Array, " n"]) -> "Subset":
        before = jnp.cumsum(mask, dtype=jnp.int32)
        rows = jnp.arange(len(mask), dtype=jnp.int32)
        place = jnp.where(mask, before - 1, before[-1] + rows - before)
        return cls(jnp.zeros_like(rows).at[place].set(rows, unique_indices=True), before[-1])

    def restore(self, values: Array) -> Array:
        """Values that are in this order, put back in the original one."""
        return jnp.zeros_like(values).at[self.order].set(values, unique_indices=True)


def leading_product(
    gram: Callable[[Array, Array], Array],
    X: Float[Array, "n d"],
    rows: Numbers,
    Z: Float[Array, "m d"],
    columns: Numbers,
    V: Float[Array, "m *t"],
    tile: tuple[int, int],
    *,
    skipping: bool = False,
) -> Float[Array, "n *t"]:
    """``gram(X[:rows], Z[:columns]) @ V[:columns]``, at a cost that follows those traced sizes.

    V must be zero past `columns`. The result is unspecified past `rows`.

    Args:
        gram: A kernel's bound method.
        tile: The rows of X and of Z to take at once, which must divide n and m.
        skipping: Visit and skip the unused tiles, since reverse mode needs a loop of fixed length.
    """
    height, width = tile
    blocks = X.reshape(-1, height, X.shape[1])
    terms = _Terms(
        gram, Z.reshape(-1, width, Z.shape[1]), V.reshape(-1, width, *V.shape[1:]), columns
    )
    if skipping:
        product = _skipping(
            lambda i: terms.times(take(blocks, i), skipping=True),
            rows,
            height,
            len(X),
            terms.zeros(height),
            stack=True,
        )
    else:
        product = summed_over_devices(
            partial(_every_nth_block, device_count()), terms, blocks, rows
        )
    return product.reshape(len(X), *V.shape[1:])


class _Terms(NamedTuple):
    """Centres and their weights in tiles, of which the first `used` rows count."""

    gram: Callable[[Array, Array], Array]
    centres: Array
    weights: Array
    used: Numbers

    def zeros(self, *rows: int) -> Array:
        return jnp.zeros((*rows, *self.weights.shape[2:]), self.weights.dtype)

    def times(self, block: Array, skipping: bool = False) -> Array:
        (tiles, width, _), zeros = self.centres.shape, self.zeros(len(block))

        def term(j: Array) -> Array:
            return programs.times(self.gram(block, take(self.centres, j)), take(self.weights, j))

        if skipping:
            return _skipping(term, self.used, width, tiles * width, zeros, stack=False)
        return lax.fori_loop(0, -(-self.used // width), lambda j, total: total + term(j), zeros)


def _every_nth_block(
    stride: int, first: Numbers, terms: _Terms, blocks: Array, rows: Numbers
) -> Array:
    def add(step: Array, done: Array) -> Array:
        at = first + stride * step
        return put(done, at, terms.times(take(blocks, at)))

    count = -((first + -rows // blocks.shape[1]) // stride)
    return lax.fori_loop(0, count, add, terms.zeros(*blocks.shape[:2]))


def _skipping(
    term: Callable[[Array], Array], used: Array, size: int, total: int, zeros: Array, *, stack: bool
) -> Array:
    """The stack or the sum of the terms of the blocks, which are zero past `used` rows."""
    guarded = jax.checkpoint(lambda i: lax.cond(i * size < used, term, lambda _: zeros, i))
    blocks = jnp.arange(total // size)
    if stack:
        return lax.map(guarded, blocks)
    return lax.scan(lambda so_far, i: (so_far + guarded(i), None), zeros, blocks)[0]
