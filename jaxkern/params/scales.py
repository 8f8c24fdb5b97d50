"""Scales of the data that a few wild values do not set."""

import numpy as np

# Quantiles of this many rows are accurate enough.
_SAMPLE = 1000


def winsorised(X: np.ndarray) -> np.ndarray:
    """X with each column clipped, at a distance from its median that a normal one hardly reaches.

    That is three times the deviation which four in five stay below. Values at the median do not
    count, so a sparse or binary column keeps its rare values.
    """
    sample = X[:: -(-len(X) // _SAMPLE)]
    median = np.median(sample, 0)
    deviations = np.sort(abs(sample - median), 0)
    rank = len(sample) - 1 - np.count_nonzero(deviations, 0) // 5
    usual = np.take_along_axis(deviations, np.asarray(rank)[None], 0)[0]
    reach = np.where(usual > 0, 3 * usual, np.inf).astype(X.dtype)
    return np.clip(X, median - reach, median + reach)  # type: ignore[no-any-return]
