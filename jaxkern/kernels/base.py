"""The kernel interface, and sums, products and scaling of kernels."""

import abc
import numbers
import operator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.boundary import precise_method
from jaxkern.inputs import as_rows, column_names, in_one_dtype, require_columns
from jaxkern.kernels import programs
from jaxkern.kernels.prepared import Prepared
from jaxkern.params import Range, Tunable, cast, check_values, positive
from jaxkern.runtime.backend import is_on_host
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import block_rows
from jaxkern.runtime.precision import Numbers, is_traced
from jaxkern.status import KernelOverflowError


class Kernel(Tunable):
    """A similarity ``k(x, z)``. Subclass it, declare fields and write `pair`.

    Models call `gram` and `gram_diagonal` on checked arrays. Override them too if there is a
    faster way than mapping `pair`.

    Attributes:
        is_slow: Whether a value costs so much that solvers should store the matrix if they can.
    """

    is_slow: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A new `pair` must not be bypassed by the matrix form of the kernel that it overrides.
        own = vars(cls)
        inherited = ["factors", "combine", "prepared"] if {"pair", "gram"} & set(own) else []
        inherited += ["gram", "gram_diagonal"] if "pair" in own and "gram" not in own else []
        for name in set(inherited) - set(own):
            setattr(cls, name, vars(Kernel)[name])

    @abc.abstractmethod
    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        """The kernel's value on two rows."""

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        # A block of rows takes rows × m × d numbers, which the checkpoint keeps from piling up.
        row = jax.checkpoint(lambda x: jax.vmap(lambda z: self._scalar_pair(x, z))(Z))
        return jax.lax.map(row, X, batch_size=min(len(X), block_rows(Z.size)))

    def gram_diagonal(self, X: Float[Array, "n d"]) -> Float[Array, " n"]:
        return jax.vmap(self._scalar_pair)(X, X)

    def factors(self, X: Float[Array, "n d"]) -> tuple[Array, Array]:
        """Rows `left` and `right` with ``gram(X[i], X[j]) = combine(left[i], right[j])``.

        An iteration does this work once, then combines blocks of them many times, mostly in
        float32. Rounding errors grow with the rows' lengths. On the host, X is a NumPy array.
        """
        return X, X

    def combine(self, left: Float[Array, "n k"], right: Float[Array, "m k"]) -> Float[Array, "n m"]:
        return self.gram(left, right)

    def prepared(self, Z: np.ndarray) -> Prepared:
        """The matrix against concrete rows Z, as the host's programs take it."""
        return Prepared.plain(self, Z)

    def _scalar_pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        with jax.default_matmul_precision("highest"):
            value = jnp.asarray(self.pair(x, z), x.dtype)
        if value.size != 1:
            raise ValueError(
                f"{type(self).__name__}.pair must return one number, not shape {value.shape}."
            )
        return value.reshape(())

    @precise_method
    def __call__(self, X: Numbers, Z: Numbers = None) -> Numbers:
        """The matrix of ``k(X[i], Z[j])``, with Z = X if it is left out."""
        require_columns(Z, column_names(X), "Z")
        X = as_rows(X)
        rows = in_one_dtype(*([X] if Z is None else [X, as_rows(Z, "Z", X.shape[1])]))
        check_values(self)
        return self._finite(_assembled(self, *rows) if is_on_host() else _gram(self, *rows))

    @precise_method
    def diag(self, X: Numbers) -> Numbers:
        """The values ``k(X[i], X[i])``."""
        check_values(self)
        diagonal = programs.diagonal if is_on_host() else _diagonal
        return self._finite(diagonal(self, *in_one_dtype(as_rows(X))))

    def on(self, columns: Any) -> "Kernel":
        """This kernel on some columns of X: a number or a name, a list of them, a mask or a slice.

        Names are looked up in the DataFrame that the kernel or its model is called with.

        Example:
            >>> kernel = jk.Periodic().on("day") + jk.RBF().on(["east", "north"])
        """
        from jaxkern.kernels.mapped import Columns  # That module builds on this one.

        return Columns(self, columns)

    def _finite(self, values: Numbers) -> Numbers:
        if not is_traced(values) and not np.isfinite(np.asarray(values)).all():
            raise KernelOverflowError.of(self, values.dtype)
        return values

    # NumPy would otherwise broadcast `np.float64(2) * kernel` into an array of objects.
    __array_ufunc__ = None

    def __add__(self, other: "Kernel | Numbers") -> "Sum":
        return Sum(self, _as_kernel(other))

    def __radd__(self, other: Numbers) -> "Kernel":
        starts_sum = isinstance(other, int) and other == 0
        return self if starts_sum else Sum(_as_kernel(other), self)

    def __mul__(self, other: "Kernel | Numbers") -> "Product":
        return Product(self, _as_kernel(other))

    def __rmul__(self, other: Numbers) -> "Product":
        return Product(_as_kernel(other), self)

    def __pow__(self, exponent: float) -> "Power":
        if not (isinstance(exponent, numbers.Real) and 0 < float(exponent) < np.inf):
            raise ValueError(f"A kernel's exponent must be a positive number, not {exponent!r}.")
        return Power(self, exponent)


@compiled
def _gram(kernel: Kernel, X: Array, Z: Array | None = None) -> Array:
    kernel = cast(kernel, X.dtype)
    if Z is not None:
        return kernel.gram(X, Z)
    return jnp.fill_diagonal(kernel.gram(X, X), kernel.gram_diagonal(X), inplace=False)


