"""Spread blocks of rows over the devices of the mesh that `jax.set_mesh` has set, if any.

Arguments and results are the same on every device. Only the work is divided. A function gets
its arrays as arguments, since on a mesh with explicit axes `shard_map` cannot close over them.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array

from jaxkern.inputs import pad_rows
from jaxkern.runtime.backend import is_on_host
from jaxkern.runtime.hardware import round_up

T = TypeVar("T")

HOST_BLOCKS = 2
"""The host sums this many blocks in one term, since each term may be a large matrix."""


def _axes() -> tuple[str, ...]:
    """None inside a `shard_map`, which has divided the work already."""
    mesh = jax.sharding.get_abstract_mesh()
    return () if mesh.manual_axes else mesh.axis_names


def device_count() -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in _axes())


def summed_over_devices(share: Callable[..., T], *arguments: Any) -> T:
    """The sum of `share(number, *arguments)`, in which each device has its own number."""
    return _on_each(share, lax.psum, arguments)


def map_blocks(function: Callable[..., Array], constants: Any, size: int, *arrays: Array) -> Array:
    """`function(constants, *block)` on blocks of at most `size` rows, joined again."""

    def share(number: Any, constants: Any, blocks: list[Array]) -> Array:
        return lax.map(lambda block: function(constants, *block), [part[number] for part in blocks])

    if len(arrays[0]) <= size and device_count() == 1:  # Saves tracing a loop.
        return function(constants, *arrays)
    if is_on_host():
        return np.concatenate([function(constants, *block) for block in _slices(size, arrays)])
    blocks = _cut(size, arrays, [None] * len(arrays))
    result = _on_each(share, functools.partial(lax.all_gather, tiled=True), (constants, blocks))
    return result.reshape(-1, *result.shape[2:])[: len(arrays[0])]


def sum_blocks(function: Callable[..., T], constants: Any, size: int, *arrays: Array) -> T:
    """The sum of `function(constants, *block)` over blocks. The last array is padded with zeros."""
    if is_on_host():
        terms = (function(constants, *block) for block in _slices(HOST_BLOCKS * size, arrays))
        return functools.reduce(lambda *both: jax.tree.map(operator.iadd, *both), terms)

    def share(number: Any, constants: Any, blocks: list[Array]) -> T:
        term = jax.checkpoint(functools.partial(function, constants))

        def add(total: T, block: list[Array]) -> tuple[T, None]:
            return jax.tree.map(jnp.add, total, term(*block)), None

        own = [part[number] for part in blocks]
        shapes = jax.eval_shape(term, *(part[0] for part in own))
        return lax.scan(add, jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes), own)[0]

    blocks = _cut(size, arrays, [*[None] * (len(arrays) - 1), 0])
    return summed_over_devices(share, constants, blocks)


def _slices(size: int, arrays: tuple[Array, ...]) -> Iterator[list[Array]]:
    for start in range(0, len(arrays[0]), size):
        yield [array[start : start + size] for array in arrays]


def _cut(size: int, arrays: tuple[Array, ...], fills: list[Any]) -> list[Array]:
    """Each array with leading axes for the device, its block and the row."""
    devices, rows = device_count(), len(arrays[0])
    size = min(size, -(-rows // devices))
    padded = round_up(rows, size * devices)
    shape = devices, padded // size // devices, size
    return [
        jnp.reshape(pad_rows(array, padded, fill), (*shape, *array.shape[1:]))
        for array, fill in zip(arrays, fills, strict=True)
    ]


def _on_each(share: Callable[..., T], join: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    if device_count() == 1:
        return share(0, *arguments)
    axes = _axes()
    (arrays, rest) = eqx.partition(arguments, eqx.is_array)
    everywhere = PartitionSpec()

    def run(arrays: Any) -> T:
        return join(share(lax.axis_index(axes), *eqx.combine(arrays, rest)), axes)

    return jax.shard_map(run, in_specs=everywhere, out_specs=everywhere, check_vma=False)(arrays)
