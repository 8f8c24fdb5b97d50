"""Nyström features ``φ(x) = Wᵀ k(centers, x)``, and their moments over a stream of rows.

W whitens the centres' Gram matrix, so that ``φ(x)·φ(z)`` approximates the kernel.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxkern.inputs import blocks, pad_rows
from jaxkern.kernels import Kernel
from jaxkern.kernels.prepared import Entries
from jaxkern.kernels.programs import prepare
from jaxkern.linalg.cholesky import whitener
from jaxkern.linalg.dense import (
    assembled,
    lower_times,
    matmul,
    scatter_tiles,
    strip_count,
)
from jaxkern.linalg.devices import HOST_BLOCKS, device_count, sum_blocks
from jaxkern.linalg.products import gram_diagonal
from jaxkern.linalg.regularised import unit_of
from jaxkern.runtime.backend import is_on_host, program, staged, working_size, xp
from jaxkern.runtime.hardware import stream_rows
from jaxkern.runtime.precision import Array, Numbers, is_tracing, namespace, without_derivatives
from jaxkern.runtime.progress import progress_bar

T = TypeVar("T")

_BLOCKS_PER_CALL = 8

PROCESS_JITTER = 1e-10
"""A process's centres get this share of their mean variance as noise.

With no more than rounding needs, the variance that they leave unexplained would be so jagged in
the hyperparameters that a search could not converge.
"""


def choose_centers(
    X: Numbers, is_usable: Bool[Array, " n"], count: int, seed: int
) -> tuple[Numbers, Numbers]:
    """Random rows, and which of them are usable. Padding X does not change the choice."""
    arrays = namespace(X, is_usable)
    shuffled = np.argsort(np.random.RandomState(seed).random_sample(len(X)))
    order = arrays.argsort(~arrays.asarray(is_usable)[shuffled], stable=True)
    rows = arrays.sort(arrays.asarray(shuffled)[order[:count]])
    return arrays.asarray(X)[rows], arrays.asarray(is_usable)[rows]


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
    def of(cls, kernel: Kernel, centers: Numbers, is_used: Numbers, share: float = 0) -> "Basis":
        """On the centres' matrix, `jittered` by a share."""
        size = working_size(len(centers))
        used = pad_rows(is_used.astype(centers.dtype), size, 0)
        return _basis(kernel, pad_rows(centers, size), used, share)

    def shifted(self, X: Float[Array, "n d"]) -> Float[Array, "m n"]:
        return _shifted(self.kernel, self.centers, self.used, self.shift, X)


def _shifted(kernel: Kernel, centers: Array, used: Array, shift: Array, X: Array) -> Array:
    if not is_on_host():
        return kernel.gram(centers, X) * used[:, None] - shift[:, None]
    entries, left, right = prepare(kernel, centers, len(X))
    parts = [
        _shifted_block(entries, left(rows), right, used, shift)[: cut.stop - cut.start]
        for cut, rows in blocks(X, HOST_BLOCKS * stream_rows())
    ]
    return (parts[0] if len(parts) == 1 else np.vstack(parts)).T


@program
def _shifted_block(entries: Entries, left: Array, right: Array, used: Array, shift: Array) -> Array:
    return entries(left, right) * used[None] - shift[None]


def jittered(matrix: Float[Array, "m m"], used: Float[Array, " m"], share: float) -> Array:
    """With a share of its mean diagonal on its diagonal. This map is its own transpose."""
    return matrix + xp.diag(used * (share * (used * xp.diag(matrix)).sum() / used.sum()))


@staged
def _basis(kernel: Kernel, centers: Array, used: Array, share: float) -> Basis:
    K = _shifted(kernel, centers, used, 0 * used, centers) * used[None]
    unit = unit_of(gram_diagonal(kernel, centers))
    # Just above the rounding of K, which is all that a singular K needs. Far from the origin
    # that is more than a few ε, and `pair`, which takes exact differences, shows how much.
    error = abs(K[:16] - _by_pairs(kernel, centers[:16], centers) * xp.outer(used[:16], used)).max()
    jitter = used.sum() * xp.maximum(8 * np.finfo(K.dtype).eps, without_derivatives(error) / unit)
    shift = without_derivatives(K.sum(1) / used.sum())
    spread = without_derivatives(matmul((K - shift[:, None]) ** 2, used).max() / used.sum())
    W = whitener(jittered(K, used, share) + xp.diag(unit * (jitter + 1 - used)))
    return Basis(kernel, centers, used, W, shift, spread)


