"""A Gaussian process whose noise is part of its kernel, as in scikit-learn."""

import numpy as np
from jaxtyping import Array

from jaxkern.kernels.base import target_variance
from jaxkern.kernels.white import added_variance, has_noise, white_noise
from jaxkern.linalg.programs import Names, Slopes, row_pullback
from jaxkern.models.gaussian_process import GaussianProcess
from jaxkern.models.held_out import in_kernel, of_kernel
from jaxkern.params import Range
from jaxkern.runtime.precision import Numbers
from jaxkern.solvers.least_squares import LeastSquares


class WhiteProcess(GaussianProcess):
    """A Gaussian process whose kernel's `White` parts are noise."""

    def row_noise(self, X: Array) -> Array:
        return super().row_noise(X) + white_noise(self.kernel, X)

    def _own_slopes(
        self, problem: LeastSquares, of_alpha: np.ndarray, of_Y: np.ndarray, names: Names
    ) -> Slopes:
        slopes = super()._own_slopes(problem, of_alpha, of_Y, names)
        if not has_noise(self.kernel):
            return slopes
        of_noise = (of_alpha / self.amplitude).astype(problem.X.dtype)
        found = row_pullback(added_variance, self.kernel, in_kernel(names), problem.X, of_noise)
        return slopes | of_kernel(found)

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        """Its mean stays at zero, so the amplitude must account for an offset of y too."""
        ranges = super().ranges(X, y, weight, ard=ard)
        start, low, high = ranges["amplitude"]
        ratio = max(float(np.mean(y**2)) / target_variance(y), 1)
        return ranges | {"amplitude": Range(start * ratio, low, high * ratio)}
