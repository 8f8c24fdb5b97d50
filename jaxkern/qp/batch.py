"""Solve a stack of duals on one data set: from the host, or inside a trace."""

import bisect
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxkern.inputs import pad_rows
from jaxkern.kernels import Kernel
from jaxkern.kernels.programs import is_slow
from jaxkern.params import cast
from jaxkern.qp.derivative import differentiable
from jaxkern.qp.host import HostMatrix
from jaxkern.qp.matrix import Matrix, StoredMatrix, TracedMatrix
from jaxkern.qp.problem import Dual
from jaxkern.qp.solver import Solution, advance
from jaxkern.qp.state import RUNNING, Effort, State
from jaxkern.runtime.backend import is_on_host
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import DualBlocks, dual_blocks, host_dual_blocks, round_up, size_class
from jaxkern.runtime.precision import Numbers, as_numpy, on_device, without_derivatives
from jaxkern.runtime.progress import progress_bar
from jaxkern.runtime.threads import map_threads

T = TypeVar("T")

# About half a second, after which the host can show progress and notice Ctrl-C.
_WORK_PER_CALL = 5e8
# This many small duals lose less time in large buffers than their own programs take to compile.
_WORTH_A_PROGRAM = 64


class Settings(NamedTuple):
    """How to solve.

    Attributes:
        large: Whether a trace should use the working set that suits many free variables.
        per_fit: How many duals one fit has. Folds then share its compiled code.
    """

    tol: float
    max_steps: int | None
    large: bool
    per_fit: int


def step_limit(duals: Dual, max_steps: int | None) -> np.int32:
    """A limit that no well-scaled problem comes near, unless the caller has one."""
    default = max(5_000_000, 10_000 * duals.rows.shape[-1])
    return np.int32(min(default if max_steps is None else max_steps, 2**31 - 2**16))


def solve_traced(kernel: Kernel, X: Array, duals: Dual, settings: Settings) -> Solution:
    """Solutions without derivatives, one dual after another."""
    allowed = Effort(step_limit(duals, settings.max_steps), X.dtype.type(np.inf))
    kernel, X, duals = without_derivatives((kernel, X, duals))
    tol = X.dtype.type(settings.tol)
    return _advance_each(kernel, X, duals, State.first(duals), tol, allowed, settings.large)[1]


def _advance_each(
    kernel: Kernel, X: Array, duals: Dual, states: State, tol: Numbers, allowed: Effort, large: bool
) -> tuple[State, Solution]:
    """Go on with each dual in turn, until the allowed work is done."""
    kernel, X, width = cast(kernel, X.dtype), jnp.asarray(X), duals.rows.shape[1]
    blocks = dual_blocks(width, large)
    shared = TracedMatrix(kernel, X, blocks) if width > blocks.working_set else None

    def step(left: Array, problem: tuple[Dual, State]) -> tuple[Array, Any]:
        dual, state = _part(problem, None)
        matrix: Matrix = shared or StoredMatrix(kernel, X[dual.rows[0]])
        if not shared:
            dual = dual._replace(rows=np.arange(width, dtype=np.int32)[None])
        state = advance(matrix, dual, state, tol, Effort(allowed.steps, left))
        return left - state.work[0], _part((state, Solution.of(matrix, dual, state)), 0)

    return lax.scan(step, allowed.work, (duals, states))[1]  # type: ignore[no-any-return]


def with_derivatives(kernel: Kernel, X: Array, duals: Dual, solutions: Solution) -> Solution:
    """The solutions as functions of the kernel, X and the duals."""

    @jax.checkpoint
    def attach(solved: tuple[Dual, Solution]) -> Solution:
        dual, found = solved
        a, b, objective, is_support = differentiable(
            kernel, X, dual, found.a, found.f, found.intercept
        )
        return found._replace(a=a, intercept=b, objective=objective, is_support=is_support)

    return lax.map(attach, (duals, solutions))


class _Report(NamedTuple):
    """The numbers and the solutions of duals that have just ended, and the gap of the others."""

    ended: np.ndarray
    solutions: Solution | None
    gap: float


_Job: TypeAlias = Callable[[Numbers, Effort], Iterator[_Report]]
"""Solves a group of duals to a tolerance, and reports each time the allowed work is done."""


def solve_on_host(
    kernel: Kernel, X: Numbers, duals: Dual, settings: Settings, show: bool | None = False
) -> Solution:
    """Solutions as NumPy arrays, from bounded calls that run on every core."""
    allowed = Effort(step_limit(duals, settings.max_steps), X.dtype.type(_WORK_PER_CALL))
    tol, is_over = X.dtype.type(settings.tol), threading.Event()
    reports: list[_Report] = []

    def run(job: _Job) -> None:
        with np.errstate(all="ignore"):  # As in JAX, a failure travels as NaN.
            for report in job(tol, allowed):
                if len(report.ended):
                    reports.append(report)
                bar.set_postfix(gap=f"{report.gap:.1e}", refresh=False)
                bar.update(len(report.ended))
                if is_over.is_set():
                    return

    with progress_bar("fitting", " duals", show, len(duals.rows)) as bar, np.errstate(all="ignore"):
        jobs = (_cpu_jobs if is_on_host() else _device_jobs)(kernel, X, duals, settings)
        map_threads(run, jobs, is_over)

    def joined(*parts: np.ndarray) -> np.ndarray:
        whole = np.zeros(duals.rows.shape[: parts[0].ndim], parts[0].dtype)
        for report, part in zip(reports, parts, strict=True):
            _cropped(whole, part.shape[-1])[report.ended] = part
        return whole

    return jax.tree.map(joined, *(report.solutions for report in reports))  # type: ignore[no-any-return]


