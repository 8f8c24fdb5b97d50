"""Kernel principal component analysis."""

import dataclasses
import functools
import warnings
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jaxkern.boundary import precise_method
from jaxkern.inputs import as_rows, as_weights, column_names, in_one_dtype, pad_rows
from jaxkern.kernels import Kernel, Linear
from jaxkern.kernels.base import require_kernel
from jaxkern.linalg.dense import matmul
from jaxkern.linalg.eigen import is_iterative, top_eigenpairs
from jaxkern.linalg.low_rank import Basis, Moments, moments
from jaxkern.linalg.products import (
    cancellation,
    gram_diagonal,
    kernel_product,
    store,
)
from jaxkern.linalg.refinement import Operator
from jaxkern.models.expansion import Expansion
from jaxkern.models.interface import Model, Task
from jaxkern.params import cast, check_values
from jaxkern.runtime.backend import staged, working_size, xp
from jaxkern.runtime.hardware import memory_limit
from jaxkern.runtime.precision import (
    Array,
    Numbers,
    is_tracing,
    namespace,
    on_host,
    without_derivatives,
)
from jaxkern.solvers.base import require_count, require_matrices
from jaxkern.solvers.least_squares import Terms
from jaxkern.solvers.nystrom import Nystrom
from jaxkern.status import (
    MAX_ROUNDING_ERROR,
    ConvergenceWarning,
    Info,
    KernelOverflowError,
    SolveError,
    Status,
    first_status,
    unless_failed,
)


