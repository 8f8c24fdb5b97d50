import types

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from sklearn import svm
from sklearn.model_selection import StratifiedKFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxkern as jk
from jaxkern.estimators import SVC, SVR, GradientSearchCV
from jaxkern.params import replace
from jaxkern.selection.descent import Trial, follow_valley
from jaxkern.selection.folds import make_splits
from jaxkern.selection.validation import Validation
from tests.oracles import assert_gradient, blobs, rmse, wave

X, LABELS = blobs(150, 3)
MODEL = jk.SVMClassifier(jk.RBF(0.4), 2.0, n_classes=3, tol=1e-11)


def test_loss_equals_refits():
    splits, weight = list(StratifiedKFold(4).split(X, LABELS)), np.linspace(0.2, 2, 150)
    peer = svm.SVC(C=2, gamma=0.4, tol=1e-9, decision_function_shape="ovo")
    options = {"cv": splits, "params": {"sample_weight": weight}, "method": "decision_function"}
    decision = cross_val_predict(peer, X, LABELS, **options)
    found = jk.cv_predict(MODEL, X, LABELS, splits, sample_weight=weight)
    assert_allclose(found, decision, atol=1e-5)
    signs = np.array([[1, 1, 0], [-1, 0, 1], [0, -1, -1]])[LABELS]
    margins = (signs * decision)[signs != 0].reshape(-1, 2)

    def loss(t):
        return np.average((np.logaddexp(0, -t * margins) + t * margins / 302).mean(1), 0, weight)

    found = jk.cv_loss(MODEL, X, LABELS, splits, sample_weight=weight)
    assert_allclose(found, minimize_scalar(loss).fun, 1e-5)


@pytest.mark.parametrize("cache_size", [200, 0.2], ids=["one matrix", "a matrix for each fold"])
def test_folds_share_the_kernel_values_of_wide_data(cache_size):
    X, labels = blobs(240, 3, d=300, spread=8)
    splits = list(StratifiedKFold(2).split(X, labels))
    peer = svm.SVC(gamma=5e-5, tol=1e-9, decision_function_shape="ovo")
    model = jk.SVMClassifier(jk.RBF(5e-5), tol=1e-9, cache_size=cache_size)
    expected = cross_val_predict(peer, X, labels, cv=splits, method="decision_function")
    assert_allclose(jk.cv_predict(model, X, labels, splits), expected, atol=1e-5)


def test_search_follows_the_gradient_of_the_loss(x64):
    weight, splits = np.ones(150), make_splits(3, 150, None, LABELS)
    objective = Validation.of(MODEL, (X, 1.0 * LABELS, weight, weight), splits)
    values = {"C": MODEL.C, "kernel__gamma": MODEL.kernel.gamma}
    for name, slope in objective.evaluate(MODEL, values).slopes().items():
        ahead, behind = (
            jk.cv_loss(replace(MODEL, {name: np.asarray(values[name] + step)}), X, LABELS, splits)
            for step in (1e-6, -1e-6)
        )
        assert_allclose(slope, (ahead - behind) / 2e-6, 1e-4)


def test_float32_search_gradient_with_weights(x64):
    def slopes(dtype, C):
        weight, model = (
            np.array([0.7, 1.3, 1.1], dtype)[LABELS],
            jk.SVMClassifier(jk.RBF(0.4), C, tol=1e-5),
        )
        data = X.astype(dtype), LABELS.astype(dtype), weight, weight
        objective = Validation.of(model, data, make_splits(3, 150, None, LABELS))
        return objective.evaluate(model, {"C": model.C}).slopes()["C"]

    for C in np.linspace(0.1, 0.3, 6):
        assert_allclose(slopes(np.float32, C), slopes(np.float64, C), 0.02, 1e-3)


def test_a_valley_ends_at_a_point_without_a_gradient():
    def evaluate(point):
        trials.append(Trial(point, point[0], lambda: np.where(point < 0, np.nan, 1.0)))
        return trials[-1]

    trials, space = [], types.SimpleNamespace(low=-9, high=9, clip=lambda point: point)
    evaluate(np.array([1.5]))
    follow_valley(evaluate, trials, space, 1e-3)
    assert [trial.merit for trial in trials] == [1.5, 0.5, -0.5]