def _cpu_jobs(kernel: Kernel, X: np.ndarray, duals: Dual, settings: Settings) -> list[_Job]:
    """Jobs for groups of duals of similar size, each of which NumPy treats as one array."""
    X, duals = _on_used_rows(np.ascontiguousarray(X), duals)

    def solve(
        matrix: Matrix, numbers: np.ndarray, tol: Numbers, allowed: Effort
    ) -> Iterator[_Report]:
        width = int(duals.size[numbers].max(initial=1))
        own = Dual(*(_cropped(part, width)[numbers] for part in duals))
        state = State.first(own)
        while True:
            state = advance(matrix, own, state, tol, allowed)
            runs = state.status == RUNNING
            if not runs.any():
                break
            found = None if runs.all() else Solution.of(matrix, *_part((own, state), ~runs))
            yield _Report(numbers[~runs], found, state.gap[runs].max())
            numbers, own, state = _part((numbers, own, state), runs)
        yield _Report(numbers, Solution.of(matrix, own, state), state.gap.max())

    jobs: list[_Job] = []
    blocks_for = functools.partial(
        host_dual_blocks, duals=settings.per_fit, is_slow=is_slow(kernel, X)
    )
    for numbers in _size_classes(duals.size, blocks_for):
        sizes = duals.size[numbers]
        blocks = blocks_for(int(sizes[0]))
        matrix = HostMatrix(kernel, X, blocks, longest=sizes[0])
        jobs += [functools.partial(solve, matrix, numbers[part]) for part in _groups(sizes, blocks)]
    return jobs


def _on_used_rows(X: np.ndarray, duals: Dual) -> tuple[np.ndarray, Dual]:
    """The same problems without the other rows of X, which would be prepared in vain."""
    is_used = np.zeros(len(X), bool)
    is_used[duals.rows] = True
    if is_used.all():
        return X, duals
    return X[is_used], duals._replace(rows=is_used.cumsum(dtype=np.int32)[duals.rows] - 1)


def _size_classes(sizes: np.ndarray, blocks_for: Callable[[int], DualBlocks]) -> list[np.ndarray]:
    """The duals' numbers, the largest first. A few small ones use the large ones' programs."""
    numbers = np.argsort(-sizes, kind="stable")
    first_small = bisect.bisect_left(
        sizes[numbers], True, key=lambda size: blocks_for(int(size)) == blocks_for(1)
    )
    is_mixed = 0 < first_small < len(sizes) - _WORTH_A_PROGRAM
    return np.split(numbers, [first_small]) if is_mixed else [numbers]


def _groups(sizes: np.ndarray, blocks: DualBlocks) -> list[np.ndarray]:
    """Runs of falling sizes that fit in the buffers, in pairs for the cores to share."""
    left, groups = np.arange(len(sizes)), []
    while len(left):
        longest = max(int(sizes[left[0]]), 1)
        # Small duals pay neither for the width of large ones nor for their method.
        floor = 0 if longest <= blocks.working_set else max(longest // 2, blocks.working_set + 1)
        similar, left = np.split(left, [np.count_nonzero(sizes[left] >= floor)])
        room = blocks.rows // round_up(longest, blocks.long_side)
        count = round_up(-(-len(similar) // room), 2)
        groups += np.array_split(similar, min(count, len(similar)))
    return groups


def _device_jobs(kernel: Kernel, X: np.ndarray, duals: Dual, settings: Settings) -> list[_Job]:
    """Jobs for an accelerator or a mesh, where the whole solver is one program."""
    kernel, X = on_device((kernel, pad_rows(X, size_class(len(X)))))

    def solve(numbers: np.ndarray, tol: Numbers, allowed: Effort) -> Iterator[_Report]:
        own = _part(duals, numbers)
        state = State.first(own)
        while True:
            outcome = _advance_compiled(kernel, X, own, state, tol, allowed, settings.large)
            state, found = jax.tree.map(as_numpy, outcome)
            runs = state.status == RUNNING
            if not runs.any():
                break
            yield _Report(numbers[:0], None, state.gap[runs.argmax()])
        yield _Report(numbers, found, state.gap.max())

    numbers = np.arange(len(duals.rows))
    fits = np.split(numbers, numbers[settings.per_fit :: settings.per_fit])
    return [functools.partial(solve, fit) for fit in fits]


_advance_compiled = compiled(_advance_each)


def _part(stacks: T, index: Any) -> T:
    return jax.tree.map(operator.itemgetter(index), stacks)  # type: ignore[no-any-return]


def _cropped(stack: np.ndarray, width: int) -> np.ndarray:
    return stack[:, :width] if stack.ndim == 2 else stack
