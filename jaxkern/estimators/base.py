"""What the kernel estimators share: reading `kernel`, and its nested parameters."""

import dataclasses
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags

from jaxkern.boundary import protected
from jaxkern.kernels import (
    RBF,
    AdditiveChi2,
    Chi2,
    Cosine,
    Kernel,
    Laplacian,
    Linear,
    Polynomial,
    Sigmoid,
)
from jaxkern.models import Expansion
from jaxkern.params import for_columns, hyperparameters, settings, with_setting
from jaxkern.runtime.hardware import require_memory

F = TypeVar("F", bound=Expansion)
K = TypeVar("K")

NAMED_KERNELS: dict[str, tuple[type[Kernel], tuple[str, ...]]] = {
    "additive_chi2": (AdditiveChi2, ()),
    "chi2": (Chi2, ("gamma",)),
    "cosine": (Cosine, ()),
    "laplacian": (Laplacian, ("gamma",)),
    "linear": (Linear, ()),
    "poly": (Polynomial, ("degree", "gamma", "coef0")),
    "polynomial": (Polynomial, ("degree", "gamma", "coef0")),
    "rbf": (RBF, ("gamma",)),
    "sigmoid": (Sigmoid, ("gamma", "coef0")),
}
"""scikit-learn's names, each with its class and the estimator parameters that it takes."""


class HoldsKernel(BaseEstimator):
    """An estimator whose `kernel` may be a jaxkern kernel, with nested parameters."""

    kernel: Any

    def _remember(self, parameters: dict[str, Any]) -> None:
        """Store the constructor's arguments unchanged, as scikit-learn requires."""
        for name in parameters.keys() - {"self"}:
            setattr(self, name, parameters[name])

    def _located(self, kernel: K) -> K:
        """The kernel, with the columns that it names found among those of the last fit."""
        return for_columns(kernel, getattr(self, "feature_names_in_", None))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        params: dict[str, Any] = super().get_params(deep)
        if deep and isinstance(self.kernel, Kernel):
            params |= {f"kernel__{name}": value for name, value in settings(self.kernel).items()}
        return params

    def set_params(self, **params: Any) -> Self:
        # scikit-learn expects a nested object to change in place, but kernels are immutable.
        is_ours = isinstance(params.get("kernel", self.kernel), Kernel)
        nested = sorted(name for name in params if is_ours and name.startswith("kernel__"))
        super().set_params(**{name: params[name] for name in params if name not in nested})
        for name in nested:
            self.kernel = with_setting(self.kernel, name.removeprefix("kernel__"), params[name])
        return self


class KernelEstimator(HoldsKernel):
    """An estimator with scikit-learn's `kernel`, `gamma`, `degree` and `coef0` parameters."""

    gamma: Any
    degree: Any
    coef0: Any
    dtype: Any

    _model_hyperparameters: ClassVar[tuple[str, ...]]
    """The continuous parameters that have the same name in the core model."""

    def _output(self, method: str, decision: np.ndarray, classes: Any) -> np.ndarray:
        """What `predict` or `decision_function` makes of the core model's values."""
        return decision

    def _default_gamma(self, X: Any) -> float:
        """The value of a `gamma` that is not a number."""
        if self.gamma is not None:
            raise ValueError(f"gamma must be None, a number or a vector, not {self.gamma!r}.")
        return 1 / int(X.shape[1])

    def _is_native(self) -> bool:
        """Whether the core evaluates the kernel, so that it is differentiable."""
        if not isinstance(self.kernel, str):
            return isinstance(self.kernel, Kernel)
        if self.kernel not in NAMED_KERNELS:
            return False
        return "degree" not in NAMED_KERNELS[self.kernel][1] or float(self.degree).is_integer()

    def _native_kernel(self, X: Any) -> Kernel:
        if isinstance(self.kernel, Kernel):
            return self._located(self.kernel)
        kind, names = NAMED_KERNELS[self.kernel]
        arguments = {name: getattr(self, name) for name in names}
        if "gamma" in names and isinstance(self.gamma, str | None):
            arguments["gamma"] = self._default_gamma(X)
        return kind(**arguments)

    def _fitted_kernel(self) -> Kernel | None:
        """The kernel of the fit, if there is one and the core evaluates it."""
        raise NotImplementedError

    def _current_kernel(self, X: Any) -> Kernel | None:
        fitted = self._fitted_kernel()
        return self._native_kernel(X) if fitted is None and self._is_native() else fitted

    def _continuous(self) -> dict[str, str | None]:
        """The core's name for each continuous parameter, or None if the kernel ignores it."""
        names: dict[str, str | None] = {name: name for name in self._model_hyperparameters}
        if isinstance(self.kernel, Kernel):
            nested = [f"kernel__{name}" for name in hyperparameters(self.kernel)]
            return names | {name: name for name in nested} | {"gamma": None, "coef0": None}
        if self._is_native():
            used = NAMED_KERNELS[self.kernel][1]
            names |= {n: f"kernel__{n}" if n in used else None for n in ("gamma", "coef0")}
        return names

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = isinstance(self.kernel, str) and self.kernel == "precomputed"
        tags.input_tags.sparse = True
        return tags


def dense(X: Any) -> np.ndarray:
    """X as an array, if that fits in memory."""
    if isinstance(X, np.ndarray):
        return X
    work = f"A dense copy of a {X.shape[0]:,} × {X.shape[1]:,} sparse X"
    require_memory(3 * X.shape[0] * X.shape[1] * X.dtype.itemsize, work, "Use fewer features.")
    return np.asarray(X.toarray())


def held(estimator: Any, fit: F) -> F:
    """A core fit as `fitted_` holds it: ready for any trace, with the columns that it expects."""
    if (names := getattr(estimator, "feature_names_in_", None)) is not None:
        fit = dataclasses.replace(fit, feature_names=tuple(names))
    return protected(fit)
