"""The solver's compiled work: kernel products in tiles, and SMO on blocks.

Both find their rows by number and loop over a list of tasks, so their shapes need not follow the
size of a dual or the number of duals.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxkern.linalg.devices import device_count, summed_over_devices
from jaxkern.linalg.products import View
from jaxkern.qp.smo import smo
from jaxkern.runtime.lean import put, take
from jaxkern.runtime.precision import Numbers


class Products(NamedTuple):
    """Products ``K[rows, columns] @ weights``, with each of the three cut into tiles.

    Attributes:
        tasks: For a tile of rows, its number, and the start and the stop of its tiles of columns.
        used: How many tasks there are.
    """

    rows: Numbers
    columns: Numbers
    weights: Numbers
    tasks: Numbers
    used: Numbers


def _rows(table: Array, numbers: Array) -> Array:
    options = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    return jnp.asarray(table).at[numbers].get(**options)  # type: ignore[arg-type]


def multiply(view: View, products: Products) -> Float[Array, "row_tiles height"]:
    """The products, with zeros in the tiles that have no task."""
    return summed_over_devices(partial(_every_nth_task, device_count()), view, products)


def _every_nth_task(stride: int, first: Numbers, view: View, products: Products) -> Array:
    rows, columns, weights, tasks, used = products

    def run(step: Array, done: Array) -> Array:
        task = take(tasks, first + stride * step)
        left = _rows(view.left, take(rows, task[0]))

        def add(j: Array, total: Array) -> Array:
            tile = view.gram(left, _rows(view.right, take(columns, j)))
            # XLA fuses this sum with the kernel, but not a matrix product.
            return total + (tile * take(weights, j).astype(tile.dtype)[None]).sum(1)

        zeros = jnp.zeros(len(left), weights.dtype)
        return put(done, task[0], lax.fori_loop(task[1], task[2], add, zeros))

    count = used if stride == 1 else -((first - used) // stride)
    return lax.fori_loop(0, count, run, jnp.zeros(rows.shape, weights.dtype))  # type: ignore[no-any-return]


def solve_block(view: View, rows: Int[Array, " q"], block: Array) -> Array:
    """As `smo`, on these rows of the matrix and in its precision."""
    K = view.gram(_rows(view.left, rows), _rows(view.right, rows))
    return smo(K, block.astype(K.dtype)).astype(block.dtype)


def solve_blocks(view: View, rows: Int[Array, "b q"], blocks: Array, used: Numbers) -> Array:
    """As `solve_block`, for the first `used` of a stack."""

    def run(at: Array, done: Array) -> Array:
        return put(done, at, solve_block(view, take(rows, at), take(blocks, at)))

    zeros = jnp.zeros((len(rows), rows.shape[1] + 1), blocks.dtype)
    return lax.fori_loop(0, used, run, zeros)  # type: ignore[no-any-return]
