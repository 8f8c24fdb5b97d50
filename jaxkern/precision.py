"""Which floating-point type a computation runs in, and where its result lives."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, ParamSpec, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxkern.hardware import make_room_for_code

Numbers: TypeAlias = Any
"""A NumPy array, a JAX array or a tracer; at the public surface, anything array-like."""

P = ParamSpec("P")
T = TypeVar("T")

# The defaults are TF32 on a GPU and bfloat16 on a TPU.
matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


def is_tracing() -> bool:
    """Whether a JAX transformation is in progress. Arguments cannot tell: closures trace too."""
    with jax.core.eval_context():
        untraced = get_opaque_trace_state()
    return bool(get_opaque_trace_state() != untraced)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def namespace(*trees: Any) -> ModuleType:
    """NumPy for concrete values, since JAX would compile each small step for each new shape."""
    return jnp if is_traced(trees) else np


def as_numpy(array: Numbers) -> np.ndarray:
    """A view of a result. Ctrl-C ends the wait for it, which it cannot do inside NumPy."""
    return np.asarray(array.block_until_ready() if isinstance(array, jax.Array) else array)


def on_host(tree: T) -> T:
    """Copy the concrete JAX arrays of a tree to NumPy."""

    def copied(leaf: Any) -> Any:
        is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        return as_numpy(leaf).copy() if is_concrete else leaf

    return jax.tree.map(copied, tree)  # type: ignore[no-any-return]


def on_device(tree: T) -> T:
    """Copy a tree's large NumPy arrays to the device once, for many calls to share."""
    return jax.tree.map(
        lambda leaf: (
            jax.device_put(leaf) if isinstance(leaf, np.ndarray) and leaf.size > 4096 else leaf
        ),
        tree,
    )


def without_derivatives(tree: T) -> T:
    """`stop_gradient`, for a tree that may also hold leaves which are not arrays."""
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


def keeps_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Let a direct call compute in float64, whatever JAX's global flag says.

    With the flag off, float64 results return as NumPy: a float64 JAX array would narrow at its
    next use. Under a transformation the flag rules, since the backward pass is traced later,
    outside any scope that is entered here.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_tracing():
            args, kwargs = jax.tree.map(_unshared, (args, kwargs))
            return function(*args, **kwargs)
        make_room_for_code()
        with jax.enable_x64(True):
            result = function(*args, **kwargs)
        return jax.tree.map(_deliver, result)

    return wrapper


class precise_method:
    """`keeps_precision` for a method, whose bound form can be passed to `jax.jit` as it is.

    Equinox would bind it to an object that hashes the module's arrays, which `jax.jit` refuses.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = keeps_precision(function)

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return self.function
        bound = jax.tree_util.Partial(self.function, module)
        bound.__doc__ = self.function.__doc__
        return bound


def _unshared(leaf: Any) -> Any:
    """JAX remembers the narrowed form of a constant by identity, and would reuse it under x64."""
    return leaf.copy() if isinstance(leaf, np.ndarray) and not jax.enable_x64.value else leaf


def _deliver(leaf: Any) -> Any:
    if not eqx.is_array(leaf):
        return leaf
    if jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype:
        return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf)
    return on_host(leaf)[()] if leaf.ndim == 0 else on_host(leaf)
