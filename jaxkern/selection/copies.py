"""Which equal rows are copies of one observation, and which are equal by chance.

A copy in the training fold makes memorising look perfect, so copies are held out together. But in
a discrete table equal rows are independent, and new data will repeat them too. Holding those out
together would leave only the opposite labels to learn from.
"""

import numpy as np

# With m distinct rows among n, m² ≤ this × n means a few settings that are each repeated often.
_FEW_SETTINGS = 5.5
# Fewer settings than this may be a design even if they are continuous and have no noise.
_MANY_SETTINGS = 10
# The counts of this many sets of equal rows do not share a factor by chance.
_MANY_SETS = 20
# Targets count as noisy if this share of the repeated rows have the X of a row with another y.
_NOISY_SHARE = 0.2


def find_copies(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A label for each row, which those to hold out together share. They have equal X."""
    setting, target, rows = row_numbers(X), row_numbers(y), np.arange(len(X))
    equal = row_numbers(np.column_stack([setting, target]))
    counts = np.bincount(equal)
    if counts.max() == 1:
        return rows
    distinct = distinct_rows(X)
    is_discrete = _is_discrete(distinct)
    # Exact repeats of many continuous rows and their targets are no design, but a repeated file.
    may_be_designed = is_discrete or len(distinct) < max(_MANY_SETTINGS, len(counts))
    if may_be_designed and len(distinct) ** 2 <= _FEW_SETTINGS * len(X):
        return rows

    # A file that is present several times multiplies every count.
    times = np.gcd.reduce(counts) if len(counts) >= _MANY_SETS else 1
    order, counts = np.argsort(equal, kind="stable"), counts // times
    originals, first = order[::times], np.unique(equal, return_index=True)[1]
    if counts.max() == 1:
        return first[equal]

    def share_of_repeats(numbers: np.ndarray) -> float:
        """Of the repeated rows, those whose number belongs to several sets of equal rows."""
        return float(np.average(np.bincount(numbers)[numbers] > 1, weights=counts - 1))

    if share_of_repeats(setting[first]) >= _NOISY_SHARE:
        # Noise repeats a discrete target, but never a continuous one.
        is_chance = share_of_repeats(target[first]) >= 0.5
        if is_chance and not is_discrete:  # Continuous rows that were labelled several times.
            return np.unique(setting, return_index=True)[1][setting]
    else:
        ratio = _expected_repeats(distinct, len(originals)) / (len(originals) - len(distinct))
        # Draws from a small population have high counts that vary, as those of copies do not.
        is_saturated = is_discrete and counts.mean() >= 3 and counts.var() >= counts.mean() / 2
        is_chance = bool(is_saturated or 0.6 < ratio < 1.5)
    return originals.repeat(times)[np.argsort(order)] if is_chance else first[equal]


def _is_discrete(distinct: np.ndarray) -> bool:
    """Whether each column repeats its values among the distinct rows."""
    return all(2 * len(np.unique(column)) <= len(distinct) for column in distinct.T)


def _expected_repeats(distinct: np.ndarray, rows: int) -> float:
    """How many of so many rows would repeat an earlier one, if the columns were independent."""
    pairs, chance = len(distinct) * (len(distinct) - 1), 1.0
    for column in distinct.T:
        counts = np.unique(column, return_counts=True)[1]
        chance *= (counts * (counts - 1)).sum() / pairs
        if chance * rows**2 < 1:
            return 0.0
    return float(rows + np.expm1(-rows * chance) / chance)


def can_merge(copies: np.ndarray, y: np.ndarray) -> bool:
    """Whether the rows that share a label share their targets too."""
    _, first, place = np.unique(copies, return_index=True, return_inverse=True)
    return bool((y[first[place]] == y).all())


def merge_copies(copies: np.ndarray, *weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """One row for each set of `copies`, where each given row went, and the sets' summed weights.

    A row with the weight of all its copies gives the same fit, and holds them out together.
    """
    _, kept, place = np.unique(copies, return_index=True, return_inverse=True)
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
