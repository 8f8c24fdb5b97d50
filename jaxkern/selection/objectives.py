"""Objectives: data, laid out so that one call turns a model into its loss."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jaxkern.inputs import pad_rows
from jaxkern.models.gaussian_process import target_variance
from jaxkern.params import cast, replace, require_row_values
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import size_class
from jaxkern.runtime.precision import Numbers, on_host
from jaxkern.status import SolveError

# Above this share of the loss of a constant, a model shows no signal.
SIGNAL = 0.95


class Evaluation(NamedTuple):
    """What a search learns of one concrete model.

    Attributes:
        predictions: On the held-out rows, one fold a row.
        slopes: Gives the loss's derivative in each free hyperparameter, which may take a while.
        starts: Where an iterative model's solves ended, to start the next ones from.
    """

    loss: float
    predictions: Numbers
    slopes: Callable[[], dict[str, Numbers]]
    starts: Any = None


class Objective(eqx.Module):
    """What a search may ask of an objective, with the answers for a smooth, positive loss.

    Attributes:
        shortest_step: In log coordinates. A shorter one would measure kinks, and not curvature.
        scan_rise: How far the log of the loss must rise to end a scan.
    """

    shortest_step: ClassVar[float] = 0
    scan_rise: ClassVar[float] = np.log(2)

    @abc.abstractmethod
    def __call__(self, model: Any) -> tuple[Array, Array | None]:
        """The model's loss, and any held-out predictions behind it."""

    @property
    def unit(self) -> float | None:
        """For a loss that is a logarithm already, its change when errors grow by a factor e."""
        return None

    def measure(self, model: Any) -> tuple[Numbers, Numbers]:
        """The result of a call, compiled."""
        return _called(self, model)

    def evaluate(self, model: Any, values: dict[str, Numbers], starts: Any = None) -> Evaluation:
        """With slopes for the hyperparameters in `values`, which the model holds already."""
        (loss, predictions), slopes = on_host(_value_and_gradient(values, model, self))
        return Evaluation(float(loss), predictions, lambda: slopes)

    def thinned(self, kept: np.ndarray, rows: int) -> "Objective | None":
        """The objective on the `rows` rows in a mask, if it can keep its shapes for them."""
        return None

    def compile(self, model: Any, values: dict[str, Numbers]) -> None:
        """Make `evaluate` ready for models like this one."""
        _value_and_gradient.lower(values, model, self).compile()  # type: ignore[attr-defined]

    def shows_signal(self, loss: float, predictions: Numbers) -> bool:
        """Whether this result is clearly better than a constant's."""
        return True


@compiled
def _called(objective: Objective, model: Any) -> tuple[Array, Array | None]:
    return objective(model)


@eqx.filter_jit
def _value_and_gradient(values: dict[str, Numbers], model: Any, objective: Objective) -> Any:
    return jax.value_and_grad(lambda free: objective(replace(model, free)), has_aux=True)(values)


class Custom(Objective):
    """The user's own `function(model, X, y, **options)`."""

    function: Callable[..., Array]
    X: Numbers
    y: Numbers
    options: dict[str, Numbers]

    def __call__(self, model: Any) -> tuple[Array, None]:
        return self.function(cast(model, self.X.dtype), self.X, self.y, **self.options), None


class Marginal(Objective):
    """The negative log marginal likelihood of padded data. A search's is `cautious`."""

    X: Numbers
    y: Numbers
    weight: Numbers
    cautious: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls, model: Any, X: Numbers, y: Numbers, weight: Numbers, cautious: bool = False
    ) -> "Marginal":
        if not hasattr(model, "negative_log_likelihood"):
            raise TypeError(f"marginal_loss needs a GaussianProcess, not {type(model).__name__}.")
        require_row_values(model, len(X))
        size = size_class(len(X))
        return cls(pad_rows(X, size), pad_rows(y, size), pad_rows(weight, size, 0), cautious)

    def __call__(self, model: Any) -> tuple[Array, None]:
        model = cast(model, self.X.dtype)
        return model.negative_log_likelihood(self.X, self.y, self.weight, self.cautious), None

    @property
    def unit(self) -> float:
        return float(np.count_nonzero(self.weight) * self.y[0].size / 2)

    def shows_signal(self, loss: float, predictions: Numbers) -> bool:
        variance = target_variance(self.y[self.weight > 0])
        return bool(loss / self.unit <= np.log(2 * np.pi * np.e * variance * SIGNAL))


def explain_failure(model: Any, X: Numbers, y: Numbers, weight: Numbers) -> SolveError:
    """The error for a loss that is not finite. A plain fit usually knows the cause."""
    try:
        model.fit(X, y, sample_weight=weight)
    except SolveError as error:
        return error
    return SolveError(
        "The loss or its gradient is not finite. Check that each fold has training rows "
        "of positive weight, that the problem is regularised enough for its solver, and that "
        "a custom kernel or loss and their derivatives are finite, also at x = z."
    )
