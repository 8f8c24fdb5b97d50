"""How many points to score after descent, which depends on how well its loss tracks the scorer."""

import math

import numpy as np

from jaxkern.selection.direct import Estimate

# The relative standard error that earns one further point at `_REFERENCE_ROWS`. Points on fewer
# rows are cheaper, and so there are more of them, in proportion.
_STEPWISE, _SMOOTH, _REFERENCE_ROWS = 0.005, 0.03, 1000
# For the scorers that the loss tracks. Any other is searched without a limit.
_RESOLUTIONS = {
    "accuracy": _STEPWISE,
    "roc_auc": _STEPWISE,
    "r2": _SMOOTH,
    "neg_log_loss": _SMOOTH,
    "neg_brier_score": _SMOOTH,
    "neg_mean_squared_error": _SMOOTH,
    "neg_root_mean_squared_error": _SMOOTH / 2,
    "neg_mean_absolute_error": _SMOOTH / 2,
    "neg_mean_absolute_percentage_error": _SMOOTH / 2,
}
# These depend on where the threshold falls, which the loss ignores. From this score, it falls well.
_THRESHOLDED = "average_precision", "balanced_accuracy", "f1", "f1_macro", "f1_weighted"
_GOOD = 0.85
# Where both the model and the scorer are smooth, descent seldom stops short.
_TRUST_WITHOUT_KINKS = 3
# A smaller budget is not spent: it would not get round one cell of the lattice.
_FEWEST_POINTS = 4
# A stepwise score that is equal at so many of descent's points has shown nothing, unless there is
# too little left to gain.
_FLAT_POINTS, _NEARLY_PERFECT = 3, 0.99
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


def budget(
    scorer: str, descended: list[Estimate], rows: int, is_pooled: bool, has_kinks: bool
) -> float:
    """The most further points for the scorer of this name, given its scores during descent."""
    scored = [found for found in descended if not math.isnan(found.score)]
    if not scored:
        return math.inf
    score, noise = max(scored)
    resolution = (
        _STEPWISE if scorer in _THRESHOLDED and score >= _GOOD else _RESOLUTIONS.get(scorer)
    )
    if resolution is None:
        return math.inf
    if resolution == _STEPWISE:
        is_flat = len(scored) >= _FLAT_POINTS and min(scored).score == score
        if is_flat and score < _NEARLY_PERFECT:
            return math.inf
        # Stratified folds can agree by chance, but a share of rows is at least this uncertain.
        binomial = math.sqrt(max(score * (1 - score), 0) / rows)
        noise = binomial if is_pooled else max(noise, binomial)
    elif is_pooled:  # With no folds to average, the loss is the score.
        return 0
    elif scorer.startswith("neg_"):
        # Outliers spread an error over the folds alike at every point, and hide no better one.
        noise = min(noise, abs(score) * math.sqrt(2 / rows))
    if resolution != _STEPWISE and not has_kinks:
        resolution *= _TRUST_WITHOUT_KINKS
    if not (noise and score):
        return math.inf if noise else 0
    points = (noise / (resolution * score)) ** 2 * _REFERENCE_ROWS / rows
    return points if points >= _FEWEST_POINTS else 0
