"""Functions drawn from a process with mean zero and any kernel."""

import functools
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxkern.kernels import RBF, Kernel
from jaxkern.kernels.explicit import feature_count, feature_map
from jaxkern.kernels.programs import by_rows
from jaxkern.kernels.spectral import Factor, as_key, expanded, has_spectrum, normal, waves
from jaxkern.linalg.cholesky import whitener
from jaxkern.params import cast
from jaxkern.runtime.backend import is_on_host
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import size_class
from jaxkern.runtime.precision import Array, Numbers, matmul
from jaxkern.runtime.printing import Readable

_WAVES = 1024
_MOST_EXPLICIT_FEATURES = 2048
_MOST_ANCHOR_ROWS, _SPREAD_ANCHORS = 768, 256


class PriorDraws(Readable):
    """Random weights on features, whose inner products approximate the kernel.

    A term with few features of its own is exact, and one with a spectrum gives waves. The others
    are interpolated between anchor points, and waves make up the variance that this misses.

    Attributes:
        weights: A column for each draw.
        anchors, whitener: If a term needs them: the points, and ``L⁻ᵀ`` for their matrix.
        roughness: The γ of the waves between anchors.
    """

    kernel: Kernel
    key_data: Numbers
    weights: Float[Array, "features draws"]
    anchors: Numbers = None
    whitener: Numbers = None
    roughness: Numbers = None

    is_slow: ClassVar[bool] = True  # As for a kernel, so that few rows get a small block.

    @classmethod
    def of(cls, kernel: Kernel, X: Float[Array, "n d"], key: Array, count: int) -> "PriorDraws":
        """So many draws, which are most exact among the rows of X."""
        return _drawn(kernel, X, key, count)

    def values(self, X: Float[Array, "n d"]) -> Float[Array, "n draws"]:
        return by_rows(_values, self, X) if is_on_host() else _values(self, X)


class _Terms(NamedTuple):
    """The terms of a kernel, by how they are drawn."""

    explicit: list[list[Factor]]
    waved: list[list[Factor]]
    anchored: list[list[Factor]]

    @classmethod
    def of(cls, kernel: Kernel, X: Array) -> "_Terms":
        def count(factor: Factor) -> float:
            return feature_count(factor.kernel, jax.eval_shape(factor.rows, X).shape[1])

        found = cls([], [], [])
        for term in expanded(cast(kernel, X.dtype)):
            if math.prod(map(count, term)) <= _MOST_EXPLICIT_FEATURES:
                found.explicit.append(term)
            elif all(has_spectrum(f.kernel) or count(f) <= _MOST_EXPLICIT_FEATURES for f in term):
                found.waved.append(term)
            else:
                found.anchored.append(term)
        return found

    def explicit_features(self, X: Array) -> list[Array]:
        def times(left: Array, factor: Factor) -> Array:
            right = feature_map(factor.kernel, factor.rows(X))
            return (left[:, :, None] * right[:, None]).reshape(len(X), -1)

        return [functools.reduce(times, term, jnp.ones_like(X[:, :1])) for term in self.explicit]

    def gram(self, X: Array, Z: Array) -> Array:
        """Of the anchored terms."""
        return sum(
            math.prod(factor.kernel.gram(factor.rows(X), factor.rows(Z)) for factor in term)
            for term in self.anchored
        )

    def diagonal(self, X: Array) -> Array:
        return sum(
            math.prod(factor.kernel.gram_diagonal(factor.rows(X)) for factor in term)
            for term in self.anchored
        )


@compiled
def _drawn(kernel: Kernel, X: Array, key: Array, count: int) -> PriorDraws:
    wave_key, weight_key, anchor_key = jax.random.split(key, 3)
    terms = _Terms.of(kernel, X)
    explicit = sum(part.shape[1] for part in jax.eval_shape(terms.explicit_features, X))
    features, anchoring = explicit + 2 * _WAVES * len(terms.waved), []
    if terms.anchored:
        anchors = _anchors(lax.stop_gradient(X), anchor_key)
        matrix = terms.gram(anchors, anchors)
        # Each entry's own rounding, and what a sum over all anchors gathers.
        jitter = _floor(jnp.diag(matrix)) + len(anchors) * _floor(jnp.diag(matrix).mean()) / 100
        anchoring = [anchors, whitener(matrix + jnp.diag(jitter)), _roughness(anchors, matrix)]
        features += len(anchors) + 2 * _WAVES
    weights = normal(weight_key, (features, count), X.dtype)
    return PriorDraws(kernel, jax.random.key_data(wave_key), weights, *anchoring)


@compiled
def _values(draws: PriorDraws, X: Array) -> Array:
    terms, key = _Terms.of(draws.kernel, X), as_key(draws.key_data)
    features = [_waves(term, X, jax.random.fold_in(key, at)) for at, term in enumerate(terms.waved)]
    if terms.anchored:
        cross, variance = terms.gram(X, draws.anchors.astype(X.dtype)), terms.diagonal(X)
        known = matmul(cross, draws.whitener.astype(X.dtype))
        missed = jnp.maximum(variance - (known**2).sum(1), _floor(variance))
        stand_in = [Factor(RBF(draws.roughness.astype(X.dtype)))]
        between = _waves(stand_in, X, jax.random.fold_in(key, len(features)))
        features += [known, jnp.sqrt(missed)[:, None] * between]
    features += terms.explicit_features(X)
    return matmul(jnp.hstack(features), draws.weights.astype(X.dtype))


def _waves(term: list[Factor], X: Array, key: Array) -> Array:
    amplitudes, phases = waves(term, X, key, _WAVES, stretched=True)
    return jnp.hstack([amplitudes * jnp.cos(phases), amplitudes * jnp.sin(phases)]) / _WAVES**0.5


def _floor(variance: Array) -> Array:
    """A positive variance that rounding hides beside this one."""
    limits = np.finfo(variance.dtype)
    return 1000 * float(limits.eps) * variance + float(limits.tiny) ** 0.5


def _anchors(X: Array, key: Array) -> Array:
    """Rows of X, and points all over its box. Whole numbers may be codes, and stay whole."""
    rows = X[:: -(-len(X) // _MOST_ANCHOR_ROWS)]
    count = size_class(len(rows) + _SPREAD_ANCHORS) - len(rows)
    share = jax.random.uniform(key, (count, X.shape[1]), np.float32).astype(X.dtype)
    spread = X.min(0)[None] + share * jnp.ptp(X, 0)[None]
    spread = jnp.where((jnp.round(X) == X).all(0)[None], jnp.round(spread), spread)
    return jnp.vstack([rows, spread])


def _roughness(anchors: Array, matrix: Array) -> Array:
    """The γ of an RBF kernel that falls off as this matrix does between similar anchors."""
    deviation = jnp.sqrt(jnp.diag(matrix) + _floor(jnp.diag(matrix)))
    correlation = jnp.clip(matrix / jnp.outer(deviation, deviation), 0.1, 1)
    spread = jnp.where(anchors.var(0) > 0, anchors.var(0), 1)
    scaled = (anchors - anchors.mean(0)[None]) / jnp.sqrt(spread)[None]
    norms = (scaled**2).sum(1)
    distances = norms[:, None] + norms[None] - 2 * matmul(scaled, scaled.T)
    # A regression through the origin, in which the most similar distinct pairs count most.
    weight = correlation**8 * (distances > 1e-4)
    slope = (weight * -jnp.log(correlation)).sum() / ((weight * distances).sum() + 1e-30)
    return jnp.maximum(slope, 1e-6) / spread
