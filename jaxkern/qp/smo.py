"""Second-order sequential minimal optimisation on one block of the dual.

XLA compiles this loop into one function only while its body has no sort, matrix product or
long reduction. That makes a step take about a microsecond.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkern.qp.problem import Dual
from jaxkern.qp.state import Effort
from jaxkern.runtime.lean import largest, take
from jaxkern.runtime.precision import Numbers

# A block is solved until its gap has fallen to this share.
_REDUCTION, _WHOLE_REDUCTION = 0.1, 0.01
_WORK_PER_STEP_AND_ROW = 2.0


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


def improve_block(
    K: Float[Array, "q q"], block: Dual, f: Array, target: Array, steps: Array, is_whole: Numbers
) -> tuple[Array, Effort, Array]:
    """Better variables than `block.start`, the effort, and whether the gap fell as far as meant.

    Args:
        target: The gap at which the caller will stop.
        is_whole: Whether the block holds every variable, so that it pays to go further.
    """
    a, (up, down) = block.start, block.slopes(block.start, f)
    top, bottom = largest(up), -largest(-down)
    # Each variable keeps to one sign for the round, so that the ℓ₁ term is linear.
    prefers_positive = (f > (top + bottom) / 2) & (block.high > 0)
    is_positive = jnp.where(a == 0, prefers_positive | (block.low == 0), a > 0)
    most = jnp.minimum(steps, 20 * len(a)).astype(jnp.int32)
    moved, taken = _solve_block(
        K,
        f - jnp.where(is_positive, block.epsilon, -block.epsilon),
        a,
        jnp.where(is_positive, 0, block.low),
        jnp.where(is_positive, block.high, 0),
        jnp.maximum(jnp.where(is_whole, _WHOLE_REDUCTION, _REDUCTION), target / (top - bottom) / 2),
        most,
    )
    work = _WORK_PER_STEP_AND_ROW * len(a) * taken.astype(f.dtype)
    return moved, Effort(taken, work), taken < most


def _solve_block(
    K: Float[Array, "q q"],
    f: Float[Array, " q"],
    a: Float[Array, " q"],
    low: Float[Array, " q"],
    high: Float[Array, " q"],
    reduction: Array,
    max_steps: Array,
) -> tuple[Float[Array, " q"], Array]:
    """Better values of a, with the same sum, and the number of steps taken.

    It iterates in K's precision, on the change in a, until the gap has shrunk by `reduction`.
    """
    # In units where the gap and the largest curvature are one, nothing over- or underflows.
    bottom = -largest(jnp.where(a > low, -f, -jnp.inf))
    gap = largest(jnp.where(a < high, f, -jnp.inf)) - bottom
    unit = largest(jnp.abs(jnp.diag(K)))
    unit = jnp.where(unit > 0, unit, 1)
    stride = gap / unit
    scaled = (f - bottom) / gap, (low - a) / stride, (high - a) / stride, reduction
    slope, least, most, reduction = (part.astype(K.dtype) for part in scaled)
    change, steps = _iterate(K, 1 / unit, slope, least, most, reduction, max_steps)

    nearly = 1 - 4 * float(jnp.finfo(K.dtype).eps)
    moved = jnp.where(change >= nearly * most, high, a + stride * change)
    moved = jnp.where(change == 0, a, jnp.where(change <= nearly * least, low, moved))
    # Rounding has changed the sum. The variable with the most room makes up for it.
    excess, room = (moved - a).sum(), jnp.minimum(high - moved, moved - low)
    is_roomiest = (jnp.arange(len(a)) == room.argmax()) & (room > 0)
    moved -= jnp.where(is_roomiest, excess, 0)
    # A variable that misses its bound only by rounding would count as free, and set the intercept.
    slack = 8 * jnp.finfo(a.dtype).eps * largest(jnp.abs(moved - a)) * (moved != a)
    return jnp.where(
        moved >= high - slack, high, jnp.where(moved <= low + slack, low, moved)
    ), steps


def _iterate(
    K: Array, scale: Array, f: Array, low: Array, high: Array, enough: Array, max_steps: Array
) -> tuple[Array, Array]:
    index, diagonal = jnp.arange(len(f), dtype=jnp.int32), jnp.diag(K)
    # The floor serves equal rows, and kernels that are not positive semi-definite.
    floor = 4 * float(jnp.finfo(K.dtype).eps)

    def step(state: Any) -> Any:
        a, f, steps, _ = state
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
        return (state[2] < max_steps) & (state[3] > enough)

    start = jnp.zeros_like(f), f, jnp.int32(0), jnp.array(jnp.inf, jnp.float32)
    change, _, steps, _ = lax.while_loop(unfinished, step, start)
    return change, steps
