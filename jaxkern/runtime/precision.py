"""Whether values are traced or concrete, and how they move between the host and the device."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

Numbers: TypeAlias = Any
"""A NumPy array, a JAX array or a tracer; at the public surface, anything array-like."""

Array: TypeAlias = Any
"""An array in an algorithm for both back ends: NumPy's on the host, and otherwise JAX's."""

T = TypeVar("T")

# The defaults are TF32 on a GPU and bfloat16 on a TPU.
matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether a JAX transformation is in progress. Arguments cannot tell: closures trace too."""
    return bool(get_opaque_trace_state() != _UNTRACED)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def namespace(*trees: Any) -> ModuleType:
    """NumPy for concrete values, since JAX would compile each small step for each new shape."""
    return jnp if is_traced(trees) else np


def as_numpy(array: Numbers) -> np.ndarray:
    """A view of a result. Ctrl-C ends the wait for it, which it cannot do inside NumPy."""
    return np.asarray(array.block_until_ready() if isinstance(array, jax.Array) else array)


def holds_numbers(leaf: Any) -> bool:
    """Whether this is a concrete JAX array that NumPy can read, as it cannot a random key."""
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return is_concrete and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def on_host(tree: T) -> T:
    """Copy the concrete JAX arrays of a tree to NumPy."""

    def copied(leaf: Any) -> Any:
        return as_numpy(leaf).copy() if holds_numbers(leaf) else leaf

    return jax.tree.map(copied, tree)


def on_device(tree: T) -> T:
    """Copy a tree's large NumPy arrays to the device once, for many calls to share."""
    return jax.tree.map(
        lambda leaf: (
            jax.device_put(leaf) if isinstance(leaf, np.ndarray) and leaf.size > 4096 else leaf
        ),
        tree,
    )


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array that starts on a cache line. XLA reads it in place, and would copy another."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def without_derivatives(tree: T) -> T:
    """`stop_gradient`, for a tree that may also hold leaves which are not arrays."""
    if not is_tracing():
        return tree
    return jax.tree.map(
        lambda leaf: jax.lax.stop_gradient(leaf) if eqx.is_array(leaf) else leaf, tree
    )


def on_numpy(
    function: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: Any, *arrays: Numbers
) -> jax.Array:
    """Call a NumPy function from compiled code.

    The callback's thread may have x64 off, so numbers travel to and from it as their bits.
    """
    arrays = tuple(map(jnp.asarray, arrays))
    dtypes = [array.dtype for array in arrays]

    def call(*bits: Any) -> np.ndarray:
        result = function(*(np.asarray(b).view(kind) for b, kind in zip(bits, dtypes, strict=True)))
        return np.ascontiguousarray(result, dtype).view(np.uint32)

    words = jax.ShapeDtypeStruct(
        (*shape[:-1], shape[-1] * np.dtype(dtype).itemsize // 4), np.uint32
    )
    bits = (array.view(np.uint32) for array in arrays)
    return jax.pure_callback(call, words, *bits, vmap_method="sequential").view(dtype)
