"""The largest eigenpairs of a symmetric operator, with implicit derivatives."""

from typing import NamedTuple, TypeAlias

import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float

from jaxkern.linalg.dense import eigh, matmul, orthonormal
from jaxkern.linalg.refinement import Operator
from jaxkern.runtime.backend import xp
from jaxkern.runtime.hardware import round_up
from jaxkern.runtime.lean import put, take
from jaxkern.runtime.loops import drive, for_each
from jaxkern.runtime.precision import is_tracing, without_derivatives
from jaxkern.status import Info, Status, first_status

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
        method = _Lanczos(fast_times, count, noise)
        values, vectors, steps, residual = drive(method, method.start(rows))
        vectors = vectors.T
    else:
        values, vectors = _padded_eigh(fast_times(xp.eye(rows, dtype=noise.dtype)))
        steps, residual = np.int32(1), 0 * noise
    pairs, residual = without_derivatives(((values[:count], vectors[:, :count]), residual))
    endings = {
        Status.OVERFLOW: ~xp.isfinite(pairs[0]).all(),
        Status.STEP_LIMIT: steps > _MOST_RESTARTS * _DEPTH,
    }
    if is_tracing():
        pairs = _with_derivatives(times, fast_times, pairs, noise)
    return pairs, Info(first_status(endings), steps, residual)


def _with_derivatives(times: Operator, fast_times: Operator, pairs: Pairs, noise: Array) -> Pairs:
    # The values ride on top of their vectors: JAX 0.10 cannot transpose a solve in which one of
    # several right-hand sides is constant.
    def conditions(stacked: Array) -> Array:
        values, vectors = stacked[:1], stacked[1:]
        return xp.vstack([(1 - (vectors * vectors).sum(0)) / 2, times(vectors) - vectors * values])

    def solve(_: Operator, right: Array) -> Array:
        return xp.vstack(_solve_linearised(fast_times, pairs, (right[0], right[1:]), noise))

    found = lax.custom_root(
        conditions,
        xp.vstack(pairs),
        lambda _, known: known,
        lambda linearised, right: lax.custom_linear_solve(linearised, right, solve, symmetric=True),
    )
    return found[0], found[1:]


def _padded_eigh(matrix: Array) -> Pairs:
    """The zero eigenvalues of blank rows come last, where they hide no negative ones."""
    bound = xp.abs(matrix).sum(1).max()
    values, vectors = eigh(matrix - xp.diag(2 * bound * ~matrix.any(1)))
    return xp.where(values < -1.5 * bound, 0, values), vectors


class _Ritz(NamedTuple):
    """The best pairs so far, with the vectors as rows."""

    values: Array
    vectors: Array
    steps: Array
    residual: Array


class _Lanczos(NamedTuple):
    """Block Lanczos with full reorthogonalisation. A step builds a basis, and restarts."""

    times: Operator
    wanted: int
    noise: Array

    @property
    def tol(self) -> float:
        return float(np.finfo(self.noise.dtype).eps) ** 0.6

    def start(self, rows: int) -> _Ritz:
        size, dtype = _block_size(self.wanted), self.noise.dtype
        vectors = np.random.default_rng(0).standard_normal((size, rows)).astype(dtype)
        return _Ritz(np.zeros(size, dtype), vectors, np.int32(0), np.array(np.inf, dtype))

    def goes_on(self, state: _Ritz) -> Array:
        return (state.residual > self.tol) & (state.steps <= _MOST_RESTARTS * _DEPTH)

    def step(self, state: _Ritz) -> _Ritz:
        size, rows = state.vectors.shape
        basis, images = (xp.zeros((_DEPTH, size, rows), self.noise.dtype) for _ in range(2))
        basis, images, _ = for_each(0, _DEPTH, self._extend, (basis, images, state.vectors))
        basis, images = basis.reshape(-1, rows), images.reshape(-1, rows)
        values, mixing = eigh(matmul(basis, images.T))
        values, mixing = values[:size], mixing[:, :size].T
        vectors = matmul(mixing, basis)
        misfit = xp.linalg.norm(matmul(mixing, images) - values[:, None] * vectors, axis=1)
        residual = (misfit / (abs(values) + self.noise / self.tol))[: self.wanted].max()
        return _Ritz(values, vectors, state.steps + _DEPTH, residual)

    def _extend(self, depth: Array, krylov: tuple[Array, Array, Array]) -> tuple[Array, ...]:
        basis, images, block = krylov

        def remove(k: Array, rest: Array) -> Array:
            return rest - matmul(matmul(rest, take(basis, k).T), take(basis, k))

        def project(_: Array, block: Array) -> Array:
            return orthonormal(for_each(0, depth, remove, block).T).T

        # Twice, since past the operator's rank the first pass leaves only rounding.
        block = for_each(0, 2, project, block)
        image = self.times(block.T).T
        return put(basis, depth, block), put(images, depth, image), image


def _solve_linearised(times: Operator, pairs: Pairs, right: Pairs, noise: Array) -> Pairs:
    """Solve ``-uᵢ·duᵢ = sᵢ`` and ``(K - λᵢ) duᵢ - dλᵢ uᵢ = Rᵢ`` for each kept pair."""
    (values, U), (s, R) = pairs, right
    inside, gaps = matmul(U.T, R), values[:, None] - values[None]
    # Within a tie the vectors are arbitrary, and are left unturned.
    turning = inside / xp.where(xp.abs(gaps) > noise, gaps, xp.inf) - xp.diag(s)

    def outside(V: Array) -> Array:
        return V - matmul(U, matmul(U.T, V))

    # Away from the kept vectors, I - K / λᵢ is positive definite.
    inverse = 1 / xp.where(values > noise, values, xp.inf)[None]
    B = outside(R) * inverse
    norms = xp.linalg.norm(B, axis=0, keepdims=True) + xp.finfo(B.dtype).tiny
    tol = float(xp.finfo(B.dtype).eps) ** 0.7
    away, _ = cg(
        lambda V: V - outside(times(outside(V))) * inverse, B / norms, tol=tol, maxiter=2000
    )
    return -xp.diag(inside), matmul(U, turning) - away * norms
