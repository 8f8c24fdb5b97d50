"""A Gaussian process whose noise is part of its kernel, as in scikit-learn."""

import numpy as np
from jaxtyping import Array

from jaxkern.kernels.base import target_variance
from jaxkern.kernels.white import added_variance, has_noise, white_noise
from jaxkern.linalg.programs import Slopes, row_pullback
from jaxkern.models.gaussian_process import GaussianProcess
from jaxkern.params import Range
from jaxkern.runtime.precision import Numbers


class WhiteProcess(GaussianProcess):
    """A Gaussian process whose kernel's `White` parts are noise."""

    def row_noise(self, X: Array) -> Array:
        return super().row_noise(X) + white_noise(self.kernel, X)

    def _noise_slopes(self, X: np.ndarray, of_rows: np.ndarray) -> Slopes:
        white = (
            row_pullback(added_variance, self.kernel, X, of_rows) if has_noise(self.kernel) else {}
        )
        return super()._noise_slopes(X, of_rows) | {f"kernel__{n}": v for n, v in white.items()}

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        """Its mean stays at zero, so the amplitude must account for an offset of y too."""
        ranges = super().ranges(X, y, weight, ard=ard)
        start, low, high = ranges["amplitude"]
        ratio = max(float(np.mean(y**2)) / target_variance(y), 1)
        return ranges | {"amplitude": Range(start * ratio, low, high * ratio)}
