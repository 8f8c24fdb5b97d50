"""Hyperparameters: how they are declared, named and replaced."""

from jaxkern.params.fields import REACH, Range, Tunable, data, for_columns, positive, real
from jaxkern.params.names import (
    Hyperparameter,
    by_full_name,
    cast,
    check_values,
    full_name,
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
from jaxkern.params.scales import winsorised

__all__ = [
    "REACH",
    "Hyperparameter",
    "Range",
    "Tunable",
    "by_full_name",
    "cast",
    "check_values",
    "data",
    "for_columns",
    "full_name",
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
    "winsorised",
    "with_setting",
]
