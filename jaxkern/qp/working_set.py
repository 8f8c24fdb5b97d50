"""Rounds of decomposition: choose a block, solve it, and update the gradient."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxkern.linalg.products import View
from jaxkern.qp.matrix import sparse_product
from jaxkern.qp.problem import Dual, gap
from jaxkern.qp.smo import improve_block, index_of, packed
from jaxkern.qp.state import Effort
from jaxkern.runtime.hardware import dual_blocks
from jaxkern.runtime.lean import largest

_WORK_PER_ENTRY, _WORK_PER_FEATURE = 0.5, 0.01


def run_rounds(
    dual: Dual, view: View, target: Array, ceiling: Array, allowed: Effort, large: bool
) -> tuple[Array, Array, Effort, Array]:
    """Improve `dual.start` until the gap is within `target`, or a variable reaches `ceiling`.

    `dual.linear` is the gradient at the start. The variables are in the order of `view.right`,
    and `dual.rows` finds them in `view.left`.

    Returns:
        The variables, their gradient, the effort, and the squared length of the path taken.
    """
    f, size = dual.linear, dual_blocks(len(dual.linear), large).working_set
    entry_work = _WORK_PER_ENTRY + _WORK_PER_FEATURE * view.left.shape[1]
    is_whole = dual.size <= size

    def round_(state: Any) -> Any:
        a, f, spent, path, kept, _ = state
        up, down = dual.slopes(a, f)
        chosen = jnp.concatenate([_worst_violators(up, down, kept), kept])
        chosen = jnp.where(is_whole, jnp.arange(size, dtype=jnp.int32), chosen)
        old, rows = a[chosen], dual.rows[chosen]
        block = dual._replace(low=dual.low[chosen], high=dual.high[chosen], start=old)
        K = view.gram(view.left[rows], view.right[chosen])
        new, used, _ = improve_block(
            K, block, f[chosen], target, allowed.steps - spent.steps, is_whole
        )
        change = new - old
        a, f = a.at[chosen].set(new), f - sparse_product(view, dual.size, rows, change)

        entries = (change != 0).sum() * dual.size.astype(f.dtype) + size * size
        spent = Effort(spent.steps + used.steps, spent.work + used.work + entry_work * entries)
        goes_on = (
            change.any() & (largest(jnp.abs(new)) < ceiling) & (gap(*dual.slopes(a, f)) > target)
        )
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
    buckets, top, bottom = len(kept) // 2, largest(up), -largest(-down)

    def winners(shortfall: Array, taken: Array) -> Array:
        merit = 1 / (1 + shortfall / (top - bottom))
        keys = packed(merit.reshape(-1, buckets)).reshape(-1).at[taken].set(-1)
        place = index_of(keys.reshape(-1, buckets).max(0), len(up) // buckets)
        return place * buckets + jnp.arange(buckets, dtype=jnp.int32)

    to_raise = winners(top - up, kept)
    return jnp.concatenate([to_raise, winners(down - bottom, jnp.concatenate([kept, to_raise]))])
