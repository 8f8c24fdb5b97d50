"""One algorithm, two back ends: NumPy and SciPy on the host, or JAX's own operations.

Compiling a whole algorithm takes seconds, and again for each number of rows. So a direct call on a
CPU runs it on the host, and compiles only small programs of fixed shapes, such as a kernel's tile.
Under a trace, on an accelerator or on a mesh, the same lines build one JAX program.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import on_cpu, size_class
from jaxkern.runtime.precision import as_numpy, holds_numbers, is_tracing

T = TypeVar("T")


def is_on_host() -> bool:
    return not is_tracing() and on_cpu() and jax.sharding.get_abstract_mesh().empty


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        return getattr(np if is_on_host() else jnp, name)


xp: Any = _Namespace()
"""`numpy` on the host, and otherwise `jax.numpy`."""


@functools.cache
def staged(function: Callable[..., T]) -> Callable[..., T]:
    """Run an algorithm on NumPy arrays on the host, and otherwise as one compiled program."""
    whole = compiled(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        if not is_on_host():
            return whole(*arguments)
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arguments)):
            arguments = jax.tree.map(_as_view, arguments)
        with np.errstate(all="ignore"):  # As in JAX, a failure travels as NaN.
            return function(*arguments)

    return call


def program(function: Callable[..., T]) -> Callable[..., T]:
    """`compiled`, with results that an algorithm on the host gets as NumPy arrays."""
    run = compiled(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        result = run(*arguments)
        return jax.tree.map(as_numpy, result) if is_on_host() else result

    return call


def _as_view(leaf: Any) -> Any:
    return as_numpy(leaf) if holds_numbers(leaf) else leaf


def working_size(rows: int) -> int:
    """The size that rows are padded to. The host needs no padding."""
    return rows if is_on_host() else size_class(rows)
