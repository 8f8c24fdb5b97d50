"""Get many small compiled calls to the device quickly."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

S = TypeVar("S")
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


def map_threads(function: Callable[[S], T], items: Sequence[S]) -> list[T]:
    """The function of each item, on every core and with x64 on. An error waits for no others."""
    device = jax.default_device.value

    def run(item: S) -> T:
        with jax.enable_x64(True), jax.default_device(device):
            return function(item)

    # A mesh belongs to this thread, and its devices must all work on the same item.
    if len(items) == 1 or not jax.sharding.get_abstract_mesh().empty:
        return list(map(run, items))
    # The spare thread keeps the cores busy while another holds the interpreter.
    pool = ThreadPoolExecutor((os.cpu_count() or 1) + 1)
    try:
        return list(pool.map(run, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