def _assembled(kernel: Kernel, X: np.ndarray, Z: np.ndarray | None = None) -> np.ndarray:
    matrix = programs.gram(kernel, X, Z)
    if Z is None:
        np.fill_diagonal(matrix, programs.diagonal(kernel, X))
    return matrix


@compiled
def _diagonal(kernel: Kernel, X: Numbers) -> Array:
    return cast(kernel, X.dtype).gram_diagonal(X)


def _as_kernel(value: Kernel | Numbers) -> Kernel:
    return value if isinstance(value, Kernel) else Constant(value)


def bracketed(kernel: Kernel, *kinds: type) -> str:
    return f"({kernel!r})" if isinstance(kernel, kinds) else repr(kernel)


def require_kernel(kernel: Any) -> None:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be a jaxkern kernel such as RBF(), not {kernel!r}.")


def typical_value(kernel: Kernel, X: np.ndarray) -> float:
    """The mean of ``|k(x, x)|``, which is the unit that a regulariser is measured in."""
    rows = X[np.linspace(0, len(X) - 1, 256).astype(int)]
    mean = float(np.abs(programs.diagonal(kernel, rows)).mean())
    return mean if 0 < mean < np.inf else 1.0


def target_variance(y: np.ndarray) -> float:
    """The scale of the targets, which is positive for constant ones too."""
    return float(np.var(y - y[:1], 0, dtype=float).mean()) or 1e-12 * float(np.mean(y**2.0)) or 1.0


def scalar(name: str, value: Numbers) -> Numbers:
    """The value of a hyperparameter that must be one number."""
    if value.size != 1:
        raise ValueError(f"{name} must be one number, not shape {value.shape}.")
    return value.reshape(())


class Constant(Kernel):
    """The same `value` for every pair: an offset in a sum, or a scale in a product."""

    value: Numbers = positive(default=1.0)

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return scalar("value", self.value)

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        return jnp.full((len(X), len(Z)), scalar("value", self.value), X.dtype)

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        return {"value": Range.around(1.0, 1e6)}


class Sum(Kernel):
    """``k1(x, z) + k2(x, z)``, which `k1 + k2` builds."""

    k1: Kernel
    k2: Kernel

    def __repr__(self) -> str:
        return f"{self.k1!r} + {bracketed(self.k2, Sum)}"

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.k1.pair(x, z) + self.k2.pair(x, z)

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        return self.k1.gram(X, Z) + self.k2.gram(X, Z)

    def gram_diagonal(self, X: Float[Array, "n d"]) -> Float[Array, " n"]:
        return self.k1.gram_diagonal(X) + self.k2.gram_diagonal(X)

    def prepared(self, Z: np.ndarray) -> Prepared:
        return _joined(self, Z, operator.add)


class Product(Kernel):
    """``k1(x, z) k2(x, z)``, which `k1 * k2` builds."""

    k1: Kernel
    k2: Kernel

    def __repr__(self) -> str:
        return f"{bracketed(self.k1, Sum)} * {bracketed(self.k2, Sum, Product)}"

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.k1.pair(x, z) * self.k2.pair(x, z)

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        return self.k1.gram(X, Z) * self.k2.gram(X, Z)

    def gram_diagonal(self, X: Float[Array, "n d"]) -> Float[Array, " n"]:
        return self.k1.gram_diagonal(X) * self.k2.gram_diagonal(X)

    def prepared(self, Z: np.ndarray) -> Prepared:
        return _joined(self, Z, operator.mul)

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        """A constant factor starts where it scales the other one to unit size."""
        ranges = super().ranges(X, y, weight, ard=ard)
        for name, factor, other in [("k1", self.k1, self.k2), ("k2", self.k2, self.k1)]:
            if isinstance(factor, Constant):
                ranges[f"{name}__value"] = Range.around(1 / typical_value(other, X), 1e6)
        return ranges


def _exponent(value: float) -> float:
    """A whole power is a few products, and has a derivative where the kernel is zero."""
    return int(value) if float(value).is_integer() else float(value)


class Power(Kernel):
    """``kernel(x, z) ** exponent``, which `kernel ** exponent` builds. The exponent is not tuned.

    A whole power of a kernel is positive semi-definite. Other powers of most kernels are not.
    """

    kernel: Kernel
    exponent: float = eqx.field(static=True, converter=_exponent)

    def __repr__(self) -> str:
        return f"{bracketed(self.kernel, Sum, Product, Power)} ** {self.exponent}"

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self._raised(self.kernel.pair(x, z))

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        return self._raised(self.kernel.gram(X, Z))

    def gram_diagonal(self, X: Float[Array, "n d"]) -> Float[Array, " n"]:
        return self._raised(self.kernel.gram_diagonal(X))

    def _raised(self, values: Array) -> Array:
        if not 0 < self.exponent < 1:
            return values**self.exponent
        # A root's slope is infinite where a kernel has underflowed to zero.
        is_zero = values == 0
        return jnp.where(is_zero, 0, jnp.where(is_zero, 1, values) ** self.exponent)


def _joined(kernel: Sum | Product, Z: np.ndarray, operation: Any) -> Prepared:
    first, second = kernel.k1.prepared(Z), kernel.k2.prepared(Z)
    is_plain = first.is_plain and second.is_plain
    return Prepared.plain(kernel, Z) if is_plain else first.joined(second, operation)
