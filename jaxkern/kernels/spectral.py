"""Random Fourier features: by Bochner's theorem, ``k(x, z) = E cos(ω · (x - z))``."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jaxtyping import Array, Float

from jaxkern.boundary import precise_method
from jaxkern.inputs import as_rows, in_one_dtype
from jaxkern.kernels.base import Constant, Kernel, Power, Product, Sum, require_kernel, scalar
from jaxkern.kernels.counterparts import Radial
from jaxkern.kernels.distances import per_feature
from jaxkern.kernels.explicit import feature_map
from jaxkern.kernels.featurewise import Laplacian
from jaxkern.kernels.mapped import Mapped
from jaxkern.kernels.programs import by_rows
from jaxkern.kernels.stationary import RBF, Matern, RationalQuadratic
from jaxkern.params import cast, check_values
from jaxkern.runtime.backend import is_on_host
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.precision import Numbers, is_traced, matmul
from jaxkern.runtime.printing import Readable
from jaxkern.status import KernelOverflowError

_SPECTRAL = (Constant, Laplacian, Matern, Radial, RationalQuadratic, RBF)
# The largest factor by which to stretch a frequency, for a Gaussian spectrum and a heavy tail.
_LIGHT_STRETCH, _HEAVY_STRETCH = 5.0, 1000.0
_STRETCHES = 8


class RandomFeatures(Readable):
    """The function that `random_features` returns. Its leaves are the kernel's, and the key's."""

    kernel: Kernel
    n_features: int = eqx.field(static=True)
    key_data: Numbers = eqx.field(repr=False)

    is_slow: ClassVar[bool] = True  # As for a kernel, so that few rows get a small block.

    def __hash__(self) -> int:
        """Arrays have no hash, but `jax.jit` needs one."""
        return hash(type(self))

    @precise_method
    def __call__(self, X: Numbers) -> Numbers:
        """A row of `n_features` numbers for each row of X."""
        [X] = in_one_dtype(as_rows(X))
        values: Numbers = by_rows(_features, self, X) if is_on_host() else _features(self, X)
        if not is_traced(values) and not np.isfinite(values).all():
            raise KernelOverflowError.of(self.kernel, values.dtype)
        return values


def random_features(kernel: Kernel, n_features: int, key: Any = 0) -> RandomFeatures:
    """A function φ of X with ``φ(X) φ(Z)ᵀ ≈ kernel(X, Z)``, to about ``1 / √n_features``.

    It is a pytree, and is differentiable in X and in the kernel's hyperparameters.

    Args:
        kernel: `RBF`, `Matern`, `RationalQuadratic`, `Laplacian`, `Periodic` or `Constant`, or
            what sums, products, whole powers, `on` and `Warped` make of them.
        n_features: How many columns φ gives. The terms of a sum share them equally.
        key: A JAX random key, or a seed.

    Example:
        >>> features = jk.random_features(jk.RBF(0.5), 2000, key=0)
        >>> features(X) @ features(X).T  # Close to jk.RBF(0.5)(X).
    """
    require_kernel(kernel)
    check_values(kernel)
    terms = expanded(kernel)
    for factor in itertools.chain(*terms):
        if not has_spectrum(factor.kernel):
            names = ", ".join(kind.__name__ for kind in _SPECTRAL if kind is not Radial)
            raise TypeError(
                f"random_features knows no spectrum for {factor.kernel!r}. It takes {names} and "
                "Periodic, and their sums, products, columns and warps."
            )
    least = 2 * len(terms) - 1
    if not isinstance(n_features, int | np.integer) or n_features < least:
        raise ValueError(f"n_features must be a whole number, {least} or more, not {n_features!r}.")
    return RandomFeatures(kernel, int(n_features), jax.random.key_data(as_key(key)))


def as_key(key: Any) -> Array:
    """A typed key, from one of either style or a seed."""
    kind = jnp.result_type(key) if eqx.is_array(key) or isinstance(key, int) else None
    if kind is not None and jnp.issubdtype(kind, jax.dtypes.prng_key):
        return key  # type: ignore[no-any-return]
    if kind is None or not jnp.issubdtype(kind, jnp.integer):
        raise TypeError(f"key must be a JAX random key or a whole number, not {key!r}.")
    return jax.random.wrap_key_data(key) if np.ndim(key) else jax.random.key(key)


class Factor(NamedTuple):
    """A kernel that is no combination of others, on the rows that some maps give in turn."""

    kernel: Kernel
    maps: tuple[Mapped, ...] = ()

    def rows(self, X: Array) -> Array:
        return functools.reduce(lambda rows, outer: outer.features(rows), self.maps, X)


def expanded(kernel: Any, maps: tuple[Mapped, ...] = ()) -> list[list[Factor]]:
    """The kernel as a sum of products. Types match exactly: a subclass may have its own formula."""
    kind = type(kernel)
    if kind is Sum:
        return expanded(kernel.k1, maps) + expanded(kernel.k2, maps)
    if kind is Product:
        return _multiplied([expanded(kernel.k1, maps), expanded(kernel.k2, maps)])
    if kind is Power and float(kernel.exponent).is_integer() and kernel.exponent >= 1:
        return _multiplied([expanded(kernel.kernel, maps)] * int(kernel.exponent))
    if isinstance(kernel, Mapped) and kind.pair is Mapped.pair:
        return expanded(kernel.kernel, (*maps, kernel))
    return [[Factor(kernel, maps)]]


def _multiplied(sums: list[list[list[Factor]]]) -> list[list[Factor]]:
    return [list(itertools.chain(*terms)) for terms in itertools.product(*sums)]


def has_spectrum(kernel: Kernel) -> bool:
    return type(kernel) in _SPECTRAL


def waves(
    term: list[Factor], X: Float[Array, "n d"], key: Array, count: int, *, stretched: bool = False
) -> tuple[Float[Array, "n count"], Float[Array, "n count"]]:
    """Amplitudes a and phases θ, for which ``a(x) a(z) cos(θ(x) - θ(z))`` averages to the product.

    A factor with no spectrum must have a `feature_map`, whose projections scale the amplitudes.

    Args:
        stretched: Give half of the waves rare, high frequencies, and small amplitudes to match.
    """
    amplitudes, phases = jnp.ones((len(X), count), X.dtype), jnp.zeros((len(X), count), X.dtype)
    for at, factor in enumerate(term):
        kernel, rows, own_key = factor.kernel, factor.rows(X), jax.random.fold_in(key, at)
        if isinstance(kernel, Constant):
            amplitudes *= jnp.sqrt(scalar("value", kernel.value))
        elif has_spectrum(kernel):
            spectrum = _spectrum(kernel, rows, own_key, count)
            frequencies, weights = spectrum.stretched() if stretched else spectrum.plain()
            if stretched and at:  # Or the same waves would be stretched in every factor.
                order = jax.random.permutation(jax.random.fold_in(own_key, 1), count)
                frequencies, weights = frequencies[order], weights[order]
            amplitudes *= jnp.sqrt(weights)[None]
            phases += matmul(rows, frequencies.T)
        else:
            features = feature_map(kernel, rows)
            amplitudes *= matmul(features, normal(own_key, (features.shape[1], count), X.dtype))
    return amplitudes, phases


def normal(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """The same numbers in either precision, so that a key stands for one function."""
    return jax.random.normal(key, shape, np.float32).astype(dtype)


class _Spectrum(NamedTuple):
    """Frequencies ``scale * standard``, where the second has a fixed density, up to a constant."""

    scale: Array
    standard: Float[Array, "count d"]
    log_density: Callable[[Array], Array]
    most_stretch: float
    weights: Numbers = 1.0

    def plain(self) -> tuple[Array, Array]:
        return self.scale * self.standard, self.weights * jnp.ones_like(self.standard[:, 0])

    def stretched(self) -> tuple[Array, Array]:
        """Frequencies from a mixture of wider copies of the density, and their importance weights.

        What dense data leaves uncertain lies at frequencies that a plain sample hardly ever holds.
        """
        (count, features), dtype = self.standard.shape, self.standard.dtype
        wider = np.geomspace(1, self.most_stretch, _STRETCHES + 1)[1:]
        stretches = np.concatenate([np.ones(_STRETCHES), wider]).astype(dtype)
        standard = self.standard * np.resize(stretches, count)[:, None]
        copies = self.log_density(standard[None] / stretches[:, None, None])
        ratios = jnp.exp(copies - copies[:1] - features * np.log(stretches)[:, None])
        return self.scale * standard, self.weights / jnp.minimum(ratios.mean(0), 1e30)


def _spectrum(kernel: Any, X: Array, key: Array, count: int) -> _Spectrum:
    features = X.shape[1]
    if isinstance(kernel, Laplacian):
        uniform = special.ndtr(normal(key, (count, features), X.dtype))
        cauchy = jnp.tan(np.pi * (uniform - 0.5))
        gamma = per_feature(kernel.gamma, X)[None]
        return _Spectrum(gamma, cauchy, lambda w: -jnp.log1p(w * w).sum(-1), _HEAVY_STRETCH)
    scale, nu = jnp.sqrt(2 * kernel._gammas(X))[None], getattr(kernel, "nu", np.inf)
    freedom = 2 if nu == np.inf else int(2 * nu)
    gaussian, mixing = jnp.split(normal(key, (count, features + freedom), X.dtype), [features], 1)
    if nu < np.inf:

        def log_student(w: Array) -> Array:
            return -(freedom + features) / 2 * jnp.log1p((w * w).sum(-1) / freedom)

        chi = jnp.sqrt(jnp.maximum((mixing**2).mean(1, keepdims=True), 1e-16))
        return _Spectrum(scale, gaussian / chi, log_student, _HEAVY_STRETCH)
    spectrum = _Spectrum(scale, gaussian, lambda w: -(w * w).sum(-1) / 2, _LIGHT_STRETCH)
    if not isinstance(kernel, RationalQuadratic):
        return spectrum
    alpha = scalar("alpha", kernel.alpha)
    logarithms, weights = _log_gammas(alpha, mixing)
    widths = jnp.exp(logarithms / 2) / jnp.sqrt(alpha)
    return spectrum._replace(scale=scale * widths[:, None], weights=weights)


def _log_gammas(shape: Array, normals: Float[Array, "count 2"]) -> tuple[Array, Array]:
    """Logarithms of gamma variates by Marsaglia and Tsang's method, and their weights.

    Weights take the place of its rejections, so the result is smooth in the shape.
    """
    z, mode = normals[:, 0], shape + 2 / 3
    t = jnp.maximum(z / (3 * jnp.sqrt(mode)), -0.99)
    weights = jnp.exp(z * z / 2 + mode * (3 * jnp.log1p(t) - t * (3 + t * (3 + t))))
    # That is a variate of shape + 1, which a power of a uniform one brings down.
    lowering = jnp.log(special.ndtr(normals[:, 1])) / shape
    return jnp.log(mode) + 3 * jnp.log1p(t) + lowering, weights / weights.mean()


@compiled
def _features(function: RandomFeatures, X: Array) -> Array:
    terms, key = expanded(cast(function.kernel, X.dtype)), as_key(function.key_data)
    pairs = np.array_split(np.arange(-(-function.n_features // 2)), len(terms))
    columns, left = [], function.n_features
    for at, (term, own) in enumerate(zip(terms, pairs, strict=True)):
        amplitudes, phases = waves(term, X, jax.random.fold_in(key, at), len(own))
        # A random shift keeps an odd count unbiased, whose last cosine has no sine beside it.
        shift = jax.random.uniform(jax.random.fold_in(key, len(terms)), (), np.float32, 0, np.pi)
        phases += shift.astype(X.dtype)
        both = jnp.hstack([amplitudes * jnp.cos(phases), amplitudes * jnp.sin(phases)])[:, :left]
        columns.append(both * (2 / both.shape[1]) ** 0.5)
        left -= both.shape[1]
    return jnp.hstack(columns)
