"""Get many small compiled calls to the device quickly."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")

_ARRAYS = (np.ndarray, np.generic, jax.Array)


def compiled(function: Callable[..., T]) -> Callable[..., T]:
    """`jax.jit`, with every leaf static that is not an array. The result must be all arrays.

    `eqx.filter_jit` allows any result, but a call takes it longer than a small prediction does.
    """

    def run(static: Any, arrays: list[Any]) -> T:
        structure, others = static
        leaves = (other if array is None else array for array, other in zip(arrays, others))  # noqa: B905
        return function(*jax.tree.unflatten(structure, leaves))

    run.__name__ = function.__name__
    jitted = jax.jit(run, static_argnums=0)

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        leaves, structure = jax.tree.flatten(arguments)
        arrays = [leaf if isinstance(leaf, _ARRAYS) else None for leaf in leaves]
        others = tuple(None if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves)
        return jitted((structure, others), arrays)  # type: ignore[no-any-return]

    return call
