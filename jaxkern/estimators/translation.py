"""scikit-learn's Gaussian process kernels as jaxkern kernels, with their formulas and names."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from sklearn.base import clone
from sklearn.gaussian_process import kernels as theirs

from jaxkern.kernels import Constant, Kernel, Product, RationalQuadratic, Sum
from jaxkern.kernels.distances import squared_distances
from jaxkern.kernels.dot_product import DotProduct
from jaxkern.kernels.programs import by_rows
from jaxkern.kernels.stationary import LengthScaled, matern
from jaxkern.linalg.programs import Slopes, row_pullback
from jaxkern.models import GaussianProcess
from jaxkern.models.gaussian_process import target_variance
from jaxkern.params import Range, cast, hyperparameters, positive
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.precision import Numbers, is_tracing, on_numpy

_CLOSED_FORMS = (0.5, 1.5, 2.5, np.inf)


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
        return {"length_scale": Range.around(1.0, 1e3)}


class Affine(DotProduct):
    """`DotProduct`."""

    sigma_0: Numbers = positive()

    @property  # type: ignore[misc]
    def gamma(self) -> float:  # type: ignore[override]
        return 1.0

    def profile(self, inner_product: Array) -> Array:
        return inner_product + self.sigma_0**2


class White(Kernel):
    """Zero between any two observations. `white_noise` finds what it adds to each on its own."""

    noise_level: Numbers = positive()

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.zeros(())

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        return jnp.zeros((len(X), len(Z)), X.dtype)

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        return {"noise_level": Range.around(0.05 * target_variance(y), 1e8)}


class Power(Kernel):
    """`Exponentiation`."""

    kernel: Kernel
    exponent: float = eqx.field(static=True)

    def pair(self, x: Float[Array, " d"], z: Float[Array, " d"]) -> Float[Array, ""]:
        return self.kernel.pair(x, z) ** self.exponent

    def gram(self, X: Float[Array, "n d"], Z: Float[Array, "m d"]) -> Float[Array, "n m"]:
        return self.kernel.gram(X, Z) ** self.exponent

    def gram_diagonal(self, X: Float[Array, "n d"]) -> Float[Array, " n"]:
        return self.kernel.gram_diagonal(X) ** self.exponent


class _Hashed:
    """scikit-learn's kernels have no hash, which a static field needs."""

    def __init__(self, kernel: theirs.Kernel) -> None:
        self.kernel = kernel

    def __hash__(self) -> int:
        return hash(type(self.kernel))

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Hashed) and self.kernel == other.kernel


class Hosted(Kernel):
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
        def diagonal(kernel: theirs.Kernel, X: np.ndarray) -> np.ndarray:
            blocks = np.array_split(X, -(-len(X) // 64))
            return np.hstack([np.diag(kernel(x, None if self.is_noisy else x)) for x in blocks])

        return self._evaluated(diagonal, (len(X),), X)

    def _evaluated(self, method: Any, shape: tuple[int, ...], *rows: Array) -> Array:
        template, dtype = self.template.kernel, rows[0].dtype
        free = [jnp.ravel(self.parameters[name]) for name in free_bounds(template)]

        def on_host(theta: np.ndarray, *rows: np.ndarray) -> np.ndarray:
            return np.asarray(method(template.clone_with_theta(theta), *rows))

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
    values = {found.name: kernel.get_params()[found.name] for found in kernel.hyperparameters}
    if kind in same:
        return same[kind](**values)  # type: ignore[operator, call-arg]
    free = {name: np.array(values[name], float) for name in free_bounds(kernel)}
    return Hosted(free, _Hashed(kernel))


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


def core_names(kernel: theirs.Kernel) -> list[str]:
    """For each hyperparameter in `kernel.theta`, its name in a model on the translated kernel."""
    names = {}
    for name in hyperparameters(translate(kernel)):
        *path, last = name.replace("parameters__", "").split("__")
        names["__".join([*path, last])] = f"kernel__{name}"
        names.setdefault("__".join([*path, f"constant_{last}"]), f"kernel__{name}")
    return [names[name] for name in free_bounds(kernel)]


def white_noise(kernel: Kernel, X: Numbers) -> Numbers:
    """What the `White` parts add to the variance of each row, wherever they are nested."""
    if not _has_white(kernel):
        return np.zeros((), X.dtype)
    return _white_noise(kernel, X) if is_tracing() else by_rows(_white_noise, kernel, X)


def _has_white(kernel: Kernel) -> bool:
    return any(map(_is_white, jax.tree.leaves(kernel, _is_white)))


@compiled
def _white_noise(kernel: Kernel, X: Array) -> Array:
    kernel = cast(kernel, X.dtype)
    present = jax.tree.map(_with_noise, kernel, is_leaf=_is_white)
    return jnp.maximum(present.gram_diagonal(X) - kernel.gram_diagonal(X), 0)


def _is_white(part: Any) -> bool:
    return isinstance(part, White | Hosted)


def _with_noise(part: Any) -> Any:
    if isinstance(part, Hosted):
        return Hosted(part.parameters, part.template, is_noisy=True)
    return Constant(part.noise_level) if isinstance(part, White) else part


class WhiteProcess(GaussianProcess):
    """A Gaussian process whose kernel's `White` parts are noise."""

    def row_noise(self, X: Array) -> Array:
        return super().row_noise(X) + white_noise(self.kernel, X)

    def _noise_slopes(self, X: np.ndarray, of_rows: np.ndarray) -> Slopes:
        white = (
            row_pullback(_white_noise, self.kernel, X, of_rows) if _has_white(self.kernel) else {}
        )
        return super()._noise_slopes(X, of_rows) | {f"kernel__{n}": v for n, v in white.items()}

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        """Its mean stays at zero, so the amplitude must account for an offset of y too."""
        ranges = super().ranges(X, y, weight, ard=ard)
        start, low, high = ranges["amplitude"]
        ratio = max(float(np.mean(y**2)) / target_variance(y), 1)
        return ranges | {"amplitude": Range(start * ratio, low, high * ratio)}
