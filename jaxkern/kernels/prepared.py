"""A kernel's matrix against fixed rows, with the work on single rows done beforehand in NumPy.

What is left for a compiled program is often one matrix product and one formula. That compiles in a
third of the time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from jaxkern.params import cast

Entries: TypeAlias = Callable[[Array, Array], Array]
"""A block of the matrix. It is a pytree, and so can be an argument of a compiled program."""


def entries_of(function: Callable[[Any, Array, Array], Array], kernel: Any) -> Entries:
    """``function(kernel, left, right)``, with the kernel in the precision of the rows."""
    return Partial(_in_precision, function, kernel)


class Prepared(NamedTuple):
    """``kernel.gram(X, Z) = entries(left(X), right)``, for any X."""

    entries: Entries
    left: Callable[[np.ndarray], np.ndarray]
    right: np.ndarray

    @classmethod
    def plain(cls, kernel: Any, Z: np.ndarray) -> "Prepared":
        return cls(entries_of(_gram, kernel), _unchanged, Z)

    def joined(self, other: "Prepared", operation: Callable[[Array, Array], Array]) -> "Prepared":
        """The sum or product of two matrices, whose rows lie side by side."""

        def left(X: np.ndarray) -> np.ndarray:
            return np.hstack([self.left(X), other.left(X)])

        entries = Partial(_joined, operation, self.right.shape[1], (self.entries, other.entries))
        return Prepared(entries, left, np.hstack([self.right, other.right]))

    @property
    def is_plain(self) -> bool:
        return self.left is _unchanged


def _in_precision(function: Callable[..., Array], kernel: Any, left: Array, right: Array) -> Array:
    return function(cast(kernel, left.dtype), left, right)


def _joined(
    operation: Callable[..., Array], columns: int, parts: Any, left: Array, right: Array
) -> Array:
    first = parts[0](left[:, :columns], right[:, :columns])
    return operation(first, parts[1](left[:, columns:], right[:, columns:]))


def _gram(kernel: Any, X: Array, Z: Array) -> Array:
    return kernel.gram(X, Z)  # type: ignore[no-any-return]


def _unchanged(X: np.ndarray) -> np.ndarray:
    return X
