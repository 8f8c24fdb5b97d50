"""Access to the kernel matrix of a dual, either exactly or quickly in float32."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxkern.kernels import Kernel
from jaxkern.linalg.products import Subset, View, leading_product
from jaxkern.runtime.hardware import dual_blocks

T = TypeVar("T")


def reordered(view: View, order: Array) -> View:
    """The view with `right` permuted. `left` keeps its numbering."""
    return view._replace(right=view.right[order])


def sparse_product(view: View, rows: Array, chosen: Array, v: Array) -> Array:
    """``K[:rows, chosen] @ v``, at the cost of the entries of v that are not zero."""
    blocks, used = dual_blocks(len(view.right)), Subset.where(v != 0)
    tile, left = (blocks.long_side, blocks.short_side), view.left[chosen[used.order]]
    return leading_product(view.gram, view.right, rows, left, used.size, v[used.order], tile)


class Matrix(NamedTuple):
    """Both views of one matrix."""

    exact: View
    rough: View

    @classmethod
    def of(cls, kernel: Kernel, X: Float[Array, "n d"]) -> "Matrix":
        return cls(View.exact(kernel, X), View.rough(kernel, X))

    def using(self, is_exact: bool | Bool[Array, ""], work: Callable[[View], T]) -> T:
        if isinstance(is_exact, bool):
            return work(self.exact if is_exact else self.rough)
        return lax.cond(is_exact, lambda: work(self.exact), lambda: work(self.rough))

    def roughness(self, size: Array) -> tuple[Array, Float[Array, " n"]]:
        """The rough view's largest error on a sample of the first `size` rows, and its multiples.

        A row that lies further out than all of the sample has larger errors, by its multiple.
        """
        rows = jnp.arange(32) * size // 32
        exact, rough = (view.gram(view.left[rows], view.right[rows]) for view in self)
        error = (jnp.abs(exact - rough) + jnp.finfo(jnp.float32).eps * jnp.abs(exact)).max()
        magnitude = jnp.abs(self.rough.left * self.rough.right).sum(1)
        return error, magnitude / magnitude[rows].max()
