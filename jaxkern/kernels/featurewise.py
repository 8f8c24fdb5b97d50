"""Kernels that sum a term over the features, which no matrix product can do."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.distances import per_feature, summed, typical_gamma
from jaxkern.params import Range, positive
from jaxkern.runtime.precision import Numbers


def _absolute(x: Array, z: Array) -> Array:
    return jnp.abs(x - z)


def _chi_squared(x: Array, z: Array) -> Array:
    total = x + z
    return (x - z) ** 2 / jnp.where(total == 0, 1, total)


def _counts(X: Array) -> Array:
    return jnp.where(X < 0, jnp.nan, X)


class Laplacian(Kernel):
    """``exp(-γ ‖x - z‖₁)``.

    Args:
        gamma: Inverse width, one for all features or one for each.
    """

    gamma: Numbers = positive(default=1.0, per_feature=True)

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.exp(-jnp.sum(per_feature(self.gamma, x) * _absolute(x, z)))

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        return jnp.exp(-summed(_absolute, X, Z, per_feature(self.gamma, X)))

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        squared = typical_gamma(X, centred=True, ard=ard or np.ndim(self.gamma) > 0)
        return {"gamma": Range.around(np.sqrt(squared / X.shape[1]), 1e4)}


class Chi2(Kernel):
    """``exp(-γ Σ (xⱼ - zⱼ)² / (xⱼ + zⱼ))``, for histograms.

    Args:
        gamma: Inverse width, one for all features or one for each.
    """

    gamma: Numbers = positive(default=1.0, per_feature=True)

    domain: ClassVar[str] = "A χ² kernel needs X without negative values."

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.exp(-jnp.sum(per_feature(self.gamma, x) * _chi_squared(_counts(x), _counts(z))))

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        return jnp.exp(-summed(_chi_squared, _counts(X), _counts(Z), per_feature(self.gamma, X)))

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        # Each term is about 2 (√x - √z)².
        gamma = typical_gamma(np.abs(X) ** 0.5, centred=True, ard=ard or np.ndim(self.gamma) > 0)
        return {"gamma": Range.around(gamma / 2, 1e6)}


class AdditiveChi2(Kernel):
    """``-Σ (xⱼ - zⱼ)² / (xⱼ + zⱼ)``. It is positive semi-definite only once centred."""

    domain: ClassVar[str] = Chi2.domain

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return -jnp.sum(_chi_squared(_counts(x), _counts(z)))

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        return -summed(_chi_squared, _counts(X), _counts(Z), per_feature(1.0, X))
