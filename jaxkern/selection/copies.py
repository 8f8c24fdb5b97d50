"""Which equal rows are copies of one observation, and which are equal by chance.

A copy in the training fold makes memorising look perfect, so copies are held out together. But in
a discrete table equal rows are independent, and new data will repeat them too. Holding those out
together would leave only the opposite labels to learn from.
"""

import numpy as np

# With m distinct rows among n, m² ≤ this × n means a few settings that are each repeated often.
_FEW_SETTINGS = 5.5
# The counts of this many sets of equal rows do not share a factor by chance.
_MANY_SETS = 20
# Targets count as noisy if this share of the repeated rows have the X of a row with another y.
_NOISY_SHARE = 0.2


def find_copies(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each row, the first row that it is a copy of, which may be itself."""
    setting, target, rows = row_numbers(X), row_numbers(y), np.arange(len(X))
    equal = row_numbers(np.column_stack([setting, target]))
    counts = np.bincount(equal)
    if counts.max() == 1 or (setting.max() + 1) ** 2 <= _FEW_SETTINGS * len(X):
        return rows
    # A file that is present several times multiplies every count.
    times = np.gcd.reduce(counts) if len(counts) >= _MANY_SETS else 1
    order = np.argsort(equal, kind="stable")
    originals, copies = order[::times], np.empty_like(rows)
    if _repeats_by_chance(X[originals], setting[originals], target[originals], equal[originals]):
        copies[order] = originals.repeat(times)
    else:
        copies[order] = order[counts.cumsum() - counts].repeat(counts)
    return copies


def _repeats_by_chance(
    X: np.ndarray, setting: np.ndarray, target: np.ndarray, equal: np.ndarray
) -> bool:
    """The last three arguments number each row's X, its y, and the two together."""
    _, first, counts = np.unique(equal, return_index=True, return_counts=True)
    if len(first) == len(X):
        return False
    has_other_targets = np.bincount(setting[first])[setting[first]] > 1
    has_common_target = np.bincount(target[first])[target[first]] > 1
    if np.average(has_other_targets, weights=counts - 1) >= _NOISY_SHARE:
        # Noise repeats a discrete target, but never a continuous one.
        return bool(np.average(has_common_target, weights=counts - 1) >= 0.5)
    distinct = distinct_rows(X)
    return bool(0.6 < _expected_repeats(distinct, len(X)) / (len(X) - len(distinct)) < 1.5)


def _expected_repeats(distinct: np.ndarray, rows: int) -> float:
    """How many of so many rows would repeat an earlier one, if the columns were independent."""
    pairs, chance = len(distinct) * (len(distinct) - 1), 1.0
    for column in distinct.T:
        counts = np.unique(column, return_counts=True)[1]
        chance *= (counts * (counts - 1)).sum() / pairs
        if chance * rows**2 < 1:
            return 0.0
    return float(rows + np.expm1(-rows * chance) / chance)


def merge_copies(copies: np.ndarray, *weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """One row for each set of `copies`, where each given row went, and the sets' summed weights.

    A row with the weight of all its copies gives the same fit, and holds them out together.
    """
    kept, place = np.unique(copies, return_inverse=True)
    return kept, place, *(np.bincount(place, weight).astype(weight.dtype) for weight in weights)


def row_numbers(X: np.ndarray) -> np.ndarray:
    """A number from 0 for each row, which equal rows share."""
    return np.unique(_as_bytes(X), return_inverse=True)[1]


def distinct_rows(X: np.ndarray) -> np.ndarray:
    """The distinct rows, in an order that does not depend on the given one."""
    return X[np.unique(_as_bytes(X), return_index=True)[1]]


def _as_bytes(X: np.ndarray) -> np.ndarray:
    """One opaque value a row, which sorts far faster than a row of numbers."""
    X = np.ascontiguousarray(X.reshape(len(X), -1) + 0)  # Adding zero turns -0.0 into 0.0.
    return X.view(np.dtype((np.void, X.shape[1] * X.itemsize))).ravel()
