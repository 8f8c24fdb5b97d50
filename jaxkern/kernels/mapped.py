"""Kernels that transform each row, and then apply another kernel."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels.base import Kernel, Power, Product, Sum, bracketed, require_kernel
from jaxkern.kernels.distances import per_feature
from jaxkern.kernels.dot_product import Linear
from jaxkern.kernels.periodogram import likely_period
from jaxkern.kernels.programs import by_rows
from jaxkern.kernels.stationary import RBF
from jaxkern.params import Range, cast, positive, real
from jaxkern.runtime.backend import is_on_host
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.precision import Numbers, is_traced, namespace


class Mapped(Kernel):
    """``kernel(features(x), features(z))``."""

    kernel: eqx.AbstractVar[Kernel]

    @abc.abstractmethod
    def features(self, X: Float[Array, "n d"]) -> Float[Array, "n k"]:
        """The rows that the inner kernel sees."""

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.kernel.pair(self.features(x[None])[0], self.features(z[None])[0])

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        return self.kernel.gram(self.features(X), self.features(Z))

    def gram_diagonal(self, X: Float[Array, "n d"]) -> Float[Array, " n"]:
        return self.kernel.gram_diagonal(self.features(X))

    def factors(self, X: Float[Array, "n d"]) -> tuple[Array, Array]:
        features = by_rows(_features, self, X) if is_on_host() else self.features(X)  # type: ignore[arg-type]
        return self.kernel.factors(features)  # type: ignore[arg-type]

    def combine(self, left: Float[Array, "n k"], right: Float[Array, "m k"]) -> Float[Array, "n m"]:
        return self.kernel.combine(left, right)

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        return super().ranges(np.asarray(self.features(X)), y, weight, ard=ard)  # type: ignore[arg-type]


@compiled
def _features(kernel: Mapped, X: Array) -> Array:
    return cast(kernel, X.dtype).features(X)


def _as_columns(columns: Any) -> tuple[int, ...] | tuple[str, ...]:
    if isinstance(columns, slice) and isinstance(columns.stop, int | np.integer):
        columns = range(columns.start or 0, columns.stop, columns.step or 1)
    given = np.atleast_1d(np.asarray(columns, object))
    if given.ndim == 1 and len(given) and all(isinstance(name, str) for name in given):
        return tuple(map(str, given))
    numbers = np.array(given.tolist())
    numbers = np.flatnonzero(numbers) if numbers.dtype == bool else numbers
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu" or not len(numbers):
        raise ValueError(
            f"columns must be column numbers, names, a mask or a closed slice, not {columns!r}."
        )
    return tuple(numbers.tolist())


class Columns(Mapped):
    """`kernel` on some columns of X, which `kernel.on(columns)` builds.

    Attributes:
        positions: Where a DataFrame had the named columns. Arrays are then read likewise.
    """

    kernel: Kernel
    columns: tuple[Any, ...] = eqx.field(static=True, converter=_as_columns)
    positions: tuple[int, ...] | None = eqx.field(static=True, default=None, kw_only=True)

    def __check_init__(self) -> None:
        require_kernel(self.kernel)

    def __repr__(self) -> str:
        return f"{bracketed(self.kernel, Sum, Product, Power)}.on({list(self.columns)})"

    def for_columns(self, names: Sequence[str]) -> Self:
        found, names = self, list(names)
        if self._is_named:
            if missing := [name for name in self.columns if names.count(name) != 1]:
                raise ValueError(
                    f"X must have each of {missing} once, but its columns are {names}."
                )
            found = dataclasses.replace(self, positions=tuple(map(names.index, self.columns)))
        own = [names[number] for number in found._numbers(len(names))]
        return dataclasses.replace(found, kernel=self.kernel.for_columns(own))

    def features(self, X: Float[Array, "n d"]) -> Float[Array, "n k"]:
        return X[:, self._numbers(X.shape[1])]

    @property
    def _is_named(self) -> bool:
        return isinstance(self.columns[0], str)

    def _numbers(self, features: int) -> np.ndarray:
        if self._is_named and self.positions is None:
            raise ValueError(
                f"The columns {list(self.columns)} are given by name, but X has no names. Pass "
                "a DataFrame, or use kernel.for_columns(frame.columns)."
            )
        try:
            return np.arange(features)[list(self.positions or self.columns)]
        except IndexError as error:
            raise ValueError(
                f"columns {self.columns} do not fit X's {features} features."
            ) from error


class Function(eqx.Module):
    """A function or a network, whose arrays are leaves and whose other parts are static."""

    weights: Any = real()
    rest: Any = eqx.field(static=True, default=None)

    @classmethod
    def of(cls, function: Callable[[Array], Array]) -> "Function":
        if isinstance(function, cls):
            return function
        if not callable(function):
            raise TypeError(f"function must be callable, not {function!r}.")
        weights, rest = eqx.partition(function, eqx.is_array)
        leaves, structure = jax.tree.flatten(rest)
        return cls(jax.tree.map(_stored, weights), (structure, tuple(leaves)))

    def unwrapped(self) -> Any:
        """The function or network as it was given, with today's weights."""
        return eqx.combine(self.weights, jax.tree.unflatten(*self.rest))

    def __call__(self, x: Numbers) -> Numbers:
        with jax.default_matmul_precision("highest"):
            return self.unwrapped()(x)

    def __repr__(self) -> str:
        function, count = self.unwrapped(), sum(map(np.size, jax.tree.leaves(self.weights)))
        name = getattr(function, "__name__", type(function).__name__)
        return f"{name}({count:,} weights)" if count else name

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain pickle refuses lambdas, and most of JAX's own functions."""
        return _unpickled, (cloudpickle.dumps(self.unwrapped()),)

    def __deepcopy__(self, memo: Any) -> "Function":
        """It is immutable, and a copy of the function would be compiled again."""
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("weights", "rest"):
            raise AttributeError(name)
        return getattr(self.unwrapped(), name)


