"""Weighted squared distances and inner products between rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxkern.runtime.backend import xp
from jaxkern.runtime.hardware import block_rows
from jaxkern.runtime.lean import largest, take
from jaxkern.runtime.precision import Numbers, matmul
from jaxkern.status import is_accurate

# Up to here, taking differences is as fast as a matrix product.
_FEW_FEATURES = 3


def per_feature(gamma: Numbers, X: Array, name: str = "gamma") -> Float[Array, " d"]:
    """One value for each column of X."""
    features = X.shape[-1]
    if jnp.shape(gamma) not in ((), (features,)):
        raise ValueError(
            f"{name} has shape {jnp.shape(gamma)}, but X has {features} features. "
            "Give one value, or one for each feature."
        )
    return xp.broadcast_to(xp.asarray(gamma, X.dtype), (features,))


def typical_gamma(X: np.ndarray, *, centred: bool, ard: bool) -> np.ndarray:
    """The γ at which ``Σ γⱼ xⱼ²`` averages one: with `ard`, in equal parts from each feature."""
    size = (X**2).mean(0)
    spread = X.var(0) if centred else size
    # What varies only by rounding is constant.
    varies = spread > size * (100 * np.finfo(np.float64).eps) ** 2
    if not varies.any():
        return np.ones(X.shape[1] if ard else ())
    if not ard:
        return np.asarray(1 / spread[varies].sum())
    # A constant column says nothing about its scale, so new values in it must not matter.
    return 1 / (
        varies.sum() * np.where(varies, spread, spread.max() / np.finfo(np.float32).eps ** 2)
    )


def squared_distances(
    X: Float[Array, "n d"], Z: Float[Array, "m d"], gamma: Numbers, *, exact: bool = False
) -> Float[Array, "n m"]:
    """``Σ γⱼ (xⱼ - zⱼ)²`` for each pair of rows, in n × m memory.

    The error is at most about ``ε reach (1 + distance)``, wherever the rows lie.

    Args:
        gamma: One value for all columns, or one for each.
        exact: Keep full relative accuracy for nearly equal rows, at several times the cost.
    """
    if jnp.ndim(gamma):
        return _squared_distances(X, Z, per_feature(gamma, X), jnp.ones((), X.dtype), exact)
    # Outside the sum, a single γ has a derivative that takes no further work.
    gamma = jnp.asarray(gamma, X.dtype)
    return gamma * _squared_distances(X, Z, per_feature(1, X), lax.stop_gradient(gamma), exact)


def reach(dtype: Any) -> float:
    """The largest squared norm for ``‖x‖² + ‖z‖² - 2 x·z``, which costs a quarter of the digits."""
    return float(jnp.finfo(dtype).eps) ** -0.25


def summed(
    term: Callable[[Array, Array], Array], X: Array, Z: Array, gamma: Float[Array, " d"]
) -> Float[Array, "n m"]:
    """``Σ γⱼ term(xⱼ, zⱼ)`` for each pair of rows, in n × m memory in the backward pass too."""
    columns, size = Z.T, block_rows(len(Z))

    def row(x: Array) -> Array:
        def add(total: Array, feature: tuple[Array, ...]) -> tuple[Array, None]:
            value, z, weight = feature
            return total + weight * term(value, z), None

        step = jax.checkpoint(add, prevent_cse=False)
        return lax.scan(step, jnp.zeros(len(Z), X.dtype), (x, columns, gamma), unroll=8)[0]

    return jax.vmap(row)(X) if len(X) <= 2 * size else lax.map(row, X, batch_size=size)


def distance_factors(X: Array, gamma: Float[Array, " d"]) -> tuple[Array, Array]:
    """Rows whose inner products are X's squared distances, or NaN if float32 would swamp one."""
    left, right = _factors(X, X, gamma)
    return xp.where(is_accurate(left[:, -1].max(), np.float32), left, np.nan), right


def host_factors(Z: np.ndarray, gamma: Any) -> tuple[Callable[..., np.ndarray], np.ndarray] | None:
    """A function for any rows' `_factors` against Z, and Z's own. None if they cannot serve."""
    if Z.shape[1] <= _FEW_FEATURES:
        return None
    centre = Z.mean(0)

    def factors(X: np.ndarray, is_left: bool = True) -> np.ndarray:
        rows = np.empty((len(X), X.shape[1] + 2), X.dtype)
        centred = np.subtract(X, centre, out=rows[:, :-2])
        norms = np.einsum("ij,ij,j->i", centred, centred, gamma)
        rows[:, -2], rows[:, -1] = (1, norms) if is_left else (norms, 1)
        if is_left:
            centred *= -2 * gamma
        return rows

    right = factors(Z, is_left=False)
    return (factors, right) if right[:, -2].max() <= reach(Z.dtype) else None


