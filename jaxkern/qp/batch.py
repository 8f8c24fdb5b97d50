"""Solve a stack of duals on one data set: from the host, or inside a trace."""

import threading
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxkern.kernels import Kernel
from jaxkern.linalg.products import cancellation
from jaxkern.params import cast
from jaxkern.qp.derivative import differentiable
from jaxkern.qp.problem import Dual
from jaxkern.qp.solver import advance
from jaxkern.qp.state import RUNNING, Effort, State
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import dual_blocks, is_one_block, round_up
from jaxkern.runtime.precision import Numbers, on_device, without_derivatives
from jaxkern.runtime.progress import progress_bar
from jaxkern.runtime.threads import map_threads
from jaxkern.status import Info, Status

# About half a second, after which the host can show progress and notice Ctrl-C.
_WORK_PER_CALL = 5e8
# Duals up to this size get one of two narrow buffers. Each further width would be compiled too.
_SMALL = 256


class Settings(NamedTuple):
    """How to solve.

    Attributes:
        large: Whether to use the working set that suits many free variables.
        per_fit: How many duals one fit has. Folds then share its compiled code.
    """

    tol: float
    max_steps: int | None
    large: bool
    per_fit: int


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
    a, f, info = dual.settled(state.a), state.f, Info(state.status, state.steps, state.gap)
    intercept = dual.intercept(a, f)
    # Outputs are as large as the targets, or for one class as the threshold.
    scale = jnp.maximum(dual.spread(), jnp.abs(intercept))
    magnified = cancellation(X, a[:, None], scale, kernel)
    return Solution(a, f, a != 0, intercept, dual.objective(a, f), magnified, info)


def step_limit(duals: Dual, max_steps: int | None) -> np.int32:
    """A limit that no well-scaled problem comes near, unless the caller has one."""
    default = max(5_000_000, 10_000 * duals.rows.shape[-1])
    return np.int32(min(default if max_steps is None else max_steps, 2**31 - 2**16))


def solve_traced(kernel: Kernel, X: Array, duals: Dual, settings: Settings) -> Solution:
    """Solutions without derivatives, one dual after another."""
    steps = jnp.asarray(step_limit(duals, settings.max_steps))
    allowed, tol = Effort(steps, jnp.array(jnp.inf, X.dtype)), jnp.asarray(settings.tol, X.dtype)
    kernel, X, duals = without_derivatives((kernel, X, duals))

    def solve(dual: Dual) -> Solution:
        own = X[dual.rows]
        state, _ = advance(kernel, own, dual, State.first(dual), tol, allowed, settings.large)
        return _solution(kernel, own, dual, state)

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
    kernel: Kernel, X: Numbers, duals: Dual, settings: Settings, show: bool | None = False
) -> Solution:
    """Solutions as NumPy arrays, from bounded calls that run on every core."""
    allowed = Effort(step_limit(duals, settings.max_steps), X.dtype.type(_WORK_PER_CALL))
    shared = on_device(kernel), X.dtype.type(settings.tol), allowed
    is_over = threading.Event()

    def solve(group: _Group) -> Solution | None:
        places = np.resize(group.numbers, group.room)
        own = Dual(*(_cropped(part, group.width)[places] for part in duals))
        status = np.where(np.arange(group.room) < len(group.numbers), RUNNING, Status.OK)
        states, exact = State.first(own)._replace(status=status.astype(np.int32)), False
        # Each dual brings its own rows, so that one program serves an X of any length.
        rows, is_whole = X.take(own.rows, axis=0), is_one_block(group.width)
        # Options that change nothing at this size would still compile another program.
        large = settings.large and dual_blocks(group.width, True) != dual_blocks(group.width)
        while not is_over.is_set():
            outcome = _advance(*shared, rows, own, states, large, exact)
            states, found = jax.tree.map(np.asarray, outcome)
            is_running = states.status == RUNNING
            bar.set_postfix(gap=f"{states.gap[is_running.argmax()]:.1e}", refresh=False)
            bar.update(0 if is_running.any() else len(group.numbers))
            if not is_running.any():
                return Solution(*found)
            exact = not is_whole and bool(states.is_exact[is_running].all())
        return None

    groups = _groups(duals, settings.per_fit)
    with progress_bar("fitting", " duals", show, len(duals.rows)) as bar:
        solutions = map_threads(solve, groups, is_over)

    def joined(*parts: np.ndarray) -> np.ndarray:
        whole = np.zeros(duals.rows.shape[: parts[0].ndim], parts[0].dtype)
        for (numbers, width, _), part in zip(groups, parts, strict=True):
            _cropped(whole, width)[numbers] = part[: len(numbers)]
        return whole

    return jax.tree.map(joined, *solutions)  # type: ignore[no-any-return]


class _Group(NamedTuple):
    """The duals that one call takes on, in buffers for `room` duals of `width` variables."""

    numbers: np.ndarray
    width: int
    room: int


def _groups(duals: Dual, per_fit: int) -> list[_Group]:
    """Small duals get narrower buffers, and so do not pay for the largest. They come last."""
    is_small, groups = duals.size <= _SMALL, []
    for numbers in filter(len, map(np.flatnonzero, (~is_small, is_small))):
        width = duals.rows.shape[1]
        if is_small[numbers[0]]:
            width = min(width, round_up(int(duals.size[numbers].max(initial=1)), _SMALL // 2))
        # Equal groups that divide a fit, and at least two of them, for the cores to share.
        room = -(-per_fit // max(2, -(-per_fit * width // 8192)))
        parts = np.array_split(numbers, -(-len(numbers) // room))
        groups += [_Group(part, width, room) for part in parts]
    return groups


def _cropped(stack: np.ndarray, width: int) -> np.ndarray:
    return stack[:, :width] if stack.ndim == 2 else stack


@compiled
def _advance(
    kernel: Kernel,
    tol: Array,
    allowed: Effort,
    rows: Array,
    duals: Dual,
    states: State,
    large: bool,
    exact: bool,
) -> tuple[State, Solution]:
    """Go on with each dual in turn, until the allowed work is done."""
    kernel = cast(kernel, rows.dtype)

    def step(left: Array, problem: tuple[Array, Dual, State]) -> tuple[Array, Any]:
        X, dual, state = problem
        state, work = advance(
            kernel, X, dual, state, tol, Effort(allowed.steps, left), large, exact
        )
        return left - work, (state, _solution(kernel, X, dual, state))

    return lax.scan(step, allowed.work, (rows, duals, states))[1]  # type: ignore[no-any-return]
