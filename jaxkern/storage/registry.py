"""The classes and functions that a file may name. Nothing else is ever looked up or imported."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import kernels, models
from jaxkern.linalg.preconditioner import Preconditioner
from jaxkern.models.gaussian_process import Posterior
from jaxkern.models.pca import Components
from jaxkern.models.svm_fits import ClassifierFit, OneClassFit, SVMFit
from jaxkern.selection.tuning import TuningResult
from jaxkern.status import Info

T = TypeVar("T")

_ELEMENTWISE = ("abs", "cos", "exp", "expm1", "log", "log1p", "sin", "sqrt", "square", "tanh")
_OWN = [
    *(getattr(module, name) for module in (kernels, models) for name in module.__all__),
    *(
        ClassifierFit,
        Components,
        Info,
        OneClassFit,
        Posterior,
        Preconditioner,
        SVMFit,
        TuningResult,
    ),
]
_CORE: dict[str, Any] = {
    **{kind.__name__: kind for kind in _OWN if isinstance(kind, type)},
    **{f"jax.numpy.{name}": getattr(jnp, name) for name in _ELEMENTWISE},
    **{f"jax.nn.{name}": getattr(jax.nn, name) for name in ("relu", "sigmoid", "softplus")},
    **{f"numpy.{name}": getattr(np, name) for name in (*_ELEMENTWISE, "float32", "float64")},
    "float": float,
}
_USERS: dict[str, Any] = {}


def register(kind: T, name: str | None = None) -> T:
    """Let `save` and `load` handle your own kernel, model or function. It works as a decorator.

    Call it in the program that loads, too.

    Args:
        name: What files call it. By default its own name.
    """
    name = name or getattr(kind, "__name__", "")
    if not callable(kind) or name in ("", "<lambda>"):
        raise TypeError(f"register needs a class or a function, and a name for {kind!r}.")
    _USERS[f"user.{name}"] = kind
    return kind


@functools.cache
def _estimators() -> dict[str, Any]:
    """On first need, since this imports scikit-learn."""
    from jaxkern.estimators.storable import storable

    return storable()


def name_of(kind: Any) -> str | None:
    """What files call a class or function, or None if it is not registered."""
    is_estimator = str(getattr(kind, "__module__", "")).startswith(
        ("sklearn.", "jaxkern.estimators.")
    )
    known = _estimators() if is_estimator else _CORE
    known = known | _USERS
    return next((name for name, other in known.items() if other is kind), None)


def lookup(name: str) -> Any:
    known = _estimators() if name.startswith(("sklearn.", "estimators.")) else _CORE | _USERS
    if name not in known:
        raise UnknownTypeError(
            f"The file holds a {name.removeprefix('user.')!r}, which is not registered. If that is "
            "your own, pass it to jaxkern.register before loading."
        )
    return known[name]


class UnknownTypeError(ValueError):
    """A sound file that needs something from the caller."""
