"""Nyström features ``φ(x) = Wᵀ k(centers, x)``, and their moments over a stream of rows.

W whitens the centres' Gram matrix, so that ``φ(x)·φ(z)`` approximates the kernel.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxkern.inputs import pad_rows
from jaxkern.kernels import Kernel
from jaxkern.linalg.cholesky import whitener
from jaxkern.linalg.devices import device_count, sum_blocks
from jaxkern.linalg.regularised import largest_diagonal
from jaxkern.linalg.tiles import positions, untile
from jaxkern.runtime.hardware import round_up, size_class, stream_rows
from jaxkern.runtime.precision import Numbers, is_tracing, matmul, namespace
from jaxkern.runtime.progress import progress_bar

T = TypeVar("T")

_BLOCKS_PER_CALL = 8


def choose_centers(
    X: Numbers, is_usable: Bool[Array, " n"], count: int, seed: int
) -> tuple[Numbers, Numbers]:
    """Random rows, and which of them are usable. Padding X does not change the choice."""
    xp, priority = namespace(X, is_usable), np.random.RandomState(seed).random_sample(len(X))
    order = xp.argsort(~xp.asarray(is_usable)[np.argsort(priority)], stable=True)
    rows = xp.sort(xp.asarray(np.argsort(priority))[order[:count]])
    return xp.asarray(X)[rows], xp.asarray(is_usable)[rows]


class Basis(NamedTuple):
    """The features on some centres, which are padded to a size class.

    Attributes:
        used: One for each real centre, and zero for the rest.
        shift: A typical value of ``k(centers, x)``. Sums of squares lose less without it.
        spread: The mean square of what is left.
    """

    kernel: Kernel
    centers: Float[Array, "m d"]
    used: Float[Array, " m"]
    whitener: Float[Array, "m m"]
    shift: Float[Array, " m"]
    spread: Float[Array, ""]

    @classmethod
    def of(cls, kernel: Kernel, centers: Numbers, is_used: Numbers) -> "Basis":
        size = size_class(len(centers))
        used = pad_rows(is_used.astype(centers.dtype), size, 0)
        return _basis(kernel, pad_rows(centers, size), used)

    def shifted(self, X: Float[Array, "n d"]) -> Float[Array, "m n"]:
        return self.kernel.gram(self.centers, X) * self.used[:, None] - self.shift[:, None]


@eqx.filter_jit
def _basis(kernel: Kernel, centers: Array, used: Array) -> Basis:
    K = kernel.gram(centers, centers) * jnp.outer(used, used)
    unit = largest_diagonal(kernel, centers)
    # Just above the rounding of K, which is all that a singular K needs. Far from the origin
    # that is more than a few ε, and `pair`, which takes exact differences, shows how much.
    error = jnp.abs(
        K[:16] - Kernel.gram(kernel, centers[:16], centers) * jnp.outer(used[:16], used)
    ).max()
    jitter = used.sum() * jnp.maximum(8 * jnp.finfo(K.dtype).eps, lax.stop_gradient(error) / unit)
    shift = lax.stop_gradient(K.sum(1) / used.sum())
    spread = lax.stop_gradient(matmul((K - shift[:, None]) ** 2, used).max() / used.sum())
    W = whitener(K + jnp.diag(unit * (jitter + 1 - used)))
    return Basis(kernel, centers, used, W, shift, spread)


class Moments(NamedTuple):
    """Weighted sums over the rows, of features and targets that are measured from an origin.

    Attributes:
        origin: In the units of `Basis.shifted`.
        offset: The origin of the targets.
    """

    total: Float[Array, ""]
    origin: Float[Array, " m"]
    offset: Float[Array, " t"]
    scatter: Float[Array, "m m"]
    cross: Float[Array, "m t"]


def moments(
    basis: Basis, X: Numbers, Y: Numbers, weight: Numbers, *, centred: bool, quick: bool = False
) -> Moments:
    """In one pass, in memory that does not grow with the rows.

    Args:
        centred: Measure from the means, and not from zero.
        quick: Whiten the sum and not each row. That takes half of the work, but squares the
            condition number, and adds `quick_jitter` to stay positive definite.
    """
    tiles, linear, totals = streamed(_quick_sums if quick else _whitened_sums, basis, X, Y, weight)
    return _moments(basis, tiles, linear, totals, centred, quick)


def quick_jitter(basis: Basis, total: Numbers) -> Numbers:
    return (
        4 * len(basis.used) ** 0.5 * float(jnp.finfo(basis.used.dtype).eps) * basis.spread * total
    )


def streamed(term: Callable[..., T], constants: Any, X: Numbers, Y: Numbers, weight: Numbers) -> T:
    """The sum of `term(constants, X, Y, weight)` over blocks of rows.

    Concrete rows reach the device a few blocks at a time, so X may be a memory map.
    """
    if is_tracing():
        return _block_sum(term, constants, X, Y, weight)
    chunk, total = _BLOCKS_PER_CALL * stream_rows() * device_count(), None
    with progress_bar("fitting", " rows", None, len(X)) as bar:
        for start in range(0, len(X), chunk):
            rows, targets, shares = (part[start : start + chunk] for part in (X, Y, weight))
            size = round_up(len(rows), stream_rows()) if start else size_class(len(rows))
            padded = pad_rows(rows, size), pad_rows(targets, size), pad_rows(shares, size, 0)
            part = _block_sum(term, constants, *padded)
            total = jax.block_until_ready(part if total is None else _added(total, part))
            bar.update(len(rows))
    return total  # type: ignore[return-value]


@eqx.filter_jit
def _block_sum(term: Callable[..., T], constants: Any, *arrays: Array) -> T:
    return sum_blocks(term, constants, stream_rows(), *arrays)


@jax.jit
def _added(total: T, part: T) -> T:
    return jax.tree.map(jnp.add, total, part)  # type: ignore[no-any-return]


def _strips(basis: Basis, X: Array) -> list[Array]:
    """`basis.shifted(X)` as separate arrays, since slicing one for each product would copy it."""
    count = 8 if len(basis.used) > 512 else 1
    columns = (jnp.split(part, count) for part in (basis.centers, basis.used, basis.shift))
    return [
        basis._replace(centers=centers, used=used, shift=shift).shifted(X)
        for centers, used, shift in zip(*columns, strict=True)
    ]


def _sums(shifted: list[Array], features: list[Array], Y: Array, weight: Array) -> Any:
    """The lower tiles of the features' weighted products, and the linear sums."""
    weighted, pairs = [strip * weight[None] for strip in features], positions(len(features))
    tiles = [matmul(features[i], weighted[j].T) for i, j in zip(*pairs, strict=True)]
    targets = weight[:, None] * jnp.column_stack([jnp.ones_like(weight), Y])
    return tiles, jnp.vstack([matmul(strip, targets) for strip in shifted]), targets.sum(0)


