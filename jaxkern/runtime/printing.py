"""Short descriptions that show values, where Equinox would show only types and shapes."""

import dataclasses
from typing import Any

import equinox as eqx
import numpy as np

from jaxkern.runtime.precision import is_traced

_MOST_SHOWN = 12


class Readable(eqx.Module):
    """A module that prints on one line, without settings that are left at None or a default."""

    def __repr__(self) -> str:
        shown = (
            f"{field.name}={_brief(value)}"
            for field in dataclasses.fields(self)
            if field.repr and (value := getattr(self, field.name)) is not None
            if not (field.kw_only and field.metadata.get("static") and value == field.default)
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def _brief(value: Any) -> str:
    if not (eqx.is_array(value) or isinstance(value, float)) or is_traced(value):
        return repr(value)
    array = np.asarray(value)
    if array.ndim > 1 or array.size > _MOST_SHOWN:
        return f"<{' × '.join(map(str, array.shape))} values>"
    numbers = ", ".join(
        f"{x:.4g}" if isinstance(x, float) else str(x) for x in array.ravel().tolist()
    )
    return f"[{numbers}]" if array.ndim else numbers
