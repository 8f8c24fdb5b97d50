"""Turn what users hold into checked arrays, and pad them to a size class."""

import itertools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.runtime.precision import Numbers, is_traced, is_tracing, namespace


def as_numbers(values: Any, name: str) -> Numbers:
    """A real array, checked to be finite unless it is traced."""
    if isinstance(values, jax.core.Tracer) or (
        isinstance(values, list | tuple) and is_traced(values)
    ):
        return jnp.asarray(values)
    if hasattr(values, "tocsr"):
        raise TypeError(f"{name} is sparse. Use jaxkern.estimators, or pass {name}.toarray().")
    try:
        array = np.asarray(values)
        if array.dtype.kind in "OSU":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold only numbers, with none missing: {error}") from error
    if array.dtype.kind in "cmM":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity.")
    return array


def as_rows(X: Any, name: str = "X", features: int | None = None) -> Numbers:
    """A matrix with one sample a row. A vector is one feature."""
    X = as_numbers(X, name)
    if X.ndim == 1:
        X = X[:, None]
    if X.ndim != 2:
        raise ValueError(f"{name} must have one or two dimensions, not shape {X.shape}.")
    if 0 in X.shape:
        raise ValueError(f"{name} has no {'features' if len(X) else 'rows'}.")
    if features is not None and X.shape[1] != features:
        raise ValueError(f"{name} has {X.shape[1]} features, but {features} are expected.")
    return X


def column_names(X: Any) -> tuple[str, ...] | None:
    """The labels of a DataFrame's columns."""
    names = tuple(getattr(X, "columns", ()))
    is_labelled = names and all(isinstance(name, Hashable) for name in names)
    return tuple(map(str, names)) if is_labelled else None


def require_columns(X: Any, expected: tuple[str, ...] | None, name: str = "X") -> None:
    """Refuse a DataFrame whose columns are not the expected ones, in the expected order."""
    if expected is None or (found := column_names(X)) is None:
        return
    # A frame that was made from an array has numbers, which only another order can contradict.
    is_numbered = any("".join(labels).isdigit() for labels in (found, expected))
    if is_numbered and sorted(found) != sorted(expected):
        return
    for at, (given, wanted) in enumerate(itertools.zip_longest(found, expected)):
        if given != wanted:
            raise ValueError(
                f"Column {at} of {name} is {given!r}, but {wanted!r} is expected there. "
                "Pass the same columns, in the same order."
            )


def as_targets(y: Any, rows: int) -> Numbers:
    y = as_numbers(y, "y")
    if y.ndim not in (1, 2) or 0 in y.shape[1:]:
        raise ValueError(f"y must be a vector, or have a column per target, not shape {y.shape}.")
    if len(y) != rows:
        raise ValueError(f"y has {len(y)} rows, but X has {rows}.")
    return y


def as_weights(weights: Any, rows: int, dtype: Any, name: str = "sample_weight") -> Numbers:
    if weights is None:
        return np.ones(rows, dtype)
    weights = as_numbers(weights, name)
    if weights.shape not in ((), (rows,)):
        raise ValueError(f"{name} has shape {weights.shape}, but X has {rows} rows.")
    if not is_traced(weights):
        if (weights < 0).any():
            raise ValueError(f"{name} contains a negative weight.")
        if not weights.any():
            raise ValueError(f"{name} is zero for every row: at least one weight must be positive.")
    return namespace(weights).broadcast_to(weights, (rows,)).astype(dtype)


def is_single(dtype: Any) -> bool:
    """Whether features of this type ask for float32. Integers count as double."""
    return bool(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 4)


def in_one_dtype(*arrays: Numbers) -> list[Numbers]:
    """Cast to the widest floating-point type among the arrays, of which the first is features."""
    widths = [a.dtype.itemsize for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]
    single = is_single(arrays[0].dtype) and max(widths) <= 4
    dtype = np.dtype(np.float32 if single else np.float64)
    if is_tracing():
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    return [a if a.dtype == dtype else a.astype(dtype) for a in arrays]


def as_dataset(X: Any, y: Any, sample_weight: Any) -> tuple[Numbers, Numbers, Numbers]:
    X = as_rows(X)
    X, y = in_one_dtype(X, as_targets(y, len(X)))
    return X, y, as_weights(sample_weight, len(X), X.dtype)


def pad_rows(array: Numbers, rows: int, fill: float | None = None) -> Numbers:
    """Extend to `rows` with `fill`, or with the last row, which is valid under any kernel."""
    if len(array) == rows:
        return array
    if isinstance(array, jax.core.Tracer):
        extra = array[-1:] if fill is None else jnp.asarray(fill, array.dtype)
        shape = rows - len(array), *array.shape[1:]
        return jnp.concatenate([array, jnp.broadcast_to(extra, shape)])
    padded = np.empty((rows, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    padded[len(array) :] = padded[len(array) - 1] if fill is None else fill
    return padded


def real_rows(rows: Numbers, count: int) -> tuple[Numbers, Numbers]:
    """Row numbers with the first in place of each that is past `count`, and which are not."""
    return namespace(rows).where(rows < count, rows, rows[0]), rows < count


def blocks(array: np.ndarray, size: int, fill: float | None = None) -> list[tuple[slice, Numbers]]:
    """Where each block of `size` rows lies, and its rows, which in the last block are padded."""
    cuts = (slice(start, min(start + size, len(array))) for start in range(0, len(array), size))
    return [(cut, pad_rows(array[cut], size, fill)) for cut in cuts]
