"""Products with a kernel matrix that is never stored."""

import jax
from jaxtyping import Array, Float

from jaxkern.hardware import block_rows, round_up
from jaxkern.inputs import pad_rows
from jaxkern.kernels import Kernel
from jaxkern.precision import matmul


def kernel_product(
    kernel: Kernel, X: Float[Array, "n d"], Z: Float[Array, "m d"], V: Float[Array, "m t"]
) -> Float[Array, "n t"]:
    """``kernel(X, Z) @ V``, a block of rows at a time, in the backward pass too."""
    # Wide matrix products need more rows to run at full speed.
    size = min(len(X), max(block_rows(len(Z)), min(X.shape[1] + V.shape[1], 256)))

    @jax.checkpoint
    def block_product(rows: Array) -> Array:
        block = kernel.gram(rows, Z)
        if V.shape[1] == 1:  # XLA fuses this sum with the kernel, but not a matrix product.
            return (block * V.T).sum(1, keepdims=True)
        return matmul(block, V)

    blocks = pad_rows(X, round_up(len(X), size)).reshape(-1, size, X.shape[1])
    return jax.lax.map(block_product, blocks).reshape(-1, V.shape[1])[: len(X)]
