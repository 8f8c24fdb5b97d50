"""One-against-one classification: the dual of each pair of classes."""

from typing import Any, NamedTuple

import numpy as np

from jaxkern.models.labels import codes, count_classes, sides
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
        number = count_classes(y, number)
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
