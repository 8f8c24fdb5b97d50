"""Derivatives of the dual's solution, from its optimality conditions.

Near a solution, variables at a bound follow that bound, and the free ones F satisfy

    (K a)_F + b = linear_F - epsilon sign(a_F),    Σa = Σstart.

Differentiating that takes one solve with ``K_FF``, however many inputs there are.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Bool

from jaxkern.kernels import Kernel
from jaxkern.linalg import cholesky
from jaxkern.linalg.products import Subset, leading_product
from jaxkern.linalg.tiles import Tiles, positions, slot
from jaxkern.qp.problem import Dual
from jaxkern.runtime.sealing import sealed

# With more free variables than this, their factor serves only as a preconditioner.
_MOST_FACTORED = 4096
# Up to this many get a small buffer, since clearing the large one would take longer than the solve.
_FEW_FREE = 512


def differentiable(
    kernel: Kernel, X: Array, dual: Dual, a: Array, f: Array, b: Array
) -> tuple[Array, Array, Array, Array]:
    """The solution (a, b), given with its gradient f, as a function of the first three arguments.

    Also returns the objective, and which variables are not zero, or may leave zero.
    """
    X, fixed = X[dual.rows], lax.stop_gradient(dual)
    (up, down), free = fixed.slopes(a, f), fixed.is_free(a)
    # A closed box, from a weight of zero, opens on the side that the gradient points to.
    is_closed = (fixed.low == fixed.high) & (jnp.arange(len(a)) < dual.size)
    at_high = jnp.where(is_closed, f - b > fixed.epsilon, (a > 0) & ~free)
    at_low = jnp.where(is_closed, f - b < -fixed.epsilon, (a < 0) & ~free)
    bounded = jnp.where(at_high, dual.high, jnp.where(at_low, dual.low, 0))
    is_support = free | at_high | at_low

    # With no free variable, the two that bound b from either side define it.
    ends = (jnp.arange(len(a)) == up.argmax()) & jnp.isfinite(up)
    ends |= (jnp.arange(len(a)) == down.argmin()) & jnp.isfinite(down)
    anchors = jnp.where(free.any(), free, ends)
    side = jnp.where(a == 0, jnp.sign(f - b), jnp.sign(a))
    rows, columns = Subset.where(anchors), Subset.where(is_support)
    tile = _tile(len(a))

    def times(wanted: Subset, whole: Array) -> Array:
        terms = X[wanted.order], wanted.size, X[columns.order], columns.size, whole[columns.order]
        return wanted.restore(leading_product(kernel.gram, *terms, (tile, tile), skipping=True))

    def conditions(unknowns: tuple[Array, Array]) -> tuple[Array, Array]:
        values, intercept = unknowns
        whole = jnp.where(free, values, bounded)
        product = times(rows, whole)
        misfit = jnp.where(anchors, product + intercept - dual.linear + dual.epsilon * side, 0)
        without_free = jnp.where(ends.any(), misfit.sum() / jnp.maximum(ends.sum(), 1), intercept)
        balance = jnp.where(free.any(), whole.sum() - dual.start.sum(), without_free)
        return jnp.where(free, misfit, values - a), balance

    def tangent_solve(linearised: Callable[[Any], Any], right: Any) -> Any:
        def solve(_: Any, right: tuple[Array, Array]) -> tuple[Array, Array]:
            return _solve_bordered(kernel, X, free, *right)

        return lax.custom_linear_solve(linearised, right, solve, symmetric=True)

    def root(a: Array, b: Array) -> tuple[Array, Array]:
        return lax.custom_root(conditions, (a, b), lambda _, known: known, tangent_solve)

    # Inside a loop, older versions of JAX would forget the root's rule for second derivatives.
    forgets = jax.__version_info__ < (0, 12)
    values, b = sealed(root, a, b, x64=jax.enable_x64.value) if forgets else root(a, b)
    whole = jnp.where(free, values, bounded)
    objective = (whole * (dual.linear - dual.epsilon * side - times(columns, whole) / 2)).sum()
    return whole, b, objective, is_support


def jitter_share(dtype: Any) -> float:
    return 1e-11 if dtype == jnp.float64 else 1e-5


def _tile(rows: int) -> int:
    return 64 if rows <= 512 else 128 if rows <= 4096 else 256


def _solve_bordered(
    kernel: Kernel, X: Array, free: Bool[Array, " n"], right: Array, total: Array
) -> tuple[Array, Array]:
    """Solve ``K_FF u + b = right_F`` with ``Σu = total``, at the size of the free set."""
    subset, width = Subset.where(free), _tile(len(X))
    X, used = X[subset.order], jnp.arange(len(X)) < subset.size
    # Adding a constant changes nothing on the constraint, and makes a low-rank K_FF definite.
    # The jitter does that for equal rows, where the system is singular but consistent.
    unit = jnp.max(jnp.abs(kernel.gram_diagonal(X)), where=used, initial=0)
    unit = jnp.where(unit > 0, unit, 1)
    small = jitter_share(X.dtype)
    jitter = unit * small
    gram = (kernel + unit).gram

    def times(V: Array) -> Array:
        product = leading_product(gram, X, subset.size, X, subset.size, V, (width, width))
        return jnp.where(used[:, None], product, 0) + jitter * V

    def solve(size: int, width: int, B: Array) -> Array:
        count = -(-jnp.minimum(subset.size, size) // width)
        tiles = _leading_tiles(gram, X[:size], used[:size], width, count)
        L = cholesky.factorise(tiles, jnp.where(used[:size], jitter, 1), count)

        def precondition(R: Array) -> Array:
            return jnp.vstack([cholesky.solve(L, R[:size], count), R[size:] / unit])

        solution = precondition(B)
        if size < _MOST_FACTORED or size == len(X):
            return solution
        return lax.cond(
            subset.size > size,
            lambda: cg(times, B, solution, tol=small, maxiter=2000, M=precondition)[0],
            lambda: solution,
        )

    B = used[:, None] * jnp.column_stack([right[subset.order] + unit * total, jnp.ones_like(right)])
    norms = jnp.linalg.norm(B, axis=0, keepdims=True) + jnp.finfo(B.dtype).tiny
    if len(X) <= 2 * _FEW_FREE:
        solution = solve(len(X), 64, B / norms)
    else:
        for_few = functools.partial(solve, _FEW_FREE, 64)
        for_many = functools.partial(solve, min(len(X), _MOST_FACTORED), width)
        solution = lax.cond(subset.size <= _FEW_FREE, for_few, for_many, B / norms)
    particular, for_ones = (solution * norms).T
    b = jnp.where(free.any(), (particular.sum() - total) / for_ones.sum(), total)
    return jnp.where(free, subset.restore(particular - b * for_ones), right), b


def _leading_tiles(
    gram: Callable[[Array, Array], Array], X: Array, used: Array, width: int, count: Array
) -> Tiles:
    """The matrix on the rows in use, which lie in the first `count` tiles of each side."""
    parts, masks = X.reshape(-1, width, X.shape[1]), used.reshape(-1, width)
    i, j = map(jnp.asarray, positions(len(parts)))

    def fill(at: Array, tiles: Array) -> Array:
        is_used = masks[i[at]][:, None] & masks[j[at]][None]
        return tiles.at[at].set(jnp.where(is_used, gram(parts[i[at]], parts[j[at]]), 0))

    return lax.fori_loop(0, slot(count, 0), fill, jnp.zeros((len(i), width, width), X.dtype))
