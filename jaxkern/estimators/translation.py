"""scikit-learn's Gaussian process kernels as jaxkern kernels, with their formulas and names."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from sklearn.base import clone
from sklearn.gaussian_process import kernels as theirs

from jaxkern.kernels import Constant, Kernel, Power, Product, RationalQuadratic, Sum
from jaxkern.kernels.counterparts import Affine, ExpSineSquared, Radial
from jaxkern.kernels.white import Noisy, White
from jaxkern.params import hyperparameters
from jaxkern.runtime.precision import Numbers, on_numpy

_CLOSED_FORMS = (0.5, 1.5, 2.5, np.inf)


class _Hashed:
    """scikit-learn's kernels have no hash, which a static field needs.

    Attributes:
        objects: The samples that row numbers stand for, if the kernel takes no rows of numbers.
    """

    def __init__(self, kernel: theirs.Kernel, objects: np.ndarray | None = None) -> None:
        self.kernel, self.objects = kernel, objects

    def __hash__(self) -> int:
        return hash(type(self.kernel))

    def __eq__(self, other: Any) -> bool:
        is_alike = isinstance(other, _Hashed) and self.objects is other.objects
        return is_alike and self.kernel == other.kernel

    def at(self, theta: np.ndarray) -> Callable[..., np.ndarray]:
        """The kernel with these hyperparameters, as a function of the core's rows."""
        kernel = self.kernel.clone_with_theta(theta)
        return (
            kernel if self.objects is None else functools.partial(_on_numbers, kernel, self.objects)
        )


def _on_numbers(
    kernel: theirs.Kernel, objects: np.ndarray, X: np.ndarray, Z: np.ndarray | None
) -> np.ndarray:
    """Each distinct pair is evaluated once, since padding repeats rows and the kernel is slow."""
    left, rows = np.unique(X[:, 0].astype(int), return_inverse=True)
    if Z is None:
        return np.asarray(kernel(objects[left])[np.ix_(rows, rows)])
    right, columns = np.unique(Z[:, 0].astype(int), return_inverse=True)
    return np.asarray(kernel(objects[left], objects[right])[np.ix_(rows, columns)])