def _unpickled(data: bytes) -> Function:
    return Function.of(cloudpickle.loads(data))


def _stored(leaf: Numbers) -> Numbers:
    is_weight = eqx.is_inexact_array(leaf) and not is_traced(leaf)
    return np.array(leaf, np.float64) if is_weight else leaf


class Warped(Mapped):
    """``kernel(function(x), function(z))``.

    Args:
        function: From one row to its features. It may be an Equinox network, whose weights are
            then tuned as real numbers.
    """

    kernel: Kernel
    function: Function = eqx.field(converter=Function.of)

    def __check_init__(self) -> None:
        require_kernel(self.kernel)

    def for_columns(self, names: Sequence[str]) -> Self:
        """The function's results have no names."""
        return self

    def features(self, X: Float[Array, "n d"]) -> Float[Array, "n k"]:
        return jax.vmap(self.function)(X).reshape(len(X), -1).astype(X.dtype)


class Cosine(Mapped):
    """``x · z / (‖x‖ ‖z‖)``, and zero for a row of zeros."""

    kernel: ClassVar[Kernel] = Linear()  # type: ignore[misc, call-arg]

    def features(self, X: Float[Array, "n d"]) -> Float[Array, "n d"]:
        xp, squared_norm = namespace(X), (X * X).sum(1, keepdims=True)
        return X / xp.sqrt(xp.where(squared_norm == 0, 1, squared_norm))


class Periodic(Mapped):
    """``exp(-2 Σ sin²(π (xⱼ - zⱼ) / period) / length_scale²)``: an RBF on a circle a feature.

    Args:
        length_scale: How smooth the function is within a period.
        period: In the units of X. A search starts from it, and from the periodogram of y.
    """

    length_scale: Numbers = positive(default=1.0, per_feature=True)
    period: Numbers = positive(default=1.0)

    kernel: ClassVar[Kernel] = RBF(0.5)  # type: ignore[misc]

    def features(self, X: Float[Array, "n d"]) -> Float[Array, "n 2*d"]:
        period = per_feature(self.period, X, "period")[None]
        radius = 1 / per_feature(self.length_scale, X, "length_scale")[None]
        # The remainder is exact, so a large offset costs no digits.
        turns, within = X / period, jax.lax.stop_gradient(jnp.fmod(X, period) / period)
        angle = 2 * jnp.pi * (within + (turns - jax.lax.stop_gradient(turns)))
        return jnp.hstack([radius * jnp.cos(angle), radius * jnp.sin(angle)])

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        shape = X.shape[1:] if ard else np.shape(self.length_scale)
        period: Numbers
        if np.ndim(self.period):
            guesses = enumerate(per_feature(self.period, X, "period"))  # type: ignore[arg-type]
            period = np.array([likely_period(X[:, [j]], y, float(guess)) for j, guess in guesses])
        else:
            period = np.array(likely_period(X, y, float(self.period)))
        return {
            "length_scale": Range.around(np.full(shape, X.shape[1] ** 0.5), 1e3),
            "period": Range.around(period, 1e3),
        }
