"""Why a solve failed or did not finish, and how far a search may push its regulariser."""

import warnings

import numpy as np

from jaxkern.kernels import Kernel
from jaxkern.status import ConvergenceWarning, Info, KernelOverflowError, SolveError, Status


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
