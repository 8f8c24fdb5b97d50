"""Second-order sequential minimal optimisation on one block of the dual.

XLA compiles this loop into one function only while its body has no sort, matrix product or
long reduction. That makes a step take under a microsecond.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkern.runtime.lean import take
from jaxkern.runtime.precision import Numbers


class Block(NamedTuple):
    """Maximise ``slope·x - ½ scale xᵀ K x`` over ``low ≤ x ≤ high`` with Σx = 0, from x = 0.

    Attributes:
        slope: In units where the gap runs from zero to one.
        enough: The gap at which to stop.
    """

    slope: Numbers
    low: Numbers
    high: Numbers
    scale: Numbers
    enough: Numbers
    max_steps: Numbers

    @classmethod
    def in_row(cls, row: Numbers) -> "Block":
        """The parts of a block that is laid out along the last axis of one array."""
        size = row.shape[-1] // 3 - 1
        vectors = (row[..., at * size : (at + 1) * size] for at in range(3))
        return cls(*vectors, *(row[..., 3 * size + at] for at in range(3)))


def _folded_max(keys: Array) -> Array:
    """Elementwise halving vectorises on a CPU, where a reduction takes one element at a time."""
    while len(keys) > 16:
        keys = jnp.maximum(keys[: len(keys) // 2], keys[len(keys) // 2 :])
    return keys.max()


def _bits(values: Array) -> Array:
    """Floats that are not negative have the same order as their bits."""
    return lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)


def packed(values: Array) -> Array:
    """Keys for a near argmax along the first axis, which is slow on a CPU where a max is fast.

    The index rides in the lowest bits, and so blurs only values that are nearly equal.
    """
    bits = _bits(values)
    return bits - index_of(bits, len(values)) + lax.broadcasted_iota(jnp.int32, values.shape, 0)


def index_of(keys: Array, length: int) -> Array:
    return keys & ((1 << (length - 1).bit_length()) - 1)


def _near_argmax(values: Array) -> Array:
    return index_of(_folded_max(packed(values)), len(values))


def smo(K: Float[Array, "q q"], row: Float[Array, " 3*q+3"]) -> Float[Array, " q+1"]:
    """The solution of `Block.in_row(row)`, followed by the number of steps taken.

    Each array that enters or leaves the loop would be one more kernel to compile.
    """
    diagonal = K.reshape(-1)[:: len(K) + 1]
    # The floor serves equal rows, and kernels that are not positive semi-definite.
    floor = 4 * float(jnp.finfo(K.dtype).eps)

    def step(state: Any) -> Any:
        (a, f, steps, _), (_, low, high, scale, *_) = state, Block.in_row(row)
        index = lax.iota(jnp.int32, len(K))
        i = _near_argmax(jnp.where(a < high, jnp.maximum(f + 2, 1e-3), 0))
        gain = jnp.where(a > low, jnp.maximum(take(f, i) - f, 0), 0)
        curvature = jnp.maximum(scale * (take(diagonal, i) + diagonal - 2 * take(K, i)), floor)
        j = _near_argmax(gain * gain / curvature)
        room = jnp.minimum(take(high, i) - take(a, i), take(a, j) - take(low, j))
        length = jnp.minimum(take(gain, j) / take(curvature, j), room)
        a = a + jnp.where(index == i, length, 0) - jnp.where(index == j, length, 0)
        f = f - length * scale * (take(K, i) - take(K, j))
        return a, f, steps + 1, lax.bitcast_convert_type(_folded_max(_bits(gain)), jnp.float32)

    def unfinished(state: Any) -> Array:
        block = Block.in_row(row)
        return (state[2] < block.max_steps) & (state[3] > block.enough)

    slope = row[: len(K)]
    start = jnp.zeros_like(slope), slope, np.zeros((), K.dtype), np.float32(np.inf)
    change, _, steps, _ = lax.while_loop(unfinished, step, start)
    return jnp.append(change, steps[None])
