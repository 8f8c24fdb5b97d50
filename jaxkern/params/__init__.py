"""Hyperparameters: how they are declared, named and replaced."""

from jaxkern.params.fields import REACH, Range, Tunable, data, positive, real
from jaxkern.params.names import (
    Hyperparameter,
    cast,
    check_names,
    check_values,
    hyperparameters,
    names_under,
    per_row,
    replace,
    require_positive,
    require_row_values,
    settings,
    unconstrain,
    with_setting,
)

__all__ = [
    "REACH",
    "Hyperparameter",
    "Range",
    "Tunable",
    "cast",
    "check_names",
    "check_values",
    "data",
    "hyperparameters",
    "names_under",
    "per_row",
    "positive",
    "real",
    "replace",
    "require_positive",
    "require_row_values",
    "settings",
    "unconstrain",
    "with_setting",
]
