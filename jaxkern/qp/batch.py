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
from jaxkern.linalg.products import cancellation
from jaxkern.linalg.tiles import gram_tiles, untile
from jaxkern.precision import Numbers
from jaxkern.progress import progress_bar
from jaxkern.qp.derivative import differentiable
from jaxkern.qp.problem import Dual
from jaxkern.qp.solver import RUNNING, State, advance
from jaxkern.qp.working_set import Effort
from jaxkern.status import Info

# About half a second, after which the host can show progress and notice Ctrl-C.
_WORK_PER_CALL = 5e8


class Settings(NamedTuple):
    """How to solve. `large` asks for the working set that suits many free variables."""

    tol: float
    max_steps: int | None
    large: bool


class Solution(NamedTuple):
    """The outcome of each dual. `matters` marks variables that are not zero or may leave it."""

    a: Numbers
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
    return Solution(a, a != 0, intercept, dual.objective(a, f), magnified, info)


def step_limit(duals: Dual, max_steps: int | None) -> np.int32:
    """A limit that no well-scaled problem comes near, unless the caller has one."""
    default = max(5_000_000, 10_000 * duals.rows.shape[-1])
    return np.int32(min(default if max_steps is None else max_steps, 2**31 - 2**16))


@eqx.filter_jit
def stored(kernel: Kernel, X: Numbers) -> Kernel:
    """The matrix on X, computed once. The number of rows must be a size class."""
    return Precomputed(lax.stop_gradient(untile(gram_tiles(cast(kernel, X.dtype).gram, X))))


def solve_traced(
    kernel: Kernel,
    X: Array,
    duals: Dual,
    settings: Settings,
    source: tuple[Kernel, Array],
) -> Solution:
    """Differentiable solutions. The iteration reads the matrix from `source`."""
    allowed = Effort(
        jnp.asarray(step_limit(duals, settings.max_steps)), jnp.array(jnp.inf, X.dtype)
    )
    matrix, rows = jax.tree.map(lambda x: lax.stop_gradient(x) if eqx.is_array(x) else x, source)

    def solve(dual: Dual) -> tuple[Solution, Array]:
        tol = jnp.asarray(settings.tol, X.dtype)
        state = advance(matrix, rows, dual, State.first(dual), tol, allowed, settings.large)
        return _solution(matrix, rows, dual, state), state.f

    @jax.checkpoint
    def attach(solved: tuple[Dual, Solution, Array]) -> Solution:
        dual, found, f = solved
        a, b, objective, matters = differentiable(kernel, X, dual, found.a, f, found.intercept)
        return found._replace(a=a, intercept=b, objective=objective, matters=matters)

    return lax.map(attach, (duals, *lax.map(solve, lax.stop_gradient(duals))))


def solve_on_host(
    kernel: Kernel, X: Numbers, duals: Dual, settings: Settings, show: bool | None
) -> Solution:
    """Solutions as NumPy arrays, from bounded calls that run on every core."""
    make_room_for_code()
    arrays, rest = eqx.partition(kernel, eqx.is_array)
    leaves, structure = jax.tree.flatten(rest)
    allowed = Effort(step_limit(duals, settings.max_steps), X.dtype.type(_WORK_PER_CALL))
    count, is_over = len(duals.rows), threading.Event()
    blank = State.first(Dual(*(part[0] for part in duals)))
    *shared, blank = jax.device_put((arrays, X, X.dtype.type(settings.tol), allowed, duals, blank))

    def solve(index: int) -> Solution | None:
        state, exact = blank, False
        with jax.enable_x64(True):
            while not is_over.is_set():
                call = np.array([index, state is blank], np.int32)
                state, solution = _advance(
                    (structure, tuple(leaves)), (settings.large, exact), *shared, call, state
                )
                exact = bool(np.asarray(state.strikes))
                solution = jax.tree.map(np.asarray, solution)
                bar.set_postfix(gap=f"{solution.info.gap:.1e}", refresh=False)
                bar.update(int(solution.info.status != RUNNING))
                if solution.info.status != RUNNING:
                    return Solution(*solution)
        return None

    with progress_bar("fitting", " duals", show, count) as bar:
        solutions = [solve(0)]  # Alone, so that only one thread compiles.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            try:
                solutions += pool.map(solve, range(1, count))
            finally:
                is_over.set()
    return Solution(*jax.tree.map(lambda *parts: np.stack(parts), *solutions))


# `filter_jit` would sort the arrays from the rest at every call, which many small duals feel.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _advance(
    rest: Any,
    variant: tuple[bool, bool],
    arrays: Kernel,
    X: Array,
    tol: Array,
    allowed: Effort,
    duals: Dual,
    call: Array,
    state: State,
) -> tuple[State, Solution]:
    """Go on with dual number `call[0]`, or start it if `call[1]`. The rest stays on the device."""
    kernel = cast(eqx.combine(arrays, jax.tree.unflatten(*rest)), X.dtype)
    dual = Dual(*(part[call[0]] for part in duals))
    state = jax.tree.map(functools.partial(jnp.where, call[1]), State.first(dual), state)
    state = advance(kernel, X, dual, state, tol, allowed, *variant)
    return state, _solution(kernel, X, dual, state)
