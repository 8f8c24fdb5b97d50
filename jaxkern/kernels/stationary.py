"""Kernels that depend only on the distance between two rows."""

import abc
import functools
import inspect
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel, scalar
from jaxkern.kernels.distances import (
    distance_factors,
    from_factors,
    host_factors,
    per_feature,
    squared_distances,
    typical_gamma,
)
from jaxkern.kernels.prepared import Prepared, entries_of
from jaxkern.params import Range, positive, require_positive
from jaxkern.params.fields import checked
from jaxkern.runtime.precision import Numbers, is_traced, matmul

S = TypeVar("S", bound="Stationary")


class Stationary(Kernel):
    """A function `profile` of the squared distance ``Σ γⱼ (xⱼ - zⱼ)²``."""

    gamma: eqx.AbstractVar[Numbers]

    @abc.abstractmethod
    def profile(self, squared_distance: Array) -> Array:
        """The kernel's value at each squared distance."""

    @property
    def has_kink(self) -> bool:
        """Whether the profile is so steep at zero that it magnifies rounding in small distances."""
        return False

    def _gammas(self, X: Array) -> Float[Array, " d"]:
        return per_feature(self.gamma, X)

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.profile(jnp.sum(self._gammas(x) * (x - z) ** 2))

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        gamma = self._gammas(X) if jnp.ndim(self.gamma) else self.gamma
        return self.profile(squared_distances(X, Z, gamma, exact=self.has_kink))

    def factors(self, X: Float[Array, "n d"]) -> tuple[Array, Array]:
        return (X, X) if self.has_kink else distance_factors(X, self._gammas(X))

    def combine(self, left: Float[Array, "n k"], right: Float[Array, "m k"]) -> Float[Array, "n m"]:
        if self.has_kink:
            return self.gram(left, right)
        return self.profile(jnp.maximum(matmul(left, right.T), 0))

    def prepared(self, Z: np.ndarray) -> Prepared:
        factors = None if self.has_kink else host_factors(Z, self._gammas(Z))  # type: ignore[arg-type]
        if factors is None:
            return super().prepared(Z)
        return Prepared(entries_of(_of_factors, self), *factors)

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        gamma = typical_gamma(X, centred=True, ard=ard or np.ndim(self.gamma) > 0)
        return {"gamma": Range.around(gamma, 1e6)}


def _of_factors(kernel: Stationary, left: Array, right: Array) -> Array:
    return kernel.profile(from_factors(left, right))


def _with_length_scale(kind: type[S]) -> type[S]:
    """Let the constructor take `length_scale` in place of `gamma`, and read it back.

    An `__init__` in the class would stop subclasses from getting one for their own fields.
    """
    construct, signature = kind.__init__, inspect.signature(kind.__init__)

    def __init__(self: S, *args: Any, length_scale: Numbers = None, **fields: Any) -> None:
        if length_scale is not None:
            if "gamma" in signature.bind(self, *args, **fields).arguments:
                raise TypeError("Give either gamma or length_scale: γ = 1 / (2 length_scale²).")
            if not is_traced(length_scale):
                length_scale = checked("length_scale", length_scale, {})
            require_positive("length_scale", length_scale)
            fields["gamma"] = 0.5 / length_scale**2
        construct(self, *args, **fields)

    def length_scale(self: S) -> Numbers:
        """``1 / √(2γ)``."""
        with np.errstate(divide="ignore"):
            return (2 * self.gamma) ** -0.5

    extra = inspect.Parameter("length_scale", inspect.Parameter.KEYWORD_ONLY, default=None)
    extended = signature.replace(parameters=[*signature.parameters.values(), extra])
    vars(__init__)["__signature__"] = extended
    kind.__init__, kind.length_scale = __init__, property(length_scale)  # type: ignore[method-assign, attr-defined, assignment]
    return kind


@_with_length_scale
class RBF(Stationary):
    """Gaussian kernel, ``exp(-γ ‖x - z‖²)``: a bump of width ``1/√γ`` on each point.

    Args:
        gamma: Inverse squared width, one for all features or one for each.
        length_scale: Another way to give ``gamma = 1 / (2 length_scale²)``, which is what a search
            tunes. Both can be read back.
    """

    gamma: Numbers = positive(default=1.0, per_feature=True)

    def profile(self, squared_distance: Array) -> Array:
        return jnp.exp(-squared_distance)


@_with_length_scale
class Matern(Stationary):
    """Matérn kernel with length scale ``1/√(2γ)``, so that ν → ∞ gives `RBF(gamma)`.

    With ``a = √(4νγ) ‖x - z‖`` it is ``e⁻ᵃ``, ``(1 + a) e⁻ᵃ`` or ``(1 + a + a²/3) e⁻ᵃ``.

    Args:
        nu: Smoothness: 0.5, 1.5 or 2.5.
        gamma: Inverse squared width, one for all features or one for each.
        length_scale: Another way to give ``gamma = 1 / (2 length_scale²)``, which is what a search
            tunes. Both can be read back.
    """

    nu: float = eqx.field(default=1.5, static=True, converter=float)
    gamma: Numbers = positive(default=1.0, per_feature=True)

    def __check_init__(self) -> None:
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5, not {self.nu}. RBF is the limit nu → ∞.")

    @property
    def has_kink(self) -> bool:
        return self.nu == 0.5

    def profile(self, squared_distance: Array) -> Array:
        return matern(self.nu, 4 * self.nu * squared_distance)


class LengthScaled(Stationary):
    """A stationary kernel whose width is given as a length, with ``γ = 1 / (2 length_scale²)``."""

    length_scale: Numbers = positive(default=1.0, per_feature=True)

    @property  # type: ignore[misc]
    def gamma(self) -> Numbers:
        return 0.5 / self.length_scale**2

    def _gammas(self, X: Array) -> Float[Array, " d"]:
        return per_feature(self.gamma, X, "length_scale")

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        gamma = super().ranges(X, y, weight, ard=ard)["gamma"].start
        return {"length_scale": Range.around((2 * gamma) ** -0.5, 1e3)}


class RationalQuadratic(LengthScaled):
    """``(1 + ‖x - z‖² / (2 alpha length_scale²))^-alpha``: a mixture of RBFs of many widths.

    Args:
        length_scale: One for all features or one for each.
        alpha: The larger it is, the closer the mixture comes to a single RBF.
    """

    alpha: Numbers = positive(default=1.0)

    def profile(self, squared_distance: Array) -> Array:
        alpha = scalar("alpha", self.alpha)
        return jnp.exp(-alpha * jnp.log1p(squared_distance / alpha))

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        return super().ranges(X, y, weight, ard=ard) | {"alpha": Range.around(1.0, 1e3)}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def matern(nu: float, a_squared: Array) -> Array:
    """The profile of `Matern`, from a²."""
    a = jnp.sqrt(a_squared)
    polynomial = 1 if nu == 0.5 else 1 + a if nu == 1.5 else 1 + a + a_squared / 3
    return polynomial * jnp.exp(-a)


@matern.defjvp
def _matern_jvp(nu: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Each order's slope is a multiple of the order below, so no square root is differentiated."""
    (a_squared,), (tangent,) = primals, tangents
    if nu > 0.5:
        slope = matern(nu - 1, a_squared) / (4 - 4 * nu)
    else:
        # The kink has no slope, and next to it the slope would only magnify rounding.
        apart = a_squared > jnp.finfo(a_squared.dtype).eps ** 1.25
        a = jnp.sqrt(jnp.where(apart, a_squared, 1))
        slope = jnp.where(apart, jnp.exp(-a) / (-2 * a), 0)
    return matern(nu, a_squared), slope * tangent
