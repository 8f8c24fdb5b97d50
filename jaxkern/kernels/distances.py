"""Weighted squared distances and inner products between rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.precision import Numbers, matmul

# Up to here, taking differences is as fast as a matrix product.
_FEW_FEATURES = 3


def per_feature(gamma: Numbers, X: Array) -> Float[Array, " d"]:
    """One γ for each column of X."""
    features = X.shape[-1]
    if jnp.shape(gamma) not in ((), (features,)):
        raise ValueError(
            f"gamma has shape {jnp.shape(gamma)}, but X has {features} features. "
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
    X: Float[Array, "n d"], Z: Float[Array, "m d"], gamma: Numbers, *, exact: bool = False
) -> Float[Array, "n m"]:
    """``Σ γⱼ (xⱼ - zⱼ)²`` for each pair of rows, in n × m memory.

    Args:
        exact: Keep full relative accuracy for nearly equal rows, at several times the cost.
    """
    return _squared_distances(X, Z, per_feature(gamma, X), exact or X.shape[1] <= _FEW_FEATURES)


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

        def add(total: Array, feature: tuple[Array, ...]) -> tuple[Array, None]:
            x, z, weight = feature
            return total + weight * (x[:, None] - z[None]) ** 2, None

        zeros = jnp.zeros((len(X), len(Z)), X.dtype)
        return jax.lax.scan(add, zeros, (X.T, Z.T, gamma), unroll=8)[0]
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
