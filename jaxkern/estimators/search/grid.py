"""Read a scikit-learn parameter grid as choices to try in turn and ranges to search in."""

import contextlib
import math
import numbers
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid

from jaxkern.estimators.base import HoldsKernel, KernelEstimator
from jaxkern.estimators.search.names import (
    owner_of,
    parts_of,
    require_own_estimator,
    require_parameter,
)
from jaxkern.estimators.search.wrappers import innermost, is_differentiable
from jaxkern.kernels import Kernel
from jaxkern.params import hyperparameters
from jaxkern.selection.direct import steps_between

ROUNDING = 1e-12
"""Through its logarithm, a value of the grid comes back rounded by less than this share."""
# The share of a distribution that is cut off at an end that is infinite or zero.
_TAIL = 1e-3
# The lattice of a range from zero starts at this share of its other end.
_NEAR_ZERO = 1e-4


class Span(NamedTuple):
    """The range of a continuous parameter.

    Attributes:
        values: The grid's own, in ascending order.
        is_open: Whether it goes on below them, towards zero.
    """

    values: list[float]
    is_open: bool = False

    @property
    def bounds(self) -> tuple[float, float]:
        return 0.0 if self.is_open else float(self.values[0]), float(self.values[-1])

    def holds(self, value: Any) -> bool:
        """Whether a value is one of the lattice's, but for rounding."""
        return np.ndim(value) == 0 and bool(np.isclose(value, self.lattice, ROUNDING, 0).any())

    @property
    def lattice(self) -> list[float]:
        if len(self.values) > 2:
            return self.values
        low, high = self.values[0], self.values[-1]
        return steps_between(low if low < high else _NEAR_ZERO * high, high, fewest=2)


class Choice(NamedTuple):
    """One combination of the discrete parameters.

    Attributes:
        estimator: The estimator with those of `params` set that it accepts.
        params: The values that this choice fixes.
        ranges: The span of each parameter to tune, or None to scale it to the data.
    """

    estimator: Any
    params: dict[str, Any]
    ranges: dict[str, Span | None]

    def at(self, values: dict[str, Any]) -> Any:
        """A new estimator, with these values for the ranges."""
        params = clone(self.params | values, safe=False)  # A grid may hold the user's own steps.
        return clone(self.estimator).set_params(**params)

    def fixing(self, name: str, value: Any) -> "Choice":
        ranges = {other: span for other, span in self.ranges.items() if other != name}
        choice = Choice(self.estimator, self.params | {name: value}, ranges)
        with contextlib.suppress(ValueError, TypeError):  # Each fit then fails with this error.
            choice = choice._replace(estimator=choice.at({}))
        return choice


class _Draws(list[Any]):
    """Values of a discrete distribution, between which there is nothing."""


def read_grid(estimator: Any, param_grid: Any, draws: int, seed: int) -> list[Choice]:
    """Every choice in a grid or a list of grids, with at most `draws` from a distribution."""
    grids = [param_grid or {}] if isinstance(param_grid, Mapping | None) else param_grid
    listed = [
        {name: _listed(values, draws, seed) for name, values in grid.items()}
        if isinstance(grid, Mapping)
        else grid
        for grid in grids
    ]
    choices = []
    for grid in ParameterGrid(listed).param_grid:
        # A step or a kernel is chosen before the parameters whose meaning depends on it.
        names = sorted(grid, key=lambda name: (name.count("__"), not name.endswith("kernel")))
        found = list(_expand(Choice(clone(estimator), {}, {}), grid, names))
        _report_unused(found, names)
        choices += [one for choice in found for one in _completed(choice, grid)]
    if not choices:
        raise ValueError("param_grid is an empty list: there is nothing to search.")
    require_own_estimator(choice.estimator for choice in choices)
    return choices


def _listed(values: Any, draws: int, seed: int) -> Any:
    """The values that stand for a distribution. Anything else stays as it is."""
    if not hasattr(values, "rvs"):
        return values
    if not hasattr(values, "ppf"):
        random = np.random.RandomState(seed)
        return _Draws(values.rvs(random_state=random) for _ in range(draws))
    if hasattr(values, "pmf"):
        first, last = values.ppf([_TAIL, 1 - _TAIL]).astype(int)
        spread = values.ppf(np.linspace(_TAIL, 1 - _TAIL, draws)).astype(int)
        every = np.arange(first, last + 1) if last - first < draws else np.unique(spread)
        return _Draws(every[values.pmf(every) > 0].tolist())
    ends = np.array(values.support(), float)
    return steps_between(
        *np.where(np.isfinite(ends) & (ends != 0), ends, values.ppf([_TAIL, 1 - _TAIL]))
    )


