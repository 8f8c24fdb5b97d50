"""Declare the continuous hyperparameters of kernels and models, and their ranges."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import numpy as np

from jaxkern.runtime.precision import Numbers, is_traced
from jaxkern.runtime.printing import Readable

M = TypeVar("M")

REACH = 1e15
"""How far a hyperparameter with no range of its own may move from its value."""


def positive(*, per_feature: bool = False, per_row: bool = False, **options: Any) -> Any:
    """Declare a field that is never negative, and is tuned in log coordinates.

    Args:
        per_feature: Whether it may hold one value for each feature, as `ard=True` asks.
        per_row: Whether it may hold one value for each training row, which is never tuned.
        options: Passed to `dataclasses.field`, such as `default`.
    """
    metadata = {"kind": "positive", "per_feature": per_feature, "per_row": per_row}
    return eqx.field(metadata=metadata, **options)


def real(*, or_module: bool = False, **options: Any) -> Any:
    """Declare a field that is tuned over all real numbers.

    Args:
        or_module: Whether it may hold a module instead, whose arrays are then tuned.
        options: Passed to `dataclasses.field`, such as `default`.
    """
    return eqx.field(metadata={"kind": "real", "or_module": or_module}, **options)


def data(*, unless: str | None = None, **options: Any) -> Any:
    """Declare a field that holds arrays which are not hyperparameters.

    Args:
        unless: The name of a flag on the same module, which makes them real hyperparameters.
        options: Passed to `dataclasses.field`, such as `default`.
    """
    return eqx.field(metadata={"kind": "data", "unless": unless}, **options)


class Range(NamedTuple):
    """Where a search for one hyperparameter starts, and how far it may go."""

    start: Numbers
    low: Numbers
    high: Numbers

    @classmethod
    def around(cls, start: Numbers, factor: float) -> "Range":
        return cls(start, start / factor, start * factor)


class Tunable(Readable):
    """A module whose numeric fields are hyperparameters, kept as float64 NumPy arrays.

    Fields that are static, or annotated `int`, `bool` or `str`, are settings instead.
    """

    def __check_init__(self) -> None:
        # Unlike `__post_init__`, this also runs for a subclass with its own `__init__`.
        for field in _fields(self):
            value = getattr(self, field.name)
            if field.metadata.get("or_module") and isinstance(value, eqx.Module):
                continue
            if not is_traced(value) and ("kind" in field.metadata or is_numeric(value)):
                value = checked(field.name, value, field.metadata)
                object.__setattr__(self, field.name, value)

    def __hash__(self) -> int:
        """Arrays have no hash, but `jax.jit(kernel)` needs one. Equality still compares them."""
        return hash(type(self))

    def for_columns(self, names: Sequence[str]) -> Self:
        """A copy whose kernels know where the columns are that they name, and so take arrays."""
        return jax.tree.map(  # type: ignore[no-any-return]
            lambda part: for_columns(part, names),
            self,
            is_leaf=lambda node: isinstance(node, Tunable) and node is not self,
        )

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        """Starts and bounds that suit the data, by name. Those left out centre on their value.

        Args:
            X: The rows of the distinct observations, with wild values clipped.
            y: Their targets.
            weight: The mean sample weight of a distinct row.
            ard: Whether per-feature hyperparameters have one value for each feature.
        """
        own = {
            field.name: Range.around(np.resize(getattr(self, field.name), X.shape[1]), REACH)
            for field in _fields(self)
            if ard and field.metadata.get("per_feature")
        }
        return own | {
            f"{field.name}__{name}": found
            for field in _fields(self)
            if isinstance(part := getattr(self, field.name), Tunable)
            for name, found in part.ranges(X, y, weight, ard=ard).items()
        }


def for_columns(tree: M, names: Sequence[str] | None) -> M:
    """A model, a kernel or any tree of them after `Tunable.for_columns`, if there are names."""

    def is_tunable(node: Any) -> bool:
        return isinstance(node, Tunable)

    def located(node: Any) -> Any:
        return node.for_columns(names) if is_tunable(node) else node

    return tree if names is None else jax.tree.map(located, tree, is_leaf=is_tunable)


def is_hyperparameter(field: dataclasses.Field[Any]) -> bool:
    is_setting = field.type in (int, bool, str, "int", "bool", "str")
    return not (is_setting or field.metadata.get("static") or field.metadata.get("kind") == "data")


def _fields(module: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(module) if is_hyperparameter(field)]


def is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(item, int | float) for item in value)
    is_scalar = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    return is_scalar or eqx.is_inexact_array(value)


def checked(name: str, value: Any, declared: Mapping[str, Any]) -> np.ndarray:
    try:
        array = np.array(value, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numeric, not {value!r}.") from error
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, not {value}.")
    if declared.get("kind") == "positive" and (array < 0).any():
        raise ValueError(f"{name} must not be negative, but is {value}.")
    return array