class PCA(Model):
    """The directions of most variance in the kernel's feature space.

    Args:
        kernel: A positive semi-definite kernel.
        n_components: How many to find. There are never more than rows, or centres.
        solver: None for the exact components, or `Nystrom(n_centers)`.
    """

    kernel: Kernel
    n_components: int = eqx.field(static=True)
    solver: Nystrom | None = None

    task: ClassVar[Task] = Task.UNSUPERVISED

    def __check_init__(self) -> None:
        require_kernel(self.kernel)
        require_count("n_components", self.n_components)
        if not isinstance(self.solver, Nystrom | None):
            raise TypeError(f"solver must be None or Nystrom(n_centers), not {self.solver!r}.")

    @precise_method
    def fit(self, X: Numbers, y: Numbers = None, sample_weight: Numbers = None) -> "Components":
        """Find the components of the rows of X, and ignore y."""
        check_values(self)
        names = column_names(X)
        self.require_columns(X)
        [X] = in_one_dtype(as_rows(X))
        weight = as_weights(sample_weight, len(X), X.dtype)
        centers, found = (self._exact if self.solver is None else self._low_rank)(X, weight)
        if not is_tracing():
            centers, found = on_host((centers, found))
            if self._has_lost_digits(found, X):
                return self._from_singular_values(X, weight, len(found.values), names)
            self._report(found.terms.info, X.dtype)
        terms, vectors = found.terms.leading(len(centers)), found.vectors[: len(centers)]
        return Components(self.kernel, centers, *terms, found.values, vectors, feature_names=names)

    def require_columns(self, X: Any) -> None:
        if self.solver is not None:
            self.solver.require_columns(X)

    def _exact(self, X: Numbers, weight: Numbers) -> tuple[Numbers, "_Found"]:
        count, size = min(self.n_components, len(X)), working_size(len(X))
        if not is_iterative(size, count):
            require_matrices(6, X, "Ask for fewer components, or use solver=Nystrom(n_centers).")
        stores = size**2 * X.dtype.itemsize <= memory_limit() / 2
        root = pad_rows(namespace(weight).sqrt(weight), size, 0)
        # The linear kernel's components ignore a shift, which would otherwise swamp them.
        origin = X.mean(0, keepdims=True) * (type(self.kernel) is Linear)
        centers = X - origin
        return centers, _decompose(
            self.kernel, pad_rows(centers, size), origin, root, count, stores
        )

    def _low_rank(self, X: Numbers, weight: Numbers) -> tuple[Numbers, "_Found"]:
        basis, size = self.solver.basis(cast(self.kernel, X.dtype), X, weight)  # type: ignore[union-attr]
        sums = moments(basis, X, X[:, :0], weight, centred=True)
        return basis.centers[:size], _decompose_features(basis, sums, min(self.n_components, size))

    def _has_lost_digits(self, found: "_Found", X: np.ndarray) -> bool:
        """Whether a linear kernel, which squares the columns' scales, hid a real component."""
        if type(self.kernel) is not Linear or self.solver is not None:
            return False
        smallest = found.values[: min(X.shape[1], len(X) - 1)].min(initial=np.inf)
        return bool(smallest < np.finfo(X.dtype).eps ** 0.5 * found.values[0])

    def _from_singular_values(
        self, X: np.ndarray, weight: np.ndarray, count: int, names: tuple[str, ...] | None
    ) -> "Components":
        """The linear kernel's components, as an expansion whose centres are their axes."""
        origin = np.average(X, 0, weight)
        centred = X - origin
        centred -= np.average(centred, 0, weight)  # The mean's rounding would pass for a component.
        vectors, lengths, axes = np.linalg.svd(np.sqrt(weight)[:, None] * centred, False)
        rounding = max(X.shape) * np.finfo(X.dtype).eps * lengths[0]
        # Each column of `chosen` picks an axis with its sign, or none past the rank.
        largest = np.take_along_axis(vectors, np.abs(vectors).argmax(0)[None], 0)
        signs = np.sign(largest.T) * (lengths > rounding)[:, None]
        chosen = signs * np.eye(len(axes), count, dtype=X.dtype)
        info = Info(np.int32(Status.OK), np.int32(1), X.dtype.type(0))
        terms = Terms(chosen, -origin @ axes.T @ chosen, info, X.dtype.type(1))
        values = lengths**2 @ chosen**2
        return Components(self.kernel, axes, *terms, values, vectors @ chosen, feature_names=names)

    def _report(self, info: Info, dtype: np.dtype) -> None:
        if info.status == Status.ILL_CONDITIONED:
            raise SolveError(
                f"The kernel's values hardly vary on this data, so rounding in {dtype} swamps "
                "every component. Centre and scale X, or raise gamma."
            )
        if info.status == Status.NOT_POSITIVE_DEFINITE or (self.solver and not info.is_usable):
            raise SolveError(
                f"The {type(self.kernel).__name__} kernel is not positive semi-definite on this "
                "data. There are significant negative eigenvalues, or values that are not finite. "
                "Use a PSD kernel, or ask for fewer components."
            )
        if info.status == Status.OVERFLOW:
            raise KernelOverflowError.of(self.kernel, dtype)
        if not info.ok:
            message = f"The eigensolver stopped at a relative residual of {info.residual:.2g}."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)


class Components(Expansion):
    """A fitted `PCA`. Each component's sign makes its eigenvector's largest entry positive.

    Attributes:
        eigenvalues: Of the centred Gram matrix, in descending order: each is the sum of a
            component's squared scores. Those within rounding of zero are zero, as are their scores.
        eigenvectors: The scores of the training rows, or of `Nystrom`'s centres, over the square
            roots of the eigenvalues.
    """

    eigenvalues: Numbers
    eigenvectors: Numbers = eqx.field(repr=False)

    @precise_method
    def transform(self, X: Numbers) -> Numbers:
        """The score of each row of X on each component."""
        return self.evaluate(X)

    def keeping(self, kept: np.ndarray) -> "Components":
        """With only the components in a mask."""
        names = "coef", "intercept", "eigenvalues", "eigenvectors"
        parts = {name: getattr(self, name)[..., kept] for name in names}
        return dataclasses.replace(self, digits=None, **parts)


class _Found(NamedTuple):
    terms: Terms
    values: Numbers
    vectors: Numbers