class Hosted(Noisy):
    """Any other kernel, evaluated by its own code, with central differences for its derivatives.

    Attributes:
        is_noisy: Whether the diagonal includes what the kernel adds to an observation on its own.
    """

    parameters: dict[str, Numbers]
    template: _Hashed = eqx.field(static=True)
    is_noisy: bool = eqx.field(static=True, default=False)

    is_slow: ClassVar[bool] = True

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.gram(x[None], z[None])[0, 0]

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        return self._evaluated(lambda kernel, X, Z: kernel(X, Z), (len(X), len(Z)), X, Z)

    def gram_diagonal(self, X: Float[Array, "n d"]) -> Float[Array, " n"]:
        def diagonal(kernel: Callable[..., np.ndarray], X: np.ndarray) -> np.ndarray:
            blocks = np.array_split(X, -(-len(X) // 64))
            return np.hstack([np.diag(kernel(x, None if self.is_noisy else x)) for x in blocks])

        return self._evaluated(diagonal, (len(X),), X)

    def with_noise(self) -> Kernel:
        return Hosted(self.parameters, self.template, is_noisy=True)

    def _evaluated(self, method: Any, shape: tuple[int, ...], *rows: Array) -> Array:
        template, dtype = self.template.kernel, rows[0].dtype
        free = [jnp.ravel(self.parameters[name]) for name in free_bounds(template)]

        def on_host(theta: np.ndarray, *rows: np.ndarray) -> np.ndarray:
            return np.asarray(method(self.template.at(theta), *rows))

        @jax.custom_jvp
        def values(theta: Array, *rows: Array) -> Array:
            return on_numpy(on_host, shape, dtype, theta, *rows)

        @values.defjvp
        def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
            (theta, *rows), step = primals, float(jnp.finfo(dtype).eps) ** (1 / 3)
            change = jnp.zeros(shape, dtype)
            for index, move in enumerate(step * np.eye(len(theta), dtype=dtype)):
                slope = (values(theta + move, *rows) - values(theta - move, *rows)) / (2 * step)
                change += slope * tangents[0][index]
            return values(*primals), change

        return values(jnp.log(jnp.concatenate([jnp.zeros(0, dtype), *free])), *rows)


def translate(kernel: theirs.Kernel) -> Kernel:
    """The same formula, with the same hyperparameters. A subclass may have its own formula."""
    kind = type(kernel)
    if kind in (theirs.Sum, theirs.Product):
        return (Sum if kind is theirs.Sum else Product)(translate(kernel.k1), translate(kernel.k2))
    if kind is theirs.Exponentiation:
        return Power(translate(kernel.kernel), kernel.exponent)
    if kind is theirs.RBF or (kind is theirs.Matern and kernel.nu in _CLOSED_FORMS):
        return Radial(np.squeeze(kernel.length_scale), getattr(kernel, "nu", np.inf))
    same = {
        theirs.ConstantKernel: lambda constant_value: Constant(constant_value),
        theirs.WhiteKernel: White,
        theirs.DotProduct: Affine,
        theirs.RationalQuadratic: RationalQuadratic,
        theirs.ExpSineSquared: ExpSineSquared,
    }
    if kind in same:
        values = {found.name: getattr(kernel, found.name) for found in kernel.hyperparameters}
        return same[kind](**values)  # type: ignore[call-arg]
    return hosted(kernel)


def hosted(kernel: theirs.Kernel, objects: np.ndarray | None = None) -> Hosted:
    """The kernel's own code, on rows or else on the numbers of these objects."""
    values = kernel.get_params()
    free = {name: np.array(values[name], float) for name in free_bounds(kernel)}
    return Hosted(free, _Hashed(kernel, objects))


def with_a_length_per_feature(kernel: theirs.Kernel, features: int) -> theirs.Kernel:
    """The kernel, with a vector for each free `length_scale` of an RBF or Matérn part."""
    parts = {"": kernel} | {f"{name}__": part for name, part in kernel.get_params().items()}
    lengths = {
        f"{prefix}length_scale": np.full(features, part.length_scale, float)
        for prefix, part in parts.items()
        if isinstance(part, theirs.RBF) and not part.hyperparameter_length_scale.fixed
    }
    if not lengths:
        raise ValueError("ard=True needs a kernel with a free length scale, such as RBF or Matern.")
    return clone(kernel).set_params(**lengths)


def free_bounds(kernel: theirs.Kernel) -> dict[str, np.ndarray]:
    """The bounds of each hyperparameter in `kernel.theta`, in its order."""
    return {found.name: found.bounds for found in kernel.hyperparameters if not found.fixed}


def reached_bounds(kernel: theirs.Kernel) -> Iterator[str]:
    """A warning for each value on a bound. Each opens as scikit-learn's does, for filters."""
    values = kernel.get_params()
    for name, bounds in free_bounds(kernel).items():
        is_reached = np.isclose(np.reshape(values[name], (-1, 1)), bounds, atol=0)
        is_reached &= bounds[:, :1] < bounds[:, 1:]
        for dimension, side in np.argwhere(is_reached):
            yield (
                f"The optimal value found for dimension {dimension} of parameter {name} lies on "
                f"its {('lower', 'upper')[side]} bound, {bounds[dimension, side]:g}. "
                "Wider bounds may give a higher likelihood."
            )


def core_names(kernel: theirs.Kernel, translated: Kernel) -> list[str]:
    """For each hyperparameter in `kernel.theta`, its name in a model on the translated kernel."""
    names = {}
    for name in hyperparameters(translated):
        *path, last = name.replace("parameters__", "").split("__")
        names["__".join([*path, last])] = f"kernel__{name}"
        names.setdefault("__".join([*path, f"constant_{last}"]), f"kernel__{name}")
    return [names[name] for name in free_bounds(kernel)]
