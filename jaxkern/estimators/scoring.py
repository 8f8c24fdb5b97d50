"""The smooth loss that stands in for a scorer during descent."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.models.losses import MarginLoss
from jaxkern.runtime.precision import Numbers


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


def loss_for(scoring: Any, y: np.ndarray, weight: np.ndarray, classes: Any) -> Any:
    """The loss that suits a scorer, or None for the model's default."""
    if classes is not None:
        name = scoring if isinstance(scoring, str) else ""
        is_balanced = name.startswith(("balanced", "roc_auc")) or name.endswith("macro")
        return MarginLoss(
            pairs_among=len(classes) if y.ndim == 1 else None,
            balanced=is_balanced,
            ranking=name in ("roc_auc", "average_precision"),
        )
    if scoring in (None, "r2", "explained_variance"):
        return ScaledError.relative(y, weight)
    if scoring in (
        "neg_mean_absolute_error",
        "neg_median_absolute_error",
        "d2_absolute_error_score",
    ):
        return _absolute_error
    return _percentage_error if scoring == "neg_mean_absolute_percentage_error" else None
