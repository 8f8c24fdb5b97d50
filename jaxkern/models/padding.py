"""Fields of a fit that JAX sees padded and a reader does not, so that more rows compile nothing."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np

from jaxkern.inputs import pad_rows
from jaxkern.runtime.precision import Numbers, as_numpy, is_traced, is_tracing

T = TypeVar("T")


def with_padded_rows(**fills: float | None) -> Callable[[type[T]], type[T]]:
    """Declare such fields of a dataclass, each with what pads it: a number, or its last row."""

    def declare(kind: type[T]) -> type[T]:
        for name, fill in fills.items():
            setattr(kind, name, _PaddedRows(name, fill))
        return kind

    return declare


def padded_leaves(fit: Any, size: int) -> dict[str, Numbers]:
    """Each of those fields that has rows, at this size."""
    leaves = {}
    for name, leaf in vars(fit).items():
        field = getattr(type(fit), name, None)
        if isinstance(field, _PaddedRows) and np.ndim(leaf) and len(leaf) != size:
            leaves[name] = pad_rows(getattr(fit, name), size, field.fill)
    return leaves


class _PaddedRows:
    """A field whose leaf may have rows past the fit's `count`, which reading it leaves out.

    A shape cannot depend on a traced count, so then the padding shows.
    """

    def __init__(self, name: str, fill: float | None) -> None:
        self.name, self.fill = name, fill

    def __set__(self, fit: Any, leaf: Any) -> None:
        vars(fit)[self.name] = leaf

    def __get__(self, fit: Any, owner: Any = None) -> Any:
        if fit is None:
            return self
        leaf, count = vars(fit)[self.name], vars(fit).get("count")
        if not (_is_known(count) and eqx.is_array(leaf) and leaf.ndim > count.ndim):
            return leaf
        # A stack of fits has leading axes.
        return _sliced(leaf, (*[slice(None)] * count.ndim, slice(as_numpy(count).max())))


def _is_known(count: Any) -> bool:
    return eqx.is_array(count) and count.dtype.kind == "i" and not is_traced(count)


def _sliced(leaf: Numbers, index: tuple[slice, ...]) -> Numbers:
    """JAX would compile a slice for each count."""
    if isinstance(leaf, np.ndarray | jax.core.Tracer):
        return leaf[index]
    rows = as_numpy(leaf)[index]
    if is_tracing():
        return rows
    with jax.enable_x64(True):
        return jax.device_put(rows)
