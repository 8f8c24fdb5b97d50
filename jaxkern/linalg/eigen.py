"""The largest eigenpairs of a symmetric operator, with implicit derivatives."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float

from jaxkern.linalg.regularised import Operator
from jaxkern.runtime.hardware import round_up, unbatched
from jaxkern.runtime.precision import matmul
from jaxkern.status import Info, Status

Pairs: TypeAlias = tuple[Float[Array, " k"], Float[Array, "n k"]]

# Blocks in the Krylov basis, before a restart from the best vectors so far.
_DEPTH = 14
_MOST_RESTARTS = 200


def _block_size(count: int) -> int:
    """A few spare vectors keep a cluster at the edge from slowing convergence."""
    return round_up(count + 4, 8)


def is_iterative(rows: int, count: int) -> bool:
    """Whether the Krylov basis is much smaller than the matrix."""
    return 2 * _DEPTH * _block_size(count) < rows


def top_eigenpairs(
    times: Operator, fast_times: Operator, rows: int, count: int, noise: Array
) -> tuple[Pairs, Info]:
    """Eigenvalues in descending order, and their vectors.

    Derivatives never involve the discarded eigenvectors, so ties among those do no harm.

    Args:
        times: The operator, which derivatives are taken of.
        fast_times: The same without derivatives, as from a stored matrix.
        noise: The operator's rounding error on a unit vector.
    """
    if is_iterative(rows, count):
        pairs, steps, residual = _lanczos(fast_times, rows, count, noise)
    else:
        values, vectors = _padded_eigh(fast_times(jnp.eye(rows, dtype=noise.dtype)))
        pairs, steps, residual = (values[:count], vectors[:, :count]), jnp.int32(1), 0 * noise
    pairs, residual = lax.stop_gradient((pairs, residual))

    # The values ride on top of their vectors: JAX 0.10 cannot transpose a solve in which one of
    # several right-hand sides is constant.
    def conditions(stacked: Array) -> Array:
        values, vectors = stacked[:1], stacked[1:]
        return jnp.vstack([(1 - (vectors * vectors).sum(0)) / 2, times(vectors) - vectors * values])

    def solve(_: Operator, right: Array) -> Array:
        return jnp.vstack(_solve_linearised(fast_times, pairs, (right[0], right[1:]), noise))

    found = lax.custom_root(
        conditions,
        jnp.vstack(pairs),
        lambda _, known: known,
        lambda linearised, right: lax.custom_linear_solve(linearised, right, solve, symmetric=True),
    )
    status = jnp.select(
        [~jnp.isfinite(pairs[0]).all(), steps > _MOST_RESTARTS * _DEPTH],
        [Status.OVERFLOW.value, Status.STEP_LIMIT.value],
        Status.OK.value,
    )
    return (found[0], found[1:]), Info(status.astype(jnp.int32), steps, residual)


def _eigh(matrix: Array) -> Pairs:
    values, vectors = unbatched(lambda matrix: tuple(jnp.linalg.eigh(matrix)))(matrix)
    return values[::-1], vectors[:, ::-1]


def _padded_eigh(matrix: Array) -> Pairs:
    """The zero eigenvalues of blank rows come last, where they hide no negative ones."""
    bound = jnp.abs(matrix).sum(1).max()
    values, vectors = _eigh(matrix - jnp.diag(2 * bound * ~matrix.any(1)))
    return jnp.where(values < -1.5 * bound, 0, values), vectors


def _lanczos(times: Operator, rows: int, count: int, noise: Array) -> tuple[Pairs, Array, Array]:
    """Block Lanczos with full reorthogonalisation. The basis holds its vectors as rows."""
    size, dtype = _block_size(count), noise.dtype
    orthonormal = unbatched(lambda block: jnp.linalg.qr(block.T)[0].T)
    tol = float(jnp.finfo(dtype).eps) ** 0.6

    def extend(state: Any, depth: Array) -> Any:
        basis, block = state

        def project(_: Array, block: Array) -> Array:
            def remove(k: Array, rest: Array) -> Array:
                return rest - matmul(matmul(rest, basis[k].T), basis[k])

            return orthonormal(lax.fori_loop(0, depth, remove, block))

        # Twice, since past the operator's rank the first pass leaves only rounding.
        block = lax.fori_loop(0, 2, project, block)
        image = times(block.T).T
        return (basis.at[depth].set(block), image), image

    def restart(state: Any) -> Any:
        _, start, steps, _ = state
        blank = jnp.zeros((_DEPTH, size, rows), dtype)
        (basis, _), images = lax.scan(extend, (blank, start), jnp.arange(_DEPTH))
        basis, images = basis.reshape(-1, rows), images.reshape(-1, rows)
        values, mixing = _eigh(matmul(basis, images.T))
        values, mixing = values[:size], mixing[:, :size].T
        vectors = matmul(mixing, basis)
        misfit = jnp.linalg.norm(matmul(mixing, images) - values[:, None] * vectors, axis=1)
        residual = (misfit / (jnp.abs(values) + noise / tol))[:count].max()
        return values, vectors, steps + _DEPTH, residual

    def goes_on(state: Any) -> Array:
        return (state[3] > tol) & (state[2] <= _MOST_RESTARTS * _DEPTH)

    start = jax.random.normal(jax.random.key(0), (size, rows), np.float32).astype(dtype)
    first = jnp.zeros(size, dtype), start, jnp.int32(0), jnp.array(jnp.inf, dtype)
    values, vectors, steps, residual = lax.while_loop(goes_on, restart, first)
    return (values[:count], vectors[:count].T), steps, residual


def _solve_linearised(times: Operator, pairs: Pairs, right: Pairs, noise: Array) -> Pairs:
    """Solve ``-uᵢ·duᵢ = sᵢ`` and ``(K - λᵢ) duᵢ - dλᵢ uᵢ = Rᵢ`` for each kept pair."""
    (values, U), (s, R) = pairs, right
    inside, gaps = matmul(U.T, R), values[:, None] - values[None]
    # Within a tie the vectors are arbitrary, and are left unturned.
    turning = inside / jnp.where(jnp.abs(gaps) > noise, gaps, jnp.inf) - jnp.diag(s)

    def outside(V: Array) -> Array:
        return V - matmul(U, matmul(U.T, V))

    # Away from the kept vectors, I - K / λᵢ is positive definite.
    inverse = 1 / jnp.where(values > noise, values, jnp.inf)[None]
    B = outside(R) * inverse
    norms = jnp.linalg.norm(B, axis=0, keepdims=True) + jnp.finfo(B.dtype).tiny
    tol = float(jnp.finfo(B.dtype).eps) ** 0.7
    away, _ = cg(
        lambda V: V - outside(times(outside(V))) * inverse, B / norms, tol=tol, maxiter=2000
    )
    return -jnp.diag(inside), matmul(U, turning) - away * norms
