"""Structure that a model has left in its residuals, and the widths that could fit it.

No gradient points to a ripple that the kernel is too wide to follow, or to one column among
hundreds. Both show in the residuals, at a small share of the cost of an evaluation.
"""

import dataclasses
from collections.abc import Iterator
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from jaxkern.kernels.distances import typical_gamma
from jaxkern.params import winsorised
from jaxkern.selection.guard import Guard

_QUERIES, _QUERIES_PER_BLOCK, _NEIGHBOURS = 800, 50, 8
# With more features, a row's nearest neighbour is hardly nearer than the others.
_MOST_FEATURES = 20
# A kernel interpolates well if it is this many times wider than the gaps between rows.
_WIDTH_IN_GAPS = 2.5
_BINS = 6
# How many columns of pure noise seem relevant, on average. The guard then refuses them.
_FALSE_ALARMS = 0.1
# The weakest correlation that is worth a descent, and how it must grow to be worth another.
_LEAST_CORRELATION, _GROWTH = 0.02, 1.25
# In log coordinates. The descent has seen any nearer width already.
_NEW_WIDTH = 1
# The share of a squared distance that the other columns start with.
_BACKGROUND = 0.03
_ROWS_TO_UNTIE = 2
_FIRST_COLUMNS = 4


@dataclasses.dataclass
class Leads:
    """Finds new starts for one candidate, and remembers those that it has followed.

    Attributes:
        correlation: That of the last ripple.
        selections: The sets of columns that have been tried as the relevant ones.
    """

    correlation: float = 0
    selections: set[frozenset[int]] = dataclasses.field(default_factory=set)

    def follow(
        self, guard: Guard, end: np.ndarray, X: np.ndarray, residuals: np.ndarray
    ) -> Iterator[tuple[Guard, np.ndarray | None]]:
        """Points to descend from, or None to scan for one, each with its guard.

        Args:
            end: Where the descent that left these residuals ended.
        """
        space = guard.space
        if not any(axis.is_width for axis in space.axes):
            return
        X = winsorised(X.astype(float))
        if guard.is_tied:
            yield from self._by_columns(guard, X, residuals)
            if not guard.relevant:  # The model may have absorbed a signal that y still shows.
                yield from self._by_columns(guard, *space.observations[:2])
        if guard.is_tied and len(X) >= _ROWS_TO_UNTIE * X.shape[1]:
            # Correlated columns may have a signal only together.
            yield guard._replace(is_tied=False), None
        if guard.axes:
            X = X * typical_gamma(X, centred=True, ard=True) ** 0.5
        ripple = find_ripple(X, residuals)
        if ripple.correlation > max(_LEAST_CORRELATION, _GROWTH * self.correlation):
            self.correlation = ripple.correlation
            for axis, point in space.magnified(ripple.magnification):
                if abs((point - end)[axis.where].mean()) > _NEW_WIDTH:
                    yield guard, point

    def _by_columns(
        self, guard: Guard, X: np.ndarray, residuals: np.ndarray
    ) -> Iterator[tuple[Guard, np.ndarray]]:
        """Forward selection, in steps that grow with the number of columns chosen."""
        new = [column for column in relevant_columns(X, residuals) if column not in guard.relevant]
        relevant = (*guard.relevant, *new[: _FIRST_COLUMNS + len(guard.relevant)])
        features = X.shape[1]
        if not new or len(relevant) >= features or frozenset(relevant) in self.selections:
            return
        self.selections.add(frozenset(relevant))
        shares = np.full(features, _BACKGROUND)
        shares[list(relevant)] = features / len(relevant)
        for _, point in guard.space.magnified(shares**0.5):
            yield guard._replace(relevant=relevant), point


class Ripple(NamedTuple):
    """How well the residuals of nearest neighbours agree.

    Attributes:
        correlation: Less three of its standard errors.
        magnification: How many times finer than the spread of X a kernel can resolve.
    """

    correlation: float
    magnification: float


def find_ripple(X: np.ndarray, residuals: np.ndarray) -> Ripple:
    """From some rows' nearest neighbours that are not equal to them."""
    if X.shape[1] > _MOST_FEATURES or len(X) <= _NEIGHBOURS:
        return Ripple(0, 1)
    X = X - X.mean(0)
    norms, queries = (X * X).sum(1), np.arange(0, len(X), -(-len(X) // _QUERIES))
    columns, nearest = np.ascontiguousarray(-2 * X.T), np.zeros((len(queries), _NEIGHBOURS), int)
    for start in range(0, len(queries), _QUERIES_PER_BLOCK):
        block = queries[start : start + _QUERIES_PER_BLOCK]
        # No BLAS, whose idle threads would slow the solver's.
        distances = np.einsum("ik,kj->ij", X[block], columns) + norms + norms[block, None]
        distances[distances <= 1e-13 * norms[block, None]] = np.inf
        for found in nearest[start : start + len(block)].T:
            found[:] = distances.argmin(1)
            distances[np.arange(len(block)), found] = np.inf
    residuals = _centred(residuals)
    gap, variance = np.median(((X[queries] - X[nearest[:, 0]]) ** 2).sum(1)), residuals.var(0).sum()
    if not (gap > 0 and variance > 0):
        return Ripple(0, 1)
    # The nearest neighbour shows a fine ripple, and the mean of several a faint one.
    products = np.einsum("it,ikt->ki", residuals[queries], residuals[nearest])
    products = np.array([products[0], products.mean(0)])
    least = (products.mean(1) - 3 * products.std(1) / len(queries) ** 0.5).max()
    return Ripple(least / variance, max(1, (norms.mean() / gap) ** 0.5 / _WIDTH_IN_GAPS))


def relevant_columns(X: np.ndarray, residuals: np.ndarray) -> list[int]:
    """Those between whose quantiles the residuals differ beyond chance, the clearest first.

    Their sizes count too, since a product of two columns has no mean along either.
    """
    residuals = _centred(residuals)
    residuals = np.hstack([residuals, _centred(abs(residuals))])
    variances = residuals.var(0)
    residuals = residuals[:, variances > 0] / variances[variances > 0] ** 0.5
    # A value that many rows share gets a bin of its own.
    edges = np.quantile(X, np.arange(1, _BINS) / _BINS, 0)
    bins = sum((edge < X).astype(np.int8) + (edge <= X) for edge in edges)
    explained, used = np.zeros((X.shape[1], residuals.shape[1])), np.zeros(X.shape[1])
    for number in np.unique(bins):
        members = (bins == number).T
        counts = members.sum(1)
        explained += (members @ residuals) ** 2 / np.maximum(counts, 1)[:, None]
        used += counts > 0
    # The cube root of χ² is nearly normal, after Wilson and Hilferty.
    freedom = np.maximum(used - 1, 1)
    variance = 2 / (9 * freedom)
    scores = (np.cbrt(explained.max(1, initial=0) / freedom) - 1 + variance) / variance**0.5
    threshold = NormalDist().inv_cdf(1 - _FALSE_ALARMS / max(explained.size, 1))
    return np.argsort(-scores)[: np.count_nonzero(scores > threshold)].tolist()  # type: ignore[no-any-return]


def _centred(residuals: np.ndarray) -> np.ndarray:
    residuals = winsorised(residuals.reshape(len(residuals), -1).astype(float))
    return residuals - residuals.mean(0)  # type: ignore[no-any-return]
