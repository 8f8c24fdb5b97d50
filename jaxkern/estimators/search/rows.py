"""Recognise equal rows in data as users hold it, before and after a pipeline's steps."""

import itertools
import pickle
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from jaxkern.selection.copies import find_copies, row_numbers


def copies_in(raw: Any, seen: Any, y: Any) -> np.ndarray:
    """A label for each row, which copies share.

    Args:
        raw: The user's X.
        seen: The same rows as the kernel sees them, perhaps without a column that told them apart.
            None if they are the raw ones.
        y: The targets, if there are any.
    """
    table = _as_table(raw)
    y = np.zeros(len(table)) if y is None else _as_table(y)
    copies = find_copies(table, y)
    if seen is None:
        return copies
    rounded = _rounded(_as_table(seen))
    if row_numbers(rounded).max() >= row_numbers(table).max():
        return copies
    links = np.tile(np.arange(len(y)), 2), np.r_[copies, find_copies(rounded, y)]
    graph = sparse.coo_array((np.ones(2 * len(y)), links), shape=(len(y), len(y)))
    return np.asarray(connected_components(graph, directed=False)[1])


def equal_rows(X: Any) -> np.ndarray:
    """A number from 0 for each row, which equal rows share."""
    return row_numbers(_as_table(X))


def values_at(X: Any, known: Any, values: np.ndarray) -> np.ndarray | None:
    """For each row of X, the value of the equal row of `known`. None unless each has just one."""
    if X is known:
        return values
    if sparse.issparse(X) != sparse.issparse(known) or np.shape(X)[1:] != np.shape(known)[1:]:
        return None
    both = (sparse.vstack if sparse.issparse(X) else np.vstack)([known, X])
    numbers = equal_rows(both)
    own, wanted = numbers[: len(values)], numbers[len(values) :]
    if np.array_equal(own, wanted):
        return values
    place = np.full(len(numbers), -1)
    place[own] = np.arange(len(own))
    is_used = np.isin(own, wanted)
    is_single = np.allclose(values[is_used], values[place[own[is_used]]], rtol=1e-6, atol=0)
    return values[place[wanted]] if is_single and (place[wanted] >= 0).all() else None


def _as_table(X: Any) -> np.ndarray:
    """Numbers that are equal where X's values are: in each column, or if it is sparse, each row."""
    if sparse.issparse(X):
        X = sparse.csr_array(X, copy=True)
        X.sum_duplicates()
        X.eliminate_zeros()
        spans = itertools.starmap(slice, itertools.pairwise(X.indptr))
        return _codes((X.indices[at].tobytes(), X.data[at].tobytes()) for at in spans)[:, None]
    table = np.asarray(X, None if hasattr(X, "shape") else object)
    table = table.reshape(len(table), -1)
    if table.dtype.kind in "biuf":
        return table
    return np.column_stack([_codes(map(pickle.dumps, column)) for column in table.T])


def _codes(keys: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _rounded(table: np.ndarray) -> np.ndarray:
    """Without the last digits, in which a matrix product's equal rows may differ."""
    table = table.astype(float)
    span = np.ptp(table, axis=0)
    return np.round((table - table[0]) / np.where(span > 0, span, 1), 9)