@staged
def _decompose(
    kernel: Kernel, X: Array, origin: Array, root: Array, count: int, stores: bool
) -> _Found:
    kernel, weight = cast(kernel, X.dtype), root * root
    share = weight / weight.sum()
    exact = quick = once = functools.partial(kernel_product, kernel, X, X)
    if stores:
        K = store(kernel, X)
        once, quick = K.times, without_derivatives(K).times  # type: ignore[assignment]

    def balanced(V: Array) -> Array:
        """Coefficients on the rows that stand for V on the centred, weighted rows."""
        return root[:, None] * V - xp.outer(share, matmul(root, V))

    def centred(product: Operator, V: Array) -> Array:
        image = product(balanced(V))
        return root[:, None] * (image - matmul(share, image)[None])

    means = once(share[:, None])[:, 0]
    noise = _rounding(matmul(weight, xp.abs(gram_diagonal(kernel, X)) + xp.abs(means)))
    exactly, quickly = (functools.partial(centred, product) for product in (exact, quick))
    (values, vectors), info = top_eigenpairs(exactly, quickly, len(X), count, noise)
    values, scale, info = _cleaned(values, noise, info, X)
    coef, means = balanced(vectors) * scale[None], means + matmul(X, origin[0])
    return _signed(kernel, X, coef, means, values, vectors, info, weight.sum())


@staged
def _decompose_features(basis: Basis, sums: Moments, count: int) -> _Found:
    means, used = sums.origin + basis.shift, basis.used[:, None]
    noise = _rounding(xp.trace(sums.scatter) + sums.total * xp.abs(means).max())
    exact, quick = (
        functools.partial(matmul, M) for M in (sums.scatter, without_derivatives(sums.scatter))
    )
    (values, vectors), info = top_eigenpairs(exact, quick, len(used), count, noise)
    values, scale, info = _cleaned(values, noise, info, basis.centers)
    coef = used * matmul(basis.whitener, vectors) * (values > 0)[None]
    scores = used * matmul((basis.shifted(basis.centers) - sums.origin[:, None]).T, coef)
    return _signed(
        basis.kernel, basis.centers, coef, means, values, scores * scale[None], info, sums.total
    )


def _rounding(size: Array) -> Array:
    return 4 * xp.finfo(size.dtype).eps * without_derivatives(size)


def _cleaned(values: Array, noise: Array, info: Info, X: Array) -> tuple[Array, Array, Info]:
    """Eigenvalues with rounding set to zero, and their inverse square roots or zero."""
    is_negative = values.min() < -xp.maximum(1e-5 * values[0], 100 * noise)
    is_swamped = (noise > MAX_ROUNDING_ERROR * values[0]) & xp.ptp(X, axis=0).any()
    failures = {Status.NOT_POSITIVE_DEFINITE: is_negative, Status.ILL_CONDITIONED: is_swamped}
    status = first_status(failures, info.status)
    is_real = ~(values <= xp.maximum(noise, 1e-12 * values[0]))
    scale = is_real * xp.where(is_real, values, 1) ** -0.5
    return xp.where(is_real, values, 0), scale, Info(status, info.steps, info.residual)


def _signed(
    kernel: Kernel,
    centers: Array,
    coef: Float[Array, "m k"],
    means: Float[Array, " m"],
    values: Array,
    vectors: Float[Array, "m k"],
    info: Info,
    total: Array,
) -> _Found:
    largest = xp.take_along_axis(vectors, xp.abs(vectors).argmax(0)[None], 0)
    sign = unless_failed(xp.where(largest < 0, -1, 1).astype(coef.dtype), info.is_usable)
    coef = sign * coef
    magnified = cancellation(centers, coef, xp.sqrt(values[:1] / total), kernel)
    terms = Terms(coef, -matmul(means, coef), info, magnified)
    return _Found(terms, unless_failed(values, info.is_usable), sign * vectors)
