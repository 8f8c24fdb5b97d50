"""What the solver asks of a kernel matrix, and the matrices that answer it in a trace."""

import abc
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxkern.inputs import pad_rows
from jaxkern.kernels import Kernel
from jaxkern.linalg.products import View
from jaxkern.qp.programs import Products, multiply, solve_block
from jaxkern.qp.smo import Block, smo
from jaxkern.qp.stacks import Selection, pick
from jaxkern.runtime.backend import xp
from jaxkern.runtime.hardware import DualBlocks, round_up
from jaxkern.runtime.precision import Numbers

T = TypeVar("T")


class Matrix(abc.ABC):
    """The kernel matrix on X, for a stack of duals. Each dual chooses float32 or exact values.

    Attributes:
        diagonal: Its magnitude, for each row of X.
        working_set: The most variables in a block.
        features: The columns of X, which the work of an entry grows with.
        error: That of its float32 values. Only duals of more than one block need it.
    """

    diagonal: Numbers
    working_set: int
    features: int
    error: "SingleError"

    @abc.abstractmethod
    def times(self, rows: Selection, columns: Numbers, v: Numbers, is_exact: Numbers) -> Numbers:
        """``K[rows, columns] @ v``, which is unspecified past `rows.size`."""

    @abc.abstractmethod
    def solve(self, rows: Numbers, block: Block, is_exact: Numbers) -> tuple[Numbers, Numbers]:
        """As `smo`, on ``K[rows, rows]``."""


class SingleError(NamedTuple):
    """The error of a matrix's float32 values.

    Attributes:
        typical: The largest on a sample of rows.
        remoteness: A row that lies further out than all of the sample has this multiple of it.
    """

    typical: Numbers
    remoteness: Numbers

    @classmethod
    def measure(cls, matrix: Matrix, magnitude: Numbers) -> "SingleError":
        """From one product in both precisions, given the size of each row's `factors`."""
        sample = (np.arange(64) * len(magnitude) // 64).astype(np.int32)[None]
        rows, columns = Selection(sample, np.array([64], np.int32)), sample[:, ::4]
        signs = np.resize(np.array([1, -1], matrix.diagonal.dtype), columns.shape)
        exact = matrix.times(rows, columns, signs, np.array([True]))
        single = matrix.times(rows, columns, signs, np.array([False]))
        rounding = np.finfo(np.float32).eps * matrix.diagonal[sample].max()
        typical = xp.maximum(abs(exact - single).max(), rounding)
        return cls(typical, magnitude / magnitude[columns].max())


def nonzero_terms(columns: Numbers, v: Numbers) -> tuple[Selection, Numbers]:
    """The columns and the weights of a product, with those that add nothing last."""
    order, size = Selection.where(v != 0)
    return Selection(pick(columns, order), size), pick(v, order)


class TracedMatrix(Matrix):
    """Computes its values whenever they are needed."""

    def __init__(self, kernel: Kernel, X: Array, blocks: DualBlocks):
        self.exact, self.single = View.exact(kernel, X), View.single(kernel, X)
        self.blocks, self.working_set, self.features = blocks, blocks.working_set, X.shape[1]
        self.diagonal = abs(kernel.gram_diagonal(X))
        self.error = SingleError.measure(self, abs(self.single.left * self.single.right).sum(1))

    def times(self, rows: Selection, columns: Numbers, v: Numbers, is_exact: Numbers) -> Numbers:
        (terms, weights), (_, _, height, width) = nonzero_terms(columns, v), self.blocks
        row_tiles = _tiles(rows.order[0], height)
        numbers = jnp.arange(len(row_tiles), dtype=np.int32)
        stop = -(-terms.size // width)
        products = Products(
            rows=row_tiles,
            columns=_tiles(terms.order[0], width),
            weights=_tiles(weights[0], width, 0),
            tasks=jnp.column_stack([numbers, 0 * numbers, stop + 0 * numbers]),
            used=-(-rows.size[0] // height),
        )
        product = self._using(is_exact, lambda view: multiply(view, products))
        return product.reshape(1, -1)[:, : rows.order.shape[1]]

    def solve(self, rows: Numbers, block: Block, is_exact: Numbers) -> tuple[Numbers, Numbers]:
        row = _as_row(block)
        return _outcome(self._using(is_exact, lambda view: solve_block(view, rows[0], row)))

    def _using(self, is_exact: Numbers, work: Callable[[View], T]) -> T:
        if isinstance(is_exact, np.ndarray):
            return work(self.exact if is_exact[0] else self.single)
        return lax.cond(is_exact[0], lambda: work(self.exact), lambda: work(self.single))  # type: ignore[no-any-return]


def _tiles(values: Numbers, size: int, fill: float | None = None) -> Array:
    return jnp.reshape(pad_rows(values, round_up(len(values), size), fill), (-1, size))


class StoredMatrix(Matrix):
    """The exact values of a dual that is one block, which always asks for all rows in order."""

    def __init__(self, kernel: Kernel, X: Array):
        self.values, self.working_set = kernel.gram(X, X), len(X)
        self.diagonal = abs(jnp.diag(self.values))

    def times(self, rows: Selection, columns: Numbers, v: Numbers, is_exact: Numbers) -> Numbers:
        # XLA compiles the solver's loop as one function, where a matrix product would be slow.
        def add(i: Array, total: Array) -> Array:
            return total + v[0, i] * self.values[i][None]

        return lax.fori_loop(0, rows.size[0], add, jnp.zeros_like(v))

    def solve(self, rows: Numbers, block: Block, is_exact: Numbers) -> tuple[Numbers, Numbers]:
        return _outcome(smo(self.values, _as_row(block)))


def _as_row(block: Block) -> Array:
    return jnp.concatenate([jnp.ravel(part).astype(block.slope.dtype) for part in block])


def _outcome(row: Array) -> tuple[Array, Array]:
    return row[None, :-1], row[-1:].astype(np.int32)
