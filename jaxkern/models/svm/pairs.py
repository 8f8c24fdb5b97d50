"""One-against-one classification: labels, the dual of each pair of classes, and voting."""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxkern.qp.problem import Dual
from jaxkern.runtime.hardware import dual_blocks, require_memory
from jaxkern.runtime.precision import Numbers, is_traced, namespace


class Classes(NamedTuple):
    """What must be known of the labels before tracing.

    Attributes:
        number: How many classes there are.
        pair_rows: Room for the rows of the two largest ones.
    """

    number: int
    pair_rows: int

    @classmethod
    def of(cls, y: Numbers, number: int | None, fits: Any = (slice(None),)) -> "Classes":
        """Check the labels, and make room for a fit on each of the subsets `fits`."""
        if y.ndim != 1:
            raise ValueError(f"y must be a vector of labels, not shape {y.shape}.")
        if is_traced(y) or is_traced(fits):
            if number is None and is_traced(y):
                raise ValueError("Traced labels cannot be counted: pass SVMClassifier(n_classes=).")
            return cls(number or cls.of(y, None).number, dual_blocks(len(y)).rows)
        labels = np.unique(y)
        require_two_classes(y, np.ones(len(y)))
        is_signed = np.array_equal(labels, [-1, 1])
        number = number or (2 if is_signed else int(labels[-1]) + 1)
        if not (is_signed and number == 2) and not (
            labels[0] >= 0 and labels[-1] < number and (labels % 1 == 0).all()
        ):
            raise ValueError(
                f"y must hold the labels 0 to n_classes - 1, or ±1, not {labels[:6]}. "
                "jaxkern.estimators.SVC takes any labels."
            )
        needed = 20.0 * number**2 * len(y)
        require_memory(needed, f"One-against-one on {number:,} classes", "Use fewer classes.")
        counts = (np.bincount(codes(y[rows]), minlength=2) for rows in fits)
        return cls(number, dual_blocks(max(int(np.sort(c)[-2:].sum()) for c in counts)).rows)

    def duals(self, labels: Numbers, bound: Numbers) -> Dual:
        """A dual for each pair. A row whose label is `number` is in none of them."""
        xp, (plus, minus) = namespace(labels, bound), sides(self.number)
        order = xp.argsort(xp.asarray(labels), stable=True)
        edges = xp.searchsorted(xp.asarray(labels)[order], xp.arange(self.number + 1))
        sizes, place = xp.diff(edges), xp.arange(self.pair_rows)[None]
        first, both = sizes[plus, None], sizes[plus, None] + sizes[minus, None]
        at = xp.where(place < first, edges[plus, None] + place, edges[minus, None] + place - first)
        rows = order[xp.where(place < both, at, 0)].astype(np.int32)
        sign = xp.where(place < first, 1, xp.where(place < both, -1, 0)).astype(bound.dtype)
        box = xp.asarray(bound)[rows]
        low, high, zeros = xp.where(sign < 0, -box, 0), xp.where(sign > 0, box, 0), 0 * sign
        return Dual(rows, both[:, 0].astype(np.int32), sign, low, high, zeros[:, 0], zeros)


def require_two_classes(y: np.ndarray, weight: np.ndarray) -> None:
    if (y[weight > 0] == y[weight.argmax()]).all():
        raise ValueError("y has only one class with positive sample_weight, and needs two.")


def codes(y: Numbers) -> Numbers:
    """Labels as the integers 0 to k - 1."""
    return namespace(y).maximum(y, 0).astype(np.int32)


@functools.lru_cache(maxsize=8)
def sides(classes: int) -> tuple[np.ndarray, np.ndarray]:
    """For each pair, the class of its positive and of its negative values, as in scikit-learn."""
    # JAX would remember how it narrowed a cached 64-bit array, and reuse that under x64.
    first, second = np.array(np.triu_indices(classes, 1), np.int32)
    return (second, first) if classes == 2 else (first, second)


@functools.lru_cache(maxsize=8)
def pairs_of(classes: int) -> tuple[np.ndarray, np.ndarray]:
    """For each class, the pairs that it is in, in the order of its rivals, and its sign there."""
    plus, minus = sides(classes)
    pair, sign = np.zeros((2, classes, classes), np.int32)
    pair[plus, minus] = pair[minus, plus] = np.arange(len(plus))
    sign[plus, minus], sign[minus, plus] = 1, -1
    is_rival = ~np.eye(classes, dtype=bool)
    return pair[is_rival].reshape(classes, -1), sign[is_rival].reshape(classes, -1)


def votes(decision: Numbers, classes: int) -> Numbers:
    """How many of its pairs each class wins on each row. A value of zero goes to the later."""
    pair, sign = pairs_of(classes)
    decision = decision.reshape(len(decision), -1)
    is_positive = decision >= 0 if classes == 2 else decision > 0
    return (is_positive.T[pair] == (sign > 0)[..., None]).sum(1, dtype=np.int32).T
