"""Compiled functions of a kernel, which an algorithm on the host calls many times."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxkern.inputs import pad_rows
from jaxkern.params import cast
from jaxkern.runtime.backend import is_on_host
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.precision import Numbers, as_numpy, on_device

# Rows to take at once hold about this many numbers.
_ENTRIES = 2**16


def bound(function: Callable[..., Any], kernel: Any, *first: Numbers) -> functools.partial[Any]:
    """`partial(function, kernel, *first)`, compiled. It takes the kernel apart only once."""
    leaves, structure = jax.tree.flatten(kernel)
    arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
    others = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
    return functools.partial(_compiled(function, structure, others), on_device(arrays), *first)


@functools.lru_cache(maxsize=128)
def _compiled(function: Callable[..., Any], structure: Any, others: tuple[Any, ...]) -> Any:
    def run(arrays: list[Any], *arguments: Any) -> Any:
        pairs = zip(arrays, others, strict=True)
        leaves = [other if array is None else array for array, other in pairs]
        return function(structure.unflatten(leaves), *arguments)

    run.__name__ = function.__name__
    return compiled(run)


def by_rows(function: Callable[..., Any], kernel: Any, X: Numbers) -> Numbers:
    """`function(kernel, X)`, which treats each row alone. On the host, one program serves any X."""
    if not is_on_host():
        return function(kernel, X)
    program, size = (
        bound(_in_precision(function), kernel),
        min(max(64, _ENTRIES // X.shape[1]), 1024),
    )
    parts = [program(pad_rows(X[at : at + size], size)) for at in range(0, len(X), size)]
    return np.concatenate([*map(as_numpy, parts)])[: len(X)]


@functools.cache
def _in_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda kernel, X: function(cast(kernel, X.dtype), X))
