"""Products with a kernel matrix that is never stored."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxkern.hardware import block_rows
from jaxkern.inputs import pad_rows
from jaxkern.kernels import Kernel
from jaxkern.linalg.devices import device_count, map_blocks, summed_over_devices
from jaxkern.precision import Numbers, matmul


def _times(K: Float[Array, "n m"], V: Float[Array, "m *t"]) -> Float[Array, "n *t"]:
    """``K @ V``, computed in the precision of K."""
    if V.size > len(V):
        return matmul(K, V.astype(K.dtype)).astype(V.dtype)
    # XLA fuses this sum with the kernel, but not a matrix product.
    return (K * V.reshape(1, -1).astype(K.dtype)).sum(1).reshape(-1, *V.shape[1:]).astype(V.dtype)


def kernel_product(
    kernel: Kernel, X: Float[Array, "n d"], Z: Float[Array, "m d"], V: Float[Array, "m t"]
) -> Float[Array, "n t"]:
    """``kernel(X, Z) @ V``, a block of rows at a time, in the backward pass too."""
    # Each block prepares its columns again, so very long ones are cut too.
    parts = -(-len(Z) // block_rows(128))
    width = -(-len(Z) // parts)
    # Wide matrix products need more rows to run at full speed.
    size = max(block_rows(width), min(X.shape[1] + V.shape[1], 256))
    centres = pad_rows(Z, parts * width).reshape(parts, width, -1)
    weights = pad_rows(V, parts * width, 0).reshape(parts, width, -1)

    def block_product(rows: Array) -> Array:
        term = jax.checkpoint(lambda part: _times(kernel.gram(rows, part[0]), part[1]))
        if parts == 1:
            return term((centres[0], weights[0]))
        return lax.map(term, (centres, weights)).sum(0)

    return map_blocks(block_product, size, X)


def cancellation(centers: Array, coef: Array, scale: Array, kernel: Kernel) -> Array:
    """How much larger the terms of a kernel product are than its results, of size `scale`."""
    # |k(x, z)| ≤ √(k(x, x) k(z, z)), and independent rounding errors add in squares.
    diagonal = jnp.abs(lax.stop_gradient(kernel.gram_diagonal(centers)))
    terms = jnp.linalg.norm(jnp.sqrt(diagonal)[:, None] * coef, axis=0) * jnp.sqrt(diagonal.mean())
    return (terms / jnp.where(scale > 0, scale, jnp.inf)).max()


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
        tile: The rows of X and of Z to take at once, which must divide n and m.
        skipping: Visit and skip the unused tiles, since reverse mode needs a loop of fixed length.
    """
    (height, width), stride = tile, device_count()
    blocks = X.reshape(-1, height, X.shape[1])
    centres, weights = Z.reshape(-1, width, Z.shape[1]), V.reshape(-1, width, *V.shape[1:])
    zeros = jnp.zeros((height, *V.shape[1:]), V.dtype)

    def term(block: Array, j: Array) -> Array:
        return _times(gram(block, centres[j]), weights[j])

    def block_product(i: Array) -> Array:
        block = blocks[i]
        if skipping:
            return _skipping(partial(term, block), columns, width, len(Z), zeros, stack=False)
        return lax.fori_loop(0, -(-columns // width), lambda j, s: s + term(block, j), zeros)

    def every_nth_block(first: Numbers) -> Array:
        def add(step: Array, done: Array) -> Array:
            return done.at[first + stride * step].set(block_product(first + stride * step))

        count = -((first + -rows // height) // stride)
        return lax.fori_loop(0, count, add, jnp.zeros((len(blocks), *zeros.shape), V.dtype))

    if skipping:
        result = _skipping(block_product, rows, height, len(X), zeros, stack=True)
    else:
        result = summed_over_devices(every_nth_block)
    return result.reshape(len(X), *V.shape[1:])


def _skipping(
    term: Callable[[Array], Array], used: Array, size: int, total: int, zeros: Array, *, stack: bool
) -> Array:
    """The stack or the sum of the terms of the blocks, which are zero past `used` rows."""
    guarded = jax.checkpoint(lambda i: lax.cond(i * size < used, term, lambda _: zeros, i))
    blocks = jnp.arange(total // size)
    if stack:
        return lax.map(guarded, blocks)
    return lax.scan(lambda so_far, i: (so_far + guarded(i), None), zeros, blocks)[0]
