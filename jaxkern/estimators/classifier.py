"""What the classifiers share: labels and their weights."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from jaxkern.runtime.hardware import working_dtype


class Classifier(ClassifierMixin):
    """A classifier with `class_weight`, on labels of any type."""

    class_weight: Any
    dtype: Any
    classes_: np.ndarray

    def _validate(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=working_dtype(self.dtype))
        check_classification_targets(y)
        return X, y

    def _encode(self, y: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, ...]:
        """The classes, their factors, and each row's class number and whole weight."""
        classes, labels = np.unique(y, return_inverse=True)
        factors = self._class_weights(y, classes)
        weight = (weight * factors[labels]).astype(weight.dtype)
        if len(np.unique(labels[weight > 0])) < 2:
            raise ValueError(
                "Invalid input - all samples with positive weights belong to the same class. "
                "y needs more than one class."
            )
        return classes, factors, labels, weight

    def _targets(self, labels: np.ndarray, classes: int) -> np.ndarray:
        """What the core model is fitted to, from each row's class number."""
        return labels

    def _class_weights(self, y: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """The factor for each class. One that is absent from y gets 1."""
        factors, is_present = np.ones(len(classes)), np.isin(classes, y)
        if self.class_weight is not None:
            present = classes[is_present]
            factors[is_present] = compute_class_weight(self.class_weight, classes=present, y=y)
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise ValueError(f"class_weight must be finite and not negative: {self.class_weight}.")
        return factors
