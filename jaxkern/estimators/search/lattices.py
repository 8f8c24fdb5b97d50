"""The values that a direct search starts from: the grid's own, or else some that suit the data."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxkern.estimators.base import KernelEstimator
from jaxkern.estimators.search.grid import Choice
from jaxkern.estimators.search.names import owner_of
from jaxkern.estimators.search.task import Task
from jaxkern.estimators.search.validation import Validation, fit
from jaxkern.params import Range, hyperparameters
from jaxkern.selection.direct import steps_between
from jaxkern.selection.merit import Point

REACH = 100.0
"""How far a lattice that the grid does not give goes to either side of a typical value."""
BEYOND_DESCENT = 10.0
"""And how far, at least, to either side of where descent ended."""
# A share of the rows, unlike all other parameters, ends at 1.
_SHARES = {"nu": [0.01, 0.03, 0.1, 0.25, 0.5, 0.75]}


def level(value: Any) -> float:
    """A number, or the geometric mean of the widths of all features."""
    if np.ndim(value) == 0:
        return float(value)
    widths = np.asarray(value)
    return float(np.exp(np.log(widths[widths > 0]).mean()))


def around_descent(choice: Choice, task: Task, best: Point) -> dict[str, list[float]]:
    """For the numbers and widths that descent tuned. Other arrays stay as it left them."""
    found, lattice = hyperparameters(best.model), {}
    typical: dict[str, Range] = {}
    if not all(map(choice.ranges.get, task.tuned)):
        typical = best.model.ranges(*task.problem.observations, ard=task.options["ard"])
    for name, core in task.tuned.items():
        value = found[core].value
        if np.ndim(value) and not (found[core].per_feature and np.any(value > 0)):
            continue
        if span := choice.ranges.get(name):
            lattice[name] = span.lattice
        elif found[core].kind == "positive" and np.any(value > 0):
            ended = level(value)
            start, low, high = map(level, typical.get(core, Range.around(ended, REACH))[:3])
            lowest = max(min(start / REACH, ended / BEYOND_DESCENT), min(low, ended))
            highest = min(max(start * REACH, ended * BEYOND_DESCENT), max(high, ended))
            lattice[name] = steps_between(lowest, highest)
    return lattice


def around_fit(choice: Choice, validation: Validation) -> dict[str, list[float]]:
    """For real fits. A range that the grid leaves open centres on the estimator's own value."""
    lattice = {name: span.lattice for name, span in choice.ranges.items() if span}
    if len(lattice) == len(choice.ranges):
        return lattice
    train = validation.splits[0][0]
    try:  # Only a fit knows what `gamma="scale"` comes to behind the other steps.
        rows = validation.rows(choice.estimator, train, train)
        fitted = list(_fitted_parts(fit(choice.at({}), *rows, validation.fit_params(train))))
    except Exception:  # It fails again where it is scored.
        return lattice
    for name in [name for name in choice.ranges if name not in lattice]:
        owner, own_name = owner_of(choice.estimator, name)
        value = owner.get_params()[own_name]
        if isinstance(value, str | None):
            kernels = (part._fitted_kernel() for part in fitted if type(part) is type(owner))
            value = getattr(next(kernels, None), own_name, 0)
        if np.ndim(value) == 0 and value > 0:
            lattice[name] = _SHARES.get(own_name) or steps_between(value / REACH, value * REACH)
    return lattice


def _fitted_parts(holder: Any) -> Iterator[KernelEstimator]:
    """The fitted kernel estimators, wherever scikit-learn's wrappers keep them."""
    if isinstance(holder, KernelEstimator):
        yield from [holder] if hasattr(holder, "fitted_") else []
    elif isinstance(holder, list | tuple):
        for part in holder:
            yield from _fitted_parts(part)
    elif type(holder).__module__.startswith("sklearn."):
        yield from _fitted_parts(list(getattr(holder, "__dict__", {}).values()))
