"""The kernel matrix on the host: NumPy fills fixed buffers, and small programs work on them."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jaxkern.kernels import Kernel
from jaxkern.kernels.distances import reach
from jaxkern.kernels.programs import diagonal
from jaxkern.linalg.products import View
from jaxkern.params import cast
from jaxkern.qp.matrix import Matrix, SingleError, nonzero_terms
from jaxkern.qp.programs import Products, multiply, solve_blocks
from jaxkern.qp.smo import Block
from jaxkern.qp.stacks import Selection
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import DualBlocks
from jaxkern.runtime.precision import Numbers, aligned, as_numpy, on_device
from jaxkern.runtime.threads import map_threads

# The smallest table has room for so many rows or numbers. Only the part in use takes memory.
_TABLE_ROWS, _TABLE_ENTRIES = 2**15, 2**21


class HostMatrix(Matrix):
    """Serves as many duals at once as fit in `blocks.rows`, when each is padded to whole tiles.

    Args:
        longest: The size of the largest dual.
    """

    def __init__(self, kernel: Kernel, X: Numbers, blocks: DualBlocks, longest: int):
        self.blocks, self.working_set, self.features = blocks, blocks.working_set, X.shape[1]
        left, right = kernel.factors(X)
        magnitude = abs(left * right).sum(1)
        kernel = on_device(kernel)
        self.single = _Programs.of(kernel, left, right, np.float32, is_factored=True)
        # Factors are quicker to compile and to combine, and as accurate unless rows lie far out.
        is_near = bool(magnitude.max() <= reach(X.dtype))
        left, right = (left, right) if is_near else (X, X)
        self.exact = _Programs.of(kernel, left, right, X.dtype, is_factored=is_near)

        has_rounds = longest > self.working_set
        if next(_uses(self.single.key, self.exact.key, blocks, has_rounds)) == 0:
            self._compile(kernel, X, has_rounds)
        self.diagonal = abs(diagonal(kernel, X))
        if has_rounds:
            self.error = SingleError.measure(self, magnitude)

    def times(self, rows: Selection, columns: Numbers, v: Numbers, is_exact: Numbers) -> Numbers:
        terms, weights = nonzero_terms(columns, v)
        size, product = rows.size * (terms.size > 0), np.zeros(rows.order.shape, v.dtype)
        for programs, duals in self._by_precision(is_exact, size > 0):
            own = Selection(rows.order[duals], size[duals])
            own_terms = Selection(terms.order[duals], terms.size[duals])
            product[duals] = self._multiply(programs, own, own_terms, weights[duals])
        return product

    def solve(self, rows: Numbers, block: Block, is_exact: Numbers) -> tuple[Numbers, Numbers]:
        change, steps = np.zeros_like(block.slope), np.zeros(len(rows), np.int32)
        for programs, duals in self._by_precision(is_exact, block.max_steps > 0):
            own = Block(*(part[duals] for part in block))
            change[duals], steps[duals] = self._solve(programs, rows[duals], own)
        return change, steps

    def _by_precision(self, is_exact: Numbers, has_work: Numbers) -> list[tuple["_Programs", Any]]:
        """The programs of each precision that has work, and the duals that they serve."""
        masks = (self.single, has_work & ~is_exact), (self.exact, has_work & is_exact)
        counted = ((programs, mask, np.count_nonzero(mask)) for programs, mask in masks)
        return [(p, slice(None) if n == len(mask) else mask) for p, mask, n in counted if n]

    def _multiply(
        self, programs: "_Programs", rows: Selection, columns: Selection, weights: np.ndarray
    ) -> np.ndarray:
        (room, _, height, width), (count, length) = self.blocks, rows.order.shape
        down, across = -(-length // height), -(-weights.shape[1] // width)
        dual, tile = np.nonzero(np.arange(0, length, height) < rows.size[:, None])
        tasks = aligned((room // height, 3), np.int32)
        tasks[: len(dual), 0] = dual * down + tile
        tasks[: len(dual), 1] = start = dual * across
        tasks[: len(dual), 2] = start - (-columns.size[dual] // width)
        products = Products(
            rows=_tiled(rows.order, rows.order[:, :1], height, room, np.int32),
            columns=_tiled(columns.order, columns.order[:, :1], width, room, np.int32),
            weights=_tiled(weights, 0, width, room, weights.dtype),
            tasks=tasks,
            used=np.int32(len(dual)),
        )
        return as_numpy(programs.multiply(products))[: count * down].reshape(count, -1)[:, :length]

    def _solve(
        self, programs: "_Programs", rows: np.ndarray, block: Block
    ) -> tuple[np.ndarray, np.ndarray]:
        (room, size, *_), (count, length) = self.blocks, rows.shape
        blocks = aligned((room // size, 3 * size + 3), programs.dtype)
        blocks[:count] = 0
        for target, part in zip(Block.in_row(blocks[:count]), block, strict=True):
            (target[:, :length] if part.ndim == 2 else target)[:] = part
        rows = _tiled(rows, rows[:, :1], size, room, np.int32)
        outcome = as_numpy(programs.solve(rows, blocks, np.int32(count)))
        return outcome[:count, :length], outcome[:count, -1]

    def _compile(self, kernel: Kernel, X: np.ndarray, has_rounds: bool) -> None:
        """Compile what will be needed on two threads, by giving each program a trivial task."""
        zero, first = np.zeros((1, 1), X.dtype), np.zeros((1, 1), np.int32)

        def blocks() -> None:
            self._solve(self.single, first, Block.in_row(np.zeros((1, 6))))
            diagonal(kernel, X)

        def products() -> None:
            nothing = Selection(first, first[0])
            for programs in [self.exact, self.single] if has_rounds else [self.exact]:
                self._multiply(programs, nothing, nothing, zero)

        map_threads(operator.call, [blocks, products])


@functools.lru_cache(maxsize=128)
def _uses(*programs: Hashable) -> Iterator[int]:
    return itertools.count()


class _Programs(NamedTuple):
    """The compiled functions of one precision, bound to a kernel and its tables of rows.

    Attributes:
        key: Equal for those that share their compiled code.
    """

    multiply: Callable[..., Array]
    solve: Callable[..., Array]
    dtype: Any
    key: Hashable

    @classmethod
    def of(
        cls, kernel: Kernel, left: Numbers, right: Numbers, dtype: Any, *, is_factored: bool
    ) -> "_Programs":
        first = _table(left, dtype)
        tables = first, first if right is left else _table(right, dtype)
        # The kernel is taken apart here, and not at each call.
        leaves, structure = jax.tree.flatten(kernel)
        arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
        static = structure, tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
        times, solve = (_program(work, static, is_factored) for work in (multiply, solve_blocks))
        return cls(
            multiply=functools.partial(times, arrays, *tables),
            solve=functools.partial(solve, arrays, *tables),
            dtype=dtype,
            key=(times, first.shape, first.dtype, *(np.shape(leaf) for leaf in leaves)),
        )


@functools.lru_cache(maxsize=256)
def _program(work: Callable[..., Array], static: Any, is_factored: bool) -> Callable[..., Array]:
    """`work` on a view, as a function of a kernel's arrays and the view's tables."""
    structure, others = static

    @functools.wraps(work)
    def run(arrays: list[Any], left: Array, right: Array, *arguments: Any) -> Array:
        leaves = eqx.combine(arrays, list(others))
        kernel = cast(structure.unflatten(leaves), left.dtype)
        return work(View(kernel.combine if is_factored else kernel.gram, left, right), *arguments)

    return compiled(run)


def _table(rows: np.ndarray, dtype: Any) -> np.ndarray:
    least = min(_TABLE_ROWS, _TABLE_ENTRIES // rows.shape[1])
    room = least if len(rows) <= least else 1 << (len(rows) - 1).bit_length()
    table = aligned((room, rows.shape[1]), dtype)
    table[: len(rows)] = rows
    return table


def _tiled(stack: np.ndarray, fill: Numbers, size: int, room: int, dtype: Any) -> np.ndarray:
    """A buffer of tiles that starts with each row of the stack, padded to whole tiles."""
    (count, length), buffer = stack.shape, aligned((room // size, size), dtype)
    used = buffer[: count * -(-length // size)].reshape(count, -1)
    used[:, :length] = stack
    used[:, length:] = fill
    return buffer
