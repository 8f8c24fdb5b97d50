"""Samples that are not rows of numbers, such as strings, for kernels that run the user's code."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from jaxkern.kernels import Precomputed


def are_objects(X: Any) -> bool:
    """Whether X is anything but a table of numbers."""
    if sparse.issparse(X):
        return False
    try:
        return np.asarray(X, float).ndim != 2
    except (TypeError, ValueError):
        return True


def as_objects(X: Any) -> np.ndarray:
    """A copy with one sample in each place of its first axis, whatever their lengths."""
    return np.array(X, object) if hasattr(X, "shape") else np.fromiter(X, object)


def validate_objects(
    estimator: Any, validate: Callable[..., tuple[Any, np.ndarray]], X: Any, y: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The samples and y, which `validate` checks against their row numbers."""
    X = as_objects(X)
    _, y = validate(Precomputed.rows(len(X), np.float64), y)
    del estimator.n_features_in_
    return X, y
