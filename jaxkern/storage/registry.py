"""The classes and functions that a file may name. Nothing else is ever looked up or imported."""

import dataclasses
import functools
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.schema import NAMED_TUPLE, VERBATIM, Schema, of_fields
from jaxkern.storage.schemas import SCHEMAS, TYPES

T = TypeVar("T")

_ELEMENTWISE = ("abs", "cos", "exp", "expm1", "log", "log1p", "sin", "sqrt", "square", "tanh")
# A column selector names the types of the columns that it takes.
_DTYPES = "bool_ datetime64 float32 float64 floating int32 int64 integer number object_ str_"
_CORE: dict[str, Any] = {
    **TYPES,
    **{f"jax.numpy.{name}": getattr(jnp, name) for name in _ELEMENTWISE},
    **{f"jax.nn.{name}": getattr(jax.nn, name) for name in ("relu", "sigmoid", "softplus")},
    **{f"numpy.{name}": getattr(np, name) for name in (*_ELEMENTWISE, *_DTYPES.split())},
    **{kind.__name__: kind for kind in (bool, float, int, object, str)},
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
def _estimators() -> ModuleType:
    """On first need, since this imports scikit-learn."""
    from jaxkern.estimators import storable

    return storable


def _is_estimator(kind: Any) -> bool:
    return str(getattr(kind, "__module__", "")).startswith(("sklearn.", "jaxkern.estimators."))


def name_of(kind: Any) -> str | None:
    """What files call a class or function, or None if it is not registered."""
    known = (_estimators().NAMES if _is_estimator(kind) else _CORE) | _USERS
    return next((name for name, other in known.items() if other is kind), None)


def schema_of(kind: type) -> Schema:
    """That of a registered class, or for a user's class that of its nearest base."""
    for base in kind.__mro__:
        if schema := (_estimators().SCHEMAS if _is_estimator(base) else SCHEMAS).get(base):
            return schema
    if dataclasses.is_dataclass(kind):
        return of_fields(object, "")
    return NAMED_TUPLE if issubclass(kind, tuple) else VERBATIM


def lookup(name: str) -> Any:
    is_estimator = name.startswith(("sklearn.", "estimators."))
    known = _estimators().NAMES if is_estimator else _CORE | _USERS
    if name not in known:
        raise UnknownTypeError(
            f"The file holds a {name.removeprefix('user.')!r}, which is not registered. If that is "
            "your own, pass it to jaxkern.register before loading."
        )
    return known[name]


class UnknownTypeError(ValueError):
    """A sound file that needs something from the caller."""
