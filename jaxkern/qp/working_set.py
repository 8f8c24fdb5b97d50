"""Rounds of decomposition: choose a block, solve it, and update the gradient."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxkern.hardware import dual_blocks
from jaxkern.precision import Numbers
from jaxkern.qp.matrix import View
from jaxkern.qp.problem import Dual, gap
from jaxkern.qp.smo import index_of, packed, solve_block

# Work is counted in about nanoseconds of one CPU. It only paces returns to the host.
_WORK_PER_ENTRY, _WORK_PER_FEATURE, _WORK_PER_STEP_AND_ROW = 0.5, 0.01, 2.0
# A block is solved until its gap has fallen to this share.
_REDUCTION = 0.1


class Effort(NamedTuple):
    steps: Numbers
    work: Numbers


def run_rounds(
    dual: Dual, view: View, f: Array, target: Array, allowed: Effort, large: bool
) -> tuple[Array, Array, Effort, Array]:
    """Improve `dual.start` until the gap is within `target`.

    The variables are in the order of `view.right`, and `dual.rows` finds them in `view.left`.

    Returns:
        The variables, their gradient, the effort, and the squared length of the path taken.
    """
    size = dual_blocks(len(f), large).working_set
    entry_work = _WORK_PER_ENTRY + _WORK_PER_FEATURE * view.left.shape[1]

    def round_(state: Any) -> Any:
        a, f, spent, path, kept, _ = state
        up, down = dual.slopes(a, f)
        chosen = jnp.concatenate([_worst_violators(up, down, kept), kept])
        old, top, bottom = a[chosen], up.max(), down.min()

        # Each variable keeps to one sign for the round, so that the ℓ₁ term is linear.
        may_be_negative = dual.low[chosen] < 0
        prefers_positive = (f[chosen] > (top + bottom) / 2) & (dual.high[chosen] > 0)
        is_positive = jnp.where(old == 0, prefers_positive | ~may_be_negative, old > 0)
        new, steps = solve_block(
            view.gram(view.left[dual.rows[chosen]], view.right[chosen]),
            f[chosen] - jnp.where(is_positive, dual.epsilon, -dual.epsilon),
            old,
            jnp.where(is_positive, 0, dual.low[chosen]),
            jnp.where(is_positive, dual.high[chosen], 0),
            jnp.maximum(_REDUCTION, target / (top - bottom) / 2),
            jnp.minimum(allowed.steps - spent.steps, 20 * size).astype(jnp.int32),
        )
        change = new - old
        a, f = a.at[chosen].set(new), f - view.times(dual.size, dual.rows[chosen], change)

        entries = (change != 0).sum() * dual.size.astype(f.dtype) + size * size
        work = entry_work * entries + _WORK_PER_STEP_AND_ROW * size * steps.astype(f.dtype)
        spent = Effort(spent.steps + steps, spent.work + work)
        goes_on = change.any() & (gap(*dual.slopes(a, f)) > target)
        goes_on &= (spent.steps < allowed.steps) & (spent.work < allowed.work)
        return a, f, spent, path + (change * change).sum(), chosen[: size // 2], goes_on

    zero, kept = jnp.zeros((), f.dtype), jnp.arange(size // 2, dtype=jnp.int32)
    begins = (gap(*dual.slopes(dual.start, f)) > target) & (allowed.steps > 0)
    start = dual.start, f, Effort(jnp.int32(0), zero), zero, kept, begins
    return lax.while_loop(lambda state: state[-1], round_, start)[:4]


def _worst_violators(up: Array, down: Array, kept: Array) -> Array:
    """As many new rows as are kept: nearly the best ones to raise and to lower, with no sort.

    Each strided bucket gives its best row of each kind. It has two kept rows and at least four
    in all, so no row is chosen twice.
    """
    buckets, top, bottom = len(kept) // 2, up.max(), down.min()

    def winners(shortfall: Array, taken: Array) -> Array:
        merit = 1 / (1 + shortfall / (top - bottom))
        keys = packed(merit.reshape(-1, buckets)).reshape(-1).at[taken].set(-1)
        place = index_of(keys.reshape(-1, buckets).max(0), len(up) // buckets)
        return place * buckets + jnp.arange(buckets, dtype=jnp.int32)

    to_raise = winners(top - up, kept)
    return jnp.concatenate([to_raise, winners(down - bottom, jnp.concatenate([kept, to_raise]))])
