"""The dual problem and its optimality conditions."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.qp.stacks import highest
from jaxkern.runtime.backend import xp
from jaxkern.runtime.precision import Numbers, namespace


class Dual(NamedTuple):
    """Maximise ``linear·a - epsilon ‖a‖₁ - ½ aᵀ K a`` over ``low ≤ a ≤ high`` with Σa fixed.

    The model is ``K a + b``, where b is the multiplier of the equality. Throughout,
    ``f = linear - K a`` is the gradient of the smooth part. With a leading axis on each field,
    this is a stack of duals.

    Attributes:
        rows: For each variable, its row of X. The length is a size class.
        size: How many of the variables are real. The rest have a closed box.
        start: A feasible point, which sets Σa.
    """

    rows: Numbers
    size: Numbers
    linear: Numbers
    low: Numbers
    high: Numbers
    epsilon: Numbers
    start: Numbers

    def slopes(self, a: Numbers, f: Numbers) -> tuple[Numbers, Numbers]:
        """The gain from raising each variable and the loss from lowering it, if it can move."""
        epsilon, where = self.epsilon[..., None], xp.where
        positive, negative = f - epsilon, f + epsilon
        up = where(a < self.high, where(a >= 0, positive, negative), -np.inf)
        down = where(a > self.low, where(a > 0, positive, negative), np.inf)
        return up, down

    def spread(self) -> Numbers:
        """Half the range of the targets, which is 1 for classes and 0 for one class."""
        is_open = self.low < self.high
        top = highest(xp.where(is_open, self.linear, -np.inf))
        depth = highest(xp.where(is_open, -self.linear, -np.inf))
        return xp.maximum(top + depth, 0) / 2

    def is_free(self, a: Numbers) -> Numbers:
        return (self.low < a) & (a < self.high) & (a != 0)

    def settled(self, a: Numbers) -> Numbers:
        """The variables, on their bounds if only the rounding of Σa keeps any of them free.

        One such variable would fix the intercept at an end of its range, in place of the middle.
        """
        rounding = 4 * np.finfo(a.dtype).eps * (abs(a) + abs(self.start))
        bound = xp.where(a > self.high / 2, self.high, xp.where(a < self.low / 2, self.low, 0))
        return xp.where((abs(a - bound) - rounding).sum(-1, keepdims=True) <= 0, bound, a)

    def intercept(self, a: Numbers, f: Numbers) -> Numbers:
        """The mean slope of the free variables. With none, the middle of the optimal range."""
        (up, down), free = self.slopes(a, f), self.is_free(a)
        ends = xp.stack([highest(up), -highest(-down)], -1)
        mean = xp.where(free.any(-1), _mean(up, free), _mean(ends, ~xp.isinf(ends)))
        return mean.astype(f.dtype)

    def started_near(self, guess: Numbers) -> "Dual":
        """The same problem or stack of them, with a feasible start close to `guess`."""
        xp, nearly = namespace(self, guess), 1 - 8 * float(jnp.finfo(guess.dtype).eps)
        a = xp.where(guess >= nearly * self.high, self.high, guess)
        a = xp.where(guess <= nearly * self.low, self.low, a)
        # The first few variables give up the excess, so that the others stay on their bounds.
        excess = (a - self.start).sum(-1, keepdims=True)
        # An excess that is only the sum's rounding would lift a variable just off its bound.
        excess *= xp.abs(excess) > (1 - nearly) / 4 * xp.abs(a).sum(-1, keepdims=True)
        spare = xp.maximum(xp.sign(excess) * (a - self.start), 0)
        taken = xp.clip(xp.abs(excess) - (spare.cumsum(-1) - spare), 0, spare)
        a = xp.clip(a - xp.sign(excess) * taken, self.low, self.high)
        # Only the sum of the start has a meaning, and so a derivative.
        if xp is jnp:
            a = lax.stop_gradient(a) + (self.start - lax.stop_gradient(self.start))
        return self._replace(start=a)

    def objective(self, a: Numbers, f: Numbers) -> Numbers:
        return (a * (self.linear + f) / 2 - self.epsilon[..., None] * abs(a)).sum(-1)


def gap(up: Numbers, down: Numbers) -> Numbers:
    """LIBSVM's measure: the most that raising one variable and lowering another gains per unit."""
    return xp.maximum(highest(up) + highest(-down), 0)


def _mean(values: Numbers, mask: Numbers) -> Numbers:
    return xp.where(mask, values, 0).sum(-1) / xp.maximum(mask.sum(-1), 1)