def _quick_sums(basis: Basis, X: Array, Y: Array, weight: Array) -> Any:
    shifted = _strips(basis, X)
    return _sums(shifted, shifted, Y, weight)


def _whitened_sums(basis: Basis, X: Array, Y: Array, weight: Array) -> Any:
    shifted = _strips(basis, X)
    # The whitener is triangular, so a strip of features needs only the strips up to its own.
    blocks = [
        jnp.split(rows, len(shifted), 1) for rows in jnp.split(basis.whitener.T, len(shifted))
    ]
    features = [
        reduce(jnp.add, map(matmul, blocks[i][: i + 1], shifted)) for i in range(len(shifted))
    ]
    return _sums(shifted, features, Y, weight)


@eqx.filter_jit
def _moments(
    basis: Basis, tiles: list[Array], linear: Array, totals: Array, centred: bool, quick: bool
) -> Moments:
    W, total, scatter = basis.whitener, totals[0], untile(jnp.stack(tiles))
    if quick:
        scatter = matmul(W.T, matmul(scatter, W) + quick_jitter(basis, total) * W)
    mean, offset = linear[:, 0] / total, totals[1:] / total
    whitened = matmul(W.T, mean)
    scatter -= total * jnp.outer(whitened, whitened)
    cross = matmul(W.T, linear[:, 1:] - total * jnp.outer(mean, offset))
    if centred:
        return Moments(total, mean, offset, scatter, cross)
    whitened = matmul(W.T, mean + basis.shift)
    scatter += total * jnp.outer(whitened, whitened)
    cross += total * jnp.outer(whitened, offset)
    return Moments(total, -basis.shift, jnp.zeros_like(offset), scatter, cross)
