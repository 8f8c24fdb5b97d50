"""Name, check and replace the continuous hyperparameters of kernels and models."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import numpy as np

from jaxkern.params.fields import Tunable, checked, is_hyperparameter, is_numeric
from jaxkern.runtime.backend import is_on_host, xp
from jaxkern.runtime.precision import Numbers, is_traced, namespace

M = TypeVar("M")
V = TypeVar("V")


class Hyperparameter(NamedTuple):
    """One leaf of a model. `kind` is "positive", "real", or None if its sign decides."""

    value: Numbers
    kind: str | None
    per_feature: bool

    @property
    def is_logarithmic(self) -> bool:
        if self.kind is None:
            return bool(np.all(self.value >= 0))
        return self.kind == "positive"

    @property
    def can_move(self) -> bool:
        """Zero has no logarithm, and so stays."""
        return not self.is_logarithmic or bool(np.any(self.value))


def hyperparameters(model: Any) -> dict[str, Hyperparameter]:
    """The continuous hyperparameters of a module, named as in scikit-learn."""
    return {name: found for name, found in _named_leaves(model) if found is not None}


def replace(model: M, values: Mapping[str, Numbers]) -> M:
    """A copy of the model with new values for the named hyperparameters."""
    leaves, structure = jax.tree.flatten(model)
    names = (name for name, _ in _named_leaves(model))
    return jax.tree.unflatten(structure, map(values.get, names, leaves))


def cast(model: M, dtype: Any) -> M:
    """The model with its hyperparameters in the precision of the data."""
    leaves = jax.tree.leaves(model)
    if is_on_host() and all(getattr(leaf, "dtype", None) == np.dtype(dtype) for leaf in leaves):
        return model
    found = hyperparameters(model)
    return replace(model, {name: xp.asarray(found[name].value, dtype) for name in found})


def settings(module: Any) -> dict[str, Any]:
    """Every field of a module and of its tunable parts, continuous or not, by name."""
    found = {}
    for field in dataclasses.fields(module):
        found[field.name] = value = getattr(module, field.name)
        if isinstance(value, Tunable):
            found |= {f"{field.name}__{name}": part for name, part in settings(value).items()}
    return found


def with_setting(module: M, name: str, value: Any) -> M:
    """A checked copy of the module with one of its `settings` changed."""
    if name in hyperparameters(module):  # A subclass's own `__init__` may not take this name.
        check_values(changed := replace(module, {name: checked(name, value, {})}))
        return changed
    if name not in (known := settings(module)):
        raise ValueError(f"Unknown parameter {name!r} of {module}. The known ones are {[*known]}.")
    head, _, rest = name.partition("__")
    part = with_setting(known[head], rest, value) if rest else value
    return dataclasses.replace(module, **{head: part})  # type: ignore[type-var]


def full_name(model: Any, name: str) -> str:
    """The hyperparameter with this name, or else the only one whose name ends in it."""
    [found] = _matches([model], name, hyperparameters)
    return found


def by_full_name(models: list[Any], values: Mapping[str, V]) -> dict[str, V]:
    """The values under their `full_name` in each of the models that has one."""
    found: dict[str, V] = {}
    for name, value in values.items():
        if twice := found.keys() & (names := _matches(models, name, hyperparameters)):
            raise ValueError(f"{twice.pop()!r} is named twice, in {list(values)}.")
        found |= dict.fromkeys(names, value)
    return found


def names_under(model: Any, parts: Iterable[str] | str) -> list[str]:
    """The full names in a model or a list of them. A part stands for all that it holds."""
    models = model if isinstance(model, list) else [model]
    parts = [parts] if isinstance(parts, str) else parts
    prefixes = tuple(f"{full}__" for part in parts for full in _matches(models, part, _parts))
    return [n for one in models for n in hyperparameters(one) if f"{n}__".startswith(prefixes)]


def _parts(model: Any) -> Iterable[str]:
    """The names of the hyperparameters, and of all that holds one."""
    paths = [name.split("__") for name in hyperparameters(model)]
    return dict.fromkeys("__".join(path[: end + 1]) for path in paths for end in range(len(path)))


def _matches(models: list[Any], name: str, names_of: Callable[[Any], Iterable[str]]) -> set[str]:
    matches = set()
    for known in map(names_of, models):
        own = [name] if name in known else [n for n in known if n.endswith(f"__{name}")]
        if len(own) > 1:
            raise ValueError(f"{name!r} is ambiguous. Write more of one of {own}.")
        matches.update(own)
    if not matches:
        known = list(dict.fromkeys(n for model in models for n in hyperparameters(model)))
        raise ValueError(f"Unknown hyperparameter {name!r}. The known ones are {known}.")
    return matches


def per_row(model: Any) -> dict[str, Numbers]:
    """The hyperparameters that hold a value for each training row, and so are data."""
    return {
        field.name: value
        for field in getattr(model, "__dataclass_fields__", {}).values()
        if field.metadata.get("per_row") and np.ndim(value := getattr(model, field.name))
    }


def require_row_values(model: Any, rows: int) -> None:
    for name, values in per_row(model).items():
        if values.shape != (rows,):
            raise ValueError(f"{name} has shape {values.shape}, but X has {rows} rows.")


def check_values(model: Any) -> None:
    """Check again what the constructors checked, which pytree surgery bypasses."""
    for name, (value, kind, _) in hyperparameters(model).items():
        if not is_traced(value):
            checked(name, value, {"kind": kind})


def require_positive(name: str, value: Numbers) -> None:
    if not is_traced(value) and not np.all(value > 0):
        raise ValueError(f"{name} must be positive, not {value}.")


def unconstrain(
    model: M, fixed: Iterable[str] = ()
) -> tuple[dict[str, Numbers], Callable[[Mapping[str, Numbers]], M]]:
    """Real-valued parameters for an optimiser, and the function that rebuilds a model from them.

    Positive hyperparameters become their logarithms. One that is zero has none, and stays fixed.
    """
    fixed = [*names_under(model, fixed), *per_row(model)]
    free = {
        name: found
        for name, found in hyperparameters(model).items()
        if name not in fixed and found.can_move
    }
    logarithmic = {name for name, found in free.items() if found.is_logarithmic}

    def rebuild(params: Mapping[str, Numbers]) -> M:
        exp = namespace(params).exp
        return replace(model, {n: exp(v) if n in logarithmic else v for n, v in params.items()})

    with np.errstate(divide="ignore"):
        params = {n: np.log(h.value) if n in logarithmic else h.value for n, h in free.items()}
    return {name: np.asarray(value, np.float64) for name, value in params.items()}, rebuild


def _named_leaves(model: Any) -> Iterator[tuple[str, Hyperparameter | None]]:
    """Each leaf in flattening order, with its declaration if it is a hyperparameter."""
    for path, leaf in jax.tree.flatten_with_path(model)[0]:
        node, declared, is_tunable = model, dict[str, Any](), is_numeric(leaf)
        for key in path:
            if isinstance(key, jax.tree_util.GetAttrKey):
                if field := getattr(node, "__dataclass_fields__", {}).get(key.name):
                    is_freed = getattr(node, field.metadata.get("unless") or "", False)
                    is_tunable &= is_freed or is_hyperparameter(field)
                    declared |= {"kind": "real"} if is_freed else field.metadata
                node = getattr(node, key.name)
                # The weights of a network inside a kernel have no meaningful sign.
                if isinstance(node, eqx.Module) and type(node).__module__.startswith("equinox."):
                    declared["kind"] = "real"
            else:
                node = node[key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key]
        name = jax.tree_util.keystr(path, simple=True, separator="__")
        found = Hyperparameter(leaf, declared.get("kind"), declared.get("per_feature", False))
        yield name, found if is_tunable else None
