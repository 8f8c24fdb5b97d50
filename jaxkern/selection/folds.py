"""Which rows are held out together."""

import numbers
from typing import Any

import numpy as np

from jaxkern.models.held_out import Splits
from jaxkern.runtime.precision import Numbers, is_traced, namespace

DEFAULT_FOLDS = 5
SMALLEST_CLASS = 25
"""A subsample keeps this many rows of each class, if it has them."""


def make_splits(cv: Any, rows: int, groups: Any = None, strata: Numbers = None) -> Splits:
    """The (train, test) row numbers that `cv` and `groups` stand for.

    Args:
        strata: The class of each row, from 0. Each fold gets an even share of each.
    """
    if cv is not None and not isinstance(cv, numbers.Integral):
        if groups is not None:
            raise ValueError(
                "groups has no effect on the folds given in cv. Pass only one of them."
            )
        return _checked_splits(cv, rows)
    group_of_row = np.arange(rows) if groups is None else _group_numbers(groups, rows)
    sizes = np.bincount(group_of_row)
    count = max(2, min(DEFAULT_FOLDS, len(sizes))) if cv is None else int(cv)
    if not 2 <= count <= len(sizes):
        units = "rows" if groups is None else "groups"
        raise ValueError(f"cv must be from 2 to the number of {units}, {len(sizes)}, not {count}.")

    shuffled = np.random.RandomState(0).permutation(len(sizes))
    strata = np.zeros(rows, int) if strata is None else strata
    if groups is None:  # The sizes do not depend on the labels, so those may be traced.
        xp, turn = namespace(strata), np.arange(rows) % count
        order = xp.asarray(shuffled)[xp.argsort(strata[shuffled], stable=True)]
        return [(xp.sort(order[turn != k]), xp.sort(order[turn == k])) for k in range(count)]
    if is_traced(strata):
        raise ValueError("Grouped folds need concrete labels. Under jit, pass the folds as cv.")

    # Deal the groups out, the largest first, each to the fold with the least of its classes.
    np.add.at(shares := np.zeros((len(sizes), strata.max() + 1)), (group_of_row, strata), 1)
    shares /= np.maximum(shares.sum(0), 1)
    fold_of_group, loads = np.empty_like(sizes), np.zeros((count, shares.shape[1]))
    for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        fold_of_group[group] = emptiest = np.lexsort([loads.sum(1), loads @ shares[group]])[0]
        loads[emptiest] += shares[group]
    fold = fold_of_group[group_of_row]
    return [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(count)]


def restrict(splits: Splits, kept: np.ndarray) -> Splits:
    """The splits of the rows in the mask `kept`, renumbered, less those that end up empty."""
    number = np.cumsum(kept) - 1
    parts = ((number[train[kept[train]]], number[test[kept[test]]]) for train, test in splits)
    return [(train, test) for train, test in parts if len(train) and len(test)]


def subsample(strata: np.ndarray, share: float, least: float, seed: int) -> np.ndarray:
    """A mask of a share of each class, but `least` rows of it. One seed gives nested masks."""
    sizes, order = np.bincount(strata), np.random.default_rng(seed).permutation(len(strata))
    order = order[np.argsort(strata[order], stable=True)]
    rank = np.argsort(order) - (sizes.cumsum() - sizes)[strata]
    return rank < np.maximum(sizes * share, least).round()[strata]


def search_sample(strata: np.ndarray, splits: Splits | None, rows: float, seed: int) -> np.ndarray:
    """A mask of about `rows` rows to search on. Small test folds stay whole."""
    kept = subsample(strata, rows / len(strata), SMALLEST_CLASS, seed)
    for _, test in splits or []:
        least = rows / (2 * len(splits or []))
        if kept[test].sum() < least:
            kept[test] |= subsample(strata[test], least / len(test), 1, seed)
    return kept


def _group_numbers(groups: Any, rows: int) -> np.ndarray:
    groups = np.asarray(groups)
    if groups.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"groups has shape {groups.shape}, but X has {rows} rows.")
    try:
        names, numbers = np.unique(groups.ravel(), return_inverse=True)
    except TypeError as error:
        raise ValueError(f"groups has missing values or mixed types: {error}") from error
    if (names != names).any():
        raise ValueError("groups contains NaN.")
    return numbers


def _checked_splits(cv: Any, rows: int) -> Splits:
    if isinstance(cv, float | str) or not np.iterable(cv):
        raise TypeError(
            f"cv must be a number of folds or a list of (train, test) index arrays, not {cv!r}. "
            "For a scikit-learn splitter, pass list(cv.split(X, y))."
        )
    splits = [(_checked_rows(train, rows), _checked_rows(test, rows)) for train, test in cv]
    if not splits:
        raise ValueError("cv has no folds. A generator can be used only once: pass a list.")
    return splits


def _checked_rows(indices: Any, rows: int) -> Numbers:
    if is_traced(indices):
        return indices
    indices = np.asarray(indices)
    if indices.ndim == 1 and indices.size:
        try:
            if len(found := np.arange(rows)[indices]):
                return found
        except IndexError as error:
            raise ValueError(f"cv has indices that do not fit X's {rows} rows: {error}") from error
    raise ValueError("Each fold in cv needs a vector of training rows and one of test rows.")
