"""The exact solvers of ``(K + diag(noise)) x = b``, and the choice between them."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.kernels import Kernel
from jaxkern.linalg.iterative import conjugate_gradients
from jaxkern.linalg.preconditioner import Preconditioner
from jaxkern.linalg.regularised import System, implicit
from jaxkern.linalg.tiles import Tiles
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import memory_limit, require_memory
from jaxkern.runtime.precision import Numbers, is_tracing, without_derivatives
from jaxkern.runtime.printing import Readable
from jaxkern.runtime.progress import progress_bar
from jaxkern.status import (
    MAX_ROUNDING_ERROR,
    ConvergenceWarning,
    Info,
    KernelOverflowError,
    SolveError,
    Status,
)

T = TypeVar("T")

# A dense fit holds this many n × n matrices, and is chosen if they leave a third of the memory.
_FIT_MATRICES, _MEMORY_SHARE = 0.6, 2 / 3


class Cholesky(Readable):
    """The dense, exact solver: n³/3 flops, and half of the n × n matrix in memory."""

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that uses this solver."""
        return _jitted(function)(*arguments)

    def factorise(self, system: System, dtype: Any) -> Tiles:
        return system.factorise(dtype)

    def solve(self, system: System, factor: Any, B: Float[Array, "n t"]) -> tuple[Array, Info]:
        return system.solve(factor, B)


class CG(Readable):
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

    def __check_init__(self) -> None:
        if self.tol is not None and not 0 < self.tol < 1:
            raise ValueError(f"tol must be between 0 and 1, not {self.tol}.")
        require_count("max_steps", self.max_steps)
        require_count("rank", 1 if self.rank is None else self.rank)

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that uses this solver, uncompiled if the host can drive the steps."""
        return (_jitted(function) if is_tracing() else function)(*arguments)

    def factorise(self, system: System, dtype: Any) -> Preconditioner:
        rows = len(system.X)
        rank = self.rank or min(4096, int(20 * rows**0.5), -(-rows // 3))
        require_memory(60 * min(rank, rows) ** 2, f"A preconditioner of rank {rank:,}", "Lower it.")
        return Preconditioner.of(without_derivatives(system), rank)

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
            x, (status, steps, size) = (
                implicit(system.times, solve, B, is_sound) if is_tracing() else solve(B)
            )
        return x, Info(status.astype(jnp.int32), steps.astype(jnp.int32), size)


_jitted: Any = functools.cache(compiled)


def require_count(name: str, value: Any) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}.")


def require_matrices(count: float, X: Numbers, cure: str) -> None:
    needed = count * len(X) ** 2 * X.dtype.itemsize
    require_memory(needed, f"A dense solve on {len(X):,} rows", cure)


def exact_solver(solver: Cholesky | CG | None, X: Numbers) -> Cholesky | CG:
    """The given solver if it fits in memory, or for None the fastest that does."""
    if solver is None:
        needed = _FIT_MATRICES * len(X) ** 2 * X.dtype.itemsize
        return Cholesky() if needed <= _MEMORY_SHARE * memory_limit() else CG()
    if isinstance(solver, Cholesky):
        require_matrices(_FIT_MATRICES, X, "Use solver=CG(), or for ridge Nystrom(n_centers).")
    return solver


def least_noise(X: np.ndarray) -> float:
    """The smallest regulariser that a search tries, for a kernel of unit size."""
    return float(max(1e-10, 300 * np.finfo(X.dtype).eps * len(X) ** 0.5))


def warn_if_unfinished(info: Info, stacklevel: int) -> None:
    if not info.ok:
        cause = "stalled" if info.status == Status.STALLED else "reached max_steps"
        warnings.warn(
            f"CG {cause} at a relative residual of {info.residual:.2g}, after {info.steps} steps. "
            "Regularise more, or raise its rank, tol or max_steps.",
            ConvergenceWarning,
            stacklevel=stacklevel,
        )


def diagnose(
    kernel: Kernel, X: np.ndarray, weight: np.ndarray, name: str, value: float, scale: float = 1.0
) -> SolveError:
    """Explain a failed solve with ``scale K + value I``, from the spectrum on 2,000 rows."""
    kernel.diag(X)  # Raises on overflow.
    rows = np.flatnonzero(weight)[:2000]
    root = np.sqrt(scale * weight[rows], dtype=np.float64)
    spectrum = np.linalg.eigvalsh(np.asarray(kernel(X[rows])) * np.outer(root, root))
    if not np.isfinite(spectrum).all():
        return KernelOverflowError.of(kernel, X.dtype)
    rounding = 10 * np.finfo(X.dtype).eps * np.abs(spectrum).max()
    if spectrum[0] < -max(rounding, value):
        return SolveError(
            f"K + {name} I is not positive definite: the {type(kernel).__name__} kernel has "
            f"eigenvalue {spectrum[0]:.2g} on this data. Use a PSD kernel, or raise {name} above "
            f"{-spectrum[0]:.2g}."
        )
    return SolveError(
        f"K + {name} I is singular, or too ill-conditioned for {X.dtype}: K's eigenvalues reach "
        f"{spectrum[-1]:.2g}, and {name} is {value:.2g}. Duplicate rows, a wide kernel or unscaled "
        f"features cause this. Raise {name}"
        + (", or use float64." if X.dtype == np.float32 else ".")
    )
