import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import LeaveOneOut, StratifiedKFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxkern as jk
from jaxkern.estimators import GradientSearchCV, KernelRidgeClassifier, ridge
from tests.oracles import blobs
from tests.storage.subjects import FRAME, LIKE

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


def columns(decision):
    return decision if decision.ndim == 2 else np.c_[-decision, decision]


@pytest.mark.parametrize("classes", [2, 3])
def test_sigmoid_is_the_best_for_leave_one_out_refits(classes):
    X, labels = blobs(40, classes, spread=0.7)
    peer = RidgeClassifier(2)
    held_out = cross_val_predict(peer, X, labels, cv=LeaveOneOut(), method="decision_function")
    # Each label is doubted a little, as in Platt's scaling.
    is_own, doubt = labels[:, None] == np.arange(classes), 1 / 42
    targets = np.where(is_own, 1 - doubt, doubt / (classes - 1))

    def probabilities(at, decision):
        against_rest = expit(
            at[0] * (columns(decision) - columns(held_out).mean()) + at[1] * (classes > 2)
        )
        return against_rest / against_rest.sum(1, keepdims=True)

    def loss(at):
        return at[1] ** 2 / 200 - (targets * np.log(probabilities(at, held_out))).sum()

    best = minimize(loss, [1, 0], method="Nelder-Mead", tol=1e-9).x
    expected = probabilities(best, peer.fit(X, labels).decision_function(X))
    ours = KernelRidgeClassifier(2, kernel="linear").fit(X, labels)
    assert_allclose(ours.predict_proba(X), expected, atol=1e-6)
    assert_allclose(ours.predict_log_proba(X), np.log(expected), atol=1e-5)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("params", [{}, {"alpha": 1e18}, {"gamma": 1e6, "fit_intercept": False}])
def test_probabilities_agree_with_predict_even_without_signal(classes, params):
    rng = np.random.default_rng(0)
    X, Z = rng.normal(size=(2, 60, 3))
    model = KernelRidgeClassifier(**params).fit(X, NAMES[np.arange(60) % classes])
    for values in (model.predict_log_proba(Z), probabilities := model.predict_proba(Z)):
        assert_array_equal(model.classes_[values.argmax(1)], model.predict(Z))
    assert_allclose(probabilities.sum(1), 1)
    assert probabilities.max(1).mean() < 0.7


def test_every_form_of_the_data_gives_the_same_probabilities():
    X, labels = blobs(60, 3, spread=0.7)
    weight = np.random.default_rng(0).integers(0, 3, 60)
    model, K = KernelRidgeClassifier(gamma=0.3), np.asarray(jk.RBF(0.3)(X))
    expected = model.fit(X, labels, weight).predict_proba(X)
    wide = sparse.csr_array(np.pad(X, ((0, 0), (0, 600))))
    found = [
        model.fit(X.repeat(weight, 0), labels.repeat(weight)).predict_proba(X),
        model.fit(wide, labels, weight).predict_proba(wide),
        KernelRidgeClassifier(kernel="precomputed").fit(K, labels, weight).predict_proba(K),
        KernelRidgeClassifier([1, 1 + 1e-9, 1], gamma=0.3).fit(X, labels, weight).predict_proba(X),
        model.set_params(solver=jk.Nystrom(centers=X)).fit(X, labels, weight).predict_proba(X),
    ]
    assert_allclose(found, [expected] * len(found), atol=1e-5)


def test_calibration_waits_until_it_is_needed_and_is_that_of_the_fit(spy, tmp_path):
    X, labels = blobs(60, 3, spread=0.7)
    expected = KernelRidgeClassifier().fit(X, labels).predict_proba(X)
    calls = spy(ridge, "loo_predict")
    model = KernelRidgeClassifier().fit(X, labels).set_params(alpha=100)
    jk.save(tmp_path / "model.npz", model)
    copies = jk.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))
    assert not calls
    for one in (model, model, *copies):
        assert_array_equal(one.predict_proba(X), expected)
    assert len(calls) == 3


def test_a_large_set_is_calibrated_on_a_sample(monkeypatch):
    X, labels = blobs(500, 2, spread=0.7)
    expected = KernelRidgeClassifier(10).fit(X, labels).predict_proba(X)
    monkeypatch.setattr(jk.Cholesky, "search_rows", 300)
    found = KernelRidgeClassifier(10).fit(X, labels).predict_proba(X)
    assert 0 < abs(found - expected).max() < 0.05


def test_a_fit_from_before_probabilities_says_so():
    saved, _ = jk.load(Path(__file__).parents[1] / "storage" / "format_1.npz", like=LIKE)
    with pytest.raises(ValueError, match="Fit it again"):
        saved["KernelRidgeClassifier"].predict_proba(FRAME)


@pytest.mark.parametrize(
    ("scoring", "scaled"), [("neg_log_loss", False), ("neg_brier_score", True)]
)
def test_search_on_probabilities_scores_as_refits_do(scoring, scaled):
    (X, labels), cv = blobs(60, 2, spread=0.7), StratifiedKFold(3)
    model = KernelRidgeClassifier()
    model = make_pipeline(StandardScaler(), model) if scaled else model
    search = GradientSearchCV(model, cv=cv, scoring=scoring).fit(X, labels)
    refits = cross_val_score(search.best_estimator_, X, labels, cv=cv, scoring=scoring)
    assert search.best_score_ == pytest.approx(refits.mean())
    assert search.best_score_ >= cross_val_score(model, X, labels, cv=cv, scoring=scoring).mean()


def test_only_scores_of_probabilities_give_up_leave_one_out():
    X, labels = blobs(60, 2, spread=0.7)
    for scoring, splits in [("neg_log_loss", 5), ("roc_auc", 1)]:
        search = GradientSearchCV(KernelRidgeClassifier(), scoring=scoring).fit(X, labels)
        assert search.n_splits_ == splits


def test_replicates_of_a_few_settings_are_no_copies():
    X = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (25, 1))
    assert KernelRidgeClassifier().fit(X, X.sum(1) % 2).predict_proba(X).max(1).min() > 0.95
