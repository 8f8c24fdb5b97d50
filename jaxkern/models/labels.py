"""Class labels, the pairs that they form, and voting."""

import functools

import numpy as np

from jaxkern.runtime.precision import Numbers, namespace, on_host


def count_classes(y: np.ndarray, number: int | None = None) -> int:
    """How many classes there are, for labels that must be 0 to k - 1, or ±1."""
    labels = np.unique(y)
    require_two_classes(y, np.ones(len(y)))
    is_signed = np.array_equal(labels, [-1, 1])
    number = number or (2 if is_signed else int(labels[-1]) + 1)
    are_codes = labels[0] >= 0 and labels[-1] < number and (labels % 1 == 0).all()
    if not (are_codes or (is_signed and number == 2)):
        raise ValueError(
            f"y must hold the labels 0 to n_classes - 1, or ±1, not {labels[:6]}. "
            "jaxkern.estimators.SVC and the other estimators take any labels."
        )
    return number


def require_two_classes(y: np.ndarray, weight: np.ndarray) -> None:
    if (y[weight > 0] == y[weight.argmax()]).all():
        raise ValueError("y has only one class with positive sample_weight, and needs two.")


def codes(y: Numbers) -> Numbers:
    """Labels as the integers 0 to k - 1."""
    return namespace(y).maximum(y, 0).astype(np.int32)


def are_labels(y: Numbers, classes: int) -> Numbers:
    """What `count_classes` checks, for labels that may be traced."""
    is_signed = (classes == 2) & (abs(y.astype(np.float32)) == 1).all()
    return is_signed | ((y == codes(y)) & (codes(y) < classes)).all()


def labels_like(y: Numbers, classes: int) -> Numbers:
    """The label of each class, in the type and the convention of y."""
    xp, numbers = namespace(y), np.arange(classes, dtype=np.int32)
    return xp.where(numbers == 0, xp.minimum(y.min(), 0), numbers).astype(y.dtype)


def signs(y: Numbers, classes: int) -> Numbers:
    """A row of ±1 for each class against the rest. Of two classes, only the second has one."""
    members = np.arange(1 if classes == 2 else 0, classes, dtype=np.int32)
    return 2 * (codes(y)[None] == members[:, None]).astype(np.int32) - 1


def class_scores(decision: Numbers) -> Numbers:
    """A column for each class, also from one value that is positive for the second of two."""
    return decision if decision.ndim == 2 else namespace(decision).stack([-decision, decision], 1)


def favouring(values: np.ndarray, decision: np.ndarray) -> np.ndarray:
    """Values that rise with the decision, with every tie for the largest broken its way."""
    is_best = class_scores(decision).argmax(1)[:, None] == np.arange(values.shape[1])
    ceiling = np.nextafter(values[is_best], -np.inf)[:, None]
    return np.where(is_best, values, np.minimum(values, ceiling))


def chosen_labels(labels: Numbers, scores: Numbers) -> Numbers:
    """The label with each row's highest score. In a trace, NaN scores give an impossible one."""
    xp = namespace(labels, scores)
    found = xp.asarray(on_host(labels))[scores.argmax(1)]
    if xp is np or found.dtype == bool:
        return found
    marker = np.iinfo(found.dtype).max if np.issubdtype(found.dtype, np.integer) else np.nan
    return xp.where(xp.isnan(scores).any(), xp.array(marker, found.dtype), found)


@functools.lru_cache(maxsize=8)
def sides(classes: int) -> tuple[np.ndarray, np.ndarray]:
    """For each pair, the class of its positive and of its negative values, as in scikit-learn."""
    # JAX would remember how it narrowed a cached 64-bit array, and reuse that under x64.
    first, second = np.array(np.triu_indices(classes, 1), np.int32)
    return (second, first) if classes == 2 else (first, second)


@functools.lru_cache(maxsize=8)
def pairs_of(classes: int) -> tuple[np.ndarray, np.ndarray]:
    """For each class, the pairs that it is in, in the order of its rivals, and its sign there."""
    plus, minus = sides(classes)
    pair, sign = np.zeros((2, classes, classes), np.int32)
    pair[plus, minus] = pair[minus, plus] = np.arange(len(plus))
    sign[plus, minus], sign[minus, plus] = 1, -1
    is_rival = ~np.eye(classes, dtype=bool)
    return pair[is_rival].reshape(classes, -1), sign[is_rival].reshape(classes, -1)


def votes(decision: Numbers, classes: int) -> Numbers:
    """How many of its pairs each class wins on each row. A value of zero goes to the later."""
    pair, sign = pairs_of(classes)
    decision = decision.reshape(len(decision), -1)
    is_positive = decision >= 0 if classes == 2 else decision > 0
    return (is_positive.T[pair] == (sign > 0)[..., None]).sum(1, dtype=np.int32).T


def graded_votes(decision: np.ndarray, classes: int) -> np.ndarray:
    """The votes plus their confidence, squashed so that it can break a tie but not overturn one."""
    pair, sign = pairs_of(classes)
    confidence = (decision[:, pair] * sign).sum(-1)
    # Here, unlike in its plain votes, scikit-learn gives a value of zero to the earlier class.
    won = votes(np.where(decision == 0, 1, decision), classes)
    return np.asarray(won + confidence / (3 * (np.abs(confidence) + 1)))
