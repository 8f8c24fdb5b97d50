"""A smooth stand-in for the error rate of a classifier."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxkern.models.svm.pairs import codes, pairs_of

# Sharper than this, the loss would reward differences as small as the solver's tolerance.
_SHARPEST = 30


class MarginLoss(eqx.Module):
    """The logistic loss of held-out margins, pooled over rows and pairs, at its best temperature.

    Fitting the temperature makes the loss indifferent to the scale of the decision values, as
    the error rate is. If y has a column for each class, so do the decision values, and this is
    the cross-entropy of their softmax.

    Attributes:
        balanced: Whether each class counts equally, however many rows it has.
        ranking: Whether only the order of two classes' decision values matters, as for ROC AUC.
    """

    classes: int = eqx.field(static=True)
    balanced: bool = eqx.field(static=True, default=False)
    ranking: bool = eqx.field(static=True, default=False)

    def pooled(self, y: Array, decision: Array, weight: Float[Array, " n"]) -> Array:
        is_one_hot = y.ndim == 2
        labels = y.argmax(1) if is_one_hot else codes(y)
        if self.balanced:
            totals = jax.ops.segment_sum(weight, labels, self.classes)
            weight = weight / jnp.where(totals > 0, totals, 1)[labels]
        if self.ranking and self.classes == 2:
            decision = decision - jnp.average(decision, weights=weight)
        if is_one_hot:
            rivals = (labels[:, None] + jnp.arange(1, self.classes)[None]) % self.classes
            own = jnp.take_along_axis(decision, labels[:, None], 1)
            margins = (own - jnp.take_along_axis(decision, rivals, 1))[:, None]
        else:
            pair, sign = (jnp.asarray(table)[labels] for table in pairs_of(self.classes))
            margins = (sign * jnp.take_along_axis(decision.reshape(len(y), -1), pair, 1))[..., None]
        # Each row has some contests, and each contest a margin over each of its rivals.
        contests = margins.shape[1]
        share = (weight / weight.sum() / contests)[:, None]
        # As in Platt scaling, doubting each label a little keeps the temperature finite.
        doubt = 1 / (lax.stop_gradient((weight > 0).sum()) * contests + 2).astype(margins.dtype)

        def loss(sharpness: Array, margins: Array = margins) -> Array:
            logits = sharpness * margins
            odds = jax.nn.logsumexp(-logits, -1) if is_one_hot else -logits[..., 0]
            return (share * (jax.nn.softplus(odds) + doubt * logits.mean(-1))).sum()

        def newton(sharpness: Array, margins: Array) -> Array:
            slope, curvature = jax.value_and_grad(jax.grad(loss))(sharpness, margins)
            return jnp.clip(
                sharpness - slope / jnp.where(curvature > 0, curvature, 1), 0, _SHARPEST
            )

        # From zero, Newton's method climbs to the minimum without overshooting it. One last,
        # differentiated step carries the temperature's share of the second derivative.
        fixed, zero = lax.stop_gradient(margins), jnp.zeros((), margins.dtype)
        best, _ = lax.while_loop(
            lambda last_two: last_two[0] > (1 + 1e-5) * last_two[1],
            lambda last_two: (lax.stop_gradient(newton(last_two[0], fixed)), last_two[0]),
            (zero, zero - 1),
        )
        return loss(newton(best, margins))
