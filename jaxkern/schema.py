"""What a file holds of one type. It is written down, so that code can change and files not."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from jaxkern.boundary import as_made, protected
from jaxkern.params import Tunable, check_values

State: TypeAlias = dict[str, Any]
Migration: TypeAlias = Callable[[State], State]


class Schema(NamedTuple):
    """How objects of a class, or of a user's subclass of it, become a state and come back.

    Attributes:
        pack: The state of an object.
        unpack: An object of the given class, from a state of the current version.
        migrations: From the state of each earlier version to the next one's, starting at 1.
    """

    pack: Callable[[Any], State]
    unpack: Callable[[Any, State], Any]
    migrations: tuple[Migration, ...] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def build(self, kind: Any, state: State, version: int) -> Any:
        for migrate in self.migrations[version - 1 :]:
            state = migrate(state)
        return self.unpack(kind, state)


def of_fields(base: Any, stored: str, *migrations: Migration) -> Schema:
    """For a dataclass. Its fields that are not `stored` load at their defaults.

    A subclass's own fields are all stored. No constructor runs, since one may change its arguments.
    """

    def names(kind: Any) -> list[str]:
        inherited = getattr(base, "__dataclass_fields__", {})
        own = [field.name for field in dataclasses.fields(kind) if field.name not in inherited]
        return [*stored.split(), *own]

    def pack(value: Any) -> State:
        whole = as_made(value)
        return {name: getattr(whole, name) for name in names(type(value))}

    def unpack(kind: Any, state: State) -> Any:
        if sorted(state) != sorted(names(kind)):
            raise ValueError(f"its {kind.__name__} has {sorted(state)}, not {sorted(names(kind))}")
        built = _with_attributes(
            kind, {f.name: f.default for f in dataclasses.fields(kind)} | state
        )
        if isinstance(built, Tunable):
            check_values(built)
        return protected(built)

    return Schema(pack, unpack, migrations)


def of_attributes(private: Mapping[str, str], *migrations: Migration) -> Schema:
    """For an estimator: its parameters and fitted attributes. New parameters get their defaults.

    Args:
        private: The name in files of each private attribute.
    """
    attributes = {stored: name for name, stored in private.items()}

    def pack(value: Any) -> State:
        return {private.get(name, name): part for name, part in vars(value).items()}

    def unpack(kind: Any, state: State) -> Any:
        parameters = inspect.signature(kind).parameters.values()
        defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
        return _with_attributes(
            kind, defaults | {attributes.get(n, n): v for n, v in state.items()}
        )

    return Schema(pack, unpack, migrations)


def _with_attributes(kind: Any, attributes: State) -> Any:
    built = object.__new__(kind)
    vars(built).update(attributes)
    return built


VERBATIM = Schema(lambda value: dict(vars(value)), _with_attributes)
"""For a class that is not ours, whose attributes are stored as they are."""

NAMED_TUPLE = Schema(lambda value: value._asdict(), lambda kind, state: kind(**state))
