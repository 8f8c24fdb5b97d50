"""Read a scikit-learn parameter grid as choices to try in turn and ranges to descend in."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.model_selection import ParameterGrid

from jaxkern.estimators.base import KernelEstimator
from jaxkern.estimators.wrappers import innermost


class Choice(NamedTuple):
    """One combination of the discrete parameters.

    Attributes:
        estimator: The estimator with `params` set.
        params: The values that this choice fixes.
        ranges: The bounds of each parameter to tune, or None to scale them to the data.
    """

    estimator: Any
    params: dict[str, Any]
    ranges: dict[str, tuple[float, float] | None]


def read_grid(estimator: Any, param_grid: Any) -> list[Choice]:
    """Every choice in a grid or a list of grids. What cannot be searched raises."""
    choices = []
    for grid in ParameterGrid({} if param_grid is None else param_grid).param_grid:
        # A step or a kernel is chosen before the parameters whose meaning depends on it.
        names = sorted(grid, key=lambda name: (name.count("__"), not name.endswith("kernel")))
        found = list(_expand(Choice(clone(estimator), {}, {}), grid, names))
        for name in names:
            if all(_core_names(choice.estimator).get(name, name) is None for choice in found):
                raise ValueError(f"param_grid has {name!r}, which the chosen kernel does not use.")
        for choice in found:
            used = [name for name, core in _core_names(choice.estimator).items() if core]
            if not any(name in grid for name in used):
                choice = choice._replace(ranges=dict.fromkeys(used))
            choices.append(choice)
    if not choices:
        raise ValueError("param_grid is an empty list: there is nothing to search.")
    for choice in choices:
        prefix, inner = innermost(choice.estimator)
        if not isinstance(inner, KernelEstimator) or not (
            is_classifier(inner) or is_regressor(inner)
        ):
            raise TypeError(
                "GradientSearchCV needs a kernel estimator (a kernel ridge, SVC "
                f"or SVR), alone or in a Pipeline or TransformedTargetRegressor, not {inner!r}."
            )
        if prefix and not inner._is_native():
            raise ValueError(
                f"The kernel {inner.kernel!r} can be searched only on its own, not inside a "
                "Pipeline or TransformedTargetRegressor. Use a jaxkern kernel."
            )
    return choices


def _core_names(estimator: Any) -> dict[str, str | None]:
    prefix, inner = innermost(estimator)
    names = inner._continuous() if isinstance(inner, KernelEstimator) else {}
    return {prefix + name: core for name, core in names.items()}


def _expand(choice: Choice, grid: Mapping[str, Any], names: list[str]) -> Iterator[Choice]:
    if not names:
        yield choice
        return
    (name, *rest), core_names = names, _core_names(choice.estimator)
    values = list(grid[name])
    if name in core_names:
        span = [float(value) for value in values if isinstance(value, numbers.Real)]
        if not np.isfinite(span).all():
            raise ValueError(f"param_grid[{name!r}] must be finite, not {values}.")
        if core_names[name] is None:
            values = values[:1]
        elif len(set(span)) > 1:
            ranges = choice.ranges | {name: (min(span), max(span))}
            yield from _expand(choice._replace(ranges=ranges), grid, rest)
            values = [value for value in values if not isinstance(value, numbers.Real)]
    for value in values:
        estimator = clone(choice.estimator).set_params(**{name: clone(value, safe=False)})
        yield from _expand(
            Choice(estimator, choice.params | {name: value}, choice.ranges), grid, rest
        )
