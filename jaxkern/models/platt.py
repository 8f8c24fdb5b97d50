"""Platt's scaling with one sigmoid for all classes, so that it keeps their order."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, log_softmax

# For scores of unit spread. Those that show no signal still keep their order.
_SLOPES = 1e-3, 100
# Far below zero, the offset no longer matters. A prior this wide keeps it from drifting there.
_OFFSET_DEVIATION = 10


class Sigmoid(NamedTuple):
    """Probabilities in proportion to ``σ(slope score + offset)``, for a score of each class."""

    slope: float
    offset: float

    @classmethod
    def fitted(cls, labels: np.ndarray, scores: np.ndarray, weight: np.ndarray) -> "Sigmoid":
        """With the least log loss on held-out scores. Two classes' are opposite, with no offset."""
        (rows, classes), share = scores.shape, weight[:, None] / weight.sum()
        centre = (share * scores).sum(1).sum() / classes
        spread = np.sqrt((share * (scores - centre) ** 2).sum() / classes) or 1
        standard = (scores - centre) / spread
        # As Platt did, doubting each label a little keeps the slope finite.
        doubt, precision = 1 / (rows + 2), 1 / (rows * _OFFSET_DEVIATION**2)
        targets = np.where(labels[:, None] == np.arange(classes), 1 - doubt, doubt / (classes - 1))

        def loss(at: np.ndarray) -> tuple[float, np.ndarray]:
            slope, offset = at
            found = cls(slope, offset).log_probabilities(standard)
            of_logits = share * (np.exp(found) - targets) * expit(-slope * standard - offset)
            gradient = [(of_logits * standard).sum(), of_logits.sum() + precision * offset]
            return precision * offset**2 / 2 - (share * targets * found).sum(), np.array(gradient)

        bounds = _SLOPES, (0, 0) if classes == 2 else (None, None)
        start, options = [1, -np.log(classes - 1)], {"ftol": 0, "gtol": 1e-10}
        slope, offset = minimize(loss, start, jac=True, bounds=bounds, options=options).x
        return cls(float(slope / spread), float(offset - slope * centre / spread))

    def log_probabilities(self, scores: np.ndarray) -> np.ndarray:
        return np.asarray(log_softmax(log_expit(self.slope * scores + self.offset), axis=1))
