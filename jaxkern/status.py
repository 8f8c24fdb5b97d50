"""How a solve reports its outcome."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.runtime.backend import xp
from jaxkern.runtime.precision import Numbers, is_traced
from jaxkern.runtime.printing import Readable

MAX_ROUNDING_ERROR = 0.01
"""A result with a larger estimated relative error is a failure."""


class Status(enum.IntEnum):
    """From the best outcome to the worst. The first three leave a usable result."""

    OK = 0
    STEP_LIMIT = 1
    STALLED = 2
    ILL_CONDITIONED = 3
    NOT_POSITIVE_DEFINITE = 4
    OVERFLOW = 5


class Info(Readable):
    """The outcome of a solve.

    Attributes:
        status: A `Status` code.
        steps: Iterations taken.
        residual: The relative size of the last correction to a linear solve. For an SVM, the
            largest violation of the optimality conditions, also called `gap`.
    """

    status: Numbers
    steps: Numbers
    residual: Numbers

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.status):
            return super().__repr__()
        name = Status(int(self.status)).name
        return f"Info({name}, steps={self.steps}, residual={self.residual:.2g})"

    @property
    def ok(self) -> Numbers:
        return self.status == Status.OK.value

    @property
    def is_usable(self) -> Numbers:
        """Whether there is a result, even if it has not met its tolerance."""
        return self.status <= Status.STALLED.value

    @property
    def gap(self) -> Numbers:
        return self.residual


def first_status(applies: dict[Status, Numbers], otherwise: Numbers = Status.OK.value) -> Numbers:
    """The code of the first status that applies."""
    status = otherwise
    for code, condition in reversed(applies.items()):
        status = xp.where(condition, code.value, status)
    return status.astype(np.int32)[()]


def is_accurate(magnification: Numbers, dtype: Any) -> Numbers:
    """Whether rounding errors stay tolerable when they are magnified by this factor."""
    return magnification * float(jnp.finfo(dtype).eps) <= MAX_ROUNDING_ERROR


def unless_failed(values: Numbers, ok: Numbers) -> Numbers:
    """NaN unless `ok`. A selection would leave a failed result with a gradient of zero."""
    return values * xp.where(ok, 1, np.nan).astype(values.dtype)


class SolveError(ValueError):
    """A computation cannot give a trustworthy answer on this data."""


class KernelOverflowError(SolveError, OverflowError):
    """The kernel's values are not finite."""

    @classmethod
    def of(cls, kernel: object, dtype: object) -> "KernelOverflowError":
        parts = jax.tree.leaves(kernel, is_leaf=lambda part: hasattr(part, "domain"))
        domains = {part.domain for part in parts if hasattr(part, "domain")}
        cause = " ".join(sorted(domains)) or (
            f"The cause is overflow in {dtype}, or a NaN from its formula. "
            "Scale X, or lower gamma or the degree."
        )
        return cls(f"The {type(kernel).__name__} kernel is not finite on this data. {cause}")


class ConvergenceWarning(UserWarning):
    """An iteration ended before it met its tolerance."""