def from_factors(left: Array, right: Array) -> Array:
    """The squared distances. Equal rows get exactly zero, and NaN passes through."""
    distances = matmul(left, right.T)
    return jnp.where(distances < 8 * jnp.finfo(left.dtype).eps * left[:, -1:], 0, distances)


def _centred(X: Array, Z: Array, weight: Array) -> tuple[Array, Array]:
    """X's rows and squared norms from the centre of Z, so that a common offset costs no digits."""
    X = X - Z.mean(0)[None]
    return X, (weight[None] * X * X).sum(1)


def _factors(X: Array, Z: Array, weight: Array) -> tuple[Array, Array]:
    """Rows whose inner products are the squared distances. The first ends in X's squared norm."""
    own = _centred(Z, Z, weight)
    (X, x_norms), (Z, z_norms) = own if X is Z else _centred(X, Z, weight), own
    left = xp.column_stack([X * (-2 * weight)[None], xp.ones_like(x_norms), x_norms])
    return left, xp.column_stack([Z, z_norms, xp.ones_like(z_norms)])


def _expanded(X: Array, Z: Array, weight: Array) -> Array:
    """The product of `_factors`, in a form whose derivative is quicker to compile."""
    (X, x_norms), (Z, z_norms) = _centred(X, Z, weight), _centred(Z, Z, weight)
    return matmul(X * (-2 * weight)[None], Z.T) + x_norms[:, None] + z_norms[None]


def _is_out_of_reach(z_norms: Array, scale: Array) -> Array:
    """X has no say: a row that is far from all of Z has distances as large as its norm."""
    return scale * largest(z_norms) > reach(z_norms.dtype)


def _column_term(X: Array, Z: Array, weight: Array, at: Array) -> Array:
    return take(weight, at) * (take(X, at, 1)[:, None] - take(Z, at, 1)[None]) ** 2


def _by_columns(X: Array, Z: Array, weight: Array) -> Array:
    """As `summed`, but slower to run and quicker to compile, for a branch that seldom runs."""
    term = jax.checkpoint(_column_term, prevent_cse=False)
    zeros = jnp.zeros((len(X), len(Z)), X.dtype)
    return lax.fori_loop(0, X.shape[1], lambda at, total: total + term(X, Z, weight, at), zeros)


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def _squared_distances(X: Array, Z: Array, weight: Array, scale: Array, exact: bool) -> Array:
    """The weighted sum, which the caller will multiply by `scale`."""
    if exact or X.shape[1] <= _FEW_FEATURES:
        return summed(lambda x, z: (x - z) ** 2, X, Z, weight)
    if len(X) == 1:  # Centring Z would already be as much work.
        return (weight[None] * (X - Z) ** 2).sum(1)[None]

    left, right = _factors(X, Z, weight)
    x_norms, z_norms = _centred(X, Z, weight)[1], _centred(Z, Z, weight)[1]

    def has_columns_left(state: tuple[Array, Array]) -> Array:
        return (state[0] < X.shape[1]) & _is_out_of_reach(z_norms, scale)

    def add_column(state: tuple[Array, Array]) -> tuple[Array, Array]:
        at, total = state
        return at + 1, jnp.where(at > 0, total, 0) + _column_term(X, Z, weight, at)

    # A loop that is usually empty, since under `vmap` a `cond` would pay for both of its branches.
    start: Any = np.uint32(0), matmul(left, right.T)
    columns, distances = lax.while_loop(has_columns_left, add_column, start)
    # Equal rows get exactly zero. Written this way round, NaN passes through.
    rounding = jnp.where(columns == 0, 8 * jnp.finfo(X.dtype).eps * x_norms, 0)
    return jnp.where(distances < rounding[:, None], 0, distances)


@_squared_distances.defjvp
def _squared_distances_jvp(
    exact: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    # The smooth formulas give the derivatives, so the clamp at zero does not change them.
    def slope(formula: Callable[..., Array]) -> Callable[..., Array]:
        return jax.checkpoint(lambda *both: jax.jvp(formula, *both)[1], prevent_cse=False)

    _, Z, weight, scale = primals
    is_far = _is_out_of_reach(_centred(Z, Z, weight)[1], scale)
    tangent = lax.cond(is_far, slope(_by_columns), slope(_expanded), primals[:3], tangents[:3])
    return _squared_distances(*primals, exact), tangent
