"""Operations along the variables of a stack of duals, which differ between NumPy and a trace.

Arrays have one row for each dual. In a trace, a stack holds a single dual.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxkern.linalg.products import Subset
from jaxkern.qp.smo import index_of, packed
from jaxkern.runtime.backend import is_on_host
from jaxkern.runtime.hardware import round_up
from jaxkern.runtime.lean import largest
from jaxkern.runtime.precision import Numbers, is_tracing


def highest(values: Numbers) -> Numbers:
    """The maximum along the last axis."""
    return np.maximum.reduce(values, -1) if isinstance(values, np.ndarray) else largest(values.T)


def _flat(index: Numbers, values: Numbers) -> Numbers:
    return index if len(index) == 1 else index + values.shape[1] * np.arange(len(index))[:, None]


def pick(values: Numbers, index: Numbers) -> Numbers:
    """`take_along_axis`."""
    if is_tracing():
        return jnp.asarray(values)[0][index]
    return values.take(_flat(index, values))


def placed(values: Numbers, index: Numbers, new: Numbers) -> Numbers:
    """The values, with `new` at the distinct places `index`."""
    if is_tracing():
        return jnp.asarray(values).at[0, index].set(new, unique_indices=True)
    values = values.copy()
    values.reshape(-1)[_flat(index, values)] = new
    return values


class Selection(NamedTuple):
    """Some variables of each dual: the first `size` of the distinct ones in `order`."""

    order: Numbers
    size: Numbers

    @classmethod
    def where(cls, mask: Numbers, least: int = 1) -> "Selection":
        """Those in the mask. The host cuts `order` short, but keeps at `least` so many."""
        if not is_on_host():
            return cls(*(part[None] for part in Subset.where(mask[0])))
        size = mask.sum(1, dtype=np.int32)
        return cls((~mask).argsort(1, kind="stable")[:, : max(size.max(), least)], size)


def nearest(distance: Numbers, taken: Numbers, count: int) -> Numbers:
    """The places of `count` small distances, which are not negative, other than `taken`.

    Each strided bucket gives its least. That needs no sort, and takes fewer rounds than the very
    least would, since those lie close together. Every bucket has a place that is not taken.
    """
    if is_on_host():
        duals, width = distance.shape
        padded = np.full((duals, round_up(width, count)), np.inf, distance.dtype)
        np.fmin(distance, np.finfo(distance.dtype).max, out=padded[:, :width])
        buckets = placed(padded, taken, np.inf).reshape(duals, -1, count)
        return buckets.argmin(1) * count + np.arange(count)
    keys = packed((1 / (1 + distance)).reshape(-1, count)).reshape(-1).at[taken[0]].set(-1)
    place = index_of(keys.reshape(-1, count).max(0), len(keys) // count)
    return (place * count + jnp.arange(count, dtype=np.int32))[None]
