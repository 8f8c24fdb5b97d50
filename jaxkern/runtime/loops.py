"""Control flow for algorithms that are written once: Python's on the host, JAX's in a trace."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import equinox as eqx
import jax
from jax import lax

from jaxkern.runtime.backend import xp
from jaxkern.runtime.precision import Numbers, as_numpy, is_tracing

S = TypeVar("S")


class Iteration(Protocol[S]):
    """A method that improves a state, step by step."""

    def step(self, state: S) -> S: ...

    def goes_on(self, state: S) -> Numbers: ...


def drive(iteration: Iteration[S], state: S) -> S:
    """The state in which the iteration ends."""
    return repeat(iteration.goes_on, iteration.step, state)


def repeat(goes_on: Callable[[S], Numbers], step: Callable[[S], S], state: S) -> S:
    """`lax.while_loop`. Outside a trace it can show progress, and notices Ctrl-C."""
    if is_tracing():
        return lax.while_loop(goes_on, step, state)
    while as_numpy(goes_on(state)):
        state = step(state)
    return state


def for_each(start: Numbers, stop: Numbers, step: Callable[[Any, S], S], state: S) -> S:
    """`lax.fori_loop`, which leaves no loop to compile where there is at most one step."""
    is_short = isinstance(start, int) and isinstance(stop, int) and stop - start <= 1
    if is_tracing() and not is_short:
        return lax.fori_loop(start, stop, step, state)  # type: ignore[no-any-return]
    for at in range(start, stop):
        state = step(at, state)
    return state


def branch(condition: Numbers, if_true: Callable[[], S], if_false: Callable[[], S]) -> S:
    """`lax.cond`."""
    if is_tracing():
        return lax.cond(condition, if_true, if_false)  # type: ignore[no-any-return]
    return if_true() if condition else if_false()


def stacked(function: Callable[[Any], S], stacks: Any) -> S:
    """`lax.map`: the function of each slice along the leading axis."""
    if is_tracing():
        return lax.map(function, stacks)  # type: ignore[no-any-return]
    leaves, structure = jax.tree.flatten(stacks)
    results = [function(structure.unflatten(slices)) for slices in zip(*leaves, strict=True)]
    return jax.tree.map(lambda *parts: xp.stack(parts), *results)  # type: ignore[no-any-return]


def checkpointed(function: Callable[..., S]) -> Callable[..., S]:
    """A function whose intermediate values a backward pass computes again, and does not keep."""
    return eqx.filter_checkpoint(function) if is_tracing() else function
