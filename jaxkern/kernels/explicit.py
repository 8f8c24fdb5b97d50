"""The kernels that are inner products of finitely many features, and those features.

Types are matched exactly, since a subclass may have its own formula.
"""

import itertools
import math
from collections import Counter
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels.base import Constant, Product, Sum, scalar
from jaxkern.kernels.distances import per_feature
from jaxkern.kernels.dot_product import Linear, Polynomial
from jaxkern.kernels.mapped import Columns
from jaxkern.runtime.backend import xp


def feature_count(kernel: Any, columns: int) -> float:
    """How many features the kernel has on so many columns. For most, infinitely many."""
    kind = type(kernel)
    if kind in (Sum, Product):
        counts = [feature_count(part, columns) for part in (kernel.k1, kernel.k2)]
        return sum(counts) if kind is Sum else math.prod(counts)
    if kind is Columns:
        return feature_count(kernel.kernel, len(kernel.columns))
    if kind is Polynomial:
        return math.comb(columns + kernel.degree, columns)
    return {Linear: columns, Constant: 1}.get(kind, math.inf)


def feature_map(kernel: Any, X: Float[Array, "n d"]) -> Float[Array, "n k"]:
    """Rows whose inner products are the kernel's values. A negative `coef0` gives NaN."""
    kind = type(kernel)
    if kind in (Sum, Product):
        first, second = (feature_map(part, X) for part in (kernel.k1, kernel.k2))
        if kind is Sum:
            return xp.hstack([first, second])
        return (first[:, :, None] * second[:, None]).reshape(len(X), -1)
    if kind is Columns:
        return feature_map(kernel.kernel, kernel.features(X))
    if kind is Constant:
        return _root_column(scalar("value", kernel.value), X)
    return _monomials(kernel, X) if kind is Polynomial else X


def _root_column(value: Array, X: Array) -> Float[Array, "n 1"]:
    return xp.full((len(X), 1), xp.sqrt(value), X.dtype)


def _monomials(kernel: Polynomial, X: Array) -> Array:
    """Each times the root of its coefficient in the expanded power."""
    scaled = X * xp.sqrt(per_feature(kernel.gamma, X))[None]
    scaled = xp.hstack([_root_column(scalar("coef0", kernel.coef0), X), scaled])
    terms = list(itertools.combinations_with_replacement(range(scaled.shape[1]), kernel.degree))
    repeats = [math.prod(map(math.factorial, Counter(term).values())) for term in terms]
    orderings = np.array([math.factorial(kernel.degree) / count for count in repeats])
    monomials = scaled[:, np.array(terms, np.int32)].prod(2)
    return monomials * np.sqrt(orderings).astype(X.dtype)[None]
