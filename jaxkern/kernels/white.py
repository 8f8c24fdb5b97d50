"""Noise that is written as part of a kernel."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels.base import Constant, Kernel, target_variance
from jaxkern.kernels.programs import by_rows
from jaxkern.params import Range, cast, positive
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.precision import Numbers, is_tracing


class Noisy(Kernel):
    """A kernel that adds something to the variance of each observation on its own."""

    @abc.abstractmethod
    def with_noise(self) -> Kernel:
        """A kernel whose diagonal includes that."""


class White(Noisy):
    """Zero between any two observations. `white_noise` finds what it adds to each on its own."""

    noise_level: Numbers = positive()

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.zeros(())

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        return jnp.zeros((len(X), len(Z)), X.dtype)

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        return {"noise_level": Range.around(0.05 * target_variance(y), 1e8)}

    def with_noise(self) -> Kernel:
        return Constant(self.noise_level)


def white_noise(kernel: Kernel, X: Numbers) -> Numbers:
    """What the `Noisy` parts add to the variance of each row, wherever they are nested."""
    if not has_noise(kernel):
        return np.zeros((), X.dtype)
    return added_variance(kernel, X) if is_tracing() else by_rows(added_variance, kernel, X)


def has_noise(kernel: Kernel) -> bool:
    return any(map(_is_noisy, jax.tree.leaves(kernel, _is_noisy)))


@compiled
def added_variance(kernel: Kernel, X: Array) -> Array:
    """`white_noise`, as one program."""
    kernel = cast(kernel, X.dtype)
    noisy = jax.tree.map(
        lambda part: part.with_noise() if _is_noisy(part) else part, kernel, is_leaf=_is_noisy
    )
    return jnp.maximum(noisy.gram_diagonal(X) - kernel.gram_diagonal(X), 0)


def _is_noisy(part: Any) -> bool:
    return isinstance(part, Noisy)