_by_pairs = program(Kernel.gram)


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


def feature_moments(basis: Basis, X: Numbers, Y: Numbers, weight: Numbers) -> Moments:
    """Those from zero, with both sums made of the very same rounded features.

    A likelihood subtracts one from the other, and would magnify any disagreement.
    """
    unshifted = basis._replace(shift=xp.zeros_like(basis.shift))
    tiles, linear, totals = streamed(_feature_sums, unshifted, X, Y, weight)
    offset = xp.zeros_like(totals[1:])
    return Moments(totals[0], -basis.shift, offset, assembled(tiles), linear[:, 1:])


def quick_jitter(basis: Basis, total: Numbers) -> Numbers:
    return 4 * len(basis.used) ** 0.5 * float(xp.finfo(basis.used.dtype).eps) * basis.spread * total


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
            size = working_size(len(rows))
            padded = pad_rows(rows, size), pad_rows(targets, size), pad_rows(shares, size, 0)
            part = _block_sum(term, constants, *padded)
            total = jax.block_until_ready(part if total is None else _added(total, part))
            bar.update(len(rows))
    return total  # type: ignore[return-value]


@staged
def _block_sum(term: Callable[..., T], constants: Any, *arrays: Array) -> T:
    return sum_blocks(term, constants, stream_rows(), *arrays)


@staged
def _added(total: T, part: T) -> T:
    return jax.tree.map(xp.add, total, part)


def _strips(basis: Basis, X: Array) -> list[Array]:
    """`basis.shifted(X)` as separate arrays, since slicing one for each product would copy it."""
    count = strip_count(len(basis.used))
    columns = (xp.split(part, count) for part in (basis.centers, basis.used, basis.shift))
    return [
        basis._replace(centers=centers, used=used, shift=shift).shifted(X)
        for centers, used, shift in zip(*columns, strict=True)
    ]


def _sums(shifted: list[Array], features: list[Array], Y: Array, weight: Array) -> Any:
    """The lower tiles of the features' weighted products, and the linear sums."""
    tiles = scatter_tiles(features, weight)
    targets = weight[:, None] * xp.column_stack([xp.ones_like(weight), Y])
    return tiles, xp.vstack([matmul(strip, targets) for strip in shifted]), targets.sum(0)


def _quick_sums(basis: Basis, X: Array, Y: Array, weight: Array) -> Any:
    shifted = _strips(basis, X)
    return _sums(shifted, shifted, Y, weight)


def _whitened_sums(basis: Basis, X: Array, Y: Array, weight: Array) -> Any:
    shifted = _strips(basis, X)
    return _sums(shifted, _whitened(basis, shifted), Y, weight)


def _feature_sums(basis: Basis, X: Array, Y: Array, weight: Array) -> Any:
    features = _whitened(basis, _strips(basis, X))
    return _sums(features, features, Y, weight)


def _whitened(basis: Basis, shifted: list[Array]) -> list[Array]:
    # The whitener is triangular, so a strip of features needs only the strips up to its own.
    parts = [xp.split(rows, len(shifted), 1) for rows in xp.split(basis.whitener.T, len(shifted))]
    return [
        reduce(xp.add, map(matmul, row[:i], shifted), lower_times(row[i], shifted[i]))
        for i, row in enumerate(parts)
    ]


@staged
def _moments(
    basis: Basis, tiles: list[Array], linear: Array, totals: Array, centred: bool, quick: bool
) -> Moments:
    W, total, scatter = basis.whitener, totals[0], assembled(tiles)
    if quick:
        scatter = matmul(W.T, matmul(scatter, W) + quick_jitter(basis, total) * W)
    mean, offset = linear[:, 0] / total, totals[1:] / total
    whitened = matmul(W.T, mean)
    scatter -= total * xp.outer(whitened, whitened)
    cross = matmul(W.T, linear[:, 1:] - total * xp.outer(mean, offset))
    if centred:
        return Moments(total, mean, offset, scatter, cross)
    whitened = matmul(W.T, mean + basis.shift)
    scatter += total * xp.outer(whitened, whitened)
    cross += total * xp.outer(whitened, offset)
    return Moments(total, -basis.shift, xp.zeros_like(offset), scatter, cross)
