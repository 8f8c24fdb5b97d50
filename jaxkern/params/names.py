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


def check_names(model: Any, names: Iterable[str] | str) -> list[str]:
    """The names as a list, all of which the model, or one of a list of models, must have."""
    names = [names] if isinstance(names, str) else list(names)
    models = model if isinstance(model, list) else [model]
    known = list(dict.fromkeys(name for one in models for name in hyperparameters(one)))
    for name in names:
        if name not in known:
            raise ValueError(f"Unknown hyperparameter {name!r}. The known ones are {known}.")
    return names


def names_under(model: Any, prefixes: Iterable[str] | str) -> list[str]:
    """As `check_names`, where the name of a part also stands for all that it holds."""
    models, found = model if isinstance(model, list) else [model], []
    known = [name for one in models for name in hyperparameters(one)]
    for prefix in [prefixes] if isinstance(prefixes, str) else prefixes:
        found += [n for n in known if n.startswith(f"{prefix}__")] or check_names(model, prefix)
    return found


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
                    is_tunable &= is_hyperparameter(field)
                    declared |= field.metadata
                node = getattr(node, key.name)
                # The weights of a network inside a kernel have no meaningful sign.
                if isinstance(node, eqx.Module) and type(node).__module__.startswith("equinox."):
                    declared["kind"] = "real"
            else:
                node = node[key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key]
        name = jax.tree_util.keystr(path, simple=True, separator="__")
        found = Hyperparameter(leaf, declared.get("kind"), declared.get("per_feature", False))
        yield name, found if is_tunable else None
