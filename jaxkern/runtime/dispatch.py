"""The one `jax.jit` wrapper, and the upkeep of the programs that it compiles."""

import functools
import gc
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxkern.runtime.precision import is_tracing

T = TypeVar("T")

_ARRAYS = (np.ndarray, np.generic, jax.Array)
# XLA maps a few regions of memory for each CPU kernel, and crashes at Linux's limit of 65,530.
_MOST_MAPPINGS = 35_000
_TRACES_PER_CHECK = 8

_programs: list[Any] = []
_unchecked_traces: list[str] = []


def compiled(function: Callable[..., T]) -> Callable[..., T]:
    """`jax.jit`, with every leaf static that is not an array. The result must be all arrays.

    `eqx.filter_jit` allows any result, but a call takes it longer than a small prediction does.
    """

    def run(static: Any, arrays: list[Any]) -> T:
        _unchecked_traces.append(function.__name__)
        structure, others = static
        leaves = (other if array is None else array for array, other in zip(arrays, others))  # noqa: B905
        return function(*jax.tree.unflatten(structure, leaves))

    run.__name__ = function.__name__
    _programs.append(jitted := jax.jit(run, static_argnums=0))

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        if len(_unchecked_traces) >= _TRACES_PER_CHECK and not is_tracing():
            _make_room_for_code()
        leaves, structure = jax.tree.flatten(arguments)
        arrays = [leaf if isinstance(leaf, _ARRAYS) else None for leaf in leaves]
        others = tuple(None if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves)
        return jitted((structure, others), arrays)  # type: ignore[no-any-return]

    return call


def is_short_of_mappings() -> bool:
    return sys.platform == "linux" and (
        Path("/proc/self/maps").read_bytes().count(b"\n") > _MOST_MAPPINGS
    )


def _make_room_for_code() -> None:
    """Drop our own programs, and no one else's, before they use up the process's mappings."""
    _unchecked_traces.clear()
    if is_short_of_mappings():
        for program in _programs:
            program.clear_cache()
        gc.collect()
