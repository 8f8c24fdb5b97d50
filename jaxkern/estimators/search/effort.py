"""How many points to score after descent, which depends on how well its loss tracks the scorer."""

import math

import numpy as np

from jaxkern.selection.direct import Estimate

STEPWISE, SMOOTH = 0.005, 0.03
"""The relative standard error that earns one further point at `REFERENCE_ROWS`."""
RESOLUTIONS = {
    "accuracy": STEPWISE,
    "roc_auc": STEPWISE,
    "r2": SMOOTH,
    "neg_mean_squared_error": SMOOTH,
    "neg_root_mean_squared_error": SMOOTH / 2,
    "neg_mean_absolute_error": SMOOTH / 2,
    "neg_mean_absolute_percentage_error": SMOOTH / 2,
}
"""For the scorers that the loss tracks. Any other is searched without a limit."""
REFERENCE_ROWS = 1000
"""Points on fewer rows are cheaper, and so there are more of them, in proportion."""
FEWEST_POINTS = 3
"""A smaller budget is not spent: it would not get round one cell of the lattice."""
FLAT_POINTS = 3
"""A stepwise score that is equal at all of descent's points, and so many, has shown nothing."""
NEARLY_PERFECT = 0.99
"""A stepwise score from which there is too little to gain by leaving a plateau."""
# Fewer folds than this say little about their own spread.
_FEWEST_FOLDS = 3


def estimate(scores: np.ndarray, tested: int) -> Estimate:
    """The mean of the folds' scores on so many rows in all, and its standard error."""
    if not np.isfinite(scores).all():
        return Estimate(math.nan)
    mean = float(scores.mean())
    if len(scores) < _FEWEST_FOLDS:
        return Estimate(mean, abs(mean) / math.sqrt(tested))
    return Estimate(mean, float(scores.std(ddof=1)) / math.sqrt(len(scores)))


def budget(scorer: str, descended: list[Estimate], rows: int, is_pooled: bool) -> float:
    """The most further points for the scorer of this name, given its scores during descent."""
    scored = [found for found in descended if not math.isnan(found.score)]
    if scorer not in RESOLUTIONS or not scored:
        return math.inf
    (score, noise), resolution = max(scored), RESOLUTIONS[scorer]
    if resolution == STEPWISE:
        is_flat = len(scored) >= FLAT_POINTS and min(scored).score == score
        if is_flat and score < NEARLY_PERFECT:
            return math.inf
        # Stratified folds can agree by chance, but a share of rows is at least this uncertain.
        binomial = math.sqrt(max(score * (1 - score), 0) / rows)
        noise = binomial if is_pooled else max(noise, binomial)
    elif is_pooled:  # With no folds to average, the loss is the score.
        return 0
    elif scorer.startswith("neg_"):
        # Outliers spread an error over the folds alike at every point, and hide no better one.
        noise = min(noise, abs(score) * math.sqrt(2 / rows))
    if not (noise and score):
        return math.inf if noise else 0
    points = (noise / (resolution * score)) ** 2 * REFERENCE_ROWS / rows
    return points if points >= FEWEST_POINTS else 0
