"""Objectives: data, laid out so that one call turns a model into its loss."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jaxkern.linalg.programs import Names, Slopes
from jaxkern.models.held_out import Dataset
from jaxkern.models.interface import Model, as_model
from jaxkern.params import cast, replace, require_row_values
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.precision import Numbers, is_tracing, on_host
from jaxkern.status import SolveError

# Above this share of the loss of a constant, a model shows no signal.
SIGNAL = 0.95


class Evaluation(NamedTuple):
    """What a search learns of one concrete model.

    Attributes:
        predictions: On the held-out rows, one fold a row. A likelihood gives its coefficients.
        slopes: Finds the loss's derivative in each free hyperparameter. It may be called once.
        starts, is_bulky: As in `Linearised`.
    """

    loss: Numbers
    predictions: Numbers
    slopes: Callable[[], Slopes]
    starts: Any = None
    is_bulky: bool = False


class Objective(eqx.Module):
    """What a search may ask of an objective, with the answers for a smooth, positive loss."""

    @abc.abstractmethod
    def __call__(self, model: Any) -> tuple[Array, Array | None]:
        """In a trace, the model's loss, and any held-out predictions behind it."""

    def in_closed_form(self, model: Any, names: Names, starts: Any) -> Evaluation | None:
        """The same in a direct call, if the model can give the slopes of `names` by itself."""
        return None

    @property
    def unit(self) -> float | None:
        """For a loss that is a logarithm already, its change when errors grow by a factor e."""
        return None

    @property
    def has_kinks(self) -> bool:
        return False

    def measure(self, model: Any) -> tuple[Numbers, Numbers]:
        """The result of a call, in a trace or out of one."""
        with np.errstate(all="ignore"):
            found = None if is_tracing() else self.in_closed_form(on_host(model), (), None)
        return _called(self, model) if found is None else (found.loss, found.predictions)

    def evaluate(self, model: Any, values: dict[str, Numbers], starts: Any = None) -> Evaluation:
        """With slopes for the hyperparameters in `values`, which the model holds already."""
        with np.errstate(all="ignore"):
            found = self.in_closed_form(model, tuple(values), starts)
        if found is None:
            (loss, predictions), slopes = on_host(_value_and_gradient(values, model, self))
            return Evaluation(float(loss), predictions, lambda: slopes)

        def own_slopes() -> Slopes:
            with np.errstate(all="ignore"):
                slopes = found.slopes() if values else {}
            # A field that a subclass only adds has no part in the loss.
            return {n: np.reshape(slopes.get(n, 0 * v), np.shape(v)) for n, v in values.items()}

        return found._replace(loss=float(found.loss), slopes=own_slopes)

    def thinned(self, kept: np.ndarray, rows: int) -> "Objective | None":
        """The objective on the `rows` rows in a mask, if it can keep its shapes for them."""
        return None

    def shows_signal(self, loss: float, predictions: Numbers) -> bool:
        """Whether this result is clearly better than a constant's."""
        return True

    def residuals(self, predictions: Numbers) -> tuple[np.ndarray, np.ndarray] | None:
        """Rows of X, and in proportion how far each one's prediction is off, if that is known."""
        return None


@compiled
def _called(objective: Objective, model: Any) -> tuple[Array, Array | None]:
    return objective(model)


@compiled
def _value_and_gradient(values: dict[str, Numbers], model: Any, objective: Objective) -> Any:
    return jax.value_and_grad(lambda free: objective(replace(model, free)), has_aux=True)(values)


class Evaluator:
    """Evaluates objectives, and holds the matrices behind only the latest one's slopes."""

    def __init__(self) -> None:
        self._pending: list[Callable[[], Slopes]] = []

    def evaluate(
        self, objective: Objective, model: Any, values: dict[str, Numbers], starts: Any
    ) -> Evaluation:
        self.release()
        found = objective.evaluate(model, values, starts)
        if not found.is_bulky:
            return found
        self._pending = pending = [found.slopes]

        def slopes() -> Slopes:
            if pending:
                return pending.pop()()
            return self.evaluate(objective, model, values, starts).slopes()

        return found._replace(slopes=slopes)

    def release(self) -> None:
        self._pending.clear()


class Custom(Objective):
    """The user's own `function(model, X, y, **options)`."""

    function: Callable[..., Array]
    X: Numbers
    y: Numbers
    options: dict[str, Numbers]

    def __call__(self, model: Any) -> tuple[Array, None]:
        return self.function(cast(model, self.X.dtype), self.X, self.y, **self.options), None


class Prior(Objective):
    """The negative of the user's own `log_density(model)`."""

    log_density: Callable[[Any], Array]

    @classmethod
    def of(cls, log_density: Callable[[Any], Array]) -> "Prior":
        """A new function is compiled anew, and so sees today's values of what it closes over."""
        return cls(lambda model: log_density(model))

    def __call__(self, model: Any) -> tuple[Array, None]:
        value = jax.numpy.asarray(self.log_density(model), float)
        if value.size != 1:
            raise ValueError(f"prior must return one number, not shape {value.shape}. Sum it.")
        return -value.reshape(()), None


class Marginal(Objective):
    """The negative log marginal likelihood. A search's is `cautious`, as `Model` explains."""

    data: Dataset
    cautious: bool = eqx.field(static=True)
    kind: type[Model] = eqx.field(static=True)

    @classmethod
    def of(
        cls, model: Any, X: Numbers, y: Numbers, weight: Numbers, cautious: bool = False
    ) -> "Marginal":
        if not as_model(model).has_likelihood:
            raise TypeError(
                "marginal_loss needs a GaussianProcess or a GaussianProcessClassifier, "
                f"not {type(model).__name__}."
            )
        require_row_values(model, len(X))
        data = Dataset.of(X, model.targets(y), weight, layout=model.layout(y))
        return cls(data, cautious, type(model))

    def __call__(self, model: Any) -> tuple[Array, None]:
        return cast(model, self.data.X.dtype).marginal_loss(self.data, self.cautious), None

    def in_closed_form(self, model: Any, names: Names, starts: Any) -> Evaluation | None:
        if (found := model.warm_marginal_loss(self.data, self.cautious, starts)) is None:
            return None
        loss = self.data.X.dtype.type(found.value)
        coef = found.starts
        return Evaluation(loss, coef, lambda: found.pull(1, names), coef, found.is_bulky)

    @property
    def unit(self) -> float:
        return float(np.count_nonzero(self.data.weight) * self.data.y[0].size / 2)

    def shows_signal(self, loss: float, predictions: Numbers) -> bool:
        return bool(loss <= self.kind.constant_loss(self.data) + self.unit * np.log(SIGNAL))

    def residuals(self, predictions: Numbers) -> tuple[np.ndarray, np.ndarray] | None:
        if predictions is None:
            return None
        X, _, weight = self.data.unpadded()
        used = weight > 0
        return X[used], self.kind.residuals(predictions[used], weight[used])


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
