"""Kernels that depend only on the inner product of two rows."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel, scalar
from jaxkern.kernels.distances import per_feature, typical_gamma
from jaxkern.params import Range, positive
from jaxkern.runtime.precision import Numbers, matmul


class DotProduct(Kernel):
    """A function `profile` of the inner product ``Σ γⱼ xⱼ zⱼ``."""

    gamma: eqx.AbstractVar[Numbers]

    @abc.abstractmethod
    def profile(self, inner_product: Array) -> Array:
        """The kernel's value at each inner product."""

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.profile(jnp.sum(per_feature(self.gamma, x) * x * z))

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        return self.profile(matmul(X * per_feature(self.gamma, X)[None], Z.T))

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        gamma = typical_gamma(X, centred=False, ard=ard or np.ndim(self.gamma) > 0)
        return {"gamma": Range.around(gamma, 1e4)}


class Linear(DotProduct):
    """``x · z``, with which a kernel model is an ordinary linear one."""

    gamma: ClassVar[float] = 1.0  # type: ignore[misc]

    def profile(self, inner_product: Array) -> Array:
        return inner_product


def _whole_degree(degree: Any) -> int:
    if not (degree >= 0 and float(degree).is_integer()):
        raise ValueError(f"degree must be a whole number, zero or more, not {degree}.")
    return int(degree)


class Polynomial(DotProduct):
    """``(γ x·z + coef0)^degree``.

    Args:
        degree: A whole number, which is not tuned.
        gamma: Scale of the inner product, one for all features or one for each.
        coef0: Weight of the lower degrees.
    """

    degree: int = eqx.field(default=3, static=True, converter=_whole_degree)
    gamma: Numbers = positive(default=1.0, per_feature=True)
    coef0: Numbers = 1.0

    def profile(self, inner_product: Array) -> Array:
        return (inner_product + scalar("coef0", self.coef0)) ** self.degree


class Sigmoid(DotProduct):
    """``tanh(γ x·z + coef0)``, which is not positive semi-definite in general.

    Args:
        gamma: Scale of the inner product, one for all features or one for each.
        coef0: Offset.
    """

    gamma: Numbers = positive(default=1.0, per_feature=True)
    coef0: Numbers = 1.0

    def profile(self, inner_product: Array) -> Array:
        return _tanh(inner_product + scalar("coef0", self.coef0))


@jax.custom_jvp
def _tanh(x: Array) -> Array:
    """XLA's own takes float64 values one at a time, where its `exp` takes several."""
    if x.dtype != jnp.float64:
        return jnp.tanh(x)
    square = x * x
    near_zero = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
    return jnp.where(square < 4e-4, near_zero, 1 - 2 / (jnp.exp(2 * x) + 1))


_tanh.defjvps(lambda tangent, value, _: tangent * (1 - value * value))


class Tanimoto(Kernel):
    """``x·z / (‖x‖² + ‖z‖² - x·z)``: for fingerprints, the share of set bits that both have."""

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return _overlap(jnp.sum(x * z), jnp.sum(x * x + z * z))

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        return _overlap(matmul(X, Z.T), (X * X).sum(1)[:, None] + (Z * Z).sum(1)[None])


def _overlap(inner_product: Array, squared_norms: Array) -> Array:
    """Two empty rows are equal, and so get 1."""
    is_empty = squared_norms == 0
    return jnp.where(is_empty, 1, inner_product) / jnp.where(
        is_empty, 1, squared_norms - inner_product
    )
