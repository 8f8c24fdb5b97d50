"""The kernel matrix on the host: NumPy fills fixed buffers, and small programs work on them."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from jaxkern.kernels import Kernel
from jaxkern.kernels.distances import reach
from jaxkern.kernels.programs import bound, by_rows
from jaxkern.linalg.products import View
from jaxkern.params import cast
from jaxkern.qp.matrix import Matrix, SingleError, nonzero_terms
from jaxkern.qp.programs import Products, multiply, solve_blocks
from jaxkern.qp.smo import Block
from jaxkern.qp.stacks import Selection
from jaxkern.runtime.hardware import DualBlocks
from jaxkern.runtime.precision import Numbers, as_numpy, on_device
from jaxkern.runtime.threads import map_threads

# A table of rows has room for about this many numbers. Only the part in use takes memory.
_TABLE_ENTRIES = 2**21
# XLA reads an array in place if it starts at a multiple of this many bytes, and else copies it.
_ALIGNMENT = 64


class HostMatrix(Matrix):
    """Serves as many duals at once as fit in `blocks.rows`, when each is padded to whole tiles."""

    def __init__(self, kernel: Kernel, X: np.ndarray, blocks: DualBlocks, longest: int):
        self.blocks, self.working_set, self.features = blocks, blocks.working_set, X.shape[1]
        kernel, (left, right) = on_device(kernel), kernel.factors(X)
        magnitude = np.einsum("ij,ij->i", abs(left), abs(right))
        self.single = _Programs.of(kernel, True, left, right, np.float32)
        # Factors are quicker to compile and to combine, and as accurate unless rows lie far out.
        if magnitude.max() <= reach(X.dtype):
            self.exact = _Programs.of(kernel, True, left, right, X.dtype)
        else:
            self.exact = _Programs.of(kernel, False, X, X, X.dtype)
        has_rounds = longest > self.working_set
        self._compile(X.dtype, has_rounds)
        self.diagonal = abs(by_rows(_diagonal, kernel, X))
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
        tasks = np.zeros((room // height, 3), np.int32)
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
        (room, size, *_), (count, length), dtype = self.blocks, rows.shape, programs.dtype
        vectors = (_tiled(part, 0, size, room, dtype) for part in block[:3])
        scalars = zip(block[3:], (dtype, dtype, np.int32), strict=True)
        blocks = Block(*vectors, *(_leading(part, room // size, kind) for part, kind in scalars))
        rows = _tiled(rows, rows[:, :1], size, room, np.int32)
        change, steps = map(as_numpy, programs.solve(rows, blocks, np.int32(count)))
        return change[:count, :length], steps[:count]

    def _compile(self, dtype: np.dtype, has_rounds: bool) -> None:
        """Compile the programs that will be needed side by side, by giving each a trivial task."""
        row, zero, one = np.zeros((1, 1), np.int32), np.zeros((1, 1), dtype), np.ones(1, np.int32)
        first, block = Selection(row, one), Block(zero, zero, zero, one, one, 0 * one)
        jobs: dict[Any, Callable[[], Any]] = {
            (self.single.key, "solve"): lambda: self._solve(self.single, row, block)
        }
        for programs in [self.exact, self.single][: 1 + has_rounds]:
            jobs[programs.key, dtype] = functools.partial(
                self._multiply, programs, first, first, zero
            )
        if new := [job for key, job in jobs.items() if next(_uses(key, self.blocks)) == 0]:
            map_threads(lambda job: job(), new)


@functools.lru_cache(maxsize=128)
def _uses(*key: Any) -> itertools.count:
    return itertools.count()


class _Programs(NamedTuple):
    """The compiled functions of one precision, bound to a kernel and its table of rows."""

    multiply: Callable[..., Array]
    solve: Callable[..., tuple[Array, Array]]
    dtype: Any
    key: Any

    @classmethod
    def of(
        cls, kernel: Kernel, is_factored: bool, left: np.ndarray, right: np.ndarray, dtype: Any
    ) -> "_Programs":
        first = _table(left, dtype)
        tables = first, first if right is left else _table(right, dtype)
        times, solve = (
            functools.partial(bound(_on_tables(work, is_factored), kernel), *tables)
            for work in (multiply, solve_blocks)
        )
        return cls(times, solve, dtype, (times.func, first.shape, first.dtype))


@functools.cache
def _on_tables(work: Callable[..., Any], is_factored: bool) -> Callable[..., Any]:
    @functools.wraps(work)
    def run(kernel: Kernel, left: Array, right: Array, *arguments: Any) -> Any:
        kernel = cast(kernel, left.dtype)
        return work(View(kernel.combine if is_factored else kernel.gram, left, right), *arguments)

    return run


def _diagonal(kernel: Kernel, X: Array) -> Array:
    return kernel.gram_diagonal(X)


def _aligned(shape: tuple[int, int], dtype: Any) -> np.ndarray:
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def _table(rows: np.ndarray, dtype: Any) -> np.ndarray:
    room = max(_TABLE_ENTRIES // rows.shape[1], 1 << (len(rows) - 1).bit_length())
    table = _aligned((room, rows.shape[1]), dtype)
    table[: len(rows)] = rows
    return table


def _tiled(stack: np.ndarray, fill: Numbers, size: int, room: int, dtype: Any) -> np.ndarray:
    """A buffer of tiles that starts with each row of the stack, padded to whole tiles."""
    (count, length), buffer = stack.shape, _aligned((room // size, size), dtype)
    used = buffer[: count * -(-length // size)].reshape(count, -1)
    used[:, :length] = stack
    used[:, length:] = fill
    return buffer


def _leading(values: np.ndarray, room: int, dtype: Any) -> np.ndarray:
    buffer = np.zeros(room, dtype)
    buffer[: len(values)] = values
    return buffer