def _expand(choice: Choice, grid: Mapping[str, Any], names: list[str]) -> Iterator[Choice]:
    if not names:
        yield choice
        return
    name, *rest = names
    require_parameter(choice.estimator, name)
    span, singles = _divided(*owner_of(choice.estimator, name), grid[name])
    if span:
        yield from _expand(choice._replace(ranges=choice.ranges | {name: span}), grid, rest)
    for value in singles:
        yield from _expand(choice.fixing(name, value), grid, rest)


def _divided(owner: Any, name: str, values: Any) -> tuple[Span | None, list[Any]]:
    """The range that a parameter's values give, if any, and those to try on their own."""
    if _is_unused(owner, name):
        return None, list(values[:1])
    if isinstance(values, _Draws) or not _is_continuous(owner, name, values):
        return None, list(values)
    least = 0 if _is_positive(owner, name) else -math.inf

    def is_inside(value: Any) -> bool:
        return _is_number(value) and least < value < math.inf

    inside = sorted(set(filter(is_inside, values)))
    is_open = any(_is_number(value) and value == least == 0 for value in values)
    if len(inside) + is_open < 2:
        return None, list(values)
    return Span(inside, is_open), [value for value in values if not is_inside(value)]


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_unused(owner: Any, name: str) -> bool:
    return isinstance(owner, KernelEstimator) and owner._continuous().get(name, name) is None


def _is_continuous(owner: Any, name: str, values: Any) -> bool:
    if isinstance(owner, KernelEstimator):
        return name in owner._continuous()
    if not name.startswith("kernel__"):
        # Elsewhere a whole number may be a count where a fraction is a share, as for `PCA`.
        enough = any if isinstance(owner, HoldsKernel) else all
        return enough(isinstance(one, float | np.floating) for one in filter(_is_number, values))
    if isinstance(owner.kernel, Kernel):
        return name.removeprefix("kernel__") in hyperparameters(owner.kernel)
    return any(
        name == f"kernel__{one.name}" for one in getattr(owner.kernel, "hyperparameters", ())
    )


def _is_positive(owner: Any, name: str) -> bool:
    """Whether a continuous parameter is known to have no negative values."""
    if name.startswith("kernel__") and isinstance(owner.kernel, Kernel):
        return hyperparameters(owner.kernel)[name.removeprefix("kernel__")].kind == "positive"
    return isinstance(owner, KernelEstimator) and name != "coef0"


def _report_unused(choices: list[Choice], names: list[str]) -> None:
    unused = [
        name
        for name in names
        if all(_is_unused(*owner_of(choice.estimator, name)) for choice in choices)
    ]
    message = f"param_grid has {unused}, which the chosen kernel does not use."
    if unused and unused == names:
        raise ValueError(message)
    if unused:
        warnings.warn(message, stacklevel=4)


def _completed(choice: Choice, grid: Mapping[str, Any]) -> Iterator[Choice]:
    """With the ranges that go without saying, and in turn for those that descent cannot move."""
    if not is_differentiable(choice.estimator):
        # Real fits are dear, so only an empty grid asks for more than it names.
        parts = {} if grid else parts_of(choice.estimator)
        names = [name for prefix, part in parts.items() for name in _tunable(prefix, part)]
        yield choice._replace(ranges=choice.ranges | dict.fromkeys(names))
        return
    names = _tunable(*innermost(choice.estimator))
    for name, span in choice.ranges.items():
        if span and name not in names:
            for value in span.values:
                yield from _completed(choice.fixing(name, value), grid)
            return
    yield choice if grid.keys() & names else choice._replace(ranges=dict.fromkeys(names))


def _tunable(prefix: str, part: Any) -> list[str]:
    names = part._continuous() if isinstance(part, KernelEstimator) else {}
    return [prefix + name for name, core in names.items() if core]
