"""See core objects, tuning results, estimators, pipelines and searches in one way."""

from typing import Any

import numpy as np

from jaxkern.kernels import Kernel
from jaxkern.models import Expansion
from jaxkern.selection.tuning import TuningResult


def unwrapped(subject: Any) -> Any:
    """The fit that a search or a tuning result found, or else the subject itself."""
    if isinstance(subject, TuningResult):
        return subject.fitted
    return getattr(subject, "best_estimator_", subject)


def last_step(subject: Any) -> Any:
    """The kernel model at the end of any wrappers."""
    subject = unwrapped(subject)
    inner = (
        subject[-1]
        if hasattr(subject, "steps") and is_estimator(subject)
        else getattr(subject, "regressor_", None)
    )
    return subject if inner is None else last_step(inner)


def is_estimator(subject: Any) -> bool:
    return hasattr(subject, "get_params")


def transformed(subject: Any, X: Any) -> np.ndarray:
    """X as the kernel sees it, after the steps of a fitted pipeline."""
    subject = unwrapped(subject)
    if hasattr(subject, "regressor_"):
        return transformed(subject.regressor_, X)
    if is_estimator(subject) and hasattr(subject, "steps"):
        return transformed(subject[-1], subject[:-1].transform(X) if len(subject) > 1 else X)
    X = np.asarray(X.toarray() if hasattr(X, "toarray") else X, float)
    return X.reshape(len(X), -1)


def kernel_of(subject: Any, X: np.ndarray) -> Kernel:
    """The subject's kernel. An estimator that is not fitted finds its default gamma from X."""
    kernel = step = last_step(subject)
    if not isinstance(step, Kernel):
        kernel = step._current_kernel(X) if is_estimator(step) else getattr(step, "kernel", None)
    if not isinstance(kernel, Kernel):
        raise TypeError(f"{subject!r} has no kernel that jaxkern evaluates.")
    return kernel


def like(X: Any, rows: np.ndarray) -> Any:
    """New rows in the form of X, so that an estimator sees the column names that it knows."""
    return type(X)(rows, columns=X.columns) if hasattr(X, "columns") else rows


def predictor(subject: Any) -> Any:
    """What has the subject's `predict`."""
    return subject.fitted if isinstance(subject, TuningResult) else subject


def core_problem(subject: Any, X: Any, y: Any) -> tuple[Any, Any, Any, Any]:
    """A core model with the subject's hyperparameters, and the X, y and weights that it takes."""
    if isinstance(subject, Expansion):
        raise TypeError("A fit cannot be refitted. Pass its model, or a tuning result.")
    if not is_estimator(subject):
        return subject.model if isinstance(subject, TuningResult) else subject, X, y, None
    step, subject, weight = last_step(subject), unwrapped(subject), None
    if not hasattr(step, "_core"):
        raise TypeError(f"This plot needs a kernel ridge or an SVM, not {step!r}.")
    if hasattr(subject, "transformer_"):
        y = subject.transformer_.transform(np.reshape(y, (len(y), -1))).reshape(np.shape(y))
    if hasattr(step, "_targets"):
        classes, labels = np.unique(y := np.ravel(y), return_inverse=True)
        y, weight = step._targets(labels, len(classes)), step._class_weights(y, classes)[labels]
    model, rows = step._core(transformed(subject, X))
    return model, rows, np.asarray(y, float), weight
