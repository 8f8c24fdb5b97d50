"""Losses of held-out predictions."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from jaxkern.inputs import blocks
from jaxkern.models.labels import codes, pairs_of, signs
from jaxkern.runtime.backend import xp
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.lean import scatter_add
from jaxkern.runtime.loops import repeat
from jaxkern.runtime.precision import Array, Numbers, as_numpy, without_derivatives

_ROWS_PER_CALL = 1024
# Sharper than this, the loss would reward differences as small as the solver's tolerance.
_SHARPEST = 30


class Loss(eqx.Module):
    """One number for the predictions on weighted rows."""

    @abc.abstractmethod
    def mean(self, y: Array, predictions: Array, weight: Float[Array, " n"]) -> Array:
        """The loss, in a trace."""

    def value(self, y: np.ndarray, predictions: np.ndarray, weight: np.ndarray) -> Numbers:
        """The loss of concrete rows."""
        return self.value_and_cotangent(y, predictions, weight)[0]

    @abc.abstractmethod
    def value_and_cotangent(
        self, y: np.ndarray, predictions: np.ndarray, weight: np.ndarray
    ) -> tuple[Numbers, Numbers]:
        """The loss of concrete rows, and its derivative in each prediction."""


def squared_error(y: Array, prediction: Array) -> Array:
    return (y - prediction) ** 2


def logistic_loss(label: Array, log_odds: Array) -> Array:
    """Of the second class, or of each class against the rest."""
    sign = signs(label.reshape(1), max(log_odds.size, 2)).reshape(log_odds.shape)
    return jax.numpy.logaddexp(0, -sign * log_odds)


class RowLoss(Loss):
    """The weighted mean of `function(y, prediction)`, which sees one row."""

    function: Callable[[Array, Array], Array]

    def mean(self, y: Array, predictions: Array, weight: Float[Array, " n"]) -> Array:
        return self.total(y, predictions, weight) / weight.sum()

    def total(self, y: Array, predictions: Array, weight: Float[Array, " n"]) -> Array:
        losses = jax.vmap(self.function)(y, predictions).reshape(len(y), -1).mean(1)
        return (weight * losses).sum()

    def value(self, y: np.ndarray, predictions: np.ndarray, weight: np.ndarray) -> Numbers:
        """A function that is only evaluated need have no derivative."""
        return sum(self._by_blocks(_total, y, predictions, weight))

    def value_and_cotangent(
        self, y: np.ndarray, predictions: np.ndarray, weight: np.ndarray
    ) -> tuple[Numbers, Numbers]:
        found = self._by_blocks(_linearised_total, y, predictions, weight)
        values, cotangents = zip(*found, strict=True)
        return sum(values), np.concatenate(cotangents)[: len(y)]

    def _by_blocks(
        self, run: Callable[..., Any], y: np.ndarray, predictions: np.ndarray, weight: np.ndarray
    ) -> Any:
        cuts = zip(
            blocks(y, _ROWS_PER_CALL),
            blocks(predictions, _ROWS_PER_CALL),
            blocks(weight / weight.sum(), _ROWS_PER_CALL, 0),
            strict=True,
        )
        return jax.tree.map(as_numpy, [run(self, *(rows for _, rows in cut)) for cut in cuts])


_total = compiled(RowLoss.total)


@compiled
def _linearised_total(loss: RowLoss, y: Array, predictions: Array, weight: Array) -> Any:
    return jax.value_and_grad(loss.total, 1)(y, predictions, weight)


class MarginLoss(Loss):
    """The logistic loss of held-out margins at its best temperature: a smooth error rate.

    Fitting the temperature makes the loss indifferent to the scale of the decision values, as
    the error rate is. Where those have a column for each class, this is the cross-entropy of their
    softmax, and y may have a column for each class too.

    Attributes:
        pairs_among: The number of classes, if the decision values have a column for each pair.
        balanced: Whether each class counts equally, however many rows it has.
        ranking: Whether only the order of two classes' decision values matters, as for ROC AUC.
    """

    pairs_among: int | None = eqx.field(static=True, default=None)
    balanced: bool = eqx.field(static=True, default=False)
    ranking: bool = eqx.field(static=True, default=False)

    def mean(self, y: Array, predictions: Array, weight: Float[Array, " n"]) -> Array:
        return self.value_and_cotangent(y, predictions, weight)[0]

    def value_and_cotangent(
        self, y: np.ndarray, predictions: np.ndarray, weight: np.ndarray
    ) -> tuple[Numbers, Numbers]:
        decision = predictions.reshape(len(y), -1)
        labels = y.argmax(1) if y[0].size > 1 else codes(y.reshape(-1))
        classes = self.pairs_among or max(decision.shape[1], 2)
        if self.balanced:
            totals = scatter_add((classes,), labels, xp.asarray(weight))
            weight = weight / xp.where(totals > 0, totals, 1)[labels]
        share = (weight / weight.sum())[:, None]
        centring = share * (self.ranking and decision.shape[1] == 1)
        decision = decision - (centring * decision).sum()

        # Each row has some contests, and in each a margin over some rivals.
        rows, one = xp.arange(len(y))[:, None, None], xp.ones((), decision.dtype)
        if self.pairs_among or decision.shape[1] == 1:
            pair, sign = (xp.asarray(table)[labels][..., None] for table in pairs_of(classes))
            terms = [(pair, sign.astype(decision.dtype))]
        else:
            own = labels[:, None, None] + xp.zeros((1, 1, classes - 1), np.int32)
            terms = [(own, one), ((own + xp.arange(1, classes)[None, None]) % classes, -one)]
        margins: Array = sum(sign * decision[rows, column] for column, sign in terms)

        contests = _Contests.of(margins, share)
        value, slopes = contests.value_and_slopes(contests.best_sharpness())
        cotangent: Array = sum(
            scatter_add(decision.shape, (rows, at), s * slopes) for at, s in terms
        )
        return value, (cotangent - centring * cotangent.sum()).reshape(predictions.shape)


class _Contests(NamedTuple):
    """``Σ share (log(1 + Σ exp(-sharpness margins)) + doubt sharpness mean(margins))``."""

    margins: Float[Array, "n contests rivals"]
    share: Float[Array, "n 1"]
    doubt: Array

    @classmethod
    def of(cls, margins: Array, share: Array) -> "_Contests":
        count = margins.shape[1]
        # As in Platt scaling, doubting each label a little keeps the temperature finite.
        return cls(margins, share / count, 1 / ((share > 0).sum() * count + 2).astype(share.dtype))

    def value_and_slopes(self, sharpness: Array) -> tuple[Array, Array]:
        surprise, odds = self._softmax(sharpness)
        value = (self.share * (surprise + self.doubt * sharpness * self.margins.mean(-1))).sum()
        return value, self.share[..., None] * sharpness * (self.doubt / odds.shape[-1] - odds)

    def best_sharpness(self) -> Array:
        """From zero, Newton's method climbs to the minimum without overshooting it."""
        fixed, zero = without_derivatives(self), xp.zeros((), self.margins.dtype)
        best, _ = repeat(
            lambda last_two: last_two[0] > (1 + 1e-5) * last_two[1],
            lambda last_two: (fixed._newton(last_two[0]), last_two[0]),
            (zero, zero - 1),
        )
        # One last, differentiated step carries the temperature's share of the second derivative.
        return self._newton(best)

    def _newton(self, sharpness: Array) -> Array:
        margins, (_, odds) = self.margins, self._softmax(sharpness)
        expected = (odds * margins).sum(-1)
        slope = (self.share * (self.doubt * margins.mean(-1) - expected)).sum()
        curvature = (self.share * ((odds * margins**2).sum(-1) - expected**2)).sum()
        return xp.clip(sharpness - slope / xp.where(curvature > 0, curvature, 1), 0, _SHARPEST)

    def _softmax(self, sharpness: Array) -> tuple[Array, Array]:
        """The negative log probability of winning each contest, and that each rival does."""
        logits = -sharpness * self.margins
        top = without_derivatives(xp.maximum(logits.max(-1), 0))
        rivals = xp.exp(logits - top[..., None])
        total = xp.exp(-top) + rivals.sum(-1)
        return top + xp.log(total), rivals / total[..., None]


def as_loss(loss: Loss | Callable[[Array, Array], Array]) -> Loss:
    """A loss, from one or from a user's function of one row."""
    return loss if isinstance(loss, Loss) else RowLoss(loss)
