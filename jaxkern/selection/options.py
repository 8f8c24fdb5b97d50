"""What steers a search."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxkern.selection.space import Bounds


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `tune` that steer the search."""

    ard: bool = False
    fixed: Iterable[str] = ()
    bounds: Bounds | None = None
    prior: Callable[[Any], Any] | None = None
    optimizer: Any = None
    max_steps: int = 100
    tol: float = 1e-3
    seed: int = 0
    callback: Callable[[dict[str, Any]], Any] | None = None
    progress: bool | None = None
    penalises_spread: bool = True

    def __post_init__(self) -> None:
        if not (isinstance(self.max_steps, int | np.integer) and self.max_steps >= 0):
            raise ValueError(f"max_steps must be a whole number, 0 or more, not {self.max_steps}.")
        if not self.tol >= 0:
            raise ValueError(f"tol must not be negative, but is {self.tol}.")
        if not (self.prior is None or callable(self.prior)):
            raise TypeError(f"prior must be a function of the model, not {self.prior!r}.")
