"""Prediction intervals from held-out residuals, scaled to how hard each row is."""

import itertools

import equinox as eqx
import numpy as np

from jaxkern.kernels import Kernel
from jaxkern.kernels.programs import diagonal, gram
from jaxkern.params import hyperparameters
from jaxkern.runtime.printing import Readable

# A row's remoteness is from this many neighbours. Its local error is from about 2 √n.
_NEAREST = 5
_POWERS = np.array(list(itertools.product(np.linspace(0, 1, 9), repeat=2)))
_ENTRIES_PER_BLOCK = 2**22
# Neither sign of difficulty counts as less than this share of its usual size.
_FLOOR = 0.03
# The kernel, the regulariser and the two powers were chosen on these residuals, so new errors are
# larger. As measured, that is by this many times the tuned numbers per row, up to a limit.
_OPTIMISM, _MOST_OPTIMISM = 1.75, 0.175


class Conformal(Readable):
    """Intervals ``prediction ± q σ(x)``, where q is a quantile of the held-out ``|error| / σ``.

    ``σ = eᵃ dᵇ``, where e is the mean error of a row's neighbours, and d its distance from them,
    both in the kernel's feature space. The powers are the likeliest for Laplace errors.

    Attributes:
        X, errors, weight: The held-out rows, with a column of absolute residuals for each target.
        floors, powers: Of e and d, for each target.
        scores: Each row's error over its σ.
    """

    kernel: Kernel
    X: np.ndarray = eqx.field(repr=False)
    errors: np.ndarray = eqx.field(repr=False)
    weight: np.ndarray = eqx.field(repr=False)
    floors: np.ndarray = eqx.field(repr=False)
    powers: np.ndarray
    scores: np.ndarray = eqx.field(repr=False)

    @classmethod
    def of(
        cls,
        kernel: Kernel,
        X: np.ndarray,
        residuals: np.ndarray,
        weight: np.ndarray,
        folds: np.ndarray,
    ) -> "Conformal":
        """Calibrate, with x64 on.

        Args:
            folds: A label for each row. Those that were held out together are not neighbours.
        """
        errors = abs(residuals.reshape(len(X), -1)).astype(float)
        signs = _difficulty(kernel, X, errors, X, folds)
        floors = _FLOOR * np.median(signs, 0) + 1e-6 * signs.mean(0) + np.finfo(float).tiny ** 0.25
        logs, share = np.log(signs + floors), weight / weight.sum()
        powers = np.array([_likeliest(logs[:, t], errors[:, t], share) for t in range(len(floors))])
        scores = errors / np.exp((logs * powers).sum(-1))
        return cls(kernel, X, errors, weight, floors, powers, scores)

    def half_widths(self, X: np.ndarray, coverage: float) -> np.ndarray:
        """For each row and target, with x64 on. Too few rows for the coverage give infinity."""
        if not 0 < coverage < 1:
            raise ValueError(f"coverage must be between 0 and 1, not {coverage!r}.")
        rows = len(self.X)
        if coverage * (rows + 1) > rows + 1e-9:  # The new row's score may be the largest.
            return np.full((len(X), self.errors.shape[1]), np.inf)
        level = coverage * (rows + 1) / rows
        how = {"axis": 0, "weights": self.weight, "method": "inverted_cdf"}
        quantile = np.quantile(self.scores, min(level, 1), **how)  # type: ignore[call-overload]
        tuned = sum(np.size(found.value) for found in hyperparameters(self.kernel).values()) + 3
        quantile *= 1 + min(_OPTIMISM * tuned / rows, _MOST_OPTIMISM)
        signs = _difficulty(self.kernel, self.X, self.errors, X, None)
        return quantile * ((signs + self.floors) ** self.powers).prod(-1)  # type: ignore[no-any-return]


def _likeliest(logs: np.ndarray, errors: np.ndarray, share: np.ndarray) -> np.ndarray:
    log_scales = logs @ _POWERS.T
    mean_scores = (share * errors) @ np.exp(-log_scales) + np.finfo(float).tiny
    return _POWERS[(np.log(mean_scores) + share @ log_scales).argmin()]  # type: ignore[no-any-return]


def _difficulty(
    kernel: Kernel, X: np.ndarray, errors: np.ndarray, queries: np.ndarray, folds: np.ndarray | None
) -> np.ndarray:
    """For each query and target, e and d. With `folds`, the queries are the rows of X."""
    others = len(X) - (0 if folds is None else np.bincount(folds).max())
    if not others:  # A single fold has only its own rows to learn from.
        folds, others = (np.arange(len(X)), len(X) - 1) if len(X) > 1 else (None, 1)
    count = int(min(others, 2 * len(X) ** 0.5))
    norms, size, parts = diagonal(kernel, X), max(1, _ENTRIES_PER_BLOCK // len(X)), []
    for start in range(0, len(queries), size):
        block = queries[start : start + size]
        distances = gram(kernel, block, X)
        distances *= -2
        distances += norms
        if folds is not None:
            distances[folds[start : start + size, None] == folds] = np.inf
        nearest = np.argpartition(distances, count - 1, 1)[:, :count]
        squares = np.sort(np.take_along_axis(distances, nearest, 1), 1)[:, :_NEAREST].mean(1)
        remoteness = np.sqrt(np.maximum(squares + diagonal(kernel, block), 0))
        parts.append(np.broadcast_arrays(errors[nearest].mean(1), remoteness[:, None]))
    return np.concatenate([np.stack(part, -1) for part in parts])