def test_gradient_and_traced_labels(x64):
    weight = np.linspace(0.2, 2, 150)
    function = lambda a: jk.cv_loss(a[0], a[1], LABELS, 3, sample_weight=a[2])  # noqa: E731
    assert_gradient(function, (MODEL, X, weight), 1e-4)
    assert_allclose(jax.jit(jk.cv_loss)(MODEL, X, LABELS), jk.cv_loss(MODEL, X, LABELS), 1e-8)


@pytest.mark.parametrize("groups", [None, np.arange(100) // 2])
def test_folds_are_stratified(groups):
    rare = (np.arange(100) % 20 == 0).astype(int)
    assert [rare[test].sum() for _, test in make_splits(5, 100, groups, rare)] == [1] * 5


def test_tune_matches_a_grid_of_its_loss():
    model = jk.SVMClassifier(jk.RBF(1e4))
    result = jk.tune(model, 1e3 * X, LABELS)
    grid = {"C": [0.1, 1, 10, 100], "kernel__gamma": np.logspace(-9, -6, 4)}
    assert result.loss <= 1.02 * jk.loss_surface(model, 1e3 * X, LABELS, grid).min()
    assert result.fitted.predict(1e3 * X).dtype.kind == "i"


def test_tune_regression_in_any_units():
    X, y = wave(150)
    X_test, y_test = wave(300, seed=1)
    result = jk.tune(jk.SVMRegressor(jk.RBF()), X, 1e4 * y, ard=True)
    assert result.model.kernel.gamma.argmin() == 1
    assert rmse(result.fitted.predict(X_test) / 1e4, y_test) < 0.2


NAMES = np.array(["ant", "bee", "cat"])


@pytest.mark.parametrize(
    ("estimator", "y", "scoring"),
    [
        (make_pipeline(StandardScaler(), SVC()), NAMES[LABELS], None),
        (SVC(class_weight="balanced", tol=1e-7), NAMES[LABELS // 2], "balanced_accuracy"),
        (SVC(class_weight={1: 3}), LABELS // 2, "f1"),
        (SVC(tol=1e-7), NAMES[(LABELS == 0) * 1], "roc_auc"),
        (SVR(), X[:, 0] ** 2 + LABELS, "neg_mean_absolute_error"),
    ],
)
def test_best_score_equals_cross_validation(estimator, y, scoring):
    search = GradientSearchCV(estimator, cv=5, scoring=scoring).fit(X, y)
    expected = cross_val_score(search.best_estimator_, X, y, cv=5, scoring=scoring).mean()
    assert_allclose(search.best_score_, expected, atol=2e-3)


def test_finds_one_percent_of_positives():
    def sample(seed):
        X, y = np.random.default_rng(seed).normal(size=(1000, 3)), np.arange(1000) < 10
        return np.where(y[:, None], X / 4 + [2.5, 0, 0], X), y

    X_test, y_test = sample(1)
    assert GradientSearchCV(SVC()).fit(*sample(0)).predict(X_test)[y_test].mean() >= 0.5


def test_class_with_fewer_rows_than_folds():
    labels = np.r_[3, LABELS[1:]]
    with pytest.warns(UserWarning, match="least populated class"):
        search = GradientSearchCV(SVC(gamma=0.3), {"C": [0.1, 10]}, cv=5).fit(X, labels)
    assert list(search.classes_) == [0, 1, 2, 3] and search.best_score_ > 0.5
    with pytest.warns(UserWarning, match="least populated class"):
        expected = cross_val_score(svm.SVC(gamma=0.3, **search.best_params_), X, labels).mean()
    assert_allclose(search.best_score_, expected)


def test_own_objective_sees_concrete_labels():
    model = jk.SVMClassifier(jk.RBF(), max_steps=5)
    with pytest.warns(jk.ConvergenceWarning, match="step limit"):
        result = jk.tune(model, X, LABELS, objective=lambda *args: jk.cv_loss(*args, cv=3))
    assert result.loss < np.log(2)


@pytest.mark.parametrize("seed", range(4))
def test_warm_starts_give_the_intercepts_of_cold_ones(seed):
    """With no free support vector, rounding must not make one, which would move the intercept."""
    X, labels = blobs(120, 6, seed=seed)
    fitted = None
    for C in np.random.default_rng(seed).uniform(0.01, 3, 20):
        model = jk.SVMClassifier(jk.RBF(0.3), C, tol=1e-9)
        fitted = model.fit(X, labels, warm_start=fitted)
        peer = svm.SVC(C=C, gamma=0.3, tol=1e-9).fit(X, labels)
        assert_allclose(fitted.intercept, peer.intercept_, atol=1e-5)
