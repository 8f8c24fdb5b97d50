"""How a solve reports its outcome."""

import enum

import equinox as eqx

from jaxkern.precision import Numbers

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


class Info(eqx.Module):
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

    @property
    def ok(self) -> Numbers:
        return self.status == Status.OK.value

    @property
    def gap(self) -> Numbers:
        return self.residual


class SolveError(ValueError):
    """A computation cannot give a trustworthy answer on this data."""


class KernelOverflowError(SolveError, OverflowError):
    """The kernel's values are not finite."""

    @classmethod
    def of(cls, kernel: object, dtype: object) -> "KernelOverflowError":
        return cls(
            f"The {type(kernel).__name__} kernel is not finite on this data: overflow in {dtype}, "
            "or a NaN from its formula. Scale X, or lower gamma or the degree."
        )


class ConvergenceWarning(UserWarning):
    """An iteration ended before it met its tolerance."""
