"""Find the estimators and parameters that a grid names, or say what to change."""

import difflib
from collections.abc import Iterable
from typing import Any

from sklearn.base import BaseEstimator

_OURS = "jaxkern.estimators"
_COUNTERPARTS = (
    "GaussianProcessClassifier GaussianProcessRegressor KernelPCA KernelRidge OneClassSVM SVC SVR"
)
_ALIKE = 0.6


def parts_of(estimator: Any) -> dict[str, Any]:
    """An estimator and all those inside it, each by the prefix of its parameters' names."""
    nested = estimator.get_params().items()
    return {"": estimator} | {
        f"{n}__": part for n, part in nested if isinstance(part, BaseEstimator)
    }


def owner_of(estimator: Any, name: str) -> tuple[Any, str]:
    """The innermost estimator that has this parameter, and its own name for it."""
    parts = parts_of(estimator)
    prefix = max(filter(name.startswith, parts), key=len)
    return parts[prefix], name.removeprefix(prefix)


def require_parameter(estimator: Any, name: str) -> None:
    if name in (known := estimator.get_params()):
        return
    closest = max(known, key=lambda other: _likeness(name, other), default="")
    hint = f"Did you mean {closest!r}? " if _likeness(name, closest)[0] >= _ALIKE else ""
    raise ValueError(
        f"Invalid parameter {name!r} for {type(estimator).__name__}. {hint}"
        f"Its parameters are {sorted(known)}."
    )


def _likeness(name: str, other: str) -> tuple[float, float]:
    """The last parts count on their own, so that a missing or a wrong prefix is found too."""
    whole = name.lower(), other.lower()
    ends = [part.rpartition("__")[2] for part in whole]
    of_whole, of_ends = (difflib.SequenceMatcher(None, a, b).ratio() for a, b in (whole, ends))
    return max(of_whole, of_ends), of_whole


def require_own_estimator(estimators: Iterable[Any]) -> None:
    """Some part of some estimator must be jaxkern's."""
    parts = [part for estimator in estimators for part in parts_of(estimator).values()]
    kinds = [kind for part in parts for kind in type(part).__mro__]
    if any(kind.__module__.startswith(_OURS) for kind in kinds):
        return
    for kind in kinds:
        if kind.__module__.startswith("sklearn.") and kind.__name__ in _COUNTERPARTS.split():
            raise TypeError(
                f"GradientSearchCV needs a kernel estimator of jaxkern's, but this {kind.__name__} "
                f"is scikit-learn's. Change its import to `from {_OURS} import {kind.__name__}`."
            )
    raise TypeError(
        f"GradientSearchCV needs a kernel estimator from {_OURS}, on its own or inside a wrapper, "
        f"but {parts[0]!r} has none. Use GridSearchCV for it."
    )
