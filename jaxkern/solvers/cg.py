"""The iterative solver."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jaxkern.kernels import Kernel
from jaxkern.linalg.iterative import conjugate_gradients
from jaxkern.linalg.preconditioner import Preconditioner
from jaxkern.linalg.refinement import implicit
from jaxkern.linalg.regularised import System
from jaxkern.runtime.backend import is_on_host
from jaxkern.runtime.hardware import require_memory, size_class
from jaxkern.runtime.precision import Array, is_tracing, without_derivatives
from jaxkern.runtime.progress import progress_bar
from jaxkern.solvers.base import ExactSolver, require_count
from jaxkern.status import MAX_ROUNDING_ERROR, Info, SolveError, unless_failed

T = TypeVar("T")


class CG(ExactSolver):
    """The exact solver for many rows: conjugate gradients, with no stored Gram matrix.

    Args:
        tol: The relative residual to reach. By default 1e-8, or 1e-4 in float32.
        max_steps: Each step evaluates the kernel on every pair of rows.
        rank: Of the Nyström preconditioner, which takes about 60 rank² bytes while it is built.
            By default 20 √n, and at most 4,096.
        progress: Whether to show a bar. By default, on long solves in a terminal or notebook.
    """

    tol: float | None = eqx.field(default=None, static=True)
    max_steps: int = eqx.field(default=2000, static=True)
    rank: int | None = eqx.field(default=None, static=True)
    progress: bool | None = eqx.field(default=None, static=True)

    query_rows: ClassVar[int] = 64

    def __check_init__(self) -> None:
        if self.tol is not None and not 0 < self.tol < 1:
            raise ValueError(f"tol must be between 0 and 1, not {self.tol}.")
        require_count("max_steps", self.max_steps)
        require_count("rank", 1 if self.rank is None else self.rank)

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """On a device, a direct call compiles only each step, so that it can show progress."""
        is_direct_on_device = not (is_tracing() or is_on_host())
        return function(*arguments) if is_direct_on_device else super().run(function, *arguments)

    def factorise(self, system: System, dtype: Any) -> Preconditioner:
        rows = size_class(len(system.X))  # So that the rank is the same on both back ends.
        rank = self.rank or min(4096, int(20 * rows**0.5), -(-rows // 3))
        require_memory(60 * min(rank, rows) ** 2, f"A preconditioner of rank {rank:,}", "Lower it.")
        return Preconditioner.of(without_derivatives(system), rank)

    def kept(self, factor: Preconditioner) -> Preconditioner:
        return factor.padded()

    def solve(self, system: System, factor: Any, B: Float[Array, "n t"]) -> tuple[Array, Info]:
        tol = self.tol or (1e-8 if B.dtype == np.float64 else 1e-4)

        def report(residual: Array) -> None:
            if not is_tracing():
                bar.set_postfix(residual=f"{float(residual):.1e}", refresh=False)
                bar.update()

        def solve(B: Array) -> Any:
            return conjugate_gradients(
                without_derivatives(system), factor, B, tol, self.max_steps, report
            )

        def is_sound(outcome: tuple[Array, Array, Array]) -> Array:
            return outcome[2] <= max(tol, MAX_ROUNDING_ERROR)

        with progress_bar("solving", " steps", False if is_tracing() else self.progress) as bar:
            x, (status, steps, size) = implicit(system.times, solve, B, is_sound)
        return x, Info(status.astype(np.int32), steps.astype(np.int32), size)

    def substitute(self, system: System, factor: Any, B: Float[Array, "n t"]) -> Array:
        solution, info = self.solve(system, factor, B)
        return unless_failed(solution, info.ok)

    def size_of(self, factor: Preconditioner) -> int:
        return len(factor.diagonal)

    def query_failure(self, kernel: Kernel, dtype: Any) -> SolveError:
        return SolveError("CG did not converge on these rows. Raise its tol or max_steps.")
