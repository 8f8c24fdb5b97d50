"""Kernels in the parameters of scikit-learn's Gaussian process kernels."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel
from jaxkern.kernels.distances import squared_distances
from jaxkern.kernels.dot_product import DotProduct
from jaxkern.kernels.periodogram import likely_period
from jaxkern.kernels.stationary import LengthScaled, matern
from jaxkern.params import Range, positive
from jaxkern.runtime.precision import Numbers


class Radial(LengthScaled):
    """`Matern`, and for an infinite ν `RBF`."""

    nu: float = eqx.field(default=np.inf, static=True, converter=float)

    @property
    def has_kink(self) -> bool:
        return self.nu == 0.5

    def profile(self, squared_distance: Array) -> Array:
        if self.nu == np.inf:
            return jnp.exp(-squared_distance)
        return matern(self.nu, 4 * self.nu * squared_distance)


class ExpSineSquared(Kernel):
    """Periodic in the Euclidean distance, which is positive semi-definite for one feature only."""

    length_scale: Numbers = positive()
    periodicity: Numbers = positive()

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.gram(x[None], z[None])[0, 0]

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        distance = jnp.sqrt(squared_distances(X, Z, 1.0, exact=True))
        return jnp.exp(
            -2 * (jnp.sin(jnp.pi / self.periodicity * distance) / self.length_scale) ** 2
        )

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        period = likely_period(X, y, float(self.periodicity))
        return {"length_scale": Range.around(1.0, 1e3), "periodicity": Range.around(period, 1e3)}


class Affine(DotProduct):
    """`DotProduct`."""

    sigma_0: Numbers = positive()

    @property  # type: ignore[misc]
    def gamma(self) -> float:
        return 1.0

    def profile(self, inner_product: Array) -> Array:
        return inner_product + self.sigma_0**2
