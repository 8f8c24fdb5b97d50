"""The smooth loss that stands in for a scorer during descent."""

import functools
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from sklearn.metrics import get_scorer, get_scorer_names

from jaxkern.models.losses import MarginLoss
from jaxkern.runtime.precision import Numbers

PROBABILITY_SCORERS = "neg_log_loss", "neg_brier_score", "d2_log_loss_score", "d2_brier_score"
"""Their probabilities need a calibration, which must not see the rows that they score."""


class ScaledError(eqx.Module):
    """The squared error of each target, over its own `variance`."""

    variance: Numbers

    @classmethod
    def relative(cls, y: np.ndarray, weight: np.ndarray) -> "ScaledError":
        """The loss whose mean is 1 - R²."""
        centred = y - y[weight.argmax()]
        centred -= np.average(centred, axis=0, weights=weight)
        variance = np.average(centred**2, axis=0, weights=weight)
        return cls(np.where(variance > 0, variance, 1))

    def __call__(self, y: Array, prediction: Array) -> Array:
        return (y - prediction) ** 2 / self.variance


def _absolute_error(y: Array, prediction: Array) -> Array:
    return jnp.abs(y - prediction)


def _percentage_error(y: Array, prediction: Array) -> Array:
    return jnp.abs(y - prediction) / jnp.maximum(jnp.abs(y), jnp.finfo(y.dtype).eps)


def name_of(scoring: Any) -> str:
    """scikit-learn's name for a scorer, however it was made, or "" if it has none."""
    if isinstance(scoring, str):
        return scoring
    return _names().get(repr(scoring), "")


@functools.cache
def _names() -> dict[str, str]:
    """A scorer's repr gives its metric, its sign and its arguments."""
    return {repr(get_scorer(name)): name for name in get_scorer_names()}


def loss_for(name: str, y: np.ndarray, weight: np.ndarray, classes: Any) -> Any:
    """The loss that suits the scorer of this name, or None for the model's default."""
    if classes is not None:
        is_balanced = name.startswith(("balanced", "roc_auc")) or name.endswith("macro")
        return MarginLoss(
            pairs_among=len(classes) if y.ndim == 1 else None,
            balanced=is_balanced,
            ranking=name in ("roc_auc", "average_precision"),
        )
    if name in ("r2", "explained_variance"):
        return ScaledError.relative(y, weight)
    if name in ("neg_mean_absolute_error", "neg_median_absolute_error", "d2_absolute_error_score"):
        return _absolute_error
    return _percentage_error if name == "neg_mean_absolute_percentage_error" else None
