"""Weighted squared distances and inner products between rows."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.hardware import block_rows
from jaxkern.precision import Numbers, matmul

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
    return jnp.broadcast_to(jnp.asarray(gamma, X.dtype), (features,))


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
    X: Float[Array, "n d"],
    Z: Float[Array, "m d"],
    gamma: Float[Array, " d"],
    *,
    exact: bool = False,
) -> Float[Array, "n m"]:
    """``Σ γⱼ (xⱼ - zⱼ)²`` for each pair of rows, in n × m memory.

    Args:
        exact: Keep full relative accuracy for nearly equal rows, at several times the cost.
    """
    return _squared_distances(X, Z, gamma, exact or X.shape[1] <= _FEW_FEATURES)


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
        return jax.lax.scan(step, jnp.zeros(len(Z), X.dtype), (x, columns, gamma), unroll=8)[0]

    return jax.vmap(row)(X) if len(X) <= 2 * size else jax.lax.map(row, X, batch_size=size)


def distance_factors(X: Array, Z: Array, gamma: Float[Array, " d"]) -> tuple[Array, Array]:
    """Rows whose inner products are the squared distances. The first ends in X's squared norm."""
    # Centring keeps a common offset from swamping the differences.
    centre = jax.lax.stop_gradient(Z.mean(0))
    X, Z = X - centre[None], Z - centre[None]
    x_norm, z_norm = matmul(X * X, gamma), matmul(Z * Z, gamma)
    left = jnp.column_stack([X * (-2 * gamma)[None], jnp.ones_like(x_norm), x_norm])
    return left, jnp.column_stack([Z, z_norm, jnp.ones_like(z_norm)])


def _expand_square(X: Array, Z: Array, gamma: Array) -> tuple[Array, Array]:
    """Distances from one matrix product, and the norms that their rounding error scales with."""
    left, right = distance_factors(X, Z, gamma)
    return matmul(left, right.T), left[:, -1:]


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _squared_distances(X: Array, Z: Array, gamma: Array, by_differences: bool) -> Array:
    if by_differences:
        return summed(lambda x, z: (x - z) ** 2, X, Z, gamma)
    distances, norms = _expand_square(X, Z, gamma)
    # Equal rows get exactly zero. Written this way round, NaN passes through.
    return jnp.where(distances < 8 * jnp.finfo(X.dtype).eps * norms, 0, distances)


@_squared_distances.defjvp
def _squared_distances_jvp(
    by_differences: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    # The smooth formula gives the derivatives, so the clamp at zero does not change them.
    _, tangent = jax.jvp(lambda *args: _expand_square(*args)[0], primals, tangents)
    return _squared_distances(*primals, by_differences), tangent
