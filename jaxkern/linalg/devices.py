"""Spread blocks of rows over the devices of the mesh that `jax.set_mesh` has set, if any.

Arguments and results are the same on every device. Only the work is divided.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array

from jaxkern.hardware import round_up
from jaxkern.inputs import pad_rows

T = TypeVar("T")


def _axes() -> tuple[str, ...]:
    """None inside a `shard_map`, which has divided the work already."""
    mesh = jax.sharding.get_abstract_mesh()
    return () if mesh.manual_axes else mesh.axis_names


def device_count() -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in _axes())


def summed_over_devices(share: Callable[[Any], T]) -> T:
    """The sum of `share(number)`, where each device computes the term with its own number."""
    if device_count() == 1:
        return share(0)
    axes = _axes()
    return _on_each(lambda: lax.psum(share(lax.axis_index(axes)), axes))


def map_blocks(function: Callable[..., Array], size: int, *arrays: Array) -> Array:
    """`function` on blocks of at most `size` rows of the arrays, with its rows joined again."""
    blocks, axes = _cut(size, arrays, [None] * len(arrays)), _axes()

    def share(number: Any) -> Array:
        return lax.map(lambda block: function(*block), [part[number] for part in blocks])

    if device_count() == 1:
        result = share(0)
    else:
        result = _on_each(lambda: lax.all_gather(share(lax.axis_index(axes)), axes, tiled=True))
    return result.reshape(-1, *result.shape[2:])[: len(arrays[0])]


def sum_blocks(function: Callable[..., T], size: int, *arrays: Array) -> T:
    """The sum of `function` over blocks of rows. The last array is padded with zeros."""
    blocks = _cut(size, arrays, [*[None] * (len(arrays) - 1), 0])

    def add(total: T, block: list[Array]) -> tuple[T, None]:
        return jax.tree.map(jnp.add, total, function(*block)), None

    def share(number: Any) -> T:
        own = [part[number] for part in blocks]
        shapes = jax.eval_shape(function, *(part[0] for part in own))
        return lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), own)[0]

    return summed_over_devices(share)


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


def _on_each(function: Callable[[], T]) -> T:
    return jax.shard_map(function, in_specs=(), out_specs=PartitionSpec(), check_vma=False)()
