import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxkern.estimators import GradientSearchCV, KernelRidgeClassifier
from tests.oracles import blobs

NAMES = np.array(["ant", "bee", "cat"])


@pytest.mark.parametrize("classes", [2, 3])
def test_linear_kernel_equals_ridge_classifier(classes):
    (X, labels), params = blobs(60, classes), {"alpha": 2, "class_weight": {"ant": 3}}
    ours = KernelRidgeClassifier(kernel="linear", **params).fit(X, NAMES[labels])
    peer = RidgeClassifier(**params).fit(X, NAMES[labels])
    assert_allclose(ours.decision_function(X), peer.decision_function(X), atol=1e-10)
    assert (ours.predict(X) == peer.predict(X)).all()


@pytest.mark.parametrize("classes", [2, 3])
def test_search_scores_by_exact_leave_one_out(classes):
    X, labels = blobs(60, classes, spread=0.7)
    search = GradientSearchCV(KernelRidgeClassifier(gamma=1e3)).fit(X, NAMES[labels])
    refits = cross_val_score(search.best_estimator_, X, NAMES[labels], cv=LeaveOneOut())
    assert search.best_score_ == pytest.approx(refits.mean()) and refits.mean() > 0.6


def test_search_in_a_pipeline():
    X, labels = blobs(60, 3)
    pipeline, scoring = make_pipeline(StandardScaler(), KernelRidgeClassifier()), "f1_macro"
    search = GradientSearchCV(pipeline, cv=3, scoring=scoring).fit(X, labels)
    refits = cross_val_score(search.best_estimator_, X, labels, cv=3, scoring=scoring)
    assert search.best_score_ == pytest.approx(refits.mean())
