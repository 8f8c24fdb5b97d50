"""The dual problem and its optimality conditions."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxkern.runtime.lean import largest
from jaxkern.runtime.precision import Numbers, namespace


class Dual(NamedTuple):
    """Maximise ``linear·a - epsilon ‖a‖₁ - ½ aᵀ K a`` over ``low ≤ a ≤ high`` with Σa fixed.

    The model is ``K a + b``, where b is the multiplier of the equality. Throughout,
    ``f = linear - K a`` is the gradient of the smooth part.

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

    def slopes(self, a: Array, f: Array) -> tuple[Array, Array]:
        """The gain from raising each variable and the loss from lowering it, if it can move."""
        up = jnp.where(a < self.high, f - jnp.where(a >= 0, self.epsilon, -self.epsilon), -jnp.inf)
        down = jnp.where(a > self.low, f - jnp.where(a > 0, self.epsilon, -self.epsilon), jnp.inf)
        return up, down

    def spread(self) -> Array:
        """Half the range of the targets, which is 1 for classes and 0 for one class."""
        is_open = self.low < self.high
        top, depth = (
            largest(jnp.where(is_open, side, -jnp.inf)) for side in (self.linear, -self.linear)
        )
        return jnp.maximum(top + depth, 0) / 2

    def is_free(self, a: Array) -> Array:
        return (self.low < a) & (a < self.high) & (a != 0)

    def settled(self, a: Array) -> Array:
        """The variables, on their bounds if only the rounding of Σa keeps any of them free.

        One such variable would fix the intercept at an end of its range, in place of the middle.
        """
        rounding = 4 * jnp.finfo(a.dtype).eps * (jnp.abs(a) + jnp.abs(self.start))
        bound = jnp.where(a > self.high / 2, self.high, jnp.where(a < self.low / 2, self.low, 0))
        return jnp.where((jnp.abs(a - bound) - rounding).sum() <= 0, bound, a)

    def intercept(self, a: Array, f: Array) -> Array:
        """The mean slope of the free variables. With none, the middle of the optimal range."""
        (up, down), free = self.slopes(a, f), self.is_free(a)
        ends = jnp.stack([largest(up), -largest(-down)])
        middle = jnp.where(jnp.isinf(ends), 0, ends).sum() / jnp.maximum(
            (~jnp.isinf(ends)).sum(), 1
        )
        return jnp.where(free.any(), jnp.mean(up, where=free), middle).astype(f.dtype)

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

    def objective(self, a: Array, f: Array) -> Array:
        return (a * (self.linear + f) / 2 - self.epsilon * jnp.abs(a)).sum()


def gap(up: Array, down: Array) -> Array:
    """LIBSVM's measure: the most that raising one variable and lowering another gains per unit."""
    return jnp.maximum(largest(up) + largest(-down), 0)
