"""Array operations that trace and compile sooner than their `jax.numpy` forms.

A first call takes a few milliseconds for each CPU kernel, and these forms need fewer.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxkern.runtime.backend import is_on_host
from jaxkern.runtime.precision import Numbers, is_traced


def take(stack: Array, index: Numbers, axis: int = 0) -> Array:
    """`stack[index]`, for an index that is in range and not negative."""
    if is_on_host():
        return stack[(*[slice(None)] * axis, index)]
    return lax.dynamic_index_in_dim(stack, index, axis, False, allow_negative_indices=False)


def put(stack: Array, index: Numbers, value: Array) -> Array:
    """`stack.at[index].set(value)`, likewise. The host changes `stack` in place."""
    if isinstance(stack, np.ndarray) and is_on_host():
        stack[index] = value
        return stack
    value = value.astype(stack.dtype)
    return lax.dynamic_update_index_in_dim(stack, value, index, 0, allow_negative_indices=False)


def largest(values: Array) -> Array:
    """`values.max(0)` for floats, with no derivative."""
    if is_on_host():
        return values.max(0)
    window = len(values), *[1] * (values.ndim - 1)
    lowest = np.array(-np.inf, values.dtype)
    return lax.reduce_window(lax.stop_gradient(values), lowest, lax.max, window, window, "VALID")[0]


def scatter_add(shape: tuple[int, ...], index: Any, values: Numbers) -> Numbers:
    """`zeros(shape).at[index].add(values)`."""
    if is_traced((index, values)):
        return jnp.zeros(shape, values.dtype).at[index].add(values)
    np.add.at(total := np.zeros(shape, values.dtype), index, values)
    return total
