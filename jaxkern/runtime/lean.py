"""Array operations that trace and compile sooner than their `jax.numpy` forms.

A first call takes a few milliseconds for each CPU kernel, and these forms need fewer.
"""

import numpy as np
from jax import lax
from jaxtyping import Array

from jaxkern.runtime.precision import Numbers


def take(stack: Array, index: Numbers, axis: int = 0) -> Array:
    """`stack[index]`, for an index that is in range and not negative."""
    return lax.dynamic_index_in_dim(stack, index, axis, False, allow_negative_indices=False)


def put(stack: Array, index: Numbers, value: Array) -> Array:
    """`stack.at[index].set(value)`, likewise."""
    value = value.astype(stack.dtype)
    return lax.dynamic_update_index_in_dim(stack, value, index, 0, allow_negative_indices=False)


def largest(values: Array) -> Array:
    """`values.max(0)` for floats, with no derivative."""
    window = len(values), *[1] * (values.ndim - 1)
    lowest = np.array(-np.inf, values.dtype)
    return lax.reduce_window(lax.stop_gradient(values), lowest, lax.max, window, window, "VALID")[0]
