"""Solve a stack of duals on one data set: from the host, or inside a trace."""

import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxkern.hardware import make_room_for_code
from jaxkern.hyperparameters import cast
from jaxkern.kernels import Kernel, Precomputed
from jaxkern.linalg.devices import device_count
from jaxkern.linalg.products import cancellation
from jaxkern.linalg.tiles import gram_tiles, untile
from jaxkern.precision import Numbers, without_derivatives
from jaxkern.progress import progress_bar
from jaxkern.qp.derivative import differentiable
from jaxkern.qp.problem import Dual
from jaxkern.qp.solver import RUNNING, State, advance
from jaxkern.qp.working_set import Effort
from jaxkern.status import Info, Status

# About half a second, after which the host can show progress and notice Ctrl-C.
_WORK_PER_CALL = 5e8


class Settings(NamedTuple):
    """How to solve.

    Attributes:
        large: Whether to use the working set that suits many free variables.
        per_call: How many duals one call from the host takes on.
    """

    tol: float
    max_steps: int | None
    large: bool
    per_call: int


class Solution(NamedTuple):
    """The outcome of each dual. `matters` marks variables that are not zero or may leave it."""

    a: Numbers
    f: Numbers
    matters: Numbers
    intercept: Numbers
    objective: Numbers
    cancellation: Numbers
    info: Info


def _solution(kernel: Kernel, X: Array, dual: Dual, state: State) -> Solution:
    a, f, info = state.a, state.f, Info(state.status, state.steps, state.gap)
    intercept = dual.intercept(a, f)
    # Outputs are as large as the targets, or for one class as the threshold.
    scale = jnp.maximum(dual.spread(), jnp.abs(intercept))
    magnified = cancellation(X[dual.rows], a[:, None], scale, kernel)
    return Solution(a, f, a != 0, intercept, dual.objective(a, f), magnified, info)


def step_limit(duals: Dual, max_steps: int | None) -> np.int32:
    """A limit that no well-scaled problem comes near, unless the caller has one."""
    default = max(5_000_000, 10_000 * duals.rows.shape[-1])
    return np.int32(min(default if max_steps is None else max_steps, 2**31 - 2**16))


@eqx.filter_jit
def stored(kernel: Kernel, X: Numbers) -> Kernel:
    """The matrix on X, computed once. The number of rows must be a size class."""
    return Precomputed(lax.stop_gradient(untile(gram_tiles(cast(kernel, X.dtype).gram, X))))


def solve_traced(kernel: Kernel, X: Array, duals: Dual, settings: Settings) -> Solution:
    """Solutions without derivatives, one dual after another."""
    steps = jnp.asarray(step_limit(duals, settings.max_steps))
    allowed, tol = Effort(steps, jnp.array(jnp.inf, X.dtype)), jnp.asarray(settings.tol, X.dtype)
    kernel, X, duals = without_derivatives((kernel, X, duals))

    def solve(dual: Dual) -> Solution:
        state, _ = advance(kernel, X, dual, State.first(dual), tol, allowed, settings.large)
        return _solution(kernel, X, dual, state)

    return lax.map(solve, duals)


def with_derivatives(kernel: Kernel, X: Array, duals: Dual, solutions: Solution) -> Solution:
    """The solutions as functions of the kernel, X and the duals."""

    @jax.checkpoint
    def attach(solved: tuple[Dual, Solution]) -> Solution:
        dual, found = solved
        a, b, objective, matters = differentiable(
            kernel, X, dual, found.a, found.f, found.intercept
        )
        return found._replace(a=a, intercept=b, objective=objective, matters=matters)

    return lax.map(attach, (duals, solutions))


def solve_on_host(
    kernel: Kernel, X: Numbers, duals: Dual, settings: Settings, show: bool | None
) -> Solution:
    """Solutions as NumPy arrays, from bounded calls that run on every core."""
    make_room_for_code()
    arrays, rest = eqx.partition(kernel, eqx.is_array)
    leaves, structure = jax.tree.flatten(rest)
    allowed = Effort(step_limit(duals, settings.max_steps), X.dtype.type(_WORK_PER_CALL))
    shared = jax.device_put((arrays, X, X.dtype.type(settings.tol), allowed))
    count, size, is_over = len(duals.rows), settings.per_call, threading.Event()

    def solve(first: int) -> Solution | None:
        numbers = np.arange(first, first + size)
        group = Dual(*(part[np.minimum(numbers, count - 1)] for part in duals))
        status = np.where(numbers < count, RUNNING, Status.OK).astype(np.int32)
        states, exact = State.first(group)._replace(status=status), False
        with jax.enable_x64(True):
            while not is_over.is_set():
                variant = structure, tuple(leaves), settings.large, exact
                states, found = jax.tree.map(np.asarray, _advance(variant, *shared, group, states))
                is_running = states.status == RUNNING
                bar.set_postfix(gap=f"{states.gap[is_running.argmax()]:.1e}", refresh=False)
                bar.update(0 if is_running.any() else min(size, count - first))
                if not is_running.any():
                    return Solution(*found)
                exact = bool(states.is_exact[is_running].all())
        return None

    bar = progress_bar("fitting", " duals", show, count)
    with bar, ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            # A mesh belongs to this thread, and its devices must all work on the same dual.
            run = map if count <= size or device_count() > 1 else pool.map
            solutions = list(run(solve, range(0, count, size)))  # type: ignore[operator]
        finally:
            is_over.set()
    return Solution(*jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *solutions))


# `filter_jit` would sort the arrays from the rest at every call, which many small duals feel.
@functools.partial(jax.jit, static_argnums=0)
def _advance(
    variant: Any, arrays: Kernel, X: Array, tol: Array, allowed: Effort, duals: Dual, states: State
) -> tuple[State, Solution]:
    """Go on with each dual in turn, until the allowed work is done."""
    structure, leaves, large, exact = variant
    kernel = cast(eqx.combine(arrays, jax.tree.unflatten(structure, leaves)), X.dtype)

    def step(left: Array, problem: tuple[Dual, State]) -> tuple[Array, tuple[State, Solution]]:
        dual, state = problem
        state, work = advance(
            kernel, X, dual, state, tol, Effort(allowed.steps, left), large, exact
        )
        return left - work, (state, _solution(kernel, X, dual, state))

    return lax.scan(step, allowed.work, (duals, states))[1]
